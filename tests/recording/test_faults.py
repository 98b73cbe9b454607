"""However the program ends, it behaves as it would unrecorded, no event is lost or doubled, and a loss is stated.

Each program gives its n-th allocation the size n, so a trace shows at a glance what is missing or there twice.
"""

import ctypes
import os
import random
import re
import signal
import subprocess
import time

import numpy as np
import pytest
from program import only, sizes

from allotrace.trace.schema import PENDING, Op

HUNDRED = "\nfor size in range(1, 101): cu.malloc(size)\n"


def test_sigkill_at_random_moments(program):
    moments = random.Random(0)
    for _ in range(4):
        process = program.start("""
            import mmap
            with open("count", "w+b") as file:
                file.truncate(32)
                returned = memoryview(mmap.mmap(file.fileno(), 32)).cast("q")
            def work(thread):
                for size in range(1, 1 << 40):
                    cu.call("cuMemFree_v2", cu.malloc(size * 4 + thread))
                    returned[thread] = size
            cu.stream()
            for thread in range(4):
                threading.Thread(target=work, args=[thread]).start()
            print(flush=True)
        """)
        process.stdout.readline()
        time.sleep(moments.uniform(0.01, 0.3))
        process.kill()
        process.communicate()
        trace = program.trace()
        assert (trace.meta.pid, trace.meta.complete) == (process.pid, False)
        for thread, returned in enumerate(np.fromfile(program.folder / "count", np.int64)):
            own = [size // 4 for size in sizes(trace) if size % 4 == thread]
            assert own in (list(range(1, returned + 1)), list(range(1, returned + 2)))


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os.kill(os.getpid(), signal.SIGKILL)", -9), ("ctypes.string_at(8)", -11), ("os._exit(7)", 7)],
)
def test_a_call_that_had_begun_survives(program, ending, status):
    done = program.run(HUNDRED + f"with cu.during('cuMemsetD8_v2', 0x7000, 0, 55): {ending}")
    assert done.returncode == status
    trace = program.trace()
    row = only(trace, Op.MEMSET)
    assert sizes(trace) == list(range(1, 101))
    assert (row, trace.events.result[row], trace.events.size[row]) == (len(trace) - 1, PENDING, 55)
    assert [frame.line for frame in trace.stack(row) if frame.file.endswith("app.py")] == [3]
    assert not trace.meta.complete
    assert program.files() == ["trace.arrow"]


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("1 / 0", 1)])
def test_the_exit_status_and_output_are_the_programs(program, ending, status):
    done = program.run(HUNDRED + f"print('result'); {ending}")
    assert (done.returncode, done.stdout) == (status, "result\n")
    assert program.files() == ["trace.arrow"]
    assert program.trace().meta.complete


def test_ctrl_c(program):
    process = program.start(HUNDRED + "print(flush=True); signal.pause()")
    process.stdout.readline()
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in errors and "wrote trace.arrow." in errors
    assert sizes(program.trace()) == list(range(1, 101))


def test_sixteen_threads(program):
    trace = program.record("""
        def work(thread):
            for size in range(1, 1001):
                cu.call("cuMemFree_v2", cu.malloc(size, at=0x6000_0000_0000 + (thread << 24)))
        cu.init()
        threads = [threading.Thread(target=work, args=[thread]) for thread in range(16)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
    """)
    events = trace.events
    assert len(set(events.address.tolist())) == 16
    for address in set(events.address.tolist()):
        own = events[events.address == address]
        assert own.op.tolist() == [Op.ALLOC, Op.FREE] * 1000
        assert own.size[::2].tolist() == list(range(1, 1001))
        assert (own.block[::2] == own.block[1::2]).all() and not own.result.any() and len(set(own.thread)) == 1


def test_fork_with_threads_running(program):
    trace = program.record("""
        stop, made = threading.Event(), [0] * 3
        def work(thread):
            while not stop.is_set():
                cu.malloc(1)
                made[thread] += 1
        cu.stream()
        threads = [threading.Thread(target=work, args=[thread]) for thread in range(3)]
        for thread in threads: thread.start()
        for turn in range(10):
            if not (child := os.fork()):
                cu.malloc(2)
                sys.exit(5) if turn % 2 else os._exit(5)
            assert os.waitpid(child, 0)[1] == 5 << 8
        stop.set()
        for thread in threads: thread.join()
        cu.malloc(sum(made) + 1000)
    """)
    *small, last = sizes(trace)
    assert small == [1] * (last - 1000)
    assert trace.meta.complete and program.files() == ["trace.arrow"]


def test_exit_while_other_threads_are_in_cuda(program):
    done = program.run("""
        inside = threading.Event()
        def wait():
            with cu.during("cuCtxSynchronize"):
                inside.set()
                threading.Event().wait()
        def work():
            while True: cu.call("cuMemFree_v2", cu.malloc(8))
        cu.init()
        for target in (work, work, wait): threading.Thread(target=target, daemon=True).start()
        inside.wait()
    """)
    assert (done.returncode, done.stderr) == (0, "allotrace: wrote trace.arrow. Next: allotrace check trace.arrow\n")
    assert program.files() == ["trace.arrow"]
    trace = program.trace()
    assert trace.meta.complete and trace.events.result[only(trace, Op.DEVICE_SYNC)] == PENDING


def assert_loss_is_stated(done, trace, cause):
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert len(re.findall(f"{cause}. The program goes on", done.stderr)) == 1
    kept = sizes(trace)
    assert len(kept) > 1000 and kept == list(range(1, len(kept) + 1))
    assert not trace.meta.complete
    assert trace.meta.notices == [
        f"the journal could not grow ({cause}), and {20_000 - len(kept):,} later events were lost."
    ]


