import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).parents[1] / "cases"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "folder", [CASES, CASES / "bugs", CASES / "clean", CASES / "deep"], ids=lambda folder: folder.name
)
def test_every_case_and_twin(folder):
    done = subprocess.run([sys.executable, CASES / "score.py", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
