"""What is known of each library whose pools or streams a program may use: how it behaves, and how to advise its users.

Code asks for a fact, and never compares a library's name. A library that is not listed gets the defaults.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import numpy as np

from allotrace.trace.events import Mask
from allotrace.trace.metadata import Meta, Pool


@dataclass(frozen=True)
class Library:
    title: str = ""
    pool_noun: str = ""  # what it calls its pool; empty when it has resources of several kinds

    alignment: int = 512
    frees_by_address: bool = False
    """The program passes a free its address, size and stream, and so can get them wrong. Empty requests reach it."""
    is_cache: bool = False
    """A freed block goes back to the stream that allocated it, and the program can have unused slabs returned."""
    knows_streams_by_handle: bool = False
    """A new stream that gets an old one's handle inherits its free blocks."""
    follows_other_streams: bool = False
    """The program can name a block's other streams, and the pool then waits for them with CUDA events."""
    grows_by_halves: bool = False
    """With a limit, a new slab is half of what the limit still allows."""
    subdividing_kinds: tuple[str, ...] | None = None
    """The kinds of pool that cut up slabs, where the others pass requests on to CUDA. None stands for all."""
    chooses_its_copies: bool = False
    """It decides what to allocate and copy, where the others do just what their caller asks."""

    wait_code: str = ""  # makes `waiter` wait for `other`; empty when it has no stream objects
    default_stream: str = ""  # its code for the legacy default stream
    sync_code: str = "`stream.synchronize()`"
    early_free_fix: str = "{wait}; or free it on the stream that uses it"
    leak_fix: str = "Free the block when its step ends, or allocate it once, before the loop."
    raise_limit: str = ""
    use_less: str = "work in smaller pieces"
    defragment: str = "Allocate long-lived blocks first, and reuse large ones."
    await_frees: str = (
        "Synchronize the stream that freed the blocks before this request, or allocate on that same stream."
    )
    release: str = "make the idle pool smaller"
    use_rmm: str = ""  # code that makes it allocate from RMM's current resource

    def subdivides(self, pool: Pool) -> bool:
        return self.subdividing_kinds is None or pool.kind in self.subdividing_kinds


CUDA: Final = Library(
    "CUDA",
    subdividing_kinds=(),
    wait_code="`cudaEventRecord(event, {other}); cudaStreamWaitEvent({waiter}, event)`",
    default_stream="cudaStreamLegacy",
    sync_code="`cudaStreamSynchronize(stream)`",
)

RMM: Final = Library(
    "RMM",
    alignment=256,
    frees_by_address=True,
    grows_by_halves=True,
    subdividing_kinds=("pool", "arena", "binning", "fixed"),
    leak_fix="Drop or deallocate each buffer when its step ends, or move what must be kept to the host.",
    raise_limit="Raise the resource's limit (maximum_pool_size for a pool, arena_size for an arena)",
    use_less="use smaller partitions, spilling or rmm.reinitialize(managed_memory=True)",
    defragment="Use rmm.mr.CudaAsyncMemoryResource(), which can join free ranges. Or give the pool its full size at "
    "the start, and allocate long-lived blocks first.",
    release="give RMM a smaller initial_pool_size and a maximum_pool_size",
)

TORCH: Final = Library(
    "PyTorch",
    "allocator",
    is_cache=True,
    follows_other_streams=True,
    wait_code="`{waiter}.wait_stream({other})`",
    default_stream="torch.cuda.default_stream()",
    early_free_fix="call `{tensor}.record_stream({side})` before the tensor is dropped{where}; or keep it until {code}",
    leak_fix="Drop each tensor when its step ends. To keep a value, store tensor.item() or tensor.detach().cpu(): "
    "a tensor that requires grad also keeps its step's whole graph.",
    raise_limit="Raise the fraction given to torch.cuda.set_per_process_memory_fraction",
    use_less="use a smaller batch, activation checkpointing or a narrower dtype",
    defragment="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. Or call torch.cuda.empty_cache() once the large "
    "tensors are gone, before small long-lived ones settle in their segments.",
    await_frees="Let the other streams catch up before asking for more, with stream.synchronize(). Or drop "
    "record_stream, and have the tensor's own stream wait_stream for its user before the tensor is freed.",
    release="call torch.cuda.empty_cache() before the other library runs",
    use_rmm="torch.cuda.memory.change_current_allocator(rmm.allocators.torch.rmm_torch_allocator)",
)

CUPY: Final = Library(
    "CuPy",
    "pool",
    is_cache=True,
    knows_streams_by_handle=True,
    wait_code="`{waiter}.wait_event({other}.record())`",
    default_stream="cupy.cuda.Stream.null",
    early_free_fix="{wait}; or allocate the array on the stream that uses it",
    leak_fix="Drop each array when its step ends. To keep a value, store array.get(), which is on the host.",
    raise_limit="Raise the limit given to the pool's set_limit, or CUPY_GPU_MEMORY_LIMIT",
    defragment="Call cupy.get_default_memory_pool().free_all_blocks() once the large arrays are gone, before small "
    "long-lived ones settle in their chunks. Or use cupy.cuda.MemoryAsyncPool.",
    release="call cupy.get_default_memory_pool().free_all_blocks() before the other library runs",
    use_rmm="cupy.cuda.set_allocator(rmm.allocators.cupy.rmm_cupy_allocator)",
)

NUMBA: Final = Library(
    "Numba", wait_code="`event.record({other}); event.wait({waiter})`", default_stream="cuda.default_stream()"
)

# Its one pool is of pinned memory. Its device memory is RMM's.
CUDF: Final = Library(
    "cuDF",
    "pool",
    alignment=256,
    frees_by_address=True,
    chooses_its_copies=True,
    leak_fix="Drop each of cuDF's readers and writers when its step ends.",
)

JAX: Final = Library("JAX", chooses_its_copies=True)

LIBRARIES: Final = {
    "torch": TORCH,
    "cupy": CUPY,
    "numba": NUMBA,
    "rmm": RMM,
    "cudf": CUDF,
    "jax_plugins": JAX,
    "cuda": CUDA,
}
"""By the name of their Python package, which is also a pool's `library`. Advice prefers the earlier ones' terms."""

_UNKNOWN: Final = Library()


def library_named(name: str) -> Library:
    return LIBRARIES.get(name, _UNKNOWN)


def library_of_pool(pool: Pool) -> Library:
    return library_named(pool.library)


def pools_where(meta: Meta, fact: Callable[[Library], bool]) -> Mask:
    """For each of the trace's pools, whether the fact holds of its library."""
    return np.array([fact(library_of_pool(pool)) for pool in meta.pools], bool)


def pool_name(pool: Pool) -> str:
    """`PyTorch's pinned allocator`, or `RMM's arena resource`."""
    library = library_of_pool(pool)
    if library is CUDA or library is _UNKNOWN:
        return str(pool)
    if library.pool_noun:
        return f"{library.title}'s {'pinned ' if pool.kind == 'pinned' else ''}{library.pool_noun}"
    return f"{library.title}'s {'pool' if pool.kind == 'pool' else f'{pool.kind} resource'}"
