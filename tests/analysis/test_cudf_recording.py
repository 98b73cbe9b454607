"""A recording of docs/examples/cudf_join.py, from an H100 with cuDF 26.10."""

import pytest
from paths import TESTS

from allotrace.analysis import Analysis
from allotrace.replay import replay
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Memory


@pytest.fixture(scope="module")
def analysis():
    return Analysis(load_trace(TESTS / "data/cudf_join.arrow"))


def pinned_blocks(analysis):
    pools = [str(pool) for pool in analysis.trace.meta.pools]
    return analysis.blocks.pool == pools.index("cudf pinned")


def test_the_only_alarm_is_the_join_s_request_for_a_column(analysis):
    (alarm,) = [finding.to_json() for finding in analysis.findings if finding.severity != "note"]
    request = alarm["ops"][0]
    assert (alarm["kind"], alarm["cause"]) == ("out-of-memory", "capacity")
    assert analysis.events.size[request["event"]] == 6 * 20_000_000 * 8
    assert any(frame["function"] == "DataFrame.merge" for frame in request["stack"])


def test_the_pinned_pool_s_blocks_stay_on_the_host_in_a_replay(analysis):
    recorded = analysis.blocks.address[pinned_blocks(analysis)]
    replayed = Analysis(replay(analysis.trace, "async", "model").trace)
    assert len(recorded) == 48 and replayed.blocks.address[pinned_blocks(replayed)].tolist() == recorded.tolist()
    assert (replayed.blocks.memory[pinned_blocks(replayed)] == Memory.PINNED).all()
