"""RMM's memory resources."""

import ctypes
from collections.abc import Collection
from pathlib import Path
from typing import Any

from allotrace.analysis.model.libraries import library_named
from allotrace.replay.allocators import ALIGNMENT, MAX_BYTES
from allotrace.replay.libraries.base import PASSING_KINDS, Binding, RealAllocator, RecordedPool, StreamHandle, number
from allotrace.replay.requests import Reason
from allotrace.replay.spec import Spec
from allotrace.units import GIB, MIB, TIB

_CHUNK_BLOCKS = 128


class RmmBinding(Binding):
    stream_imports = ("from rmm.pylibrmm.stream import Stream",)

    def recorded(self, pool: RecordedPool) -> Spec:
        kind, base = pool.kind, pool.base
        first = pool.first_slabs[0] // ALIGNMENT * ALIGNMENT if pool.first_slabs else 0
        if kind in PASSING_KINDS:
            return Spec(kind) if kind in ("managed", "async") else base
        if kind == "arena":
            return Spec("arena", {"size": min(max(first, MIB), TIB)} if first else {}, base)
        upstream = Spec("pool", {"initial": first}, base) if pool.is_over_pool else base
        if kind == "fixed":
            return Spec("fixed", _chunk(first if pool.bin_slabs else 0, pool), upstream)
        if kind == "binning":
            return Spec("binning", _bins(pool, first), upstream)
        spec, grown = Spec("pool", {"initial": first}, base), sum(pool.first_slabs[1:])
        # With no maximum it doubles, or halves that on a full card. With one, it takes half of what is left.
        if grown > pool.second_request + ALIGNMENT and (first % grown or (first // grown).bit_count() != 1):
            return spec.having(max=min(first + 2 * grown, MAX_BYTES) // ALIGNMENT * ALIGNMENT)
        return spec

    def create(self, spec: Spec, limit: int | None) -> RealAllocator:
        return Rmm(spec, limit)

    def reason_for(self, error: MemoryError, spec: Spec, limit: int | None) -> Reason:
        for words, reason in (
            ("Maximum allocation size", Reason.TOO_LARGE),
            ("No room in arena", Reason.ARENA_FULL),
            ("Not enough room to grow", Reason.POOL_LIMIT),
        ):
            if words in str(error):
                return reason
        return Reason.CARD_FULL

    def construction(self, spec: Spec, variable: str, limit: int | None) -> list[str]:
        lines = ["import rmm"]
        for link in reversed(list(spec)):
            keywords = [f"{key}={number(value)}" for key, value in _keywords(link).items()]
            arguments = [variable, *keywords] if link.upstream else keywords
            lines.append(f"{variable} = rmm.mr.{link.allocator.constructor}({', '.join(arguments)})")
            if limit is not None and not link.upstream:
                lines.append(f"{variable} = rmm.mr.LimitingResourceAdaptor({variable}, {number(limit)})")
        return lines

    def adoption(self, spec: Spec, libraries: Collection[str]) -> list[str]:
        lines = [*self.construction(spec, "mr", None), "rmm.mr.set_current_device_resource(mr)"]
        for name in sorted(libraries):
            if code := library_named(name).use_rmm:
                lines += [f"import {name}, rmm.allocators.{name}", code]
        return lines

    def allocation(self, variable: str, block: str, size: str, stream: str) -> list[str]:
        return [f"{block} = {variable}.allocate({size}, Stream(Handle({stream})))"]

    def release(self, variable: str, address: str, size: str, stream: str) -> str:
        return f"{variable}.deallocate({address}, {size}, Stream(Handle({stream})))"


def _chunk(slab: int, pool: RecordedPool) -> dict[str, int]:
    """The most blocks, up to RMM's default count, into which the slab divides. With no slab seen, a least guess."""
    size = min(max(-(-pool.largest_block // ALIGNMENT), 1) * ALIGNMENT, TIB // _CHUNK_BLOCKS)
    counts = [
        count for count in range(1, _CHUNK_BLOCKS + 1) if not slab % (count * ALIGNMENT) and slab // count >= size
    ]
    if counts:
        return {"size": slab // counts[-1], "blocks": counts[-1]}
    return {"size": size, "blocks": 1} if pool.is_over_pool else {"size": max(size, MIB)}


def _bins(pool: RecordedPool, first: int) -> dict[str, int]:
    """Each bin takes a slab as it is made. Inside a pool that is not seen, so they are the default, if those fit."""
    sizes = [slab // _CHUNK_BLOCKS for slab in pool.bin_slabs]
    if sizes and all(size.bit_count() == 1 and ALIGNMENT <= size <= GIB for size in sizes):
        return {"min": min(sizes), "max": max(sizes)}
    is_small = pool.is_over_pool and len(pool.first_slabs) == 1 and first < 2 * MIB * _CHUNK_BLOCKS
    return {"min": ALIGNMENT, "max": ALIGNMENT} if is_small else {}


def _keywords(link: Spec) -> dict[str, int]:
    """The keyword arguments of one link's constructor."""
    values = {keyword: link.options[key] for key, keyword in link.allocator.options.items() if key in link.options}
    return {key: value.bit_length() - 1 if key.endswith("_exponent") else value for key, value in values.items()}


class Rmm:
    def __init__(self, spec: Spec, limit: int | None) -> None:
        import rmm
        from rmm.pylibrmm.stream import Stream

        self._wrap = Stream
        self._limiter: Any = None
        resource: Any = None
        for link in reversed(list(spec)):
            constructor = getattr(rmm.mr, link.allocator.constructor)
            resource = constructor(*([resource] if link.upstream else []), **_keywords(link))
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
        return self._wrap(StreamHandle(handle))

    def trim(self) -> None:
        """RMM has no call for this."""

    def limited_bytes(self) -> int:
        return int(self._limiter.get_allocated_bytes()) if self._limiter else 0
