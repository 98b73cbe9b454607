"""One section of an outline, as a batch's metadata holds it. docs/reference/trace-format.md describes it."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.compat import Self

SECTION_KEY: Final = b"allotrace.outline"

Numbers = NDArray[np.int64]
"""Events, by their numbers in the whole trace."""


@dataclass(frozen=True)
class Figures:
    """The memory of one device. `low`, `high` and `reserved` have a value for each stretch."""

    device: int  # -1 for the host's page-locked memory
    low: NDArray[np.int64]  # the fewest live bytes
    high: NDArray[np.int64]  # the most
    reserved: NDArray[np.int64]  # the most reserved bytes
    final: int  # the live bytes after the last event
    pools: list[int]  # those that served blocks
    slab_pools: list[int]  # those that had slabs


@dataclass(frozen=True)
class Change:
    """How a set of events at the section's end differs from that at its start."""

    added: Numbers
    removed: Numbers

    @classmethod
    def between(cls, before: Numbers, after: Numbers) -> Self:
        return cls(np.setdiff1d(after, before, assume_unique=True), np.setdiff1d(before, after, assume_unique=True))


@dataclass(frozen=True)
class Section:
    """Whole batches of events, cut into stretches of `stretch` events. The last stretch may be shorter."""

    start: int
    stop: int
    stretch: int
    times: NDArray[np.int64]  # of each stretch's first event, and then of the section's last
    devices: list[Figures]
    state: Change  # the events that, replayed alone, give the blocks, streams, CUDA events and marks that are open
    cited: Change  # those that matter only for their side records, or as the first use of a stream
    late_slabs: list[tuple[int, int]]  # allocations that earlier sections took for live blocks, each with its pool

    def to_json(self) -> bytes:
        import msgspec  # here, because a traced program imports this module

        # Differences are mostly small, and so short.
        return msgspec.json.encode(self, enc_hook=lambda array: np.diff(array, prepend=0).tolist())

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        """Raises ValueError if it is not a section. Keys from later releases are ignored."""
        import msgspec

        try:
            section = msgspec.json.decode(text, type=cls, dec_hook=_from_differences)
        except (msgspec.DecodeError, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None
        section._check()
        return section

    def _check(self) -> None:
        if not (0 <= self.start < self.stop < 1 << 62 and 0 < self.stretch < 1 << 62):
            raise ValueError("a section holds no events")
        curves = [curve for each in self.devices for curve in (each.low, each.high, each.reserved)]
        if {len(self.times) - 1, *map(len, curves)} != {-((self.start - self.stop) // self.stretch)}:
            raise ValueError("a section's lists differ in length")
        if any(values.min() < 0 or values.max() >= 1 << 62 for values in (self.times, *curves)):
            raise ValueError("a section holds a value out of range")
        if (np.diff(self.times) < 0).any():
            raise ValueError("a section's times are not in order")
        if not all(-1 <= each.device < 1 << 15 and 0 <= each.final < 1 << 62 for each in self.devices):
            raise ValueError("a section holds a value out of range")
        for change in (self.state, self.cited):
            if (np.diff(np.concatenate([[self.start - 1], change.added, [self.stop]])) <= 0).any():
                raise ValueError("a section adds events that are not its own")


def _from_differences(_: type, stored: Any) -> NDArray[np.int64]:
    if not isinstance(stored, list) or (array := np.array(stored, np.int64)).ndim != 1:
        raise ValueError("expected a list of integers")
    return np.cumsum(array)
