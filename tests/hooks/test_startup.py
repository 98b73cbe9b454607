"""What ALLOTRACE does to a Python program and to its other processes."""

import re

import pytest
from program import sizes

from allotrace.trace.loading import trace_paths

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


def test_recording_imports_no_library_into_the_program(program):
    done = program.run("\ncu.malloc(1); print({'numpy', 'pyarrow', 'rich', 'typer'} & sys.modules.keys())")
    assert done.stdout == "set()\n"


def test_a_program_that_never_touches_cuda_leaves_no_file(program):
    done = program.run("\nimport allotrace\nwith allotrace.mark('idle'): print('hello')")
    assert (done.returncode, done.stdout, done.stderr, program.files()) == (0, "hello\n", "", [])


def test_one_line_names_the_trace_and_the_next_command(program):
    done = program.run("\ncu.malloc(1)", ALLOTRACE_OUT="my run.arrow")
    assert done.stderr == "allotrace: wrote 'my run.arrow'. Next: allotrace check 'my run.arrow'\n"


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
