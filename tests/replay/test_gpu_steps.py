"""The GPU backend's own logic, against a device that only checks what it is given."""

import ctypes
import itertools
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import PlainRmm, pipeline, safe_until_pooled
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.errors import UserError
from allotrace.replay import gpu, parse_spec, replay
from allotrace.replay.gpu import kernels, supervisor, worker
from allotrace.replay.gpu.race_probe import Race
from allotrace.replay.gpu.steps import Action
from allotrace.replay.models.backend import simulate
from allotrace.replay.plan import Plan
from allotrace.replay.replayer import Replayer
from allotrace.replay.requests import Kind
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.units import GIB, KIB, MIB

CARD = gpu.Card("Test card", 8 * GIB, 8 * GIB)


class StrictDevice:
    """Both a device and an allocator. It fails on a dead handle, and on any byte outside a live block."""

    def __init__(self, has_c_functions):
        self.blocks, self.handles, self.log, self.errors = {}, {0}, [], []
        self.c_functions = None
        if has_c_functions:
            self.c_functions = (
                self._callback("LLiL", lambda size, _, stream: self.allocate(size, stream)),
                self._callback("iLLiL", lambda address, size, _, stream: self.deallocate(address, size, stream)),
            )
        self._numbers, self._idle, self._buffers = itertools.count(1), {}, []

    def _callback(self, signature, function):
        """An exception cannot pass through the native loop, so it is kept for later."""

        def call(*arguments):
            try:
                return function(*arguments) or 0
            except MemoryError:
                return 0
            except Exception as error:
                self.errors.append(error)
                return 0

        types = {"L": ctypes.c_uint64, "i": ctypes.c_int, "P": ctypes.POINTER(ctypes.c_uint64)}
        return ctypes.CFUNCTYPE(*map(types.get, signature))(call)

    def c_function(self, name):
        def launch(*given):
            words = [ctypes.c_uint64.from_address(address).value for address in given[9][: kernels.TOUCHED]]
            self.launch("touch", given[8], [word for word in words if word])

        return self._callback(
            *{
                "cuStreamSynchronize": ("iL", self.sync),
                "cuStreamWaitEvent": ("iLLi", lambda stream, event, _: self._use(stream, event)),
                "cuEventCreate": ("iPi", lambda out, _: out.__setitem__(0, self.new_event())),
                "cuEventRecord": ("iLL", self._use),
                "cuEventSynchronize": ("iL", self._use),
                "cuEventDestroy_v2": ("iL", self.destroy_event),
                "cuCtxSynchronize": ("i", self.sync),
                "cuMemcpyAsync": ("iLLLL", self.copy),
                "cuMemsetD8Async": ("iLiLL", lambda target, _, size, stream: self.memset(target, size, stream)),
                "cuLaunchKernel": ("iLiiiiiiiLPL", launch),
            }[name]
        )

    def kernel(self, name):
        return 1

    def _covers(self, address, size):
        assert any(start <= address and address + size <= start + length for start, length in self.blocks.items())

    def _use(self, *handles):
        assert self.handles >= set(handles)

    def allocate(self, size, stream=0):
        self._use(stream)
        if size > CARD.free_bytes:
            raise MemoryError
        address = size and (self._idle.pop(size, 0) or next(self._numbers) << 40)
        self.blocks[address] = size
        return address

    def deallocate(self, address, size, stream=0):
        self._use(stream)
        assert self.blocks.pop(address) == size
        self._idle[size] = address

    def malloc_pinned(self, size):
        self._buffers.append(ctypes.create_string_buffer(8))
        self.blocks[address := ctypes.addressof(self._buffers[-1])] = size
        return address

    def free(self, address):
        del self.blocks[address]

    def new_event(self, *_):
        self.handles.add(handle := next(self._numbers))
        return handle

    def destroy_event(self, handle):
        self.handles.remove(handle)

    def copy(self, target, source, size, stream):
        self._covers(source, size)
        self.memset(target, size, stream)

    def memset(self, target, size, stream):
        self._covers(target, size)
        self._use(stream)
        self.log.append(("write", stream, [size]))

    def prefetch(self, address, size, to_host, stream):
        self.memset(address, size, stream)

    def launch(self, kernel, stream, arguments, threads=1):
        self._use(stream)
        for address in arguments if kernel == "touch" else []:
            self._covers(address, 1)
        if kernel in ("probe", "stamp"):
            self._covers(arguments[0], arguments[1] - arguments[0])
        self.log.append((kernel, stream, arguments))

    def sync(self, stream=None):
        self._use(stream or 0)

    def is_done(self, event):
        return False

    def stream(self, handle):
        return handle

    def limited_bytes(self):
        return 0

    free_bytes = trim = limited_bytes
    malloc, new_stream, destroy_stream = allocate, new_event, destroy_event
    record = _use


def job_for(story, mr="pool,initial=1MiB"):
    return gpu.Job(Plan(Analysis(story.trace())), 0, parse_spec(mr), CARD, None, False)


