"""A failure names its true cause in one line, and never exits with 1, which means findings."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from functools import partial

import pytest
from programs import early_async_free, pipeline
from workers import run_out_of_memory, save, worker

from allotrace.errors import TraceError
from allotrace.multiprocess.executor import run_tasks
from allotrace.multiprocess.tasks import Task
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.loading import load_trace

PR_SET_SECUREBITS, SECBIT_NOROOT = 28, 1


@pytest.fixture(autouse=True)
def traces(tmp_path):
    write_trace(pipeline().trace(), tmp_path / "clean.arrow")
    write_trace(early_async_free().trace(), tmp_path / "bug.arrow")


@pytest.fixture
def run(tmp_path):
    """The command in a new interpreter, after some lines of `setup`."""

    def start(*arguments, setup="", **options):
        command = [sys.executable, "-c", f"{setup}\nfrom allotrace.cli import main\nmain()", *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.run(command, cwd=tmp_path, text=True, **options)

    return start


@pytest.fixture
def fork(python):
    """The same in a fork of the warm interpreter, for failures that come after the imports."""

    def start(*arguments, setup="", **streams):
        return python(f"{setup}\nfrom allotrace.cli import main\nmain()", *arguments, **streams)

    return start


def assert_one_line(done, words):
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert words in done.stderr


def check_that(body):
    return f"""
import os, resource, signal, numpy, psutil, pyarrow, threading
from allotrace.analysis import Analysis

def limit():
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (20 << 20),) * 2)

def findings(analysis):
    {body}
Analysis.findings = property(findings)
"""


@pytest.mark.parametrize(
    "body",
    [
        "limit(); numpy.ones(1 << 30)",
        "limit(); pyarrow.allocate_buffer(1 << 33, pyarrow.system_memory_pool())",
        "limit(); threading.stack_size(1 << 30); threading.Thread().start()",
    ],
)
def test_running_out_of_memory(run, body):
    done = run("check", "clean.arrow", setup=check_that(body))
    assert_one_line(done, "ran out of memory")
    assert "ulimit -d" in done.stderr


def test_a_limit_too_low_to_load_the_libraries(run):
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (40_000_000,) * 2)
    assert_one_line(run("check", "clean.arrow", preexec_fn=limit), "ran out of memory")


def test_a_thread_that_cannot_start_does_not_make_a_trace_corrupt(tmp_path, monkeypatch):
    import pyarrow as pa

    def refuse(*_, **__):
        raise pa.ArrowException("Unknown error: Failed to launch worker thread: Resource temporarily unavailable")

    monkeypatch.setattr(pa.ipc, "open_file", refuse)
    with pytest.raises(TraceError, match="ran out of memory or threads while reading"):
        load_trace(tmp_path / "clean.arrow")


def test_running_out_of_memory_in_a_worker(tmp_path):
    results = run_tasks([Task(tmp_path / name, run_out_of_memory) for name in ("clean.arrow", "bug.arrow")], jobs=2)
    assert results[1].reason == f"ran out of memory while working on {tmp_path / 'bug.arrow'}."


@pytest.mark.parametrize("arguments", [["check", "bug.arrow"], ["summary", "clean.arrow", "--json"], ["--help"]])
def test_stdout_on_a_full_disk(fork, arguments):
    with open("/dev/full", "w") as full:
        assert_one_line(fork(*arguments, stdout=full), "cannot write to standard output: No space left on device")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["check", "clean.arrow"], 0),
        (["check", "bug.arrow", "--json"], 1),
        (["summary", "clean.arrow", "--json"], 0),
        (["export", "clean.arrow", "--format", "perfetto", "-o", "/dev/stdout"], 0),
        (["check", "absent.arrow"], 2),
    ],
)
def test_a_closed_pipe_leaves_the_verdict_alone(fork, arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert fork(*arguments, stdout=pipe, stderr=pipe).returncode == status


def without_roots_rights():
    """After the exec, root owns its files but may not override their modes."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(PR_SET_SECUREBITS, SECBIT_NOROOT, 0, 0, 0) == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "locked/trace.100.arrow"],
        ["summary", "locked"],
        ["report", "clean.arrow", "-o", "locked/out.html"],
        ["shrink", "bug.arrow", "-o", "locked/out.py"],
        ["record", "-o", "locked/trace.arrow", "--", "true"],
    ],
)
def test_a_folder_that_cannot_be_entered(run, tmp_path, arguments):
    save(tmp_path / "locked", worker(0)).chmod(0o600)
    try:
        assert_one_line(run(*arguments, preexec_fn=without_roots_rights), "Permission denied")
    except subprocess.SubprocessError:
        pytest.skip("this root user may not give up its rights")
    finally:
        (tmp_path / "locked").chmod(0o700)


