"""What ALLOTRACE does to a Python program and to its other processes."""

import os
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

import pytest
from program import sizes

import allotrace
from allotrace.hooks import adaptors, startup
from allotrace.hooks.adaptors.registry import ADAPTORS, adaptor_for
from allotrace.native import library_path
from allotrace.recording import session
from allotrace.trace.loading import trace_paths
from allotrace.trace.schema import Op

POOL_BLOCK = """
    from allotrace.hooks.native import recorder
    cu.malloc(1 << 20)
    recorder().allotrace_pool_alloc(recorder().allotrace_pool(b"rmm", b"pool", 0), 0x6000_0000_0000, 256, -1, 0)
"""


@pytest.mark.parametrize("value", [None, "", "0"])
def test_switched_off_nothing_of_ours_is_loaded(program, value):
    del program.env["ALLOTRACE"]
    source = """
        cu.malloc(1)
        print([name for name in sys.modules if name.startswith("allotrace")])
        print("liballotrace" in open("/proc/self/maps").read())
    """
    done = program.run(source, **({} if value is None else {"ALLOTRACE": value}))
    assert (done.stdout, done.stderr, program.files()) == ("[]\nFalse\n", "", [])


def test_the_modules_that_recording_imports_into_the_program(program):
    """Without `site`, so that no other package's .pth file hides an import by making it first."""
    source = f"""
        import os, sys
        sys.path.insert(0, {str(Path(allotrace.__file__).parent.parent)!r})
        before = set(sys.modules)
        exec({Path(startup.__file__).with_name("allotrace.pth").read_text()!r})
        assert sys.modules["allotrace.hooks.native"].recorder().allotrace_is_on()
        print(*{{name.partition(".")[0] for name in sys.modules.keys() - before if name[0] != "_"}})
    """
    program.env["_ALLOTRACE_LIBRARIES"] = os.path.dirname(library_path("recorder"))
    done = program.execute(sys.executable, "-S", "-c", textwrap.dedent(source))
    allowed = "atexit collections contextlib ctypes functools importlib itertools keyword operator reprlib struct types"
    allowed += " sysconfig threading" * (sys.version_info >= (3, 14))  # ctypes imports these
    assert {"allotrace"} <= set(done.stdout.split()) <= {"allotrace", "warnings", *allowed.split()}, done.stderr


def test_a_block_imports_no_reader_of_debug_information(program):
    source = """
        import allotrace
        cu.init()
        with allotrace.record(): cu.malloc(1)
        print({"symbolic", "cffi", "rich", "typer"} & sys.modules.keys())
    """
    assert program.run(source, ALLOTRACE="0").stdout == "set()\n"


def test_every_adaptor_is_listed_and_can_be_attached():
    modules = {module.name for module in pkgutil.iter_modules(adaptors.__path__)}
    assert modules - {"registry", "compatibility"} == set(ADAPTORS.values())
    assert all(callable(adaptor_for(library).attach) for library in ADAPTORS)


def test_the_recorders_own_frames_are_left_out(program):
    trace = program.record("""
        import allotrace
        cu.malloc(1)
        with allotrace.mark("step"), allotrace.record("part.arrow"): pass
    """)
    ours = [os.path.dirname(module.__file__) for module in (startup, session)]
    marks = trace.events.where(Op.MARK_BEGIN)
    files = {frame.file for row in marks for frame in trace.stack(row)}
    assert len(marks) == 2 and str(program.folder / "app.py") in files
    assert not [file for file in files if os.path.dirname(file) in ours]


def test_a_program_that_never_touches_cuda_leaves_no_file(program):
    done = program.run("\nimport allotrace\nwith allotrace.mark('idle'): print('hello')")
    assert (done.returncode, done.stdout, done.stderr, program.files()) == (0, "hello\n", "", [])


def test_one_line_names_the_trace_and_the_next_command(program):
    done = program.run("\ncu.malloc(1)", ALLOTRACE_OUT="my run.arrow")
    assert done.stderr == "allotrace: wrote 'my run.arrow'. Next: allotrace check 'my run.arrow'\n"


@pytest.mark.parametrize("name", ["out/trace.arrow", "-v.arrow", "a\x1b[2J\n'\\\u202e\udcff.arrow"], ids=ascii)
def test_the_next_command_works_in_the_users_shell_after_a_change_of_folder(program, name):
    (program.folder / "out").mkdir()
    done = program.run("\ncu.malloc(1); os.chdir('out')", ALLOTRACE_OUT=name)
    word = done.stderr.partition("Next: allotrace check ")[2]
    assert done.stderr.removesuffix("\n").isprintable()
    assert program.execute("bash", "-c", f"cat {word.strip()} | wc -c").stdout == (
        f"{(program.folder / name).stat().st_size}\n"
    )


