"""The Qt-free pieces that the viewer draws from."""

import numpy as np
import pytest
from story import HOST, Story

from allotrace.analysis import Analysis, Severity
from allotrace.analysis.memory.call_tree import call_tree
from allotrace.analysis.memory.max_pyramid import MaxPyramid
from allotrace.analysis.model.step_curve import Curve
from allotrace.errors import UserError
from allotrace.trace.ops import Family
from allotrace.trace.schema import NONE, Op, Result
from allotrace.trace.stacks import Frame
from allotrace.viewer.model.address_space import AddressSpace
from allotrace.viewer.model.block_history import blocks_of, history_of
from allotrace.viewer.model.event_waits import Waits
from allotrace.viewer.model.lanes import Lane, Lanes
from allotrace.viewer.model.search import search


@pytest.mark.parametrize("steps", [0, 1, 16, 17, 300, 70_000])
def test_thinning_finds_the_first_highest_point_of_every_interval(steps):
    random = np.random.default_rng(steps)
    rows = np.sort(random.choice(100_000, steps, replace=False)).astype(np.int32)
    curve = Curve(rows, random.integers(1, 5000, steps))
    for columns in (1, 7, 900):
        edges = np.sort(random.integers(0, 100_001, columns + 1))
        found_rows, found = MaxPyramid(curve).highest(edges)
        for column in range(columns):
            values = curve.sample(np.arange(edges[column] - 1, edges[column + 1]))
            assert found[column] == values.max()
            assert curve.at(found_rows[column]) == values.max()
            assert found_rows[column] <= edges[column] - 1 + values.argmax()


@pytest.mark.parametrize("count", [1, 50, 200_000])
def test_a_lane_tells_which_intervals_are_busy(count):
    random = np.random.default_rng(count)
    # One crowded stretch, and a few lone events that a sample would miss.
    rows = np.unique(np.r_[random.integers(5000, 400_000, count), random.integers(400_000, 900_000, 5)]).astype(
        np.int32
    )
    edges = np.linspace(0, 1_000_000, 300).astype(np.int32)
    latest = Lane("", {Family.LAUNCH: rows}).latest(Family.LAUNCH, edges)
    for found, start, stop in zip(latest, edges[:-1], edges[1:], strict=True):
        before = rows[rows < stop]
        assert found in before[before >= start] or found == (before[-1] if len(before) else NONE)


def test_lanes_hold_every_event_and_hide_idle_streams(training_trace):
    analysis = Analysis(training_trace(300_000, streams=3))
    lanes, events = Lanes(analysis), analysis.events
    for column, numbers in ((events.stream, lanes.streams), (events.thread, lanes.threads)):
        for number, lane in numbers.items():
            rows = np.sort(np.concatenate(list(lanes[lane].rows.values())))
            assert np.array_equal(rows, np.flatnonzero(column == number))

    story = Story()
    busy, _ = story.stream(), story.stream()
    with story.on(thread=2**31 - 1):
        failed = story.launch(busy, result=Result.INVALID_VALUE)
        asked = story.add(Op.STREAM_QUERY, stream=busy, result=Result.NOT_READY)
    lanes = Lanes(Analysis(story.trace()))
    assert [lane.name.partition(" made")[0] for lane in lanes] == ["1st stream", "thread 1", f"thread {2**31 - 1}"]
    assert lanes.idle_streams == 2
    assert (list(lanes[0].rows[Family.FAILED]), list(lanes[0].rows[Family.SYNC])) == ([failed], [asked])


def test_a_wait_pairs_with_the_last_record_before_it():
    story = Story()
    a, b, event, never = story.stream(), story.stream(), story.event(), story.event()
    story.wait(b, event)
    first = story.add(Op.EVENT_RECORD, stream=a, cuda_event=event)
    story.add(Op.EVENT_RECORD, stream=a, cuda_event=event, result=Result.INVALID_HANDLE)
    early = story.wait(b, event)
    second = story.add(Op.EVENT_RECORD, stream=a, cuda_event=event)
    story.wait(b, never)
    late, host = story.wait(b, event), story.add(Op.EVENT_SYNC, cuda_event=event)
    waits = Waits(story.trace().events)
    assert list(zip(waits.record, waits.wait, strict=True)) == [(first, early), (second, late), (second, host)]
    assert list(waits.partners(second)) == [late, host]
    assert list(waits.crossing(second + 1, second + 2)) == [1, 2]


