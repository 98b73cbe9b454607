"""Runs that are long enough for the recorder to start a compactor."""

import ctypes
import mmap
import os
import random
import sys
import sysconfig
import time
from contextlib import suppress

import psutil
import pytest
from journals import compacted_length, compactor_of, journal_in, steps_in, wait_until
from program import only

from allotrace.trace.arrow.trace_file import open_trace_file
from allotrace.trace.journal import compacted
from allotrace.trace.journal.follower import Follower
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.schema import Flag, Op

LONG = 80_000
"""Steps that make one whole batch settle."""


def compacting(process, folder, first=1):
    process.do(f"cu.steps({first}, {LONG})")
    journal = journal_in(folder)
    wait_until(lambda: compacted_length(journal))
    return journal


def test_a_short_run_has_no_compactor(program, obedient):
    obedient().do("cu.steps(1, 50_000)")
    assert not OpenJournal(journal := journal_in(program.folder)).header()["settled"] and not compactor_of(journal)


@pytest.mark.parametrize("setting", [{"ALLOTRACE_COMPACT": "0"}, {"ALLOTRACE_MAX_SIZE": "64MiB"}], ids=["off", "cap"])
def test_settings_that_leave_the_journal_as_it_is(program, obedient, setting):
    obedient(**setting).do(f"cu.steps(1, {LONG})")
    assert not OpenJournal(journal_in(program.folder)).header()["settled"]


def test_a_long_run_stays_small_and_the_program_notices_nothing(program, obedient):
    (process := obedient()).do("signal.signal(signal.SIGCHLD, lambda *_: os._exit(3))")
    process.do("ends = os.pipe(); os.set_inheritable(ends[1], True)")
    journal = compacting(process, program.folder)
    process.do("os.close(ends[1]); assert not os.read(ends[0], 1); signal.signal(signal.SIGCHLD, signal.SIG_DFL)")
    process.do("import psutil; assert not psutil.Process().children()")
    # Python warns of a fork beside any thread, and a real driver has threads too.
    process.do("import warnings; warnings.filterwarnings('ignore', '.*multi-threaded')")
    process.do("os.waitpid(os.fork() or os._exit(0), 0)")
    process.do(f"cu.steps({LONG}, {3 * LONG})")
    wait_until(lambda: journal.stat().st_blocks * 512 < 12 * 9 * LONG + (26 << 20))
    assert steps_in(program.trace()) == (1, 3 * LONG - 1) and journal.exists()
    assert process.communicate()[1] == "allotrace: wrote trace.arrow. Next: allotrace check trace.arrow\n"
    assert program.files() == ["trace.arrow"] and (program.folder / "trace.arrow").stat().st_size < 12 * 9 * LONG
    assert steps_in(trace := program.trace()) == (1, 3 * LONG - 1) and trace.meta.complete
    with open_trace_file(program.folder / "trace.arrow") as file:
        assert file.starts.tolist() == [*range(0, len(trace), 1 << 17), len(trace)]
    wait_until(lambda: not compactor_of(journal))


OPEN_CALLS = """
import queue
go, began, out = queue.Queue(), threading.Semaphore(0), cu.words(77 << 32)
def stay(*call, **options):
    with cu.during(*call, **options):
        began.release(), go.get()
def start(*call, **options):
    (thread := threading.Thread(target=stay, args=call, kwargs=options)).start()
    return began.acquire() and thread
"""


def test_calls_that_stay_open_past_their_compaction_are_completed(program, obedient):
    (process := obedient()).do(f"exec({OPEN_CALLS!r})")
    # One is in the first chunk, and two are where the batches come to lie.
    process.do("threads = [start('cuCtxSynchronize')]; cu.steps(1, 3000)")
    process.do(
        "threads += [start('cuMemAlloc_v2', cu.address_of(out), 5), start('cuStreamSynchronize', 0, result=700)]"
    )
    compacting(process, program.folder, first=3000)
    process.do("[go.put(1) for _ in threads], [thread.join() for thread in threads]")
    assert all((piece.events.result >= 0).all() for piece in Follower(journal_in(program.folder)).poll())
    process.communicate()
    events = (trace := program.trace()).events
    assert (events.result >= 0).all() and steps_in(trace) == (1, LONG - 1)
    waited, last_launch = only(trace, Op.DEVICE_SYNC), events.where(Op.LAUNCH)[-1]
    assert waited < 10 and events.time[waited] + events.duration[waited] > events.time[last_launch]
    assert only(trace, Op.STREAM_SYNC) > last_launch and events.result[only(trace, Op.STREAM_SYNC)] == 700
    assert events.address[events.where(Op.ALLOC)[LONG - 1 :]].tolist() == [77 << 32]
    assert events.has(Flag.IMPLICIT, events.where(Op.CALL)).tolist() == [True, True]


