"""What each call site allocated."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.call_sites import OLDER_SITE
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import Row


@dataclass(frozen=True)
class SiteTotals:
    """Columns with one entry for each site."""

    site: Rows
    count: NDArray[np.int64]
    bytes: NDArray[np.int64]
    live: list[NDArray[np.int64]]  # bytes, just after each of the rows that were asked about
    largest: Rows  # a block

    @classmethod
    def of(cls, analysis: Analysis, blocks: Rows, rows: list[Row]) -> Self:
        table = analysis.blocks
        slots, room = analysis.accounts.sites_of(blocks) - OLDER_SITE, len(analysis.trace.stacks.frames) - OLDER_SITE
        sizes = table.size[blocks]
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
        live = [total(table.is_held_after(row, blocks)) for row in rows]
        return cls(used + OLDER_SITE, counts[used], total(slice(None)), live, largest[used])
