"""What each call site allocated."""

from dataclasses import dataclass
from typing import Final, Self

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Flag

OLDER_SITE: Final = -2
"""The block was there when the trace began, and came with no stack."""


def sites_of(analysis: Analysis, blocks: Rows) -> NDArray[np.int32]:
    """Where each block was allocated: an index into `stacks.frames`, NONE or OLDER_SITE."""
    rows = analysis.blocks.alloc[blocks]
    sites: NDArray[np.int32] = analysis.sites.site[analysis.events.stack[rows]]
    unknown = np.flatnonzero(sites == NONE)
    sites[unknown[analysis.events.has(Flag.IMPLICIT, rows[unknown])]] = OLDER_SITE
    return sites


@dataclass(frozen=True)
class SiteTotals:
    """Columns with one entry for each site."""

    site: Rows
    count: NDArray[np.int64]
    bytes: NDArray[np.int64]
    live: list[NDArray[np.int64]]  # bytes, just after each of the rows that were asked about
    largest: Rows  # a block

    @classmethod
    def of(cls, analysis: Analysis, blocks: Rows, rows: list[int]) -> Self:
        table = analysis.blocks
        slots, room = sites_of(analysis, blocks) - OLDER_SITE, len(analysis.trace.stacks.frames) - OLDER_SITE
        sizes, alloc, free = table.size[blocks], table.alloc[blocks], table.free[blocks]
        counts = np.bincount(slots, minlength=room)
        used = np.flatnonzero(counts)

        def total(which: Mask | slice) -> NDArray[np.int64]:
            sums = np.zeros(room, np.int64)
            np.add.at(sums, slots[which], sizes[which])
            return sums[used]

        most, largest = np.zeros(room, np.int64), np.full(room, len(table))
        np.maximum.at(most, slots, sizes)
        winners = np.flatnonzero(sizes == most[slots])
        np.minimum.at(largest, slots[winners], blocks[winners].astype(largest.dtype))
        live = [total((alloc <= row) & ((free == NONE) | (free > row))) for row in rows]
        return cls(used + OLDER_SITE, counts[used], total(slice(None)), live, largest[used])