@pytest.mark.parametrize("seed", range(3))
def test_a_kill_at_a_random_moment_loses_no_call(program, obedient, tmp_path_factory, seed):
    """Seed 0 leaves the compactor to finish, as when the kernel kills a program for its memory."""
    (counter := tmp_path_factory.mktemp("counter") / "steps").write_bytes(bytes(8))
    (process := obedient()).do(f"import mmap; shared = mmap.mmap(os.open({str(counter)!r}, os.O_RDWR), 8)")
    process.do("begun = ctypes.byref(ctypes.c_uint64.from_buffer(shared))")
    compactor = compactor_of(compacting(process, program.folder))
    print(f"cu.steps({LONG}, {4 * LONG}, begun)", file=process.stdin, flush=True)
    with counter.open("r+b") as file:
        begun = ctypes.c_uint64.from_buffer(mmap.mmap(file.fileno(), 8))
    chance = random.Random(seed)
    goal = chance.randrange(LONG, 3 * LONG)
    wait_until(lambda: begun.value >= goal)
    process.kill()
    if seed:
        time.sleep(chance.random() * 0.3)
        with suppress(psutil.NoSuchProcess):
            compactor.kill()
    process.wait()
    first, last = steps_in(trace := program.trace())
    assert first == 1 and last - begun.value in (0, 1) and not trace.meta.complete
    assert program.files() == ["trace.arrow"]


def test_a_stopped_compactor_holds_nothing_up(program, obedient, monkeypatch):
    compactor = compactor_of(compacting(process := obedient(), program.folder))
    compactor.suspend()
    try:
        process.do(f"cu.steps({LONG}, {2 * LONG})")
        process.kill(), process.wait()
        monkeypatch.setattr(compacted, "PATIENCE_SECONDS", 0)
        assert steps_in(program.trace()) == (1, 2 * LONG - 1)
    finally:
        compactor.resume()
    compactor.wait(60)
    assert steps_in(program.trace()) == (1, 2 * LONG - 1) and program.files() == ["trace.arrow"]


def test_compaction_goes_on_after_the_folder_is_cleared(program, obedient):
    (folder := program.folder / "out").mkdir()
    journal = compacting(process := obedient(ALLOTRACE_OUT="out/trace.arrow"), folder)
    process.do(f"import shutil; shutil.rmtree('out'); cu.steps({LONG}, {2 * LONG})")
    process.do(f"os.mkdir('out'); import time; time.sleep(1.1); cu.steps({2 * LONG}, {2 * LONG + 5000})")
    length = compacted_length(journal)
    process.do(f"cu.steps({2 * LONG + 5000}, {3 * LONG})")
    wait_until(lambda: compacted_length(journal) > length)
    process.communicate()
    assert steps_in(program.trace("out/trace.arrow")) == (1, 3 * LONG - 1) and os.listdir(folder) == ["trace.arrow"]


def test_a_block_inside_a_long_run_has_its_own_events_and_the_streams(program, obedient):
    (process := obedient()).do("import allotrace; cu.stream()")
    journal = compacting(process, program.folder)
    length = compacted_length(journal)
    process.do(f"part = allotrace.record('part.arrow').start(); cu.steps({LONG}, {2 * LONG})")
    wait_until(lambda: compacted_length(journal) > length)
    process.do("part.stop()")
    assert steps_in(part := program.trace("part.arrow")) == (LONG, 2 * LONG - 1) and part.meta.complete
    assert part.events.has(Flag.NON_BLOCKING, part.events.where(Op.STREAM_CREATE)).sum() == 1


def test_a_long_blocks_journal_becomes_its_trace_while_a_call_is_still_open(program, obedient):
    (process := obedient(ALLOTRACE="0")).do("import allotrace; from allotrace.trace.journal import compacted")
    process.do("compacted.COPIED_BYTES = 0; cu.init(); block = allotrace.record().start()")
    inode = compacting(process, program.folder).stat().st_ino
    process.do("wait = cu.during('cuCtxSynchronize'); wait.__enter__(); block.stop(); wait.__exit__(None, None, None)")
    assert steps_in(program.trace()) == (1, LONG - 1) and (program.folder / "trace.arrow").stat().st_ino == inode


def test_a_program_with_no_python_of_ours_is_compacted(program, obedient):
    """With -S, Python does not start the recorder, so the driver loads it as it does for C++."""
    path = os.pathsep.join([program.env["PYTHONPATH"], sysconfig.get_path("purelib")])
    command = [sys.executable, "-m", "allotrace", "record", "--", sys.executable, "-S"]
    (process := obedient(*command, ALLOTRACE="0", PYTHONPATH=path)).do("assert 'allotrace' not in sys.modules")
    compacting(process, program.folder)
    assert "wrote trace.arrow." in process.communicate()[1]
    assert steps_in(trace := program.trace()) == (1, LONG - 1) and trace.meta.complete
