"""A capped journal keeps the latest events, and the state that they start from."""

import os
import random
import signal
import sys
import time
from unittest.mock import ANY

import numpy as np
import pytest
from program import sizes

from allotrace.analysis import Analysis
from allotrace.trace.journal.reader import Journal
from allotrace.trace.schema import NONE, Flag, Op, PointerFlag

CAP = {"ALLOTRACE_MAX_SIZE": "2MiB"}
CHURN = "for size in range(1000, 41_000): cu.call('cuMemFree_v2', cu.malloc(size, at=1 << 40))"

# Block n has n bytes and is freed when block n + 5000 is made, so the state is known at any event.
ROLLING = """
    address = lambda size: size << 32
    for size in range(1, {stop}):
        cu.malloc(size, at=address(size))
        if size > 5000:
            cu.call("cuMemFree_v2", address(size - 5000))
        if size == 25_000:
            print(flush=True)
"""


def older(trace, op):
    rows = trace.events.where(op)
    return rows[trace.events.has(Flag.IMPLICIT, rows)]


def alarms(trace):
    return [finding.kind for finding in Analysis(trace).findings if finding.severity != "note"]


def assert_rolls(trace, may_linger=False):
    made, frees = sizes(trace), trace.events.where(Op.FREE)
    freed = (trace.events.address[frees] >> np.uint64(32)).tolist()
    assert made[0] > 1 and freed == list(range(freed[0], freed[-1] + 1)) and 0 <= made[-1] - 5000 - freed[-1] <= 1
    assert [size for size in made if size >= freed[0] or not may_linger] == list(range(freed[0], made[-1] + 1))
    assert (trace.events.block[frees] != NONE).all()


def test_a_run_within_the_cap_is_whole(program):
    trace = program.record("\nfor size in range(1, 101): cu.malloc(size)", **CAP)
    assert sizes(trace) == list(range(1, 101)) and not len(older(trace, Op.ALLOC))
    assert trace.meta.from_start and not trace.meta.is_cut and trace.meta.command[-1] == "app.py"


def test_what_has_not_ended_outlives_the_cut(program):
    trace = program.record(
        f"""
        import allotrace
        kept, gone, stream = cu.malloc(111), cu.malloc(222), cu.stream()
        cu.call("cuStreamDestroy_v2", cu.stream()), cu.call("cuEventDestroy_v2", cu.event()), cu.event()
        cu.call("cuMemFree_v2", gone), cu.malloc(333, result=2)
        with allotrace.mark("set-up"): pass
        with allotrace.mark("training"):
            {CHURN}
        (journal,) = [name for name in os.listdir() if name.endswith(".journal")]
        assert os.stat(journal).st_blocks * 512 < 3 << 20 < 6 << 20 < os.stat(journal).st_size
        """,
        **CAP,
    )
    events, first = trace.events, older(trace, Op.ALLOC)[0]
    assert (events.size[first], trace.stack(first)[-1].line) == (111, 3)
    assert sizes(trace)[1:] == list(range(sizes(trace)[1], 41_000)) and 8192 < len(trace) < 2 * 8192 + 10
    assert len(older(trace, Op.EVENT_CREATE)) == 1
    assert events.has(Flag.NON_BLOCKING, older(trace, Op.STREAM_CREATE)).sum() == 1
    assert [trace.labels[label] for label in events.label[events.where(Op.MARK_BEGIN)]] == ["training"]
    assert trace.meta.complete and trace.meta.command[-1] == "app.py"
    assert [limit.split(" dropped")[0] for limit in Analysis(trace).limits] == ["The size cap of 2 MiB"]


@pytest.mark.usefixtures("finished_here")
def test_the_kept_state_takes_no_more_room_as_the_run_goes_on(program):
    report = "\n    print(*(os.stat(name).st_blocks * 512 for name in os.listdir() if name.endswith('.journal')))"
    done = program.run(ROLLING.format(stop=80_000) + report, **CAP)
    assert int(done.stdout) < 3 << 20
    assert_rolls(program.trace())


DISK = "max(os.stat(name).st_blocks * 512 for name in os.listdir() if name.endswith('.journal'))"
RESIDENT = "int(open('/proc/self/statm').read().split()[1]) * os.sysconf('SC_PAGESIZE')"
# What grows, and how many turns of it far exceed the cap.
GROWTH = {
    "marks": ("with allotrace.mark(f'step {turn} ' + 'of many ' * (turn % 30)): pass", 30_000),
    # Each code object stays alive, so that none has another's address.
    "stacks": (
        "codes.append(compile('cu.call(\"cuCtxSynchronize\")', f'made{turn}', 'exec')), exec(codes[-1])",
        30_000,
    ),
    "kernels": ("cu.Kernel(f'kernel{turn}' * 20, 8)(stream, block); cu.call('cuModuleUnload', 1)", 15_000),
    "notes": ("native.note('version.torch', '2'), native.notice('hello'), cu.call('cuCtxSynchronize')", 30_000),
    "pools": ("native.recorder().allotrace_pool(b'rmm', b'pool', turn), cu.call('cuCtxSynchronize')", 30_000),
}


