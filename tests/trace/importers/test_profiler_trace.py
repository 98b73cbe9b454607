"""torch.profiler's traces. data/profiles/profile_step.py made the real ones on an H100."""

import gzip
import json
import random

import pytest
from paths import TESTS

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.analysis.model.part import Part
from allotrace.errors import TraceError
from allotrace.replay import replay
from allotrace.trace.loading import load_trace
from allotrace.units import GIB, MIB

PROFILES = TESTS / "data" / "profiles"


def memory(time, address, size, allocated=None, reserved=None, device=0, name="[memory]"):
    arguments = {"Device Type": 1, "Device Id": device, "Addr": (1 << 40) + address, "Bytes": size}
    totals = {"Total Allocated": allocated, "Total Reserved": reserved}
    arguments |= {key: total for key, total in totals.items() if total is not None}
    return {"ph": "i", "name": name, "pid": 1, "tid": 1, "ts": time, "args": arguments}


@pytest.fixture
def profile(tmp_path):
    def analyse(*events, **members):
        (tmp_path / "profile.json").write_text(json.dumps({"schemaVersion": 1, **members, "traceEvents": events}))
        return Analysis(load_trace(tmp_path / "profile.json"))

    return analyse


@pytest.mark.parametrize("name", ["stacks", "expandable"])
def test_the_figures_are_pytorch_s_own(name):
    counted = json.loads((PROFILES / f"{name}.truth.json").read_text())
    summary = MemorySummary(Analysis(load_trace(PROFILES / f"{name}.pt.trace.json.gz"))).to_json()
    assert (summary["peak_live_bytes"], summary["live_at_exit_bytes"]) == (
        counted["peak_allocated"],
        counted["after"][0],
    )
    assert summary["pools"][0]["peak_reserved_bytes"] == counted["peak_reserved"]
    assert summary["failed_allocations"] == 1 and len(summary["notices"]) == 1
    assert summary["peak"]["by_site"][0] == {
        "name": "(older than the trace)",
        "bytes": counted["before"][0],
        "blocks": 1,
    }


def test_sites_are_the_user_s_functions_and_autograd_s_nodes():
    trace = load_trace(PROFILES / "stacks.pt.trace.json.gz")
    at_peak = MemorySummary(Analysis(trace)).at_peak
    assert {"profile_step.py:14 in step", "AddmmBackward0 (libtorch)"} <= {group.name for group in at_peak["site"]}
    assert {"forward", "backward"} <= {group.name for group in at_peak["mark"]}
    assert trace.meta.device(0).name == "NVIDIA H100 80GB HBM3"
    # The part after empty_cache() has its own peak, and a replay has its own slabs.
    assert Analysis(Part(events=(-1, None))(trace)).accounts.reserved().peak == 212 * MIB
    result = replay(trace, "cuda", backend="model")
    assert Analysis(result.trace).accounts.reserved().peak == Analysis(trace).accounts.live().peak


@pytest.mark.parametrize(
    ("name", "cause"), [("no_memory", "profile_memory=True"), ("async", "cudaMallocAsync backend")]
)
def test_a_profile_with_no_gpu_memory_says_why(allotrace, name, cause):
    done = allotrace("summary", PROFILES / f"{name}.pt.trace.json.gz")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr


def test_events_count_in_order_of_time_on_their_own_devices(profile):
    analysis = profile(memory(3, 0, -MIB), memory(4, 0, 2 * MIB), memory(1, 0, MIB), memory(2, 0, 9 * MIB, device=1))
    assert [analysis.accounts.live(device).peak for device in (0, 1)] == [2 * MIB, 9 * MIB]
    assert MemorySummary(analysis).pools[0].peak_reserved is None


def test_an_older_block_is_live_from_the_start(profile):
    analysis = profile(memory(1, 0, MIB, 11 * MIB), memory(2, 8 * MIB, -4 * MIB, 7 * MIB))
    assert (analysis.accounts.live().peak, analysis.blocks.size.tolist()) == (11 * MIB, [6 * MIB, 4 * MIB, MIB])


@pytest.mark.parametrize("seed", range(10))
def test_events_of_an_unwatched_thread_raise_no_alarm(profile, seed):
    choose, live, events = random.Random(seed), {}, []
    for time in range(200):
        start, size = choose.randrange(40) * MIB, choose.randint(1, 4) * MIB
        taken = [address for address in live if address < start + size and start < address + live[address]]
        if taken:
            start, size = taken[0], -live.pop(taken[0])
        else:
            live[start] = size
        if choose.random() < 0.8:
            events.append(memory(time, start, size, sum(live.values())))
    analysis = profile(*events)
    assert [finding.message for finding in analysis.findings if finding.severity != "note"] == []
    assert "lacks some allocations or frees" in analysis.trace.meta.notices[-1]
    assert analysis.accounts.live().peak >= max(
        event["args"]["Total Allocated"] for event in events if event["args"]["Bytes"] > 0
    )


@pytest.mark.parametrize(("live", "cause"), [(60, "fragmentation"), (78, "capacity")])
def test_the_reserved_total_tells_why_a_request_failed(profile, live, cause):
    failure = memory(2, 0, 4 * GIB, live * GIB, 78 * GIB, name="[OutOfMemory]")
    cards = [{"id": 0, "totalGlobalMem": 80 * GIB}]
    analysis = profile(memory(1, 0, GIB, live * GIB, 78 * GIB), failure, deviceProperties=cards)
    assert [finding.cause for finding in analysis.findings] == [cause]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_by_another_program(tmp_path, encoding):
    original = PROFILES / "expandable.pt.trace.json.gz"
    text = json.dumps(json.loads(gzip.decompress(original.read_bytes())), sort_keys=True, indent=1)
    (tmp_path / "saved").write_text(text, encoding, newline="\r\n")
    summaries = [MemorySummary(Analysis(load_trace(path))).to_json() for path in (original, tmp_path / "saved")]
    assert summaries[0] == summaries[1]


@pytest.mark.parametrize("change", [{"Bytes": "many"}, {"Bytes": 1 << 70}, {"Device Id": 5000}, {"Addr": -1}])
def test_a_damaged_event_names_its_field(profile, change):
    event = memory(1, 0, MIB)
    with pytest.raises(TraceError, match=next(iter(change))):
        profile(event | {"args": event["args"] | change})
