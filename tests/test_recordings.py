"""Judges recordings of the programs in cases/, made on an H100 or an H200, as score.py judges fresh ones.

A recording holds line numbers: after moving a case's culprit, make it again with `score.py --keep`.
"""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from allotrace.analysis import Analysis
from allotrace.replay import replay
from allotrace.trace import chunks
from allotrace.trace.journal.size_cap import Cut
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import NONE, Op

HERE = Path(__file__).parent
SCORE = runpy.run_path(str(HERE / "cases" / "score.py"))
FOLDERS = [HERE / "cases" / name for name in ("bugs", "clean")]
CASES = {case.stem: case for case in SCORE["find_cases"](FOLDERS)}
RECORDINGS = HERE / "data" / "recordings"


def recordings(ending):
    paths = sorted(RECORDINGS.glob(f"*/*-{ending}.arrow"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


def case_of(path):
    return CASES[path.stem.rpartition("-")[0]]


def alarms(path, spec=None):
    trace = load_trace(path)
    findings = replay(trace, spec, backend="model").findings if spec else Analysis(trace).findings
    return [finding.to_json() for finding in findings if finding.severity != "note"]


@recordings("bug")
def test_a_bug_is_found_at_its_line(path):
    case = case_of(path)
    found = alarms(path, SCORE["header"](case).get("replay"))
    assert any(SCORE["names_bug"](finding, case) for finding in found), found


@recordings("ok")
def test_a_correct_program_draws_no_alarm(path):
    assert alarms(path, SCORE["header"](case_of(path)).get("replay")) == []


@pytest.mark.parametrize("name", ["safe_until_pooled", "safe_until_prefetched"])
def test_a_bug_that_needs_another_allocator_is_not_claimed_of_the_recording(name):
    assert alarms(RECORDINGS / "default" / f"{name}-bug.arrow") == []


@pytest.mark.parametrize("spec", ["managed", "pool", "async"])
def test_a_correct_pipeline_is_correct_under_other_allocators(spec):
    assert alarms(RECORDINGS / "default" / "clean_cupy_pipeline-ok.arrow", spec) == []


@pytest.mark.parametrize("name", ["clean_cupy_pipeline", "torch_streams", "shared_rmm", "order_idioms"])
def test_where_a_column_is_split_into_pieces_changes_nothing(name, monkeypatch):
    def results():
        analysis = Analysis(load_trace(RECORDINGS / "default" / f"{name}-ok.arrow"))
        replayed = replay(analysis, "pool", backend="model").trace
        return [table.tobytes() for table in (analysis.arguments.trust, analysis.accesses, replayed.pointers)]

    whole = results()
    monkeypatch.setattr(chunks, "PIECE", 5)
    assert results() == whole and all(whole)


def cut_at(trace, blocks, row):
    """What a size cap leaves when it drops the rows before this one."""
    events = trace.events
    is_kept = np.arange(len(trace)) >= row
    is_kept[blocks.alloc[(blocks.free == NONE) | (blocks.free >= row)]] = True
    is_kept[events.where(Op.STREAM_CREATE, Op.EVENT_CREATE)] = True
    begins, ends = events.where(Op.CAPTURE_BEGIN), events.where(Op.CAPTURE_END)
    is_kept[begins[ends >= row]] = True
    rows = np.flatnonzero(is_kept)
    part = trace.take(rows)
    part.events.time = rows.astype(np.int64)  # as in a journal, no two are equal
    names = ["time", "op", "stream", "result", "flags"]
    slots = np.rec.fromarrays([getattr(part.events, name) for name in names], names=names)
    cut = Cut(slots[rows < row])
    cut.gather(slots[rows >= row])
    is_left_out = cut.apply(slots)
    part.events.flags, part.events.time = slots["flags"].copy(), events.time[rows]
    part.meta = replace(part.meta, from_start=False, is_cut=True)
    return part.take(np.flatnonzero(~is_left_out))


@recordings("ok")
def test_a_correct_program_draws_no_alarm_wherever_a_size_cap_cuts_it(path):
    trace = load_trace(path)
    rows = {*np.linspace(1, len(trace) - 1, 12).astype(int).tolist(), *(trace.events.where(Op.CAPTURE_END)[:3] - 1)}
    blocks = Analysis(trace).blocks
    found = {row: Analysis(cut_at(trace, blocks, row)).findings for row in rows}
    assert [(row, f.kind, f.message) for row in found for f in found[row] if f.severity != "note"] == []
