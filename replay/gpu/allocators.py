"""The real allocators behind one interface. A stream is a driver handle, and 0 is the default stream."""

import ctypes
import os
from pathlib import Path
from typing import Any, Protocol

from allotrace.replay.requests import Reason
from allotrace.replay.setup_code import rmm_constructor, torch_setting
from allotrace.replay.spec import Spec


class Allocator(Protocol):
    c_functions: tuple[Any, Any] | None
    """Its allocate and deallocate for the native loop, if it has any."""

    def stream(self, handle: int) -> Any:
        """The library's own object for a stream."""

    def allocate(self, size: int, stream: Any) -> int:
        """Raises MemoryError."""

    def deallocate(self, address: int, size: int, stream: Any) -> None: ...

    def trim(self) -> None: ...

    def limited_bytes(self) -> int:
        """What counts against the limit, when there is one."""


def make_allocator(spec: Spec, limit: int | None) -> Allocator:
    """`limit` caps what it may take from CUDA."""
    if spec.name in ("cupy", "torch"):
        limits = [size for size in (limit, spec.options.get("max")) if size is not None]
        return (CuPy if spec.name == "cupy" else Torch)(spec, min(limits, default=None))
    return Rmm(spec, limit)


def reason_for(error: MemoryError, spec: Spec, limit: int | None) -> Reason:
    if spec.name in ("cupy", "torch"):
        is_own = "max" in spec.options and (limit is None or spec.options["max"] <= limit)
        return Reason.POOL_LIMIT if is_own else Reason.CARD_FULL
    for words, reason in (
        ("Maximum allocation size", Reason.TOO_LARGE),
        ("No room in arena", Reason.ARENA_FULL),
        ("Not enough room to grow", Reason.POOL_LIMIT),
    ):
        if words in str(error):
            return reason
    return Reason.CARD_FULL


class _Handle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class Rmm:
    def __init__(self, spec: Spec, limit: int | None) -> None:
        import rmm
        from rmm.pylibrmm.stream import Stream

        self._wrap = Stream
        self._limiter: Any = None
        resource: Any = None
        for link in reversed(list(spec)):
            name, keywords = rmm_constructor(link)
            resource = getattr(rmm.mr, name)(*([resource] if link.upstream else []), **keywords)
            if limit is not None and not link.upstream:
                self._limiter = resource = rmm.mr.LimitingResourceAdaptor(resource, limit)
        # Bound here, so that a timed call goes straight to RMM.
        self.allocate, self.deallocate = resource.allocate, resource.deallocate
        # RMM ships two C functions, meant for PyTorch, that serve from the current resource.
        self.c_functions: tuple[Any, Any] | None = None
        if paths := [path for root in rmm.__path__ for path in Path(root).glob("librmm/_torch_allocator.so")]:
            rmm.mr.set_current_device_resource(resource)
            library = ctypes.CDLL(str(paths[0]))
            self.c_functions = library.allocate, library.deallocate

    def stream(self, handle: int) -> Any:
        return self._wrap(_Handle(handle))

    def trim(self) -> None:
        """RMM has no call for this."""

    def limited_bytes(self) -> int:
        return int(self._limiter.get_allocated_bytes()) if self._limiter else 0


class CuPy:
    c_functions: tuple[Any, Any] | None = None

    def __init__(self, spec: Spec, limit: int | None) -> None:
        os.environ.pop("CUPY_GPU_MEMORY_LIMIT", None)
        import cupy

        self._cuda = cupy.cuda
        self._pool = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed if spec.base == "managed" else None)
        if limit is not None:
            self._pool.set_limit(size=max(limit, 1))
        self._current = None
        self._blocks: dict[int, object] = {}

    def stream(self, handle: int) -> Any:
        if not handle:
            return self._cuda.Stream.null
        if hasattr(self._cuda.Stream, "from_external"):
            return self._cuda.Stream.from_external(_Handle(handle))
        return self._cuda.ExternalStream(handle)

    def allocate(self, size: int, stream: Any) -> int:
        if stream is not self._current:
            self._current = stream.use()
        block = self._pool.malloc(size)
        self._blocks[block.ptr] = block
        return int(block.ptr)

    def deallocate(self, address: int, size: int, stream: Any) -> None:
        del self._blocks[address]

    def trim(self) -> None:
        self._pool.free_all_blocks()

    def limited_bytes(self) -> int:
        return int(self._pool.total_bytes())


class Torch:
    c_functions: tuple[Any, Any] | None = None

    def __init__(self, spec: Spec, limit: int | None) -> None:
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"):
            os.environ.pop(name, None)
        if setting := torch_setting(spec):
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = setting
        import torch

        self._cuda = torch.cuda
        torch.cuda.init()
        if limit is not None:
            # PyTorch multiplies back and truncates.
            torch.cuda.set_per_process_memory_fraction(min(1.0, (limit + 0.5) / torch.cuda.mem_get_info()[1]))
        # The public wrappers take several times as long as the allocator itself.
        self._allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self._delete = torch._C._cuda_cudaCachingAllocator_raw_delete

    def stream(self, handle: int) -> Any:
        return handle

    def allocate(self, size: int, stream: Any) -> int:
        try:
            return int(self._allocate(size, stream))
        except self._cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None

    def deallocate(self, address: int, size: int, stream: Any) -> None:
        self._delete(address)

    def trim(self) -> None:
        self._cuda.empty_cache()

    def limited_bytes(self) -> int:
        return int(self._cuda.memory_reserved())
