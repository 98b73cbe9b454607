import ctypes
import os
import subprocess
import sys
from functools import cache

import pytest

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")


@cache
def has_gpu():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    # In a child, so that the tests' own process can still fork.
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def allotrace(tmp_path):
    """Runs the command in a real process, in an empty folder."""

    def run(*arguments, **env):
        command = [sys.executable, "-m", "allotrace", *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env={**os.environ, **env}, capture_output=True, text=True)

    return run