@pytest.mark.parametrize("kind", GROWTH)
@pytest.mark.usefixtures("finished_here")
def test_the_cap_holds_whatever_grows(program, kind):
    step, turns = GROWTH[kind]
    source = f"""
        import allotrace
        from allotrace.hooks import native
        stream, block, most, codes = cu.stream(), cu.malloc(111), 0, []
        with allotrace.mark("a long name " * 20):
            for turn in range({turns}):
                {step}
                if turn % 1000 == 0: most = max(most, {DISK})
            cu.malloc(222)
        print(most)
    """
    assert int(program.run(source, **CAP).stdout) < 2 << 20
    trace = program.trace()
    events, rows = trace.events, np.flatnonzero(~trace.events.has(Flag.IMPLICIT))
    assert [(trace.name(row), trace.stack(row)[-1].line) for row in events.where(Op.ALLOC)] == [
        ("cuMemAlloc", 4),
        ("cuMemAlloc", 9),
    ]
    assert len(rows) > 1000 and all(trace.stack(row)[-1].file.endswith("app.py") for row in rows)
    assert events.label[events.where(Op.MARK_BEGIN)[0]] == events.label[-1] and trace.label(-1) == "a long name " * 20
    labels = [trace.label(row) for row in events.where(Op.MARK_END, Op.LAUNCH)[:-1]][::-1]
    expected = {"marks": lambda n: f"step {n} " + "of many " * (n % 30), "kernels": lambda n: f"kernel{n}" * 20}
    assert labels == [expected[kind](turns - 1 - back) for back in range(len(labels))]
    assert bool(labels) == (kind in expected)
    if kind == "stacks":
        files = [trace.stack(row)[-2].file for row in events.where(Op.DEVICE_SYNC)]
        assert files == [f"made{turn}" for turn in range(turns - len(files), turns)]


@pytest.mark.usefixtures("finished_here")
def test_what_was_learned_of_a_kernel_outlives_its_first_name(program):
    source = """
        import allotrace
        stream, block, reduce = cu.stream(), cu.malloc(111), cu.Kernel("reduce", 8, 128)
        reduce(stream, block, [block] * 16), reduce(stream, block, [7] + [block] * 15)
        for turn in range(20_000):
            with allotrace.mark(f"step {turn}"): pass
        reduce(stream, block, [block] * 16)
    """
    pointers = program.record(source, **CAP).pointers
    assert pointers[pointers["flags"] & PointerFlag.NOISY_SLOT != 0][["parameter", "offset"]].tolist() == [(1, 0)]


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer holds on to freed memory")
@pytest.mark.parametrize(("first", "cap"), [("cu.stream()", CAP), ("cu.stream()", {}), ("", {})], ids=str)
def test_the_recorders_memory_does_not_grow_with_names(program, first, cap):
    source = f"""
        import allotrace
        {first}
        def resident_after(turns):
            for turn in turns:
                with allotrace.mark(f"{{turn:01000}}"): pass
            return {RESIDENT}
        before = resident_after(range(12_000))
        print(resident_after(range(12_000, 24_000)) - before, flush=True)
        os._exit(0)
    """
    assert int(program.run(source, **cap).stdout) < 3 << 20  # the names take 12 MB


@pytest.mark.usefixtures("finished_here")
def test_a_bug_after_the_cut_is_found_and_dropped_work_is_not_missed(program):
    trace = program.record(
        f"""
        owner, user, host = cu.stream(), cu.stream(), ctypes.create_string_buffer(4096)
        block, other = cu.create("cuMemAllocAsync", 1 << 41, 4096, owner), cu.malloc(4096)
        cu.call("cuMemsetD8Async", block, 0, 4096, owner), cu.call("cuStreamSynchronize", owner)
        {CHURN}
        cu.call("cuMemcpyDtoHAsync_v2", cu.address_of(host), block, 4096, user)
        cu.call("cuMemsetD8Async", other, 0, 8192, user)
        """,
        **CAP,
    )
    assert alarms(trace) == ["out-of-bounds"]


