"""A part of a trace has the whole's bytes and event numbers, and no finding that comes from the cut."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from paths import TESTS
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.analysis.model.part import Part, cut_part
from allotrace.cli._part import part_of
from allotrace.errors import TraceError, UserError
from allotrace.replay import replay
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Memory, Op, Result
from allotrace.units import MIB

RECORDINGS = TESTS / "data" / "recordings"


def alarms(trace):
    return [(finding.kind, finding.ops[0].event) for finding in Analysis(trace).findings if finding.severity != "note"]


def recordings(ending):
    paths = sorted(RECORDINGS.glob(f"*/*-{ending}.arrow"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


@recordings("ok")
def test_a_part_of_a_correct_program_has_its_bytes_and_no_alarm(path):
    whole = Analysis(trace := load_trace(path))
    random = np.random.default_rng(len(trace))
    for _ in range(2):
        part = cut_part(trace, *sorted(random.choice(len(trace) + 1, 2, replace=False).tolist()))
        assert alarms(replace(part, whole=None)) == []  # as when it is saved, with no whole to overrule it
        accounts, rows = Analysis(part).accounts, np.arange(part.meta.first_event - 1, len(part))
        for ours, theirs in ((accounts.live, whole.accounts.live), (accounts.reserved, whole.accounts.reserved)):
            expected = theirs(0).sample(rows)
            assert (ours(0).sample(rows) == expected).all() and ours(0).peak == expected.max()
    assert alarms(part) == []


@recordings("bug")
def test_a_bug_is_found_in_the_one_event_that_shows_it(path):
    trace = load_trace(path)
    for finding in Analysis(trace).findings[:1]:
        if finding.severity != "note":
            row = max(op.event for op in finding.ops[:2])
            found = Analysis(cut_part(trace, row, row + 1)).findings
            assert (finding.message, finding.ops[:2]) in [(each.message, each.ops[:2]) for each in found]


def steps(count=3, **meta):
    """100 MiB of weights, and then steps that take 10, 20, 30... MiB, one second apart. Each has a use after free."""
    story = Story(**meta)
    story.malloc(100 * MIB)
    for step in range(1, count + 1):
        story.add(Op.MARK_BEGIN, label="step", value=step, time=step * 10**9)
        story.free(block := story.malloc(step * 10 * MIB))
        story.memset(block, story.default, memory=Memory.UNMAPPED)
        story.add(Op.MARK_END, label="step", value=step)
    return story.trace()


def test_a_repeated_bug_is_shown_and_counted_where_the_part_has_it():
    (finding,) = Analysis(cut_part(steps(4), 7, 17)).findings
    assert (finding.kind, finding.count, [op.event for op in finding.ops]) == ("use-after-free", 2, [10, 9, 8])
    assert Analysis(cut_part(steps(), 7, 10)).findings == []


def test_a_failure_that_the_program_gets_over_after_the_part_stays_a_note():
    story = Story()
    for result in (Result.OUT_OF_MEMORY, 0):
        story.launch(story.default)
        story.malloc(MIB, result=result)
    part = cut_part(story.trace(), 0, 3)
    for trace in (part, replace(part, whole=None)):
        assert [(each.kind, each.severity) for each in Analysis(trace).findings] == [("out-of-memory", "note")]


def test_a_part_is_widened_over_a_capture_and_a_pool_s_retries():
    story = Story()
    pool = story.pool("torch", "device")
    with story.capture(story.default):
        inside = story.launch(story.default)
    refused = story.add(Op.ALLOC, size=MIB, within=pool.pool, result=Result.OUT_OF_MEMORY)
    story.take(replace(story.malloc(MIB, within=pool.pool), pool=pool.pool))
    story.sync()
    part = cut_part(story.trace(), inside, refused + 1)
    assert (part.meta.first_event, len(part)) == (inside - 1, refused + 3)


def test_a_slab_that_is_known_only_by_a_later_block_is_not_live():
    story = Story()
    slab = replace(story.malloc(MIB), pool=story.builder.pool("rmm", "pool"))
    story.sync()
    story.take(slab)
    accounts = Analysis(cut_part(story.trace(), 2, 3)).accounts
    assert (accounts.live().peak, accounts.reserved().peak) == (0, MIB)


def test_an_earlier_reading_of_free_memory_counts_only_the_blocks_that_the_part_has():
    story = Story()
    story.malloc(MIB), (gone := story.malloc(4 * MIB))
    story.builder.add_record("device_memory", 2, free_bytes=10 * MIB)
    story.free(gone), story.sync()
    assert cut_part(trace := story.trace(), 4, 5).table("device_memory")["free_bytes"].tolist() == [14 * MIB]
    assert trace.table("device_memory")["free_bytes"].tolist() == [10 * MIB]


def test_a_replay_does_not_miss_the_wait_that_came_before_the_part():
    story = Story()
    owner, side = story.stream(), story.stream()
    block = story.malloc(stream=owner)
    story.follow(side, owner)
    use = story.launch(side, block)
    assert alarms(replay(cut_part(story.trace(), use, use + 1), "async", backend="model").trace) == []


def test_roles_are_those_of_the_whole():
    whole = Analysis(trace := load_trace(RECORDINGS / "default/transformers_model-ok.arrow"))
    peak = whole.accounts.live().peak_row
    by_role = [
        MemorySummary(each).to_json()["peak_by_role"] for each in (whole, Analysis(cut_part(trace, peak, peak + 9)))
    ]
    assert by_role[0] == by_role[1] and by_role[1]["activations"]


def test_a_name_that_ends_in_a_number_is_taken_whole():
    story = Story()
    for name in ("layer", "layer", "layer:2"):
        story.add(Op.MARK_BEGIN, label=name)
        story.add(Op.MARK_END, label=name)
    assert [Part(mark=mark).rows_in(story.trace()) for mark in ("layer:2", "layer:-1")] == [(5, 7), (3, 5)]
    with pytest.raises(TraceError, match="has 2 ranges marked 'layer'"):
        Part(mark="layer:3").rows_in(story.trace())


@pytest.fixture
def trace(tmp_path):
    write_trace(steps(), tmp_path / "trace.arrow")
    return "trace.arrow"


def take(trace, events=None, time=None, mark=None):
    return part_of(events, time, mark)(trace)


@pytest.mark.parametrize(
    "option", [{"events": "7:12"}, {"events": "-10:-5"}, {"time": "1.5:2500ms"}, {"mark": "step:2"}]
)
def test_each_option_takes_the_second_step(option):
    summary = MemorySummary(Analysis(take(steps(), **option))).to_json()
    assert (summary["events"], summary["allocations"], summary["peak"]["event"]) == (5, 1, 8)
    assert (summary["peak_live_bytes"], summary["live_at_exit_bytes"]) == (120 * MIB, 100 * MIB)
    assert "events 7 to 11 of 17" in summary["notices"][0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"events": "5"}, "must be a range such as 1000:2000"),
        ({"events": "9:3"}, "must end after it starts"),
        ({"events": "1,000:"}, "has 17 events"),
        ({"time": "1..2:"}, "in seconds or with a unit"),
        ({"time": "1h:"}, "has events for 3 s"),
        ({"mark": "step"}, "'step:1' is the first"),
        ({"mark": "stop"}, "It has 'step'."),
        ({"mark": "step:1", "time": "1:"}, "only one of"),
    ],
)
def test_a_part_that_is_not_there_is_named(options, cause):
    with pytest.raises(UserError, match=cause):
        take(steps(), **options)


def test_the_commands_take_a_part(allotrace, trace, tmp_path):
    def result(*arguments):
        return json.loads(allotrace(*arguments, trace, "--mark=step:2", "--json").stdout)

    assert result("check")["findings"][0]["ops"][0]["event"] == 10
    assert result("shrink")["finding"]["kind"] == "use-after-free"
    assert result("diff", trace)["peak_live_bytes"] == {"before": 120 * MIB, "after": 120 * MIB}
    assert result("replay", "--mr=cuda", "--backend=model")["results"][0]["peak_reserved_bytes"] == 120 * MIB
    assert result("fit", "--mr=cuda")["fits"][0]["card_bytes"] == 120 * MIB
    for command, output in (("export", "part.parquet"), ("convert", "part.arrow"), ("report", "part.html")):
        assert allotrace(command, trace, "--mark=step:2", "-o", output).returncode == 0
    assert pq.read_table(tmp_path / "part.parquet")["event"].to_pylist() == [0, 1, *range(7, 12)]
    assert alarms(load_trace(tmp_path / "part.arrow")) == [("use-after-free", 10)]
    assert "events 7 to 11 of 17" in (tmp_path / "part.html").read_text()


def test_a_run_s_time_counts_from_its_first_process(allotrace, tmp_path):
    for pid in (1, 2):
        started = 10**18 + pid * 10**9
        trace = steps(run="job", pid=pid, started=started, ended=started + 4 * 10**9)
        write_trace(trace, tmp_path / f"trace.{pid}.arrow")
    for time, peaks in (("2:2.5", [120, 110]), ("4.5:", [0, 100])):
        processes = json.loads(allotrace("summary", ".", "--time", time, "--json", "-j1").stdout)["processes"]
        assert [process["peak_live_bytes"] / MIB for process in processes] == peaks
    assert "numbers its own events" in allotrace("summary", ".", "--events=1:").stderr