@pytest.mark.parametrize(
    ("source", "target", "said"),
    [
        ("", "absent\x1b\n\x9b\u202e/trace.arrow", "cannot write"),
        ("", "pipe\x1b\n", "not a regular file"),
        (
            "import allotrace\nwith allotrace.record('a\\x1b'): os.mkdir(f'a\\x1b.{os.getpid()}.partial')",
            "t",
            "not written",
        ),
    ],
    ids=["journal", "start", "block"],
)
def test_a_failure_spells_out_the_control_characters_in_its_path(program, source, target, said):
    os.mkfifo(program.folder / "pipe\x1b\n")
    lines = program.run(f"\ncu.malloc(1)\n{source}", ALLOTRACE_OUT=target).stderr.split("\n")[:-1]
    assert said in lines[0] and "\\x1b" in lines[0]
    assert all(line.startswith("allotrace: ") and line.isprintable() for line in lines)


def test_an_earlier_trace_is_renamed(program):
    (program.folder / "trace.arrow").write_text("not ours")
    for size in (1, 2):
        program.record(f"\ncu.malloc({size})")
    assert program.files() == ["trace.arrow", "trace.earlier-1.arrow", "trace.earlier-2.arrow"]
    assert (program.folder / "trace.earlier-1.arrow").read_text() == "not ours"
    assert (sizes(program.trace("trace.earlier-2.arrow")), sizes(program.trace())) == ([1], [2])


@pytest.mark.parametrize("how", ["subprocess", "fork", "spawn", "forkserver"])
def test_other_processes_write_traces_of_their_own(program, how):
    done = program.run(f"""
        import multiprocessing, subprocess
        if __name__ == "__main__":
            if "{how}" == "subprocess":
                child = subprocess.Popen([sys.executable, "-c", "import fake_cuda; fake_cuda.malloc(2)"], cwd="/")
                child.wait()
            else:
                child = multiprocessing.get_context("{how}").Process(target=cu.malloc, args=[2])
                child.start()
                child.join()
            cu.malloc(1)
            print(child.pid, end="")
    """)
    assert done.stderr == "allotrace: wrote 2 traces, trace*.arrow. Next: allotrace check .\n"
    assert program.files() == [f"trace.{done.stdout}.arrow", "trace.arrow"]
    child, main = map(program.trace, program.files())
    assert (sizes(main), sizes(child), child.meta.complete, child.meta.run) == ([1], [2], True, main.meta.run)
    assert len(trace_paths(program.folder)) == 2


def test_a_parent_without_cuda_finishes_the_trace_of_its_killed_child(program):
    done = program.run("""
        if not os.fork():
            cu.malloc(2)
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
    """)
    (name,) = program.files()
    assert re.fullmatch(r"trace\.\d+\.arrow", name) and f"wrote {name} (incomplete)." in done.stderr


def test_pools_alone_leave_cupti_free(program):
    done = program.run(POOL_BLOCK + "    print(cu.library().fake_has_subscriber())", ALLOTRACE="pools")
    trace = program.trace()
    assert (done.stdout, sizes(trace), trace.meta.ordered, trace.meta.notices) == ("0\n", [256], False, [])


def test_another_subscriber_is_named_once_and_keeps_its_place(program):
    done = program.run("\n    cu.library().fake_other_profiler()" + POOL_BLOCK)
    trace = program.trace()
    assert (done.returncode, done.stderr.count("another profiler is attached")) == (0, 1)
    assert (sizes(trace), trace.meta.ordered) == ([256], False)
    assert "another profiler is attached" in trace.meta.notices[0]


def test_a_missing_cupti_is_named_once(program):
    source = """
    import allotrace.hooks.native
    allotrace.hooks.native.cupti_paths = lambda: ""
    recording = allotrace.record().start()"""
    (program.folder / "libcupti.so.13").touch()  # hides any that the system has
    done = program.run(source + POOL_BLOCK + "    recording.stop()", ALLOTRACE="0", LD_LIBRARY_PATH=".")
    assert (done.returncode, done.stderr.count("cannot load libcupti.so.13")) == (0, 1)
    assert sizes(program.trace()) == [256]


def test_a_bad_value_is_named_and_the_program_goes_on(program):
    done = program.run("\ncu.malloc(1); print('done')", ALLOTRACE="loud")
    assert (done.returncode, done.stdout, program.files()) == (0, "done\n", [])
    assert re.fullmatch(r"allotrace: cannot start: ALLOTRACE is 'loud', and must be .*unrecorded\.\n", done.stderr)
