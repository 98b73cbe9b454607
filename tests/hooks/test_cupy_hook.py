import pytest
from program import ops

from allotrace.trace.schema import NONE, Op

pytestmark = pytest.mark.usefixtures("finished_here")


def test_the_hook_logs_what_cupy_tells_it_and_never_raises(program):
    trace = program.record("""
        from types import SimpleNamespace
        from allotrace.hooks.adaptors.cupy import device_hook
        streams = [SimpleNamespace(ptr=cu.stream())] * 2
        hook = device_hook(SimpleNamespace(MemoryHook=object, get_current_stream=streams.pop))
        assert hook.malloc_preprocess(device_id=0, size=100, mem_size=512) is None
        hook.alloc_preprocess(device_id=0, mem_size=512)
        block = cu.malloc(512)
        hook.alloc_postprocess(device_id=0, mem_size=512, mem_ptr=block)
        hook.malloc_postprocess(device_id=0, size=100, mem_size=512, mem_ptr=block, pmem_id=1)
        hook.free_preprocess(device_id=0, mem_size=512, mem_ptr=block, pmem_id=1)
        hook.free_postprocess(device_id=0, mem_size=512, mem_ptr=block, pmem_id=1)
        hook.malloc_postprocess(device_id=0, size=0, mem_size=0, mem_ptr=0, pmem_id=0)
        hook.malloc_postprocess(device_id=0, size=1 << 40, mem_size=1 << 40, mem_ptr=0, pmem_id=0)
        hook.malloc_postprocess(device_id=0, size=7, mem_size=512, mem_ptr=block, pmem_id=1)  # no stream to get
    """)
    events, allocs = trace.events, trace.events.where(Op.ALLOC)
    assert ops(trace) == ["stream_create", "alloc", "alloc", "free", "alloc", "alloc"]
    assert str(trace.meta.pools[1]) == "cupy device"
    columns = (events.pool, events.within, events.size, events.stream, events.result)
    assert [tuple(column[row] for column in columns) for row in allocs] == [
        (0, 1, 512, NONE, 0),
        (1, 0, 100, 0, 0),
        (1, 0, 1 << 40, 0, 2),
        (1, 0, 7, NONE, 0),
    ]
