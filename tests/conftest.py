import ctypes
import importlib
import os
import subprocess
import sys
from functools import cache

import pytest
from paths import TESTS
from program import Program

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


try:
    importlib.import_module("PySide6.QtWidgets")
except ImportError as error:
    QT_PROBLEM = str(error)

    def pytest_addoption(pluginmanager):
        # It would end the whole run at start-up.
        pluginmanager.set_blocked("pytest-qt")

    @pytest.fixture(scope="session")
    def qapp():
        pytest.skip(f"Qt cannot load ({QT_PROBLEM}); install the viewer extra and the libraries in docs/viewer.md")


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


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    import fake_cuda

    return fake_cuda.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def program(tmp_path, fake_driver):
    """A Python program that calls the made-up CUDA as `cu`, and is run under ALLOTRACE in an empty folder."""
    return Program(tmp_path, {"ALLOTRACE_CUPTI": str(fake_driver), "PYTHONPATH": str(TESTS / "support")})
