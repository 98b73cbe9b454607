import subprocess
import sys

import pytest

from allotrace.analysis import Analysis, Severity
from allotrace.trace.schema import Memory, Op

pytestmark = pytest.mark.gpu


def alarms(trace):
    return [finding.kind for finding in Analysis(trace).findings if finding.severity != Severity.NOTE]


def sizes(trace, pool):
    blocks = Analysis(trace).blocks
    return [size for size, index in zip(blocks.size, blocks.pool, strict=True) if str(trace.meta.pools[index]) == pool]


def test_the_last_error_slot_is_left_alone(program):
    source = """
        from cuda.bindings import runtime as cuda
        seen = [cuda.cudaMalloc(1 << 50)[0]]
        block = cuda.cudaMalloc(64)[1]
        cuda.cudaMemcpy(block, bytearray(64), 64, cuda.cudaMemcpyKind.cudaMemcpyDefault)
        seen += [cuda.cudaPeekAtLastError()[0], cuda.cudaGetLastError()[0], cuda.cudaGetLastError()[0]]
        cuda.cudaMemcpy(bytearray(64), block, 64, cuda.cudaMemcpyKind.cudaMemcpyDefault)
        print(*map(int, seen), int(cuda.cudaGetLastError()[0]))
    """
    assert program.run(source).stdout == program.run(source, ALLOTRACE="0").stdout == "2 2 2 0 0\n"


@pytest.mark.parametrize("order", ["cupy, torch, rmm", "rmm, torch, cupy"])
def test_every_pool_on_every_thread_in_any_order_of_imports(program, order):
    trace = program.record(f"""
        import {order}, cupyx
        def work(size):
            torch.empty(size, dtype=torch.uint8, device="cuda"), cupy.empty(size, "u1"), rmm.DeviceBuffer(size=size)
            torch.empty(size, dtype=torch.uint8, pin_memory=True), cupyx.empty_pinned(size, "u1")
        work(512)
        thread = threading.Thread(target=work, args=(1024,))
        thread.start(), thread.join()
    """)
    for pool in ("torch device", "torch pinned", "cupy device", "cupy pinned", "rmm cuda"):
        assert sizes(trace, pool) == [512, 1024], pool
    blocks = Analysis(trace).blocks
    assert blocks.freed_by_call[blocks.pool != 0].all()
    assert trace.meta.notices == []


def test_a_cupy_block_is_logged_once_whichever_way_it_comes_and_goes(program):
    trace = program.record("""
        import cupy, numpy
        pool, seen = cupy.get_default_memory_pool(), []
        class Theirs(cupy.cuda.MemoryHook):
            name = "theirs"
            def malloc_postprocess(self, size, **_): seen.append(size)
            def free_preprocess(self, mem_size, **_): seen.append(-mem_size)
        pool.malloc(1), pool.malloc(size=2), pool.malloc(numpy.int64(3)), pool.malloc(0)
        pool.malloc(4).mem.free()
        with Theirs():
            pool.malloc(5)
        with cupy.cuda.Stream():
            pool.malloc(6)
        assert seen == [5, -512]
        pool.set_limit(size=1 << 20)
        try:
            pool.malloc(2 << 20)
        except cupy.cuda.memory.OutOfMemoryError:
            pass
    """)
    events, pool = trace.events, [str(pool) for pool in trace.meta.pools].index("cupy device")
    allocs, frees = (rows[events.pool[rows] == pool] for rows in (events.where(Op.ALLOC), events.where(Op.FREE)))
    assert (events.size[allocs].tolist(), events.result[allocs].tolist()) == ([*range(1, 7), 2 << 20], [0] * 6 + [2])
    assert sorted(events.address[frees]) == sorted(events.address[allocs[:6]])
    assert (events.stream[allocs] == events.stream[allocs[0]]).tolist() == [True] * 5 + [False, True]
    slabs = events.where(Op.ALLOC)[events.pool[events.where(Op.ALLOC)] == 0]
    assert events.within[slabs].tolist() == [pool] * 4


def test_recording_after_cuda_is_in_use(program):
    source = """
        import allotrace, cupy, torch
        side, old, older = torch.cuda.Stream(), torch.ones(4096, device="cuda"), cupy.ones(4096)
        with allotrace.record("clean.arrow"), allotrace.mark("step"):
            (old * 2).cpu(), (older + 1).get()
            del old, older
        with allotrace.record("race.arrow"):
            data = torch.ones(4096, device="cuda")
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result = data + 1
            del data
            tenant = torch.zeros(4096, device="cuda")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            (tenant + 1).cpu()
        assert any("elementwise" in event.name for event in profile.events())
    """
    done = program.run(source, ALLOTRACE="0")
    assert done.returncode == 0, done.stderr
    clean = program.trace("clean.arrow")
    assert (alarms(clean), sizes(clean, "cupy device")[-1]) == ([], 8 * 4096)
    assert alarms(program.trace("race.arrow")) == ["free-race"]


