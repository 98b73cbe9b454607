"""Programs whose allocators have limits and settings: `limited_programs.py NAME`. Most end by running out of memory."""

import os
import random
import sys

MIB = 1 << 20


def churn(allocate, steps=150, grows=True):
    """Allocates and frees blocks of mixed sizes. If it `grows`, it keeps more and more until a request fails."""
    draw, live = random.Random(1), []
    for step in range(4 * steps if grows else steps):
        live.append(allocate(int(2 ** draw.uniform(14, 27))))
        while len(live) > 12 + (max(step - steps, 0) if grows else 0):
            live.pop(draw.randrange(len(live)))


def tensors(settings="", limit=1000 * MIB):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    import torch

    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    return lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")


def buffers(build):
    import rmm

    rmm.mr.set_current_device_resource(build(rmm.mr, rmm.mr.CudaMemoryResource()))
    return lambda size: rmm.DeviceBuffer(size=size)


def arrays(limit):
    import cupy

    cupy.get_default_memory_pool().set_limit(size=limit)
    return lambda size: cupy.empty(size, "uint8")


def torch_settings_from_code():
    allocate = tensors()
    sys.modules["torch"].cuda.memory._set_allocator_settings("max_split_size_mb:48")
    churn(allocate)


def torch_graph():
    allocate, torch = tensors(), sys.modules["torch"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        allocate(200 * MIB).zero_()
    graph.replay()
    churn(allocate)


def torch_snapshot(settings, path):
    allocate, memory = tensors(settings, 4000 * MIB), sys.modules["torch"].cuda.memory
    memory._record_memory_history(max_entries=200, stacks="python")
    churn(allocate, 400, grows=False)
    memory._dump_snapshot(path)


def side_by_side():
    makers = [tensors(limit=4000 * MIB), buffers(lambda mr, base: mr.PoolMemoryResource(base, MIB)), arrays(400 * MIB)]
    draw = random.Random(2)
    churn(lambda size: draw.choice(makers)(size))


PROGRAMS = {
    "torch_fraction": lambda: churn(tensors()),
    "torch_expandable": lambda: churn(tensors("expandable_segments:True")),
    "torch_max_split": lambda: churn(tensors("max_split_size_mb:32")),
    "torch_roundup": lambda: churn(tensors("roundup_power2_divisions:4")),
    "torch_roundup_list": lambda: churn(tensors("roundup_power2_divisions:[4:2,32:8,>:4]")),
    "torch_collection": lambda: churn(tensors("garbage_collection_threshold:0.4")),
    "torch_segment": lambda: churn(tensors("large_segment_size_mb:64")),
    "torch_async": lambda: churn(tensors("backend:cudaMallocAsync"), grows=False),
    "torch_settings_from_code": torch_settings_from_code,
    "torch_graph": torch_graph,
    "cupy_limit": lambda: churn(arrays(1000 * MIB)),
    "rmm_maximum": lambda: churn(buffers(lambda mr, base: mr.PoolMemoryResource(base, 64 * MIB, 1000 * MIB))),
    "rmm_arena": lambda: churn(buffers(lambda mr, base: mr.ArenaMemoryResource(base, 1000 * MIB))),
    "rmm_limit": lambda: churn(buffers(lambda mr, base: mr.LimitingResourceAdaptor(base, 600 * MIB))),
    "rmm_limit_under_pool": lambda: churn(
        buffers(lambda mr, base: mr.PoolMemoryResource(mr.LimitingResourceAdaptor(base, 1000 * MIB), 64 * MIB))
    ),
    "rmm_limit_over_pool": lambda: churn(
        buffers(lambda mr, base: mr.LimitingResourceAdaptor(mr.PoolMemoryResource(base, 64 * MIB), 600 * MIB))
    ),
    "rmm_pool_on_full_pool": lambda: churn(
        buffers(lambda mr, base: mr.PoolMemoryResource(mr.PoolMemoryResource(base, 256 * MIB, 1000 * MIB), 64 * MIB))
    ),
    "rmm_full_pool_on_pool": lambda: churn(
        buffers(lambda mr, base: mr.PoolMemoryResource(mr.PoolMemoryResource(base, 2000 * MIB), 64 * MIB, 600 * MIB))
    ),
    "rmm_arena_on_pool": lambda: churn(
        buffers(lambda mr, base: mr.ArenaMemoryResource(mr.PoolMemoryResource(base, 2000 * MIB), 600 * MIB))
    ),
    "side_by_side": side_by_side,
}
LONG_PROGRAMS = {
    "torch_long": lambda: churn(tensors(limit=4000 * MIB), 30_000, grows=False),
    "rmm_long": lambda: churn(buffers(lambda mr, base: mr.PoolMemoryResource(base, 64 * MIB)), 30_000, grows=False),
    "snapshot": lambda: torch_snapshot("", "snapshot.pickle"),
    "snapshot_expandable": lambda: torch_snapshot("expandable_segments:True", "snapshot_expandable.pickle"),
}
"""Only their ends are kept, by a size cap or by PyTorch's own history."""

if __name__ == "__main__":
    (PROGRAMS | LONG_PROGRAMS)[sys.argv[1]]()
