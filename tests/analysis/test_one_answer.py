"""The checker, the summary, a replay and the viewer ask the same questions, and must get the same answers."""

import numpy as np
import pytest
from paths import TESTS
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.replay import parse_spec
from allotrace.replay.gpu.steps import Action, Script
from allotrace.replay.plan import Plan
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Memory, Op, Result
from allotrace.viewer.model.block_history import blocks_of, history_of
from allotrace.viewer.model.scope import Scope, ScopeMemory


@pytest.fixture(scope="module")
def analysis():
    return Analysis(load_trace(TESTS / "data/recordings/default/torch_streams-ok.arrow"))


def uses(analysis):
    arguments = analysis.arguments
    assert 1000 < arguments.is_use.sum() < len(arguments) - 1000
    return set(zip(arguments.row[arguments.is_use].tolist(), arguments.block[arguments.is_use].tolist(), strict=True))


def test_the_viewer_shows_as_uses_those_that_the_checker_trusts(analysis):
    launches, trusted = analysis.events.where(Op.LAUNCH), uses(analysis)
    assert {(row, block) for row in launches.tolist() for block in blocks_of(analysis, row)} == trusted
    for block in np.unique(analysis.arguments.block[~analysis.arguments.is_use])[::40].tolist():
        history = history_of(analysis, block)
        shown = np.intersect1d(np.setdiff1d(history.uses, history.doubtful), launches)
        assert set(shown.tolist()) == {row for row, used in trusted if used == block}


def test_a_replay_touches_only_what_the_checker_trusts(analysis):
    plan = Plan(analysis)
    script = Script(plan, 0, parse_spec("pool"))
    block_of = {script.block_for(request): block for block, request in enumerate(plan.request_of[:-1].tolist())}
    touched = {
        (int(plan.trace.events.origin[step["row"]]), block_of[touch])
        for step in script.steps[script.steps["action"] == Action.LAUNCH]
        for touch in script.touches["block"][step["other"] : step["other"] + int(step["size"])].tolist()
    }
    assert len(touched) > 1000 and touched <= uses(analysis)


def test_the_viewer_and_the_summary_agree_on_the_peak_and_its_sites(analysis):
    shown, summary = ScopeMemory(analysis, analysis.accounts, Scope(0)), MemorySummary(analysis)
    at_peak = {band.name: size for band in shown.bands if (size := band.curve.at(shown.peak_row))}
    assert shown.peak == summary.totals.peak_live_bytes
    assert len(at_peak) > 2 and at_peak.items() <= {(group.name, group.bytes) for group in summary.at_peak["site"]}


def test_the_viewer_marks_each_failure_that_the_summary_counts():
    story = Story()
    pool = story.builder.pool("torch", "device")
    story.malloc(256)
    # The pool's attempt failed, and its answer to the program is not in the trace.
    row = story.add(
        Op.ALLOC, "cudaMalloc", size=1 << 40, memory=Memory.DEVICE, result=Result.OUT_OF_MEMORY, within=pool
    )
    analysis = Analysis(story.trace())
    assert ScopeMemory(analysis, analysis.accounts, Scope(0)).failures.tolist() == [row]
    assert MemorySummary(analysis).totals.failed_allocations == 1