LONG = "x" * 300 + ".png"


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", LONG],
        ["convert", LONG],
        ["diff", "clean.arrow", LONG],
        ["check", "clean.arrow", "--suppressions", LONG],
        ["convert", "clean.arrow", LONG],
        ["export", "clean.arrow", "--format", "parquet", "-o", LONG],
        ["report", "clean.arrow", "-o", LONG],
        ["replay", "clean.arrow", "-o", LONG],
        ["shrink", "bug.arrow", "--save-trace", LONG],
        ["demo", LONG],
        ["record", "-o", LONG, "--", "true"],
    ],
    ids=lambda arguments: " ".join(arguments).replace(LONG, "LONG"),
)
def test_a_name_that_is_too_long(allotrace, arguments):
    assert_one_line(allotrace(*arguments), "File name too long")


def test_a_folder_as_an_output_is_refused_before_anything_is_written(allotrace, tmp_path):
    assert_one_line(allotrace("shrink", "bug.arrow", "--save-trace", "."), ". is a folder")
    assert not (tmp_path / "reproducer.py").exists()


def test_a_working_folder_that_was_deleted(run, tmp_path):
    setup = "import os; os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')"
    assert_one_line(run("check", tmp_path / "clean.arrow", setup=setup), "the current folder has been deleted")


@pytest.mark.parametrize("error", ["ZeroDivisionError", "EOFError"])
def test_our_own_bug_keeps_its_traceback(fork, error):
    done = fork("check", "clean.arrow", setup=check_that(f"raise {error}"))
    assert done.returncode == 70
    assert "Traceback" in done.stderr and error in done.stderr


# The signal arrives in the first Python function that runs once the bridge has begun the pass.
CTRL_C_IN_A_NATIVE_PASS = """
import os, signal, sys

def interrupt(frame, event, argument):
    caller = frame.f_back
    if event == "call" and caller and caller.f_code.co_name == "run_pass" and caller.f_locals["name"] == "simulate":
        sys.setprofile(None)
        os.kill(os.getpid(), signal.SIGINT)
sys.setprofile(interrupt)
"""
as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)


def test_ctrl_c_in_a_native_pass_of_fit(run):
    done = run("fit", "clean.arrow", setup=CTRL_C_IN_A_NATIVE_PASS, preexec_fn=as_in_a_terminal)
    assert (done.returncode, done.stdout) == (130, "")
    assert "memory" not in done.stderr


def test_ctrl_c_in_the_viewer(run, qapp):
    setup = check_that("os.kill(os.getpid(), signal.SIGINT); threading.Event().wait()")
    for more in ([], ["--screenshot", "out.png"]):
        done = run("view", "clean.arrow", *more, setup=setup, preexec_fn=as_in_a_terminal, timeout=60)
        assert (done.returncode, "Traceback" in done.stderr) == (130, False), done.stderr


def test_ctrl_c_stops_the_workers(run, tmp_path):
    save(tmp_path / "run", worker(0), worker(1))
    setup = (
        f"import sys; sys.path[:] = {sys.path}\n"
        "import workers, allotrace.multiprocess.process_summary as module\n"
        "module.summarize_trace = workers.press_ctrl_c"
    )
    options = {"preexec_fn": as_in_a_terminal, "start_new_session": True, "timeout": 60}
    done = run("check", "run", "-j", "2", setup=setup, **options)
    assert (done.returncode, done.stderr) == (130, "")
