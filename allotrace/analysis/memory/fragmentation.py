"""How a pool's slabs were occupied at one moment: the gaps, and the blocks that keep them apart."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.trace.events import Rows
from allotrace.trace.schema import Flag


@dataclass(frozen=True)
class Occupancy:
    gaps: NDArray[np.int64]  # the size of each free range
    pins: Rows  # blocks no larger than the free space beside them
    pinned: NDArray[np.int64]  # each pin's share of that space

    @property
    def largest_gap(self) -> int:
        return int(self.gaps.max(initial=0))

    @classmethod
    def of(cls, analysis: Analysis, slabs: Rows, tenants: Rows, alignment: int) -> Self:
        """`tenants` are the blocks that the pool cannot reuse; each takes its size rounded up to `alignment`."""
        blocks = analysis.blocks
        if not len(slabs):
            return cls(np.zeros(0, np.int64), np.zeros(0, np.intp), np.zeros(0, np.int64))
        starts, ends = _spans(analysis, slabs)
        tenants = tenants[np.argsort(blocks.address[tenants], kind="stable")]
        at = blocks.address[tenants].astype(np.int64)
        span = np.searchsorted(starts, at, "right") - 1
        inside = (span >= 0) & (at < ends[span])
        tenants, at, span = tenants[inside], at[inside], span[inside]
        sizes = -(-blocks.size[tenants] // alignment) * alignment

        first, last = np.diff(span, prepend=-1) != 0, np.diff(span, append=len(starts)) != 0
        before = np.maximum(at - np.where(first, starts[span], np.roll(at + sizes, 1)), 0)
        after = np.maximum(np.where(last, ends[span], np.roll(at, -1)) - at - sizes, 0)
        gaps = np.concatenate([before, after[last], np.delete(ends - starts, span)])
        # A gap between two blocks is half the doing of each.
        shares = np.where(first, before, before // 2) + np.where(last, after, after // 2)
        is_pin = (before + after >= sizes) & (shares > 0)
        return cls(gaps[gaps > 0], tenants[is_pin], shares[is_pin])


def _spans(analysis: Analysis, slabs: Rows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The slabs' ranges in order. Mappings that touch are one range, since a block can span them."""
    blocks = analysis.blocks
    slabs = slabs[np.argsort(blocks.address[slabs])]
    starts = blocks.address[slabs].astype(np.int64)
    ends = starts + blocks.size[slabs]
    mapped = analysis.events.has(Flag.VIRTUAL, blocks.alloc[slabs])
    apart = ~(mapped[1:] & mapped[:-1] & (starts[1:] == ends[:-1]))
    return starts[append(True, apart)], ends[append(apart, True)]
