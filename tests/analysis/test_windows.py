"""A long trace, analysed a window at a time, gives what it gives whole. Every `Story` checks that too."""

import pickle

import numpy as np
import pytest
from in_windows import Pieces, assert_same_findings, assert_same_summary, long_trace, summarized
from paths import TESTS
from random_programs import RandomProgram
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.analysis.model.hindsight import Hindsight
from allotrace.analysis.model.part import cut_part, is_blank
from allotrace.analysis.windows import context
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.window import close_window, open_window
from allotrace.trace.arrow.reader import read_trace
from allotrace.trace.schema import Op

RECORDINGS = TESTS / "data/recordings/default"


@pytest.mark.parametrize("seed", [*range(10), 24, 59, 223, 227, 367])
def test_random_programs(seed):
    trace = RandomProgram(seed).trace([60, 150, 400][seed % 3])
    size = len(trace) // [12, 7, 5, 3][seed % 4]
    assert_same_findings(trace, size)
    assert_same_summary(trace, size)


@pytest.mark.parametrize(
    "name",
    ["roles_training-ok", "logits_pile_up-bug", "output_kept_on_ctx-bug", "leak_each_step-bug", "oom_fragmented-bug"],
)
def test_recordings(name):
    trace = read_trace(RECORDINGS / f"{name}.arrow")
    assert_same_findings(trace, len(trace) // 5)
    assert_same_summary(trace, len(trace) // 5)


@pytest.mark.parametrize("at", ["step:2", "end", "1500", "0.9s"])
def test_any_moment(at):
    trace = read_trace(RECORDINGS / "roles_training-ok.arrow")
    assert_same_summary(trace, len(trace) // 3, at)


def loop(story, steps, waits=True):
    pool, one, other = story.pool(), story.stream(), story.stream()
    for step in range(steps):
        story.add(Op.MARK_BEGIN, label="step", value=step)
        block, event = story.take(pool, 1024, one), story.event()
        story.launch(one, block, kernel="fill(float*)")
        if waits:
            story.wait(other, story.record(one, event))
        story.copy(HOST, block, other)
        story.sync()
        story.free(block)
        story.add(Op.EVENT_DESTROY, cuda_event=event)
        story.add(Op.MARK_END, label="step", value=step)
    return story.trace()


@pytest.mark.parametrize("waits", [True, False])
def test_what_is_carried_does_not_grow(waits, monkeypatch):
    monkeypatch.setattr(context, "DESTROYED_HANDLES", 4)
    carried = []
    for window in long_trace(loop(Story(), 200, waits), 200).windows():
        gather_findings(window)
        carried.append(window.past.first_new)
    assert max(carried[4:]) <= max(carried[:4]) + 5 < 100
    assert [finding.count for finding in window.findings if finding.kind == "data-race"] == ([] if waits else [200])


def test_event_numbers_may_pass_two_to_the_31():
    trace, first = loop(Story(), 20, waits=False), (1 << 31) - 50
    carry, hindsight, pieces = None, Hindsight(), list(Pieces(trace, 40, first).pieces())
    for piece in pieces:
        window = open_window(carry, [piece], hindsight, first + len(trace), is_last=piece is pieces[-1])
        gather_findings(window)
        carry = None if window.past.is_last else close_window(window)
    found, wanted = ([each.numbered(f) for f in each.findings] for each in (window, Analysis(trace)))
    assert [(f.count, [op.event - first for op in f.ops]) for f in found] == [
        (f.count, [op.event for op in f.ops]) for f in wanted
    ]
    assert found and window.trace.number(len(window.events) - 1) > 1 << 31


def test_a_slot_that_proves_stale_late_clears_an_early_race():
    story = Story()
    one, other, block, freed = story.stream(), story.stream(), story.malloc(), story.malloc()
    story.memset(block, one)
    story.launch(other, block, parameter_size=128)
    for _ in range(10):
        story.sync()
    assert story.alarms() == ["data-race"]
    story.free(freed)
    story.launch(other, freed, parameter_size=128)
    assert not long_trace(story.trace(), 3).analyse(gather_findings).findings


def test_a_window_that_did_not_gather_a_figure_cannot_answer_for_it():
    with pytest.raises(KeyError):
        _ = summarized(loop(Story(), 10), 30).findings


def test_a_part_from_a_saved_carry_is_the_part_of_the_whole():
    trace = RandomProgram(5).trace(400)
    long, carries, (start, stop) = long_trace(trace, 50), [], (len(trace) - 120, len(trace) - 30)
    for _ in long.windows(save=carries.append):
        pass
    part, wanted = long.part(start, stop, pickle.loads(pickle.dumps(carries[2]))), cut_part(trace, start, stop)
    rows, wanted_rows = (np.flatnonzero(~is_blank(each.events)) for each in (part, wanted))
    assert part.numbers[rows].tolist() == wanted_rows.tolist() and part.meta.notices == wanted.meta.notices
    assert part.events.address[rows].tolist() == wanted.events.address[wanted_rows].tolist()
