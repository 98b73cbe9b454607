"""What a library must provide for its allocators to be replayed, recognised in a trace, and written as code."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from allotrace.replay.requests import Reason
from allotrace.replay.spec import Spec
from allotrace.units import GIB, MIB

PASSING_KINDS = ("cuda", "system", "limiting", "managed", "async")
"""The kinds of pool that pass each request on to CUDA."""


class RecordedPool(NamedTuple):
    """What a trace shows of a pool."""

    kind: str
    base: Spec  # cuda, managed or async
    first_slabs: Sequence[int]  # the sizes of the first two; where none is seen, of one that would hold its blocks
    second_request: int  # the size of the block for which it took the second
    largest_block: int
    bin_slabs: Sequence[int]  # the sizes of those that fixed-size resources took as they were made
    is_over_pool: bool  # its first slab was taken by one of RMM's pools, under it
    is_mapped: bool | None  # whether its slabs are mapped pages; None if it has none
    settings: Mapping[str, str]


class RealAllocator(Protocol):
    """A stream is a driver handle, and 0 is the default stream."""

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


class Binding(ABC):
    """Only names from here and numbers go into the code, since a trace may be a stranger's."""

    stream_imports: tuple[str, ...] = ()
    """The lines that `allocation` and `release` need."""
    needs_handle_class = True
    """Whether they pass streams as a `Handle`, which is an int with `__cuda_stream__`."""

    @abstractmethod
    def recorded(self, pool: RecordedPool) -> Spec: ...

    @abstractmethod
    def create(self, spec: Spec, limit: int | None) -> RealAllocator:
        """Imports the library. `limit` caps what the allocator may take from CUDA."""

    def reason_for(self, error: MemoryError, spec: Spec, limit: int | None) -> Reason:
        is_own = "max" in spec.options and (limit is None or spec.options["max"] <= limit)
        return Reason.POOL_LIMIT if is_own else Reason.CARD_FULL

    @abstractmethod
    def construction(self, spec: Spec, variable: str, limit: int | None) -> list[str]:
        """Python that sets the allocator up, with its imports."""

    @abstractmethod
    def adoption(self, spec: Spec, libraries: Collection[str]) -> list[str]:
        """Python that makes a program use the allocator. `libraries` are those whose pools it has now."""

    def equivalent(self, spec: Spec) -> list[str]:
        """Python that makes this library take each block from CUDA as `spec` does, without RMM; empty if it cannot."""
        return []

    @abstractmethod
    def allocation(self, variable: str, block: str, size: str, stream: str) -> list[str]:
        """Python that allocates from the allocator in `variable`, and gives the address the name `block`."""

    @abstractmethod
    def release(self, variable: str, address: str, size: str, stream: str) -> str: ...


class StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def lowest_limit(spec: Spec, limit: int | None) -> int | None:
    return min((size for size in (limit, spec.options.get("max")) if size is not None), default=None)


def number(count: int) -> str:
    """`1536 << 20` for a whole number of MiB."""
    for unit, shift in ((GIB, 30), (MIB, 20)):
        if count and count % unit == 0:
            return f"{count // unit} << {shift}"
    return str(count)