def test_a_life_has_its_uses_and_tenants_but_no_stale_words():
    story = Story()
    pool = story.pool()
    story.free(story.take(pool))
    block = story.take(pool, 4096)
    inside = story.launch(0, block + 100)
    struct = story.launch(0, block, kernel="with_struct", parameter_size=1024)
    read = story.copy(HOST, block)
    free = story.free(block)
    stale = story.launch(0, block, kernel="with_struct", parameter_size=1024)
    story.take(pool + 8192)
    story.take(pool + 1024)
    analysis = Analysis(story.trace())
    life = history_of(analysis, 2)
    assert (list(life.uses), list(life.doubtful), life.free) == ([inside, struct, read], [struct], free)
    assert (life.generation, life.previous_tenant, life.next_tenant) == (2, 1, 4)
    assert [blocks_of(analysis, row) for row in (inside, struct, stale)] == [[2], [], []]


def test_search():
    story = Story()
    a, b, side = story.malloc(4096), story.malloc(4096), story.stream()
    gemm = story.launch(side, a + 8, kernel="void blas::Gemm<float>(float*)", frames=[Frame("/app/net.py", 12, "run")])
    fill = story.launch(0, b, kernel="fill", frames=[Frame("/app/net.py", 120, "run")])
    free = story.free(a)
    failed = story.copy(b, HOST + 64, size=16, result=Result.INVALID_VALUE)
    analysis = Analysis(story.trace())
    for query, rows in {
        hex(a.address + 4095): [1, gemm, free],
        hex(a.address + 4096): [],
        hex(HOST.address + 70): [failed],
        "GEMM": [gemm],
        "net.py": [gemm, fill],
        "net.py:12": [gemm],
        "net.py stream:0": [fill],
        "cudafree": [free],
        "failed": [failed],
        "block:1": [2, fill, failed],
        f"#{fill}": [fill],
        "#99999999999999": [],
        "stream:99999999999999": [],
    }.items():
        assert list(search(analysis, query)) == rows, query
    with pytest.raises(UserError, match="not an address"):
        search(analysis, "0xg")


def test_flame_and_site_totals_add_up():
    story = Story()
    main, load, fit = (Frame("/app/job.py", line, name) for line, name in enumerate(["main", "load", "fit"], 1))
    library = [Frame("/env/site-packages/torch/nn.py", line, "call") for line in (1, 2)]
    for size, frames in ((100, [load, main]), (300, [load, main]), (50, [*library, fit, main])):
        block = story.malloc(size, frames=frames)
    story.free(block)
    analysis, blocks = Analysis(story.trace()), np.arange(3)

    (test,) = call_tree(analysis, blocks).children.values()
    callers = test.children[main].children
    assert (test.bytes, test.count, test.largest) == (450, 3, 1)
    assert (callers[load].bytes, callers[fit].bytes, list(callers[fit].children)) == (400, 50, ["[torch]"])
    (test,) = call_tree(analysis, blocks, fold_libraries=False).children.values()
    assert list(test.children[main].children[fit].children) == [library[1]]


def test_the_address_axis_keeps_a_slab_whole_and_cuts_the_gaps():
    story = Story()
    pool = story.pool(size=1 << 20)
    block = story.take(pool + 4096)
    far = story.malloc(512)
    freed = story.free(block)
    space = AddressSpace(Analysis(story.trace()).blocks, np.arange(3))
    assert (space.length, list(space.position)) == ((1 << 20) + 512, [0, 4096, 1 << 20])
    assert space.address_at((1 << 20) + 8) == far.address + 8
    assert (list(space.during(freed, freed + 1)), list(space.during(freed + 1, freed + 2))) == ([0, 1, 2], [0, 2])
    assert space.during(0, freed, limit=2) is None


@pytest.mark.parametrize("streams", [1, 2, 5])
def test_the_benchmarks_trace_is_a_correct_program(training_trace, streams):
    analysis = Analysis(training_trace(20_000, streams=streams, live_blocks=50))
    assert len(analysis.events) >= 20_000
    assert analysis.blocks.freed_by_call.all()
    assert [finding for finding in analysis.findings if finding.severity != Severity.NOTE] == []
