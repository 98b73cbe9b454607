"""Lays blocks out on one axis of addresses, from which the stretches that no block ever used are cut."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE

_KEPT_GAP: Final = 4096
NEVER: Final = np.iinfo(np.int32).max


class BlockColumns(NamedTuple):
    """The part of `Blocks` that the map needs. It keeps no trace in memory."""

    alloc: Rows
    free: Rows
    reclaim: Rows
    address: NDArray[np.uint64]
    size: NDArray[np.int64]
    parent: Rows
    is_slab: Mask


class AddressSpace:
    """Columns indexed by place in `blocks`. A position is a number of bytes along the axis."""

    def __init__(self, table: Blocks | BlockColumns, blocks: Rows) -> None:
        self.table = table
        self.blocks: Rows = blocks[table.size[blocks] > 0].astype(np.int32)
        self.alloc = table.alloc[self.blocks]
        self.end = table.reclaim[self.blocks]
        """The row from which the block's bytes could be used again, or NEVER."""
        self.end[self.end == NONE] = NEVER

        chosen = np.zeros(len(table.size) + 1, bool)  # the last entry serves NONE
        chosen[self.blocks] = True
        outer = self.blocks[~chosen[table.parent[self.blocks]]]
        outer = outer[np.argsort(table.address[outer])]
        starts = table.address[outer].astype(np.float64)
        reach = np.maximum.accumulate(starts + table.size[outer])
        first = np.flatnonzero(starts > append(-np.inf, reach[:-1] + _KEPT_GAP)[: len(starts)])
        self._starts = starts[first]
        lengths = append(reach[first[1:] - 1], reach[-1:]) - self._starts
        self._offsets = append(0, np.cumsum(lengths))
        self.length = float(self._offsets[-1])
        self.position = self.position_of(table.address[self.blocks])

        self.first_positions = (0.0, self.length)
        """Where the address map starts out: on the program's blocks, if they keep to a corner of a large pool."""
        if (used := ~table.is_slab[self.blocks]).any():
            low = float(self.position.min(where=used, initial=np.inf))
            high = float((self.position + table.size[self.blocks]).max(where=used, initial=0))
            if (high - low) * 8 < self.length:
                self.first_positions = (max(low - (high - low) / 8, 0), min(high + (high - low) / 8, self.length))

    def __len__(self) -> int:
        return len(self.blocks)

    def position_of(self, addresses: NDArray[np.uint64]) -> NDArray[np.float64]:
        values = addresses.astype(np.float64)
        stretch = np.searchsorted(self._starts, values, "right") - 1
        return np.asarray(values - (self._starts - self._offsets[:-1])[stretch])

    def address_at(self, position: float) -> int:
        stretch = int(np.clip(np.searchsorted(self._offsets, position, "right") - 1, 0, len(self._starts) - 1))
        return int(self._starts[stretch] + position - self._offsets[stretch])

    def place_of(self, block: BlockId) -> int:
        place = int(self.blocks.searchsorted(np.int32(block)))
        return place if place < len(self) and self.blocks[place] == block else NONE

    def during(self, start: int, stop: int, limit: int = NEVER) -> Rows | None:
        """The places of the blocks that hold bytes in the rows from `start` up to `stop`; None if over the limit."""
        first, end = self.alloc.searchsorted(np.array([start, stop], np.int32)).tolist()
        if end - first > limit:
            return None
        older = self.end[:first] >= start
        if np.count_nonzero(older) + end - first > limit:
            return None
        return np.concatenate([np.flatnonzero(older), np.arange(first, end)])

    def within(self, places: Rows, low: float, high: float) -> Rows:
        """Those of `places` that have bytes between two positions."""
        places = places[self.position[places] <= high]
        return places[self.position[places] + self.table.size[self.blocks[places]] > low]