@pytest.mark.usefixtures("finished_here")
def test_a_cut_inside_a_capture_moves_to_its_end(program):
    trace = program.record(
        f"""
        stream, block, graph = cu.stream(), cu.malloc(4096), cu.words(0x7000)
        cu.call("cuStreamBeginCapture_v2", stream, 0)
        {CHURN}
        cu.call("cuMemsetD8Async", block, 0, 100, stream), cu.malloc(77)
        cu.call("cuStreamEndCapture", stream, cu.address_of(graph))
        cu.call("cuMemsetD8Async", block, 0, 200, stream)
        """,
        **CAP,
    )
    assert trace.events.size[trace.events.where(Op.MEMSET, Op.CAPTURE_BEGIN, Op.CAPTURE_END)].tolist() == [200]
    assert trace.events.size[older(trace, Op.ALLOC)[[0, -1]]].tolist() == [4096, 77]


@pytest.mark.usefixtures("finished_here")
def test_a_call_that_stays_open_across_the_cut_harms_nothing(program):
    trace = program.record(
        """
        stream, inside, go = cu.stream(), threading.Event(), threading.Event()
        def wait():
            with cu.during("cuStreamSynchronize", stream):
                inside.set(), go.wait()
        thread = threading.Thread(target=wait)
        thread.start(), inside.wait()
        for size in range(1, 60_000): cu.malloc(size)
        go.set(), thread.join()
        """,
        **CAP,
    )
    rows = trace.events.where(Op.ALLOC)
    assert sizes(trace) == list(range(1, 60_000)) and not trace.events.result[rows].any()
    assert trace.events.duration[rows].max() < trace.events.time[-1] // 2


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_leaves_the_latest_events(program, seed):
    with program.start(ROLLING.format(stop=1 << 30), **CAP) as process:
        process.stdout.readline()
        time.sleep(random.Random(seed).uniform(0, 0.5))
        process.send_signal(signal.SIGKILL)
    trace = program.trace()
    assert_rolls(trace.take(np.flatnonzero(trace.events.result == 0)), may_linger=True)
    assert not trace.meta.complete


def test_nothing_is_dropped_from_under_a_reader(program):
    with program.start(ROLLING.format(stop=1 << 30), **CAP) as process:
        try:
            process.stdout.readline()
            (path,) = program.folder.glob("*.journal")
            journal, length = Journal(path), os.path.getsize(path)
            while os.path.getsize(path) < length + (3 << 20):
                assert process.poll() is None
                time.sleep(0.05)
            made = [size for piece in journal.pieces() for size in sizes(piece) if size]
        finally:
            process.kill()
    assert len(made) > 5000 and made == list(range(made[0], made[-1] + 1))


def test_record_takes_the_cap_and_every_report_states_it(program, allotrace):
    command = program.write(f"\n{CHURN}")
    program.env["ALLOTRACE"] = "0"
    assert program.execute(sys.executable, "-m", "allotrace", "record", "--max-size", "2MiB", *command).returncode == 0
    for command in ("check", "summary", "replay", "fit"):
        assert "size cap of 2 MiB dropped" in allotrace(command, program.folder / "trace.arrow").stdout, command


@pytest.mark.parametrize(("size", "cause"), [("lots", "'lots' is not a size"), ("1MiB", "must be 2MiB or more")])
def test_a_wrong_cap_is_named(program, size, cause):
    done = program.run("\nprint('ran')", ALLOTRACE_MAX_SIZE=size)
    assert (done.returncode, done.stdout) == (0, "ran\n") and cause in done.stderr
    program.env["ALLOTRACE"] = "0"
    done = program.execute(sys.executable, "-m", "allotrace", "record", "--max-size", size, "true")
    assert done.returncode == 2 and cause in done.stderr


def test_a_block_inside_a_capped_run_holds_its_own_calls(program):
    source = f"""
        import allotrace
        stream = cu.stream()
        {CHURN}
        with allotrace.record("part.arrow"):
            cu.Kernel("fill", 8)(stream, cu.malloc(7))
    """
    assert program.record(source, **CAP).meta.is_cut
    part = program.trace("part.arrow")
    assert (sizes(part), part.label(len(part) - 1), len(part.events.where(Op.STREAM_CREATE))) == ([7], "fill", 1)


@pytest.mark.usefixtures("finished_here")
def test_a_kept_event_keeps_its_side_records_until_it_ends(program):
    """The recorder gives an allocation the device's free memory, at most ten times a second."""
    source = f"""
    import time
    kept = cu.malloc(1)
    time.sleep(0.15)
    freed = cu.malloc(2)
    {CHURN}
    cu.call("cuMemFree_v2", freed)
    {CHURN}"""
    trace = program.record(source, **CAP)
    rows = trace.table("device_memory")["row"]
    assert trace.events.size[rows[trace.events.has(Flag.IMPLICIT, rows)]].tolist() in ([1], [1, ANY])
    assert 2 not in sizes(trace)
