"""What to do about a shortage, in the terms of the libraries concerned."""

from typing import Final

from allotrace.analysis.memory.accounting import HOST
from allotrace.analysis.memory.oom_diagnosis import Cause, OomDiagnosis
from allotrace.trace.metadata import Pool

_RAISE_LIMIT: Final = {
    "torch": "Raise the fraction given to torch.cuda.set_per_process_memory_fraction",
    "cupy": "Raise the limit given to the pool's set_limit, or CUPY_GPU_MEMORY_LIMIT",
    "rmm": "Raise the resource's limit (maximum_pool_size for a pool, arena_size for an arena)",
}
_USE_LESS: Final = {
    "torch": "use a smaller batch, activation checkpointing or a narrower dtype",
    "rmm": "use smaller partitions, spilling or rmm.reinitialize(managed_memory=True)",
}
_DEFRAGMENT: Final = {
    "torch": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Or call torch.cuda.empty_cache() once the large "
    "tensors are gone, before small long-lived ones settle in their segments.",
    "cupy": "Call cupy.get_default_memory_pool().free_all_blocks() once the large arrays are gone, before small "
    "long-lived ones settle in their chunks. Or use cupy.cuda.MemoryAsyncPool.",
    "rmm": "Use rmm.mr.CudaAsyncMemoryResource(), which can join free ranges. Or give the pool its full size at the "
    "start, and allocate long-lived blocks first.",
}
_RELEASE: Final = {
    "torch": "call torch.cuda.empty_cache() before the other library runs",
    "cupy": "call cupy.get_default_memory_pool().free_all_blocks() before the other library runs",
    "rmm": "give RMM a smaller initial_pool_size and a maximum_pool_size",
}
_SHARE_RMM: Final = {
    "torch": "torch.cuda.memory.change_current_allocator(rmm.allocators.torch.rmm_torch_allocator)",
    "cupy": "cupy.cuda.set_allocator(rmm.allocators.cupy.rmm_cupy_allocator)",
}
SHARE_THE_CARD: Final = (
    "Give each process its own card with CUDA_VISIBLE_DEVICES. Or run fewer on this one, and cap each one's pool at "
    "its share."
)


def pool_name(pool: Pool) -> str:
    pinned = "pinned " if pool.kind == "pinned" else ""
    rmm = "RMM's pool" if pool.kind == "pool" else f"RMM's {pool.kind} resource"
    names = {"cuda": "CUDA", "rmm": rmm, "torch": f"PyTorch's {pinned}allocator", "cupy": f"CuPy's {pinned}pool"}
    return names.get(pool.library, str(pool))


def remedy(diagnosis: OomDiagnosis) -> str:
    library = diagnosis.pool(diagnosis.requesting_pool).library
    if diagnosis.device == HOST:
        return "Pin less host memory at a time: reuse a few staging buffers, and prefetch fewer batches."
    match diagnosis.cause:
        case Cause.FRAGMENTATION:
            return _DEFRAGMENT.get(library, "Allocate long-lived blocks first, and reuse large ones.")
        case Cause.IDLE_POOL:
            return _for_idle_pool(diagnosis, library)
        case Cause.PENDING_FREES if library == "torch":
            return (
                "Let the other streams catch up before asking for more, with stream.synchronize(). Or drop "
                "record_stream, and have the tensor's own stream wait_stream for its user before the tensor is freed."
            )
        case Cause.PENDING_FREES:
            return "Synchronize the stream that freed the blocks before this request, or allocate on that same stream."
        case Cause.OTHER_PROCESS:
            return (
                "Find the card's other users with nvidia-smi, and stop them or cap their pools. If they are your own "
                "workers, give each its own card with CUDA_VISIBLE_DEVICES."
            )
    if diagnosis.exceeds_card:
        return "Check how this size is worked out, or split the work into pieces."
    less = f"free the biggest holders sooner; or {_USE_LESS.get(library, 'work in smaller pieces')}"
    if diagnosis.limiting_pool and (raise_limit := _RAISE_LIMIT.get(diagnosis.pool(diagnosis.limiting_pool).library)):
        return f"{raise_limit}. Otherwise {less}."
    return f"Hold less at once: {less}."


def _for_idle_pool(diagnosis: OomDiagnosis, requesting_pool: str) -> str:
    idlest = diagnosis.idlest
    in_driver = diagnosis.driver_cache - diagnosis.pending_in_driver
    most = max(diagnosis.idle.get(idlest, 0), diagnosis.kept_for_graphs, diagnosis.unwatched_pools, in_driver)
    if most == diagnosis.unwatched_pools:
        return "Set XLA_PYTHON_CLIENT_PREALLOCATE=false for JAX, or TF_FORCE_GPU_ALLOW_GROWTH=true for TensorFlow."
    if most == diagnosis.kept_for_graphs:
        return "Delete graphs that are not replayed, or let them share: torch.cuda.graph(g, pool=other.pool())."
    if most == in_driver:
        return "Lower the release threshold of the stream-ordered pool, or call cudaMemPoolTrimTo before this request."
    idle = diagnosis.pool(idlest).library
    release = _RELEASE.get(idle, "make the idle pool smaller")
    if "rmm" in (idle, requesting_pool) and (share := _SHARE_RMM.get(requesting_pool if idle == "rmm" else idle)):
        return f"Let both libraries use one pool: {share}. Or {release}."
    return f"{release[0].upper()}{release[1:]}."
