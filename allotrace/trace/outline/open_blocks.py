"""The blocks of one section, with those that were open at its start.

The rules of what counts as live or reserved are those of `Accounts` in the analysis, and a test holds the two together.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.block_lives import LARGEST_BLOCK, follow_blocks
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.outline.section import Figures
from allotrace.trace.schema import NONE, POINTER, Flag, Memory, Op

BLOCK_OPS: Final = (Op.ALLOC, Op.FREE, Op.RECLAIM, Op.VIRTUAL, Op.DEVICE_RESET)
BLOCK_COLUMNS: Final = ("op", "result", "flags", "address", "size", "pool", "within", "device", "memory")
"""No other event or column bears on a block's life."""

HOST: Final = -1


class SectionBlocks:
    """Columns indexed by block."""

    def __init__(self, events: Events, later_owners: NDArray[np.int16]) -> None:
        """`events` hold only BLOCK_OPS. For each, `later_owners` has the pool that will cut its block up, or 0."""
        self._events = events
        table, self._handovers = follow_blocks(events, np.zeros(0, POINTER))[3:5]
        self.alloc, self._free, self._reclaim, self._parent = (
            table[name].astype(np.intp) for name in ("alloc", "free", "reclaim", "parent")
        )
        self._has_children: Mask = table["has_children"].copy()
        self._inside = inside = np.flatnonzero(self._parent != NONE)
        self._start = events.address[self.alloc]
        self._size = np.minimum(events.size[self.alloc], LARGEST_BLOCK).view(np.int64)

        pool, self.owner = events.pool[self.alloc], events.within[self.alloc]
        self.is_unmarked_slab: Mask = self._has_children & (self.owner == 0)
        """Only its blocks show that it is a slab."""
        self.owner = np.where(self.owner, self.owner, later_owners[self.alloc])
        self._is_slab = self._has_children | (self.owner != 0)
        self.owner[self._parent[inside]] = pool[inside]
        pool[inside] = self.owner[self._parent[inside]]
        self._pool = pool

        memory = events.memory[self.alloc]
        on_host = (memory == Memory.PINNED) | (memory == Memory.REGISTERED)
        self._place = np.where(on_host, np.int16(HOST), np.maximum(events.device[self.alloc], 0))
        depths = table["depth"][inside]
        for depth in range(1, int(depths.max(initial=0)) + 1):
            some = inside[depths == depth]
            self._place[some] = self._place[self._parent[some]]

    def figures(self, firsts: Rows, stops: Rows) -> list[Figures]:
        """For stretches that lie end to end. `firsts` and `stops` count the rows up to their first and last events."""
        found, is_ours = [], ~self._events.has(Flag.EXTERNAL, self.alloc)
        for device in _distinct(self._place[is_ours], HOST):
            here = is_ours & (self._place == device)
            is_live = here & ~self._is_slab
            live = self._levels(is_live, self._free)
            reserved = self._levels(here & (self._parent == NONE), self._reclaim)
            extremes = ((np.minimum, live), (np.maximum, live), (np.maximum, reserved))
            low, high, most = (_extremes(which, levels, firsts, stops) for which, levels in extremes)
            pools = _distinct(self._pool[is_live]), _distinct(self.owner[here & self._is_slab])
            found.append(Figures(device, low, high, most, int(live[-1]), *pools))
        return found

    def _levels(self, chosen: Mask, ends: Rows) -> NDArray[np.int64]:
        """The bytes held after no rows, after one, and so on. The last is repeated."""
        blocks, change = np.flatnonzero(chosen), np.zeros(len(self._events) + 2, np.int64)
        change[self.alloc[blocks] + 1] = sizes = self._size[blocks]
        np.subtract.at(change, ends[blocks] + 1, sizes)
        change[0] = 0  # what never ends was taken from here
        return np.cumsum(change, out=change)

    def open_rows(self) -> Rows:
        """The rows that, replayed alone, leave the same blocks live, held back or waiting to be mapped again."""
        kept, handovers = self._reclaim == NONE, self._handovers
        # A held-back block whose bytes went to another must not be taken for the one that a later reclaim means.
        kept[handovers["tenant"][self._reclaim[handovers["previous"]] == NONE]] = True
        wanted, given_up = kept & self.is_unmarked_slab, np.full(len(kept), NONE)
        if len(mappings := np.flatnonzero(self._events.has(Flag.VIRTUAL, self.alloc))):
            # A mapping over a slab that the program itself unmapped is a slab too, back to the last one with blocks.
            is_unmapped, given_up = self._unmapped_slabs()
            goes_on = (self._free == NONE) | (is_unmapped & (given_up == NONE))
            latest = self._latest_at_each_address(mappings)
            kept[latest := latest[goes_on[latest] & self._has_children[latest]]] = True
            first = self._latest_at_each_address(np.intersect1d(mappings, self._parent[self._inside]))
            wanted[first[np.isin(self._start[first], self._start[latest])]] = True
            # So the mappings that broke such a chain are needed for as long as an earlier link is.
            waiting = np.flatnonzero(self._with_needs(kept | wanted) & is_unmapped)
            kept[mappings[~goes_on[mappings] & np.isin(self._start[mappings], self._start[waiting])]] = True
        kept[self._witnesses(wanted, kept)] = True
        kept = self._with_needs(kept)
        is_open = np.zeros(len(self._events) + 1, bool)  # the last entry serves NONE
        for rows in (self.alloc, self._free, self._reclaim, given_up):
            is_open[rows[kept]] = True
        return np.flatnonzero(is_open[:-1])

    def live_starts(self) -> NDArray[np.uint64]:
        return np.asarray(self._start[self._free == NONE])

    def _unmapped_slabs(self) -> tuple[Mask, Rows]:
        """Those that the program itself unmapped; and for each block, the row that then gave its addresses up."""
        events, free = self._events, self._free
        slabs, given_up = np.flatnonzero(self._has_children & (free != NONE)), np.full(len(free), NONE)
        ends = free[slabs]
        slabs = slabs[(events.op[ends] == Op.FREE) & events.has(Flag.VIRTUAL, ends) & (events.within[ends] == 0)]
        ranges, starts = events.where(Op.VIRTUAL), self._start[slabs]
        for row in ranges[events.address[ranges] != 0][::-1].tolist() if len(slabs) else ():
            given_up[slabs[(free[slabs] < row) & (starts - events.address[row] < events.size[row])]] = row
        return np.isin(np.arange(len(free)), slabs), given_up

    def _latest_at_each_address(self, blocks: Rows) -> Rows:
        return np.asarray(blocks[::-1][np.unique(self._start[blocks[::-1]], return_index=True)[1]])

    def _witnesses(self, slabs: Mask, kept: Mask) -> Rows:
        """A block of each slab, to show that it is one: a kept block, or else the first, which stays the same."""
        children = self._inside[slabs[self._parent[self._inside]]]
        children = children[np.argsort(~kept[children], kind="stable")]
        return np.asarray(children[np.unique(self._parent[children], return_index=True)[1]])

    def _with_needs(self, blocks: Mask) -> Mask:
        """A block needs its slab, and an ended one needs what ended it, which may be another block's allocation."""
        block_of_row = np.full(len(self._events) + 1, NONE)  # the last entry serves NONE
        block_of_row[self.alloc] = np.arange(len(self.alloc))
        found, new = blocks.copy(), np.flatnonzero(blocks)
        while len(new):
            needed = np.concatenate([self._parent[new], block_of_row[self._free[new]]])
            new = np.unique(needed[(needed != NONE) & ~found[needed]])
            found[new] = True
        return found


def _distinct(values: NDArray[np.int16], least: int = 0) -> list[int]:
    return list((np.flatnonzero(np.bincount(np.maximum(values, least).astype(np.intp) - least)) + least).tolist())


def _extremes(which: Any, levels: NDArray[np.int64], firsts: Rows, stops: Rows) -> NDArray[np.int64]:
    """Over the levels from each of `firsts` to the matching one of `stops`, both included."""
    # reduceat also takes the gap between two stretches, whose result is dropped.
    edges = np.column_stack([firsts, stops + 1]).ravel()
    return np.asarray(which.reduceat(levels, edges[:-1])[::2])
