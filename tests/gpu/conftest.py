import os

import pytest
from paths import TESTS
from program import Program

CASES = TESTS / "cases"


@pytest.fixture
def program(tmp_path):
    """As in the other tests, but on the real driver."""
    path = os.pathsep.join(filter(None, [str(CASES), os.environ.get("PYTHONPATH")]))
    return Program(tmp_path, {"PYTHONPATH": path}, prelude="import os, sys, threading")
