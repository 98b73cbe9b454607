"""Judges recordings of the programs in cases/, made on an H100 or an H200, as score.py judges fresh ones.

A recording holds line numbers: after moving a case's culprit, make it again with `score.py --keep`.
"""

import runpy
from pathlib import Path

import pytest

from allotrace.analysis import Analysis
from allotrace.replay import replay
from allotrace.trace.loading import load_trace

HERE = Path(__file__).parent
SCORE = runpy.run_path(str(HERE / "cases" / "score.py"))
FOLDERS = [HERE / "cases" / name for name in ("", "bugs", "clean", "deep")]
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