def test_the_pools_alone_leave_cupti_to_the_profiler(program):
    source = """
        import torch
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.ones(1000, device="cuda").cpu()
        assert any("elementwise" in event.name for event in profile.events())
    """
    trace = program.record(source, ALLOTRACE="pools")
    assert (trace.meta.ordered, sizes(trace, "torch device"), sizes(trace, "CUDA")) == (False, [4000], [2 << 20])


def test_a_profiler_that_came_first_is_named(program):
    source = """
        import allotrace, torch
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]), allotrace.record():
            torch.ones(1000, device="cuda").cpu()
    """
    assert "another profiler is attached" in program.run(source, ALLOTRACE="0").stderr
    assert (program.trace().meta.ordered, sizes(program.trace(), "torch device")) == (False, [4000])


def test_heap_memory_that_was_registered_before_the_recording_is_not_taken_for_pageable(program):
    source = """
        import allotrace, ctypes, cupy, numpy
        kernel = cupy.RawKernel('extern "C" __global__ void set(int* p) { *p = 1; }', "set")
        sbrk = ctypes.CDLL(None).sbrk
        sbrk.restype = ctypes.c_uint64
        start = sbrk(ctypes.c_ssize_t(8192)) + 4095 & -4096
        cupy.cuda.runtime.hostRegister(start, 4096, 0)
        with allotrace.record():
            kernel((1,), (1,), (numpy.uint64(start),))
            cupy.cuda.Device().synchronize()
    """
    assert program.run(source, ALLOTRACE="0").returncode == 0
    assert program.trace().pointers["memory"].tolist() == [Memory.PINNED]


def test_an_unknown_pytorch_gets_a_notice_and_cuda_level_recording(program):
    done = program.run("""
        import allotrace.hooks.adaptors.torch
        allotrace.hooks.adaptors.torch.OLDEST = (99, 0)
        import torch
        side = torch.cuda.Stream()
        for stream in (side, torch.cuda.current_stream()):
            with torch.cuda.stream(stream):
                torch.ones(1000, device="cuda").cpu()
    """)
    assert (done.returncode, done.stderr.count("cannot see inside")) == (0, 1)
    trace = program.trace()
    assert (sizes(trace, "torch device"), len(trace.events.where(Op.LAUNCH)), alarms(trace)) == ([], 2, [])
    assert Analysis(trace).limits[0].startswith("The tensors of PyTorch")


def test_nvtx_ranges_become_marks(program):
    trace = program.record("""
        import cupy, torch
        with torch.cuda.nvtx.range("outer"):
            cupy.cuda.nvtx.RangePush("inner")
            cupy.sort(cupy.ones(10_000))
            cupy.cuda.nvtx.RangePop()
    """)
    marks = Analysis(trace).accounts.marks  # CUB marks its own ranges too, in a domain that is kept apart
    assert [(marks.name(k), marks.depth[k]) for k in range(len(marks))] == [("outer", 0), ("inner", 1)]


def test_pytest_fails_the_test_with_the_race(tmp_path):
    (tmp_path / "test_streams.py").write_text("""
import cupy as cp, pytest

@pytest.mark.parametrize("waits", [True, False])
def test_download(waits):
    compute, transfer = (cp.cuda.Stream(non_blocking=True) for _ in range(2))
    with compute:
        values = cp.ones(1000)
    if waits:
        transfer.wait_event(compute.record())
    values.get(stream=transfer)
    cp.cuda.Device().synchronize()
""")
    done = subprocess.run([sys.executable, "-m", "pytest", "--allotrace"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    assert "FAILED test_streams.py::test_download[False]" in done.stdout
    assert "values.get(stream=transfer)" in done.stdout


def test_named_domains_and_streams_names_are_recorded(program, tmp_path):
    (tmp_path / "domains.cu").write_text("""
#include <nvtx3/nvToolsExtCudaRt.h>
extern "C" void work() {
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  nvtxNameCudaStreamA(stream, "upload");
  nvtxEventAttributes_t range = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = "gather";
  nvtxDomainHandle_t domain = nvtxDomainCreateA("tables");
  nvtxDomainRangePushEx(domain, &range);
  void* block;
  cudaMalloc(&block, 1 << 20);
  cudaFree(block);
  nvtxDomainRangePop(domain);
}
""")
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", "domains.cu", "-o", "domains.so"], cwd=tmp_path, check=True)
    analysis = Analysis(program.record(f"\nimport ctypes; ctypes.CDLL('{tmp_path}/domains.so').work()"))
    assert analysis.accounts.operations.names_at(analysis.blocks.alloc)[0] == "tables: gather"
    assert 'the stream "upload"' in map(str, analysis.streams.values())
