"""A long trace is replayed a window at a time. With tiny windows, every answer must be that for the whole."""

import errno
import json
import os
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from in_windows import long_trace
from paths import TESTS
from programs import PlainRmm, random_requests, replayer_in_windows, safe_until_pooled
from random_programs import RandomProgram
from story import Story

from allotrace.analysis.findings.suppressions import Policy
from allotrace.arrays import append
from allotrace.cli._runs import open_run
from allotrace.errors import UserError
from allotrace.native import heap
from allotrace.replay import Replayer, fit, opening, parse_spec, recording, replayed
from allotrace.replay.gather import WINDOW_EVENTS, gather_replay
from allotrace.replay.multiprocess import fit_notices
from allotrace.replay.plan import carried
from allotrace.trace.arrow import writer
from allotrace.trace.events import COLUMNS
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Memory, Op
from allotrace.trace.stacks import Frame
from allotrace.trace.trace import join
from allotrace.units import MIB

ALLOCATORS = [
    "pool",
    "cuda",
    "torch",
    "cupy",
    "async",
    "arena",
    "prefetch:managed",
    "pool,max=2MiB",
    "pool,initial=4GiB",
]


pytestmark = pytest.mark.usefixtures("short_sweeps")


def answers(replayer, replays, fits=()):
    found = {f"replay {mr}": replayer.run(mr).to_json() for mr in replays}
    return found | {f"fit {mr}": (fit.fit(replayer, parse_spec(mr)).to_json(), fit_notices(replayer)) for mr in fits}


def assert_same(trace, size, replays, fits=(), **options):
    whole = answers(Replayer(trace, "model", **options), replays, fits)
    assert answers(replayer_in_windows(trace, size, **options), replays, fits) == whole
    return whole