def perform(work, race=None, stamp=None):
    device = StrictDevice(has_c_functions=work.spec.pool.library == "rmm")
    with pytest.MonkeyPatch.context() as patch, work._folder(race) as folder:
        patch.setattr(worker, "make_allocator", lambda *_: device)
        answer = worker.execute_job(folder, device, stamp and ctypes.CFUNCTYPE(None, ctypes.c_int)(stamp))
    assert device.errors == []
    return device, answer


def test_every_copy_and_launch_of_a_correct_program_runs():
    device, answer = perform(job_for(pipeline()))
    assert answer["failures"] == []
    assert [len(arguments) for kernel, _, arguments in device.log if kernel == "touch"] == [2] * 12
    assert sum(arguments[0] for kind, _, arguments in device.log if kind == "write") == 3 * 3 * 2000 * KIB
    assert len({stream for _, stream, _ in device.log}) == 3


@pytest.mark.parametrize("mr", ["pool,initial=1MiB", "cupy"])
def test_each_step_is_stamped_once_and_in_order_whoever_does_it(mr):
    work, stamps = job_for(pipeline(), mr), []
    _, answer = perform(work, stamp=stamps.append)
    count = len(work.script.steps)
    assert stamps == [count, NONE, *range(count), NONE]
    assert 0 < answer["allocator_seconds"] < answer["seconds"]


sizes = st.sampled_from([0, 1, 1000, 4096, MIB, 1 << 40, (1 << 64) - 1])
moves = st.tuples(st.integers(0, 11), st.integers(0, 5), st.integers(0, 5), sizes)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(moves, max_size=30))
def test_no_trace_can_make_a_replay_misuse_the_device(moves):
    story = PlainRmm()
    streams, events = [story.default, story.stream(), story.stream(0), 77], [story.event(), 99]
    blocks = [story.allocate(4096), story.malloc(4096), HOST]
    for move, first, second, size in moves:
        block, stream, event = blocks[first % len(blocks)], streams[second % 4], events[first % 2]
        inside, other = block + size % 5000, blocks[second % len(blocks)]
        match move:
            case 0:
                blocks.append(story.allocate(size % (1 << 41), stream))
            case 1:
                story.free(block, stream if block.pool else None)
            case 2:
                story.free(inside, size=size)
            case 3:
                story.copy(inside, other, stream, size)
            case 4:
                story.memset(block, stream, size)
            case 5:
                story.launch(stream, *[inside, other] * 6)
            case 6:
                story.add(Op.STREAM_DESTROY, stream=stream)
            case 7:
                story.add(Op.EVENT_DESTROY, cuda_event=event)
            case 8:
                story.record(stream, event)
            case 9:
                story.wait(stream, event)
            case 10:
                story.add(Op.PREFETCH, stream=stream, address=inside.address, size=size)
            case 11:
                story.add(Op.DEVICE_RESET if first else Op.RECLAIM, address=block.address, pool=block.pool)
    replayer = Replayer(story.trace(), "model")
    for mr in ("pool,initial=1MiB", "cupy"):
        assert "seconds" in perform(gpu.Job(replayer.plan, 0, parse_spec(mr), CARD, None, False))[1]
    for mr in ("pool,initial=1MiB", "arena,size=8MiB", "binning", "async", "cupy", "torch,expandable=true"):
        assert replayer.run(mr).backend == "model"


def test_confirming_holds_the_reader_and_tags_what_the_tenant_gets():
    story, culprit = safe_until_pooled()
    work = job_for(story)
    data = int(work.plan.request_of[work.plan.analysis.blocks.pointee[1]])
    device, _ = perform(work, Race(int(work.plan.row_of[culprit]), NONE, work.script.block_for(data), 256 * KIB))
    hold, probe, stamp = (entry for entry in device.log if entry[0] != "write")
    assert (hold[0], probe[0], stamp[0]) == ("hold", "probe", "stamp")
    assert hold[1] == probe[1] != stamp[1]
    assert stamp[2][:2] == probe[2][:2]
    assert stamp[2][2] >> 32 == kernels.TAG
    assert work.plan.trace.label(stamp[2][2] & 0xFFFF_FFFF) == "fill"


def test_the_allocators_calls_are_read_from_the_childs_recording():
    work = job_for(safe_until_pooled(fixed=True)[0])
    steps = work.script.steps
    create, allocate, release, launch = (
        steps["action"].tolist().index(action)
        for action in (Action.CREATE_STREAM, Action.ALLOCATE, Action.RELEASE, Action.LAUNCH)
    )
    recording = Story()
    recording.malloc(16 * MIB, Memory.PINNED)
    recording.stream()
    slab = recording.malloc(MIB, origin=len(steps), flags=Flag.RUNTIME)
    stream = recording.stream(origin=create)
    recording.take(slab, stream=stream, origin=allocate, pool=recording.builder.pool("rmm", "pool"))
    recording.launch(stream, origin=launch)
    recording.record(stream, 5, origin=release)
    recording.free(slab, origin=release)
    recording.malloc(3 * KIB, origin=release)
    calls = supervisor.allocator_calls(recording.trace(), steps, 0)
    freed = int(steps["other"][release])
    assert work.script.requests["kind"][freed] == Kind.RELEASE
    assert calls[["request", "op", "stream", "size", "flags"]].tolist() == [
        (NONE, Op.ALLOC, NONE, MIB, 0),
        (freed, Op.EVENT_RECORD, steps["stream"][create], 0, 0),
        (freed, Op.FREE, NONE, MIB, 0),
        (freed, Op.ALLOC, NONE, 3 * KIB, 0),
    ]
    assert supervisor.peak_reserve(calls) == MIB


