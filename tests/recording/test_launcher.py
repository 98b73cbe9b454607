"""`allotrace record`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
from program import sizes

from allotrace.trace.schema import Op

RECORD = (sys.executable, "-m", "allotrace", "record")
CLIENT = Path(__file__).with_name("client.cpp")


@pytest.fixture
def program(program):
    del program.env["ALLOTRACE"]
    return program


def build_client(fake_driver, binary, *more_flags):
    flags = [
        "-std=c++17",
        "-g",
        "-pthread",
        *more_flags,
        f"-I{fake_cuda.headers()}",
        f"-Wl,-rpath,{fake_driver.parent}",
    ]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, CLIENT, fake_driver, "-o", binary], check=True)
    return binary


@pytest.fixture(scope="module")
def client(fake_driver, tmp_path_factory):
    return build_client(fake_driver, tmp_path_factory.mktemp("client") / "client")


def test_inlined_frames_of_an_optimised_program_need_no_other_tool(program, fake_driver, tmp_path_factory):
    flags = ["-O2", "-no-pie", "-gz", "-fno-optimize-sibling-calls"]
    binary = build_client(fake_driver, tmp_path_factory.mktemp("client") / "client", *flags)
    program.env["PATH"] = "/nonexistent"
    program.execute(*RECORD, "--", binary, "1", "1")
    trace = program.trace()
    ours = [frame for frame in trace.stack(trace.events.where(Op.ALLOC)[0]) if frame.file == str(CLIENT)]
    assert [frame.function.partition("(")[0] for frame in ours] == ["allocate_and_free", "odd", "work"]
    assert "// the caller" in CLIENT.read_text().splitlines()[ours[-1].line - 1]


def test_lines_that_cannot_be_read_are_said_to_be_missing(program, client):
    (program.folder / "symbolic.py").write_text("raise ImportError('it is broken')")
    program.env["PYTHONPATH"] = str(program.folder)
    program.execute(*RECORD, "--", client, "1", "1")
    trace = program.trace()
    assert f"the frames in {client} have no source lines: it is broken" in trace.meta.notices
    assert (str(client), 0, "work(unsigned long, int)", str(client)) in trace.stack(trace.events.where(Op.ALLOC)[0])


def test_a_cpp_program_has_its_files_and_lines(program, client):
    done = program.execute(*RECORD, "-o", "out.arrow", "--", client, "1", "3")
    assert (done.returncode, done.stderr) == (0, "allotrace: wrote out.arrow. Next: allotrace check out.arrow\n")
    trace = program.trace("out.arrow")
    assert sizes(trace) == [1, 2, 3] and trace.meta.complete
    line = next(number for number, text in enumerate(CLIENT.read_text().splitlines(), 1) if "// the caller" in text)
    for row in trace.events.where(Op.ALLOC, Op.FREE):
        assert (str(CLIENT), line, "work(unsigned long, int)", str(client)) in trace.stack(row)


def test_two_callers_at_one_depth_keep_their_own_stacks(program, client):
    program.execute(*RECORD, "--", client, "1", "6")
    trace = program.trace()
    callers = [{frame.function.partition("(")[0] for frame in trace.stack(row)} for row in trace.events.where(Op.ALLOC)]
    assert [names & {"odd", "even"} for names in callers] == [{"odd"}, {"even"}] * 3


def test_sixteen_threads_with_no_gil(program, client):
    assert program.execute(*RECORD, "--", client, "16", "5000").returncode == 0
    events = program.trace().events
    by_thread = events[np.argsort(events.address, kind="stable")]
    assert by_thread.op.tolist() == [Op.ALLOC, Op.FREE] * 16 * 5000
    assert by_thread.size[::2].tolist() == list(range(1, 5001)) * 16
    assert not events.result.any()


@pytest.mark.parametrize(
    ("ending", "status", "complete"), [("sys.exit(3)", 3, True), ("os.kill(os.getpid(), 9)", 137, False)]
)
def test_the_status_is_the_programs_and_the_trace_is_written(program, ending, status, complete):
    done = program.execute(*RECORD, "--", *program.write(f"\ncu.malloc(1); print('result', flush=True); {ending}"))
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (status, "result\n", 1)
    assert program.files() == ["trace.arrow"]
    assert program.trace().meta.complete == complete


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_reaches_the_program(program, send, number):
    command = [*RECORD, "--", *program.write("\nimport time; cu.malloc(1); print(flush=True); time.sleep(60)")]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, cwd=program.folder, env=program.env, start_new_session=True, **options)
    process.stdout.readline()
    send(process.pid, number)
    process.communicate()
    assert (process.returncode, program.files()) == (128 + number, ["trace.arrow"])


def test_the_only_cuda_process_of_a_script_writes_the_named_trace(program, client):
    """Whatever an earlier run has left in the folder."""
    program.run("\ncu.malloc(9); os._exit(0)", ALLOTRACE="1")
    assert program.execute(*RECORD, "--", "sh", "-c", f"{client} 1 2; true").returncode == 0
    assert program.files() == ["trace.arrow", "trace.earlier-1.arrow"]
    assert [sizes(program.trace(name)) for name in program.files()] == [[1, 2], [9]]


def test_a_cpp_program_whose_folder_is_cleared_again_and_again(program, client):
    """Its threads complete their calls while the journal is being copied back."""
    (program.folder / "out").mkdir()
    script = f"rmdir out; {client} 4 20000 & while kill -0 $! 2>&-; do rm -rf out; mkdir -p out; sleep 0.02; done"
    done = program.execute(*RECORD, "-o", "out/trace.arrow", "--", "bash", "-c", script)
    assert "wrote out/trace.arrow" in done.stderr
    trace = program.trace("out/trace.arrow")
    assert sorted(sizes(trace)) == sorted([*range(1, 20_001)] * 4) and not trace.events.result.any()


def test_a_program_without_cuda(program):
    done = program.execute(*RECORD, "--", "sh", "-c", "exit 4")
    assert (done.returncode, program.files()) == (4, []) and "no trace was written" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "./absent"], "cannot run ./absent: No such file"),
        (["-o", "absent/t.arrow", "--", "true"], "does not exist or is not writable"),
        (["-o", "pipe", "--", "true"], "not a regular file"),
    ],
)
def test_wrong_usage(program, arguments, cause):
    os.mkfifo(program.folder / "pipe")
    done = program.execute(*RECORD, *arguments)
    assert done.returncode == 2 and cause in done.stderr and len(done.stderr.splitlines()) == 1


def test_the_demo_tells_the_whole_story(allotrace):
    done = allotrace("demo", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr) == (0, "")
    for part in ("There is no GPU", "$ allotrace summary", "-race", "$ allotrace replay", "pipeline.py:"):
        assert part in done.stdout