@pytest.mark.parametrize("seed", range(9))
def test_random_programs(seed):
    trace = RandomProgram(seed).trace(80)
    assert_same(trace, len(trace) // [5, 4, 3][seed % 3], [None, ALLOCATORS[seed]], ALLOCATORS[seed : min(seed + 1, 6)])


@pytest.mark.parametrize("seed", range(3))
def test_the_pieces_are_the_rows_of_the_whole_replay(seed, monkeypatch):
    trace, pieces, give = RandomProgram(seed).trace(100), [], replayed.Replayed.pieces
    whole = Replayer(trace, "model").run(ALLOCATORS[seed]).trace

    def listed(self, start=0):
        pieces.clear()
        for piece in give(self, start):
            pieces.append(piece)
            yield piece

    monkeypatch.setattr(replayed.Replayed, "pieces", listed)
    replayer_in_windows(trace, 9).run(ALLOCATORS[seed])
    found = join(pieces)
    assert len(pieces) > 10 and found.pointers.tolist() == whole.pointers.tolist()
    assert [name for name in COLUMNS if (getattr(found.events, name) != getattr(whole.events, name)).any()] == []


@pytest.mark.parametrize("name", ["side_by_side", "torch_full_card", "rmm_limit_over_pool", "torch_long"])
def test_recordings_that_ran_out_of_room(name):
    trace = load_trace(TESTS / "data" / "room" / f"{name}.arrow")
    assert_same(trace, len(trace) // 4, [None, "pool"], ["torch"])


def test_a_refusal_rests_on_the_last_window_too():
    story = PlainRmm()
    for size in (1, 1, 1, 64):
        story.deallocate(story.allocate(size * MIB))
    assert "refused" in assert_same(story.trace(), 3, ["managed"], device_memory=32 * MIB)["replay managed"]["error"]


def test_an_allocator_that_cannot_be_built_fails_a_request_of_a_later_window():
    story = PlainRmm()
    for _ in range(9):
        story.sync()
    block = story.allocate(MIB)
    story.deallocate(block)
    found = assert_same(story.trace(), 3, ["pool,initial=64MiB"], device_memory=32 * MIB)["replay pool,initial=64MiB"]
    assert "first slab" in found["error"] and found["failed_event"] > 9


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_window_may_end_between_a_slab_and_the_request_that_took_it(size):
    story = Story()
    first = story.pool("torch", "device", size=2 * MIB)
    story.take(first, 512, story.default)
    with story.on(thread=2):
        second = story.malloc(20 * MIB, within=first.pool)
    story.take(first + 512, 512, story.default)
    story.sync()
    with story.on(thread=2):
        story.take(replace(second, pool=first.pool), 4 * MIB, story.default)
    assert assert_same(story.trace(), size, [None])["replay None"]["recording"]["agrees"]


@pytest.mark.parametrize("is_forced", [True, False])
def test_a_window_may_end_between_a_trim_and_the_request_that_explains_it(is_forced):
    story = Story()
    slab = story.pool("torch", "device", size=20 * MIB)
    story.free(story.take(slab, 4 * MIB, story.default))
    lines = [story.builder.stack([Frame("app.py", line, "main")]) for line in (1, 2)]
    story.free(replace(slab, pool=0), within=slab.pool, stack=lines[0])
    story.sync(), story.sync()
    story.add(Op.ALLOC, size=1 << 40, pool=slab.pool, result=2, memory=Memory.DEVICE, stack=lines[not is_forced])
    found = assert_same(story.trace(), 2, ["torch"], device_memory=1 << 41)["replay torch"]
    assert found["syncs"] == (not is_forced)


def churn(story, slab, count=8):
    for _ in range(count):
        story.free(story.take(slab, 1024, story.default))


def test_a_pool_that_was_made_anew_has_each_of_its_lives():
    story = Story()
    slab = story.pool(size=8 * MIB)
    for size, count in ((2, 8), (4, 30), (16, 8), (1, 8)):
        story.free(replace(slab, pool=0), within=slab.pool)
        story.malloc(size * MIB, at=slab, within=slab.pool)
        churn(story, slab, count)
    found = assert_same(story.trace(), 11, [None])["replay None"]
    assert found["recording"]["agrees"] and found["mr"].startswith("pool,initial=4MiB + ")


def test_a_limit_that_was_low_for_a_while_stops_the_replay_there():
    story = Story()
    slab = story.pool("torch", "device", size=2 * MIB)
    for limit in (MIB, MIB, MIB, 512, MIB, MIB):
        limits = {"max_bytes": -1, "upstream_bytes": -1, "live_bytes": limit}
        story.builder.add_record("pool_limits", len(story.builder), **limits)
        churn(story, slab, 3)
    assert not assert_same(story.trace(), 5, ["cuda"])["replay cuda"]["ok"]


def test_a_limiters_refusal_is_that_of_the_pool_that_served_last():
    story = Story()
    pools = [story.pool("rmm", "pool", size=4 * MIB), story.pool("rmm", "arena", size=8 * MIB)]
    for turn in (1, 0, 1, None, 1, 0):
        if turn is None:
            limiter = story.builder.pool("rmm", "limiting")
            story.add(Op.ALLOC, size=6 * MIB, pool=limiter, result=2, memory=Memory.DEVICE)
        else:
            churn(story, pools[turn], 4)
    found = assert_same(story.trace(), 5, ["cuda"])["replay cuda"]
    assert "arena" in found["room"]["source"]


@pytest.mark.parametrize("kind", ["pool", "cuda"])
def test_what_is_carried_does_not_grow(kind):
    def rows_carried(steps):
        story = Story()
        slab = story.pool("rmm", kind)
        for _ in range(steps):
            block = story.take(slab, 1024, story.default)
            story.launch(story.default, block)
            story.free(block)
            if kind == "cuda":
                story.free(replace(slab, pool=0), within=slab.pool)
                story.malloc(slab.size, at=slab, within=slab.pool)
        return long_trace(story.trace(), 120).analyse(gather_replay).past.first_new

    assert rows_carried(300) <= rows_carried(60) + 20 < 100


def test_a_trace_with_more_events_than_a_replay_can_name_is_refused(monkeypatch):
    monkeypatch.setattr(recording, "MAX_EVENTS", 10)
    with pytest.raises(UserError, match="at most 10 events"):
        replayer_in_windows(random_requests(1, count=20), 7)


def test_a_full_disk_under_the_requests_gets_one_line(monkeypatch):
    replayer = replayer_in_windows(random_requests(1, count=20), 7)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(UserError, match=f"{os.strerror(errno.ENOSPC)}. Set TMPDIR"):
        fit.fit(replayer, parse_spec("pool"))


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    """Of more than one window, with a race at its end that only a pool uncovers."""
    trace, path = safe_until_pooled()[0].trace(), tmp_path_factory.mktemp("long") / "long.arrow"
    sync = trace.events.where(Op.STREAM_SYNC)[0]
    rows = np.sort(append(np.arange(len(trace)), np.full(WINDOW_EVENTS, sync)))
    places = np.searchsorted(rows, np.arange(len(trace)))
    writer.write_trace(trace.with_events(trace.events[rows], lambda table: carried(table, places)), path)
    return path


@pytest.mark.parametrize("more", [["fit", "-j", "2"], ["replay"], ["replay", "--events", "100000:"]], ids=" ".join)
def test_the_commands_give_the_same_either_way(allotrace, long_file, more):
    arguments = [more[0], long_file, "--mr", "pool", "--mr", "cuda", "--backend", "model", "--json", *more[1:]]
    whole, windowed = allotrace(*arguments), allotrace(*arguments, ALLOTRACE_WHOLE_EVENTS="1000")
    assert "free-race" in whole.stdout
    assert (json.loads(windowed.stdout), windowed.stderr) == (json.loads(whole.stdout), "")


@pytest.mark.parametrize(
    ("most", "allocators", "memory", "is_long"),
    [
        (100_000, 1, 1 << 40, True),
        (100_000, 2, 1 << 40, False),
        (100_000, 2, 1 << 28, True),
        (50_000, 2, 1 << 40, True),
    ],
)
def test_several_allocators_share_a_trace_that_is_nearly_short(
    long_file, monkeypatch, most, allocators, memory, is_long
):
    monkeypatch.setenv("ALLOTRACE_WHOLE_EVENTS", str(most))
    monkeypatch.setattr(opening, "available_memory", lambda: memory)
    settings = opening.Settings("model", Policy())
    with opening.open_trace(open_run(long_file, (), None)[0], allocators, settings) as subject:
        assert settings.replayer(subject).recording.is_long == is_long
        with opening.memory_for(subject):
            assert bool(heap._depth) != is_long
