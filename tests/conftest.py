import builtins
import ctypes
import fcntl
import gc
import importlib
import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import cache

import pytest
from paths import TESTS
from warm_python import WarmPython

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
# The tests start hundreds of interpreters. Each would compile allotrace anew, and NumPy would spin a thread per core.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell starts its background jobs, which the tests may be, with SIGINT ignored. Unlike that, a handler is not
# inherited. A `preexec_fn` would do too, but makes each start copy this large process.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


@cache
def has_gpu():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    # In a child, so that the tests' own process can still fork.
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


@contextmanager
def locked(path, kind=fcntl.LOCK_EX):
    """A lock between pytest-xdist's workers."""
    with open(path) as file:
        fcntl.flock(file, kind)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked child holds the file


QT_PROBLEM, plain_import = None, builtins.__import__
try:
    importlib.import_module("PySide6.QtWidgets")
    # PySide slows every import down for the sake of `from __feature__`, and NumPy imports inside common calls.
    builtins.__import__ = plain_import
except ImportError as error:
    QT_PROBLEM = str(error)

    @pytest.fixture(scope="session")
    def qapp():
        pytest.skip(
            f"Qt cannot load ({QT_PROBLEM}); install the viewer extra and the libraries in docs/start/install.md"
        )


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--fresh-processes", action="store_true", help="Start a new interpreter for every command.")
    if QT_PROBLEM:
        pluginmanager.set_blocked("pytest-qt")  # it would end the whole run at start-up


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the modules that the tests import, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.freeze()  # Python's shutdown collects several times


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A GPU test may fill the card or time it, so no other test runs beside it. The wait is outside its timeout."""
    is_alone = item.get_closest_marker("gpu") and has_gpu()
    with locked(__file__, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH):
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def warm_python():
    with closing(WarmPython()) as python:
        yield python


@pytest.fixture
def allotrace(tmp_path, warm_python, pytestconfig):
    """Runs the command in a real process, in an empty folder. Other keywords are environment variables.

    The process is a fork of a warm interpreter, unless `fresh` or a variable such as PYTHONPATH asks for a new one.
    Forks share a hash seed and have `warm_python.PRELOADED` imported: a test of either needs `fresh=True`.
    """

    def run(*arguments, fresh=False, **env):
        arguments, env = list(map(str, arguments)), {**os.environ, **env}
        if not (fresh or pytestconfig.getoption("fresh_processes")) and warm_python.can_run(env):
            return warm_python.run("allotrace", arguments, tmp_path, env)
        command = [sys.executable, "-m", "allotrace", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def python(tmp_path, warm_python, pytestconfig):
    """Runs Python source in a fork of the warm interpreter, for tests of what happens after the imports."""

    def run(source, *arguments, **streams):
        arguments = list(map(str, arguments))
        if pytestconfig.getoption("fresh_processes"):
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
            return subprocess.run([sys.executable, "-c", source, *arguments], cwd=tmp_path, text=True, **streams)
        return warm_python.run("-c", [source, *arguments], tmp_path, dict(os.environ), **streams)

    return run


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory, pytestconfig):
    """Built once in a run, by the first worker that needs it."""
    import fake_cuda

    base = tmp_path_factory.getbasetemp()
    link = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "fake-driver"
    with locked(fake_cuda.__file__):
        if not link.exists():
            link.symlink_to(fake_cuda.build(tmp_path_factory.mktemp("driver")))
    return link.readlink()


@pytest.fixture
def program(tmp_path, fake_driver):
    """A Python program that calls the made-up CUDA as `cu`, and is run under ALLOTRACE in an empty folder."""
    from program import Program  # it imports NumPy, which must wait for the settings above

    return Program(tmp_path, {"ALLOTRACE_CUPTI": str(fake_driver), "PYTHONPATH": str(TESTS / "support")})


@pytest.fixture
def finished_here(program, pytestconfig):
    """For tests of what is recorded, and not of how a run ends: see `Program.is_finished_here`."""
    program.is_finished_here = not pytestconfig.getoption("fresh_processes")


@pytest.fixture
def obedient(program):
    """Starts a program that runs each line that it is sent, and answers when it has. It ends with its stdin."""
    started = []

    def start(*command, **env):
        """`command` runs the program, in place of Python alone."""
        source = "\nfor line in sys.stdin: exec(line); print(flush=True)"
        started.append(process := program.start(source, stdin=-1, runner=command, **env))

        def do(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n", process.stderr.read()

        process.do = do
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        for pipe in (process.stdin, process.stdout, process.stderr):
            pipe.close()
