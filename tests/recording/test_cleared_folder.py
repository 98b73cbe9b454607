"""A program that removes or renames its output folder still gets its trace, at the path that was asked for."""

import os
import sys

import pytest
from program import sizes

RECORD = (sys.executable, "-m", "allotrace", "record", "-o", "out/trace.arrow", "--")
CLEAR = "shutil.rmtree('out'); os.mkdir('out')"
REMOVE = "shutil.rmtree('out')"
RENAME = "os.rename('out', 'old')"
KILL = "os.kill(os.getpid(), 9)"
WROTE = "allotrace: wrote out/trace.arrow. Next: allotrace check out/trace.arrow\n"


@pytest.fixture
def program(program):
    (program.folder / "out").mkdir()
    program.prelude += "; import shutil, subprocess, time"
    program.env["ALLOTRACE_OUT"] = "out/trace.arrow"
    return program


def files(program):
    return sorted(str(path.relative_to(program.folder)) for path in program.folder.glob("o*/*"))


@pytest.mark.parametrize(
    "source",
    [
        f"cu.malloc(1); {CLEAR}; cu.malloc(2)",
        f"cu.malloc(1); {REMOVE}; cu.malloc(2)",
        f"cu.malloc(1); cu.malloc(2); {RENAME}",
        f"{REMOVE}; cu.malloc(1); cu.malloc(2); os.mkdir('out')",
    ],
)
def test_under_allotrace(program, source):
    done = program.run(f"\n{source}")
    assert (done.returncode, done.stderr, files(program)) == (0, WROTE, ["out/trace.arrow"])
    trace = program.trace("out/trace.arrow")
    assert (sizes(trace), trace.meta.complete) == ([1, 2], True)


@pytest.mark.parametrize(
    "change", [CLEAR, f"{RENAME}; os.mkdir('out')", "os.remove('out/' + os.listdir('out')[0]); time.sleep(1.1)"]
)
def test_a_later_kill_loses_nothing(program, change):
    source = f"""
        cu.malloc(1)
        with cu.during("cuCtxSynchronize"):
            {change}
            cu.malloc(2)
        cu.malloc(3); {KILL}
    """
    assert program.run(source).returncode == -9
    trace = program.trace("out/trace.arrow")
    assert (sizes(trace), trace.events.result.any(), files(program)) == ([1, 2, 3], False, ["out/trace.arrow"])


def test_nothing_is_put_in_a_folder_that_is_being_removed(program):
    source = """
        cu.malloc(1); os.mkdir("out/checkpoints")
        os.remove(*[f"out/{name}" for name in os.listdir("out") if name.endswith(".journal")])
        os.utime("out", (0, 0)); cu.malloc(2)
        os.rmdir("out/checkpoints"); cu.malloc(3)
        os.rmdir("out"); cu.malloc(4)
        os.mkdir("out")
    """
    assert program.run(source).stderr == WROTE
    assert sizes(program.trace("out/trace.arrow")) == [1, 2, 3, 4]


def test_a_capped_journal_keeps_its_holes(program):
    source = f"""
        for size in range(1, 30_001):
            cu.call("cuMemFree_v2", cu.malloc(size, at=1 << 40))
            if size == 20_000: {CLEAR}
        print(os.stat("out/" + os.listdir("out")[0]).st_blocks * 512)
    """
    assert int(program.run(source, ALLOTRACE_MAX_SIZE="2MiB").stdout) <= 2 << 20
    made = sizes(program.trace("out/trace.arrow"))
    assert len(made) > 4000 and made == list(range(made[0], 30_001))


@pytest.mark.parametrize(("mode", "inside"), [("0", REMOVE), ("1", f"{REMOVE}; cu.malloc(2)")], ids=["alone", "nested"])
def test_a_block(program, mode, inside):
    source = f"""
        import allotrace
        cu.init()
        with allotrace.record("out/part.arrow"):
            cu.malloc(1); {inside}
    """
    assert program.run(source, ALLOTRACE=mode).stderr == (WROTE if mode == "1" else "")
    assert sizes(program.trace("out/part.arrow")) == ([1, 2] if mode == "1" else [1])


def test_children_from_before_and_after(program):
    source = f"""
        child = [sys.executable, "-uc", "import fake_cuda as cu, sys; print(cu.malloc(int(sys.argv[1]))); input()"]
        pipes = {{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}}
        before = subprocess.Popen([*child, "1"], **pipes); before.stdout.readline()
        {REMOVE}
        after = subprocess.Popen([*child, "2"], **pipes); after.stdout.readline()
        before.communicate(b"\\n"), after.communicate(b"\\n")
    """
    assert "wrote 2 traces" in program.run(source).stderr
    assert sorted(sizes(program.trace(name)) for name in files(program)) == [[1], [2]]


@pytest.mark.parametrize("change", [REMOVE, RENAME])
def test_the_launcher_saves_the_journal_of_a_program_that_is_killed_at_once(program, change):
    del program.env["ALLOTRACE"]
    done = program.execute(*RECORD, *program.write(f"\ncu.malloc(1); {change}; {KILL}"))
    assert (done.returncode, done.stderr) == (137, WROTE.replace("arrow.", "arrow (incomplete)."))
    assert (sizes(program.trace("out/trace.arrow")), files(program)) == ([1], ["out/trace.arrow"])


def test_the_launcher_does_not_blame_the_program_for_a_journal_that_is_lost(program):
    del program.env["ALLOTRACE"]
    done = program.execute(*RECORD, *program.write(f"\ncu.malloc(1); {REMOVE}; open('out', 'w')"))
    assert "cannot be put back: Not a directory" in done.stderr and "used CUDA, but" in done.stderr
    assert "no CUDA call" not in done.stderr and os.path.isfile(program.folder / "out")
