import runpy
import subprocess
import sys

import pytest
from paths import TESTS

CASES = TESTS / "cases"


@pytest.mark.gpu
@pytest.mark.parametrize("folder", [CASES / "bugs", CASES / "clean"], ids=lambda folder: folder.name)
def test_every_case_and_twin(folder):
    done = subprocess.run([sys.executable, CASES / "score.py", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
def test_every_correct_program_stays_quiet_when_recorded_deep(tmp_path):
    score = runpy.run_path(str(CASES / "score.py"))

    def alarms(case):
        command, trace = [*score["command_for"](case, tmp_path), "--fixed"], tmp_path / f"{case.stem}.arrow"
        done = score["run"](["allotrace", "record", "--deep", "-o", str(trace), "--", *command], CASES_NO_STALL="1")
        failure = [done.stderr[-200:]] if done.returncode or "WRONG" in done.stdout else []
        return failure + [f"{case.stem}: {finding['kind']}" for finding in score["alarms"](trace)]

    cases = score["find_cases"]([CASES / "bugs", CASES / "clean"])
    assert [alarm for found in score["each_case"](alarms, cases) for alarm in found] == []
