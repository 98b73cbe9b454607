"""The recorder notes the room that a run has."""

import pytest

from allotrace.trace.schema import Op
from allotrace.trace.side_tables import NO_LIMIT

pytestmark = pytest.mark.usefixtures("finished_here")


def test_free_memory_is_read_at_the_first_allocation_and_not_at_each(program):
    trace = program.record("""
        for _ in range(500):
            cu.malloc(512)
    """)
    samples = trace.table("device_memory")
    assert samples[0].tolist() == (trace.events.where(Op.ALLOC)[0], 7_000_000_000)
    assert len(samples) <= 1 + trace.events.time[-1] // 100_000_000


def test_cupy_is_asked_for_its_limit_at_a_failure_and_its_errors_go_no_further(program):
    trace = program.record("""
        from types import SimpleNamespace as Space
        from allotrace.hooks.adaptors.cupy import device_hook
        from allotrace.hooks.limits import watch_cupy
        stream = Space(ptr=cu.stream())
        hook = device_hook(Space(MemoryHook=object, get_current_stream=lambda: stream))
        allocators = [Space(__self__=Space(get_limit=lambda: 4096)), None]
        watch_cupy(Space(cuda=Space(get_allocator=allocators.pop)))
        for _ in range(3):
            hook.malloc_postprocess(device_id=0, size=8192, mem_size=8192, mem_ptr=0, pmem_id=0)
    """)
    assert trace.table("pool_limits")["max_bytes"].tolist() == [NO_LIMIT, 4096, NO_LIMIT]
    assert trace.table("pool_limits")["row"].tolist() == trace.events.where(Op.ALLOC).tolist()
