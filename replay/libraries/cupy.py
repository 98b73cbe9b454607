"""CuPy's memory pool."""

import os
from collections.abc import Collection
from typing import Any

from allotrace.replay.libraries.base import Binding, RealAllocator, RecordedPool, StreamHandle, lowest_limit, number
from allotrace.replay.spec import Spec

_DIRECT = {"cuda": "None", "managed": "cupy.cuda.malloc_managed", "async": "cupy.cuda.MemoryAsyncPool().malloc"}


class CuPyBinding(Binding):
    def recorded(self, pool: RecordedPool) -> Spec:
        return Spec("cupy", {}, pool.base if pool.base.name == "managed" else Spec("cuda"))

    def create(self, spec: Spec, limit: int | None) -> RealAllocator:
        return CuPy(spec, lowest_limit(spec, limit))

    def construction(self, spec: Spec, variable: str, limit: int | None) -> list[str]:
        upstream = "cupy.cuda.malloc_managed" if spec.base == "managed" else ""
        lines, limit = ["import cupy", f"{variable} = cupy.cuda.MemoryPool({upstream})"], lowest_limit(spec, limit)
        return lines if limit is None else [*lines, f"{variable}.set_limit(size={number(limit)})"]

    def adoption(self, spec: Spec, libraries: Collection[str]) -> list[str]:
        return [*self.construction(spec, "mr", None), "cupy.cuda.set_allocator(mr.malloc)"]

    def equivalent(self, spec: Spec) -> list[str]:
        allocator = _DIRECT.get(str(spec))
        return ["import cupy", f"cupy.cuda.set_allocator({allocator})"] if allocator else []

    def allocation(self, variable: str, block: str, size: str, stream: str) -> list[str]:
        use = f"cupy.cuda.Stream.from_external(Handle({stream})).use()"
        return [use, f"{block} = ({block}_owner := {variable}.malloc({size})).ptr"]

    def release(self, variable: str, address: str, size: str, stream: str) -> str:
        return f"{address.partition(' ')[0]}_owner = None" if address.startswith("block") else ""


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
            return self._cuda.Stream.from_external(StreamHandle(handle))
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