def with_child(monkeypatch, code):
    monkeypatch.setattr(supervisor, "CHILD", [sys.executable, "-c", code])
    monkeypatch.setattr(gpu, "find_card", lambda: CARD)
    monkeypatch.setattr(gpu, "missing_library", lambda _: "")


CRASH_AT_STEP_4 = """
import os, numpy
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.arrow.writer import write_trace
write_trace(TraceBuilder().build(), "child.arrow")
numpy.load("position.npy", mmap_mode="r+")[0] = 4
os.kill(os.getpid(), 9)
"""


def test_a_crash_of_the_child_is_a_result(monkeypatch):
    with_child(monkeypatch, CRASH_AT_STEP_4)
    story, culprit = safe_until_pooled()
    result = replay(story.trace(), "pool")
    assert (result.backend, result.ok, result.failed_event) == ("gpu", False, culprit)
    assert "signal" in result.error


def test_a_child_that_cannot_start_says_why(monkeypatch):
    with_child(monkeypatch, "import no_such_library")
    with pytest.raises(UserError, match="No module named 'no_such_library'"):
        replay(pipeline().trace(), "pool")


def test_cancelling_ends_the_child(monkeypatch):
    with_child(monkeypatch, "import time; time.sleep(300)")
    children = []
    start = supervisor.subprocess.Popen
    monkeypatch.setattr(supervisor.subprocess, "Popen", lambda *a, **k: children.append(start(*a, **k)) or children[-1])

    def progress(_):
        if children:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        replay(pipeline().trace(), "pool", progress=progress)
    assert children[0].returncode == -9


def test_too_much_managed_memory_starts_no_child(monkeypatch):
    with_child(monkeypatch, "raise SystemExit('it ran')")
    story = PlainRmm()
    story.allocate(9 * GIB)
    assert "--oversubscribe" in replay(story.trace(), "prefetch:managed", "gpu").error


def test_a_larger_card_than_this_one_is_left_to_the_model(monkeypatch):
    with_child(monkeypatch, "raise SystemExit('it ran')")
    result = replay(pipeline().trace(), "pool", device_memory=80 * GIB)
    assert (result.backend, result.ok) == ("model", True)
    assert "only 8 GiB free" in result.notices[0]


@pytest.mark.gpu
@pytest.mark.parametrize("mr", ["pool,initial=4MiB", "arena,size=16MiB"])
def test_a_predicted_race_is_confirmed(mr):
    result = replay(safe_until_pooled()[0].trace(), mr, confirm=True, timed=False)
    assert result.confirmed == {0: True}
    assert "kernel fill" in result.findings[0].details[-1]
    assert replay(safe_until_pooled(fixed=True)[0].trace(), mr, confirm=True, timed=False).confirmed == {}


@pytest.mark.gpu
def test_a_race_with_no_next_tenant_is_not_reproduced():
    story = PlainRmm()
    block = story.allocate(MIB)
    story.sync()
    story.launch(story.stream(), block)
    story.deallocate(block)
    assert replay(story.trace(), "pool,initial=4MiB", confirm=True, timed=False).confirmed == {0: False}


@pytest.mark.gpu
def test_a_data_race_is_confirmed():
    story = PlainRmm()
    block = story.allocate(MIB)
    story.sync()
    story.memset(block, story.stream())
    story.memset(block, story.stream())
    assert replay(story.trace(), "cuda", confirm=True, timed=False).confirmed == {0: True}


def test_the_real_allocators_answers_make_the_result_and_not_the_models(monkeypatch):
    def as_cuda_malloc(job, progress, timed):
        outcome = simulate(job.plan.on(0)[1], parse_spec("cuda"), None, job.plan.default_streams[0])
        return replace(outcome, seconds=2.0, allocator_seconds=1.0)

    monkeypatch.setattr(gpu, "find_card", lambda: CARD)
    monkeypatch.setattr(gpu, "missing_library", lambda _: "")
    monkeypatch.setattr(gpu.Job, "run", as_cuda_malloc)
    trace = safe_until_pooled()[0].trace()
    real, plain = Replayer(trace, "gpu").run("pool"), Replayer(trace, "model").run("cuda")
    assert (real.backend, real.seconds, real.allocator_seconds) == ("gpu", 2.0, 1.0)
    assert (real.peak_reserved_bytes, real.cost.syncs) == (plain.peak_reserved_bytes, plain.cost.syncs)
    assert "free-race" not in [finding.kind for finding in real.findings]
