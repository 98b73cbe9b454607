"""Recording part of a program: `allotrace.record()`, `allotrace.mark` and `pytest --allotrace`."""

import re
import sys

import pytest
from program import sizes

from allotrace.trace.schema import Op


@pytest.fixture(params=["0", "1"], ids=["alone", "under ALLOTRACE"])
def program(request, program):
    program.env["ALLOTRACE"] = request.param
    program.prelude += "; import allotrace; cu.init()"
    return program


def run(program, source):
    done = program.run(source)
    assert done.returncode == 0, done.stderr
    return done


def test_repeated_and_nested_blocks_hold_their_own_calls(program):
    run(
        program,
        """
        stream = cu.stream()
        cu.malloc(1)
        with allotrace.record("first.arrow"):
            cu.malloc(2)
        cu.malloc(3)
        with allotrace.record("outer.arrow"):
            cu.malloc(4)
            with allotrace.record("inner.arrow"):
                cu.Kernel("fill", 8)(stream, cu.malloc(5))
            cu.malloc(6)
        assert cu.library().fake_has_subscriber() == int(os.environ["ALLOTRACE"])
    """,
    )
    whole = {"trace.arrow": [1, 2, 3, 4, 5, 6]} if program.env["ALLOTRACE"] == "1" else {}
    found = {name: sizes(program.trace(name)) for name in program.files()}
    assert found == {"first.arrow": [2], "outer.arrow": [4, 5, 6], "inner.arrow": [5], **whole}
    inner = program.trace("inner.arrow")
    assert (inner.meta.complete, inner.meta.ordered, inner.meta.from_start) == (True, True, False)
    assert inner.label(len(inner) - 1) == "fill" and len(inner.pointers) == 1
    assert inner.events.block[inner.events.where(Op.ALLOC)].tolist() == [0]


def test_a_nested_block_reads_little_of_a_long_outer_recording(program):
    done = run(
        program,
        """
        kernel, read, pread = cu.Kernel("fill", 8), [], os.pread
        os.pread = lambda *arguments: read.append(len(data := pread(*arguments))) or data
        def work(stream, size): kernel(stream, cu.malloc(size))
        with allotrace.record("outer.arrow"):
            stream = cu.stream()
            for index in range(3):
                for _ in range(15_000):
                    work(stream, 64)
                read.clear()
                with allotrace.record(f"{index}.arrow"):
                    work(stream, index + 1)
                print(sum(read))
    """,
    )
    first, *later = map(int, done.stdout.split())
    assert max(later) < 1.5 * first
    for index in range(3):
        trace = program.trace(f"{index}.arrow")
        launch = len(trace) - 1
        assert (sizes(trace), trace.label(launch), trace.meta.complete) == ([index + 1], "fill", True)
        assert trace.events.stream[trace.events.where(Op.STREAM_CREATE)].tolist() == [trace.events.stream[launch]]
        assert "work" in [frame.function for frame in trace.stack(launch)]
        assert (trace.meta.ordered, trace.meta.devices[0].name) == (True, "Fake card")


def test_a_block_that_raises_or_does_nothing_still_writes_its_trace(program):
    run(
        program,
        """
        import contextlib
        with allotrace.record("part.arrow"):
            pass
        with contextlib.suppress(ZeroDivisionError), allotrace.record("part.arrow"):
            cu.malloc(1) / 0
    """,
    )
    assert (sizes(program.trace("part.earlier-1.arrow")), sizes(program.trace("part.arrow"))) == ([], [1])


def test_a_block_ends_while_another_thread_is_in_cuda(program):
    run(
        program,
        """
        inside, over = threading.Event(), threading.Event()
        def wait():
            with cu.during("cuCtxSynchronize"):
                inside.set()
                over.wait()
        with allotrace.record("part.arrow"):
            cu.malloc(1)
            threading.Thread(target=wait).start()
            inside.wait()
        written = os.path.exists("part.arrow")
        over.set()
        assert written
    """,
    )
    assert sizes(program.trace("part.arrow")) == [1]


def test_a_path_that_cannot_be_written_is_refused_at_the_start(program):
    done = program.run("\nwith allotrace.record('absent/t.arrow'): print('ran')")
    assert done.stdout == "" and "UserError: cannot " in done.stderr


def test_a_block_whose_journal_fails_says_so_in_its_trace(program):
    done = run(
        program,
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with allotrace.record("part.arrow"):
            for size in range(1, 10_001): cu.malloc(size)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        with allotrace.record("none.arrow"):
            cu.malloc(1)
    """,
    )
    part, none = program.trace("part.arrow"), program.trace("none.arrow")
    assert "File too large" in done.stderr
    assert len(part) > 1000 and not part.meta.complete
    assert len(none) == 0 and not none.meta.complete


def test_marks_nest_and_decorate(program):
    run(
        program,
        """
        @allotrace.mark("größe")
        def step(): return cu.malloc(1)
        with allotrace.record("part.arrow"), allotrace.mark("epoch"):
            assert step() and step()
        with allotrace.mark("afterwards"): pass
    """,
    )
    trace = program.trace("part.arrow")
    marks = trace.events.where(Op.MARK_BEGIN, Op.MARK_END)
    assert [trace.label(row) for row in marks] == ["epoch", *["größe"] * 4, "epoch"]
    assert (trace.events.value[marks] - trace.events.value[marks[0]]).tolist() == [0, 1, 1, 2, 2, 0]


def test_pytest_fails_the_test_with_the_finding(program):
    program.write("""
        import pytest
        def overrun(): cu.call("cuMemsetD8_v2", cu.malloc(64), 0, 128)
        def test_clean(): cu.call("cuMemsetD8_v2", cu.malloc(64), 0, 64)
        def test_overrun(): overrun()
        def test_no_cuda(): pass
        @pytest.mark.no_allotrace
        def test_left_out(): overrun()
        @pytest.mark.xfail(strict=True)
        def test_known(): overrun()
        @pytest.mark.skip
        def test_skipped(): pass
    """)
    program.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = (
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "allotrace.pytest_plugin",
        "-p",
        "no:cacheprovider",
        "app.py",
    )
    done = program.execute(*command, "--allotrace", "--allotrace-dir", "kept")
    assert "1 failed, 3 passed, 1 skipped, 1 xfailed" in done.stdout, done.stdout
    assert "FAILED app.py::test_overrun" in done.stdout and "out-of-bounds" in done.stdout
    assert sizes(program.trace(re.search(r"The trace is (\S+test_overrun\S+)", done.stdout)[1])) == [64]
