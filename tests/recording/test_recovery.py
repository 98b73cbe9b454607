"""Turning a dead process's journal into its trace."""

import json
import shutil

import numpy as np
import pytest
from program import sizes

from allotrace.trace.journal import recovery
from allotrace.trace.journal.records import LAYOUTS, SlotType
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import PENDING

KILLED = "\nfor size in range(1, 101): cu.malloc(size)\nos.kill(os.getpid(), signal.SIGKILL)"


@pytest.fixture
def journal(program):
    program.run(KILLED)
    (name,) = program.files()
    return program.folder / name


@pytest.mark.parametrize(
    "command",
    [
        ["check", "trace.arrow"],
        ["summary", "."],
        ["replay", "trace.arrow", "--mr", "pool", "--backend", "model"],
        ["convert", "trace.arrow", "-o", "../converted.arrow"],
    ],
    ids=lambda command: command[0],
)
def test_a_command_recovers_the_journal(program, journal, allotrace, command):
    done = allotrace(*command)
    assert done.returncode == 0, done.stderr
    assert program.files() == ["trace.arrow"]
    assert sizes(program.trace()) == list(range(1, 101))


def test_the_report_says_that_the_trace_is_incomplete(journal, allotrace):
    assert "incomplete" in allotrace("check", "trace.arrow").stdout
    assert json.loads(allotrace("summary", "--json", "trace.arrow").stdout)["complete"] is False


def test_a_running_programs_journal_is_read_and_left_alone(program):
    process = program.start("\ncu.malloc(1); print(flush=True); signal.sigwait([signal.SIGUSR1])")
    process.stdout.readline()
    try:
        assert sizes(program.trace()) == [1]
        assert [name.rpartition(".")[2] for name in program.files()] == ["journal"]
    finally:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("there", ["older", "newer"])
def test_a_kill_at_each_step_of_recovery(program, python, there):
    """The recovering process dies just before its n-th change to the folder, for each n until it gets through."""
    other = "\ncu.malloc(999)"
    if there == "older":
        program.run(other)
    program.run(KILLED)
    if there == "newer":
        program.run(other, ALLOTRACE_OUT="new.arrow")
        (program.folder / "new.arrow").rename(program.folder / "trace.arrow")
    originals = [program.folder / name for name in program.files()]
    source = """if True:
        import os, sys
        from allotrace.trace.loading import trace_paths
        left = int(sys.argv[1])
        def step(event, arguments):
            global left
            if event in ("os.link", "os.rename", "os.remove") and (left := left - 1) < 0:
                os.kill(os.getpid(), 9)
        sys.addaudithook(step)
        trace_paths(sys.argv[1])
    """
    for steps in range(20):
        (folder := program.folder / str(steps)).mkdir()
        for path in originals:
            shutil.copy(path, folder)
        status = python(source, steps).returncode
        assert len(load_trace(folder / "trace.arrow")) == (100 if there == "older" else 1)
        assert sorted(path.name for path in folder.iterdir()) == ["trace.arrow", "trace.earlier-1.arrow"]
        assert len(load_trace(folder / "trace.earlier-1.arrow")) == (1 if there == "older" else 100)
        if status == 0:
            break
    assert 2 <= steps < 19


def test_a_half_written_trace_is_written_again(program, journal):
    journal.with_suffix(".partial").write_bytes(b"ARROW1" + bytes(100_000))
    assert len(program.trace()) == 100 and program.files() == ["trace.arrow"]


@pytest.mark.parametrize("copy_is_written", [True, False])
def test_a_kill_while_an_event_is_being_moved_leaves_it_once(program, journal, copy_is_written):
    records = np.memmap(journal, LAYOUTS[SlotType.EVENT])
    last = np.flatnonzero(records["type"] == SlotType.EVENT)[-1]
    if copy_is_written:
        records[last + 1] = records[last]
        records["time"][last + 1] += 5
    records["duration"][last], records["result"][last] = -records["time"][last] - 5, PENDING
    records.flush()
    trace = program.trace()
    assert sizes(trace) == list(range(1, 101))
    assert trace.events.result[-1] == (0 if copy_is_written else PENDING)


def test_a_file_system_without_hard_links_or_locks(program, journal, monkeypatch):
    def refuse(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(recovery.os, "link", refuse)
    monkeypatch.setattr("fcntl.flock", refuse)
    (program.folder / "trace.arrow").write_text("earlier")
    assert len(program.trace()) == 100 and program.files() == ["trace.arrow", "trace.earlier-1.arrow"]
