import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from allotrace.analysis import Analysis
from allotrace.trace.loading import load_trace

pytestmark = pytest.mark.gpu


def pool_blocks(trace):
    """The size and the kind of resource of each block that the program asked RMM for."""
    blocks = Analysis(trace).blocks
    return [(size, trace.meta.pools[pool].kind) for size, pool in zip(blocks.size, blocks.pool, strict=True) if pool]


def test_the_current_resource_is_seen_however_it_was_set(program):
    trace = program.record("""
        import rmm
        rmm.DeviceBuffer(size=1)
        assert type(rmm.mr.get_current_device_resource()) is rmm.mr.CudaMemoryResource
        rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 20)
        rmm.DeviceBuffer(size=2)
        assert type(rmm.mr.get_current_device_resource()) is rmm.mr.PoolMemoryResource
        mine = rmm.mr.StatisticsResourceAdaptor(rmm.mr.CudaAsyncMemoryResource())
        rmm.mr.set_current_device_resource(mine)
        rmm.DeviceBuffer(size=3)
        assert rmm.mr.get_current_device_resource() is mine and mine.allocation_counts.total_bytes == 3
    """)
    assert pool_blocks(trace) == [(1, "cuda"), (2, "pool"), (3, "async")]
    assert [finding.kind for finding in Analysis(trace).findings] == []


def test_a_resource_that_is_called_directly(program):
    trace = program.record("""
        import rmm
        from rmm.mr import *
        base = CudaMemoryResource()
        for size, mr in enumerate([
            PoolMemoryResource(PoolMemoryResource(base, 1 << 22), 1 << 20),
            ArenaMemoryResource(base, 1 << 24),
            FixedSizeMemoryResource(base, 1024, 4),
            BinningMemoryResource(base, 8, 10),
        ], 1):
            mr.deallocate(mr.allocate(size), size)
        del mr
        try:
            LimitingResourceAdaptor(base, 100).allocate(1000)
        except MemoryError:
            pass
    """)
    assert pool_blocks(trace) == [(1 << 20, "pool"), (1, "pool"), (2, "arena"), (3, "fixed"), (4, "binning")]
    blocks = Analysis(trace).blocks
    assert blocks.is_slab[blocks.pool == 0].all()
    assert trace.events.size[trace.events.result == 2].tolist() == [1000]


@pytest.mark.parametrize("between", ["lower", "LimitingResourceAdaptor(lower, 1 << 30)"])
def test_a_pool_s_slabs_are_blocks_of_the_pool_under_it(program, between):
    trace = program.record(f"""
        from rmm.mr import *
        lower = PoolMemoryResource(CudaMemoryResource(), 4 << 20)
        upper = PoolMemoryResource({between}, 1 << 20)
        for mr, size in ((upper, 100), (lower, 200), (upper, 8 << 20)):
            mr.deallocate(mr.allocate(size), size)
        del upper, mr
        lower.deallocate(lower.allocate(300), 300)
    """)
    analysis = Analysis(trace)
    blocks, accounts = analysis.blocks, analysis.accounts
    upper, lower = blocks.pool[accounts.is_programs][:2]
    lent = blocks.is_slab & (blocks.pool == lower)
    assert blocks.size[accounts.is_programs].tolist() == [100, 200, 8 << 20, 300]
    assert (blocks.size[lent].tolist(), accounts.owner[lent].tolist()) == ([1 << 20, 8 << 20], [upper, upper])
    assert blocks.freed_by_call[lent].all()
    assert (accounts.reserved(0, upper).peak, accounts.reserved(0).peak) == (9 << 20, 12 << 20)
    assert analysis.findings == []


def build_client(output, *flags):
    roots = [Path(find_spec(name).submodule_search_locations[0]) for name in ("librmm", "rapids_logger")]
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    includes = [
        f"-I{path}" for path in (roots[0] / "include/rapids", *(r / "include" for r in roots), cuda / "include")
    ]
    libraries = [flag for root in (*roots, cuda) for flag in (f"-L{root}/lib64", f"-Wl,-rpath,{root}/lib64")]
    libraries += ["-Wl,--no-as-needed", "-lrmm", "-lrapids_logger", "-lcudart_static", "-ldl", "-lrt", "-pthread"]
    source = Path(__file__).with_name("rmm_client.cpp")
    subprocess.run(["c++", "-std=c++20", "-O2", "-g", *flags, *includes, source, "-o", output, *libraries], check=True)
    return output


def test_cpp_threads_allocate_while_python_holds_the_gil(program, tmp_path):
    library = build_client(tmp_path / "client.so", "-shared", "-fPIC")
    trace = program.record(f"""
        import ctypes, rmm
        rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 20)
        client = ctypes.PyDLL("{library}")
        client.allocate_in_threads(8, 500)
        client.use_own_pool()
    """)
    assert pool_blocks(trace) == [(777, "pool")] * 4000 + [(888, "pool")]
    assert Analysis(trace).findings == []


def test_a_cpp_program_with_no_python(allotrace, tmp_path):
    assert allotrace("record", "--", build_client(tmp_path / "client")).returncode == 0
    trace = load_trace(tmp_path / "trace.arrow")
    assert pool_blocks(trace) == [(888, "pool")]
    row = Analysis(trace).blocks.alloc[-1]
    assert any(frame.file.endswith("rmm_client.cpp") and frame.line for frame in trace.stack(row))


def test_the_public_adaptor(program):
    source = """
        import allotrace, rmm
        pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 1 << 20)
        with allotrace.TraceResourceAdaptor(pool, "own.arrow") as mr:
            rmm.mr.set_current_device_resource(mr)
            rmm.DeviceBuffer(size=5)
        rmm.DeviceBuffer(size=6)
        assert mr.get_upstream() is pool
    """
    done = program.run(source, ALLOTRACE="0")
    assert done.returncode == 0, done.stderr
    assert pool_blocks(program.trace("own.arrow")) == [(5, "pool")]