def test_a_limit_on_file_size(program):
    done = program.run("""
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for size in range(1, 20_001): cu.malloc(size)
        print("done")
    """)
    assert_loss_is_stated(done, program.trace(), "File too large")


def test_a_full_disk(program):
    """The disk holds one chunk of the journal and no more, so not the trace either."""
    (program.folder / "disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if subprocess.run([*mount, "mount -t tmpfs none disk"], cwd=program.folder, capture_output=True).returncode:
        pytest.skip("this user may not mount a small disk")
    command = program.write("\nfor size in range(1, 20_001): cu.malloc(size)\nprint('done')")
    script = 'mount -t tmpfs -o size=768k none disk; ALLOTRACE_OUT=disk "$@"; cp disk/* .'
    done = program.execute(*mount, script, "sh", *command)
    assert "cannot write disk/trace.arrow: No space left on device. Its events are kept in disk/" in done.stderr
    assert_loss_is_stated(done, program.trace(), "No space left on device")


def obey_permissions():
    drop_capability, dac_override = 24, 1
    ctypes.CDLL(None).prctl(drop_capability, dac_override, 0, 0, 0)  # fails for all but root, who alone needs it


@pytest.mark.parametrize(("folder", "cause"), [("locked", "Permission denied"), ("absent", "No such file")])
def test_an_unwritable_folder(program, folder, cause):
    (program.folder / "locked").mkdir(0o555)
    program.env["ALLOTRACE_OUT"] = f"{folder}/trace.arrow"
    done = program.execute(*program.write(HUNDRED + "print('done')"), preexec_fn=obey_permissions)
    assert (done.returncode, done.stdout) == (0, "done\n")
    (line,) = done.stderr.splitlines()
    assert cause in line and line.endswith("The program goes on, unrecorded.")


def test_an_output_that_is_no_file_is_left_alone(program):
    os.mkfifo(program.folder / "pipe")
    done = program.run(HUNDRED, ALLOTRACE_OUT="pipe")
    assert done.returncode == 0 and "pipe is not a regular file" in done.stderr
    assert program.files() == ["pipe"] and (program.folder / "pipe").is_fifo()


def test_runs_that_end_together_in_one_folder(program):
    source = "\ncu.malloc(int(os.environ['SIZE'])); print(flush=True); signal.sigwait([signal.SIGUSR1])"
    program.prelude += "; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])"
    processes = []
    for size in "1234":
        processes.append(program.start(source, SIZE=size))
        processes[-1].stdout.readline()
    for process in processes:
        process.send_signal(signal.SIGUSR1)
    for process in processes:
        assert re.fullmatch(r"allotrace: wrote trace\S*\.arrow\. Next: .*\n", process.communicate()[1])
    assert sorted(sizes(program.trace(name)) for name in program.files()) == [[1], [2], [3], [4]]
    assert sizes(program.trace()) == [4]


def test_a_program_that_closes_every_descriptor(program):
    trace = program.record("""
        cu.malloc(1)
        os.closerange(3, 1024)
        files = [open(f"file{index}", "w") for index in range(120)]
        for size in range(2, 10_001): cu.malloc(size)
    """)
    assert sizes(trace) == list(range(1, 10_001)) and trace.meta.complete
    assert not any(path.stat().st_size for path in program.folder.glob("file*"))


def test_with_stderr_closed_nothing_goes_to_stdout(program):
    done = program.execute("sh", "-c", '"$@" 2>&-', "sh", *program.write(HUNDRED + "print('result')"))
    assert (done.returncode, done.stdout, program.files()) == (0, "result\n", ["trace.arrow"])


def test_a_program_that_changes_folder_and_ignores_children(program):
    trace = program.record("""
        os.mkdir("elsewhere"); os.chdir("elsewhere"); os.rmdir("../elsewhere")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        cu.malloc(1)
    """)
    assert sizes(trace) == [1] and trace.meta.complete


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer holds on to freed memory")
def test_the_recorders_memory_does_not_grow_with_events(program):
    """Handles and addresses are given out again, as CUDA does."""
    done = program.run("""
        import allotrace
        fill = cu.Kernel("fill", 8)
        def resident_after(steps):
            for _ in range(steps):
                with allotrace.mark("step"):
                    stream, event, block = cu.stream(handle=0x100), cu.event(0x200), cu.malloc(64, at=1 << 40)
                    fill(stream, block)
                    cu.call("cuMemFree_v2", block)
                    cu.call("cuEventDestroy_v2", event)
                    cu.call("cuStreamDestroy_v2", stream)
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        before = resident_after(2000)
        print(resident_after(25_000) - before)
    """)
    assert len(program.trace()) >= 27_000 * 9
    assert int(done.stdout) < 1 << 20  # the journal grew by 24 MB


def test_idle_threads_hold_little_of_the_journal_and_none_once_it_ends(program):
    """A mapping would keep all of a deleted journal on the disk."""
    source = """
        import allotrace
        from concurrent.futures import ThreadPoolExecutor
        def mapped():
            return sum(".journal" in line for line in open("/proc/self/maps"))
        cu.init()
        with ThreadPoolExecutor(1) as idle:
            with allotrace.record():
                idle.submit(cu.steps, 1, 3000).result()
                cu.steps(3000, 20_000)
                during = mapped()
                idle.submit(cu.steps, 20_000, 20_010).result()
            print(during, mapped())
    """
    during, after = map(int, program.run(source, ALLOTRACE="0").stdout.split())
    assert 0 < during < 10 and after == 0
    assert sizes(program.trace()) == list(range(1, 20_010))
