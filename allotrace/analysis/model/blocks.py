"""Every block's life, and the block behind every address."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.past import Kept, Past
from allotrace.trace.block_lives import LARGEST_BLOCK, Resumed, follow_blocks
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.trace import Trace


class _Carried(NamedTuple):
    blocks: Resumed
    references: tuple[NDArray[np.int32], ...]  # target, copied and pointee, for the carried rows


class Blocks:
    """Columns indexed by block id, and the blocks that each event and pointer refers to.

    An address refers to the innermost block that holds it or last held it, so that block may be a freed one.
    """

    def __init__(self, trace: Trace, past: Past | None = None) -> None:
        self.past = past = past or Past(trace)
        events, carried = trace.events, past.before("blocks", _Carried(Resumed(), ()))
        outputs = follow_blocks(events, trace.pointers, carried.blocks)
        for column, earlier in zip(outputs, carried.references, strict=False):
            column[: len(earlier)] = earlier
        target, source, pointee, table, handovers, extents = outputs
        self.table, self._pointer_rows = table, trace.pointers["row"]
        self.first_new = len(carried.blocks.table)
        """The blocks before this one were carried from earlier windows."""
        self.extents: NDArray[np.void] = extents
        """The block that holds each range of addresses at the end, or last held it."""

        self.target: NDArray[np.int32] = target
        """For each event, the block at its `address`."""
        self.copied: NDArray[np.int32] = source
        """For the trace's copies in turn, the block at the `source`."""
        self._events, self._is_replay = events, trace.meta.source == "replay"
        self.pointee: NDArray[np.int32] = pointee
        """For each of the trace's pointers, the block it points into."""
        self.handovers: NDArray[np.void] = handovers
        """Each time a pool gave a block bytes that an earlier one had held, in the tenants' order."""

        self.alloc: NDArray[np.int32] = table["alloc"].copy()
        """The row that allocated the block."""
        self.free: NDArray[np.int32] = table["free"].copy()
        """The row at which the program gave it up, or NONE. An empty block ends on the row that made it."""
        self.reclaim: NDArray[np.int32] = table["reclaim"]
        """The row from which its allocator could reuse it, or NONE."""
        self.freed_by_call: Mask = table["freed_by_call"]
        """False when it lives on, or went with its slab, with a device reset, or by a free that we did not see."""
        self.parent: NDArray[np.int32] = table["parent"]
        """The slab that it starts in, or NONE. A block outlives a slab that `is_suspended`."""

        rows = self.alloc.astype(np.intp)
        self.address: NDArray[np.uint64] = events.address.take(rows)
        self.size: NDArray[np.int64] = np.minimum(events.size.take(rows), LARGEST_BLOCK).view(np.int64)
        """The bytes asked for."""
        self.pool: NDArray[np.int16] = events.pool.take(rows)
        self.stream: NDArray[np.int32] = events.stream.take(rows)
        self.stack: NDArray[np.int32] = events.stack.take(rows)
        self._flags = events.flags.take(rows)
        self.is_slab: Mask = past.highest_ever("slabs", table["has_children"] | (events.within.take(rows) != 0), rows)
        """Memory that a pool holds for its blocks: reserved, not live."""

        self.memory: NDArray[np.uint8] = events.memory.take(rows)
        self.device: NDArray[np.int16] = events.device.take(rows)
        depths = table["depth"] * (self.parent != NONE)
        for depth in range(1, int(depths.max(initial=0)) + 1):
            inside = np.flatnonzero(depths == depth)
            slabs = self.parent.take(inside).astype(np.intp)
            self.memory[inside], self.device[inside] = self.memory.take(slabs), self.device.take(slabs)

    def __len__(self) -> int:
        return len(self.alloc)

    def took_slab_along(self, freed: Rows) -> Mask:
        """For freed blocks, whether the slab was freed during the block's own free.

        Never in a replay, where a later call's result is the one that it had under the recorded allocator.
        """
        time, parent, free = self._events.time, self.parent[freed], self.free[freed]
        is_during = time[self.free[parent]] <= time[free] + self._events.duration[free]
        return np.asarray((parent != NONE) & (self.free[parent] > free) & is_during & (not self._is_replay))

    def has(self, flag: int) -> Mask:
        """Whether each block's allocation carries any bit of `flag`."""
        return np.asarray(self._flags & np.uint32(flag) != 0)

    def named_by(self, rows: Rows) -> NDArray[np.int32]:
        """The blocks that these rows and their pointers refer to, with repeats and NONE."""
        return np.concatenate(self._references(rows))

    def _references(self, rows: Rows) -> tuple[NDArray[np.int32], ...]:
        copies, pointers = self._referring_rows
        first, end = (np.searchsorted(pointers, rows.astype(np.int32), side) for side in ("left", "right"))
        counts = end - first
        own = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
        copied = self.copied[np.searchsorted(copies, rows[self._events.op[rows] == Op.COPY])]
        return self.target[rows], copied, self.pointee[own]

    @cached_property
    def _referring_rows(self) -> tuple[Rows, Rows]:
        return self._events.where(Op.COPY), np.ascontiguousarray(self._pointer_rows)

    def carry(self, kept: Kept) -> None:
        """Leaves the kept blocks for the next window. They must include those of the `extents`."""
        table, extents = self.table[kept.blocks], self.extents.copy()
        for name in ("alloc", "free", "reclaim"):
            table[name] = kept.new_rows(table[name])
        table["parent"], extents["block"] = kept.new_blocks(table["parent"]), kept.new_blocks(extents["block"])
        references = tuple(map(kept.new_blocks, self._references(kept.rows)))
        self.past.leave("blocks", _Carried(Resumed(len(kept.rows), table, extents), references))

    @cached_property
    def source(self) -> NDArray[np.int32]:
        """For each event that is a copy, the block at its `source`. Else NONE."""
        return self.source_of(slice(None))

    def source_of(self, rows: Rows | slice) -> NDArray[np.int32]:
        """`source[rows]`, without keeping a column as long as the trace."""
        source = np.full(len(self._events), NONE, np.int32)
        source[self._events.op == Op.COPY] = self.copied
        return source[rows]

    @cached_property
    def on_device(self) -> Mask:
        """Device and managed memory, as against the host's page-locked memory."""
        return np.asarray((self.memory != Memory.PINNED) & (self.memory != Memory.REGISTERED))

    @cached_property
    def is_suspended(self) -> Mask:
        """The slabs that the program unmapped behind their pool's back. Their blocks live on, and wait for a remap."""
        slabs = np.flatnonzero(self.is_slab & (self.free != NONE))
        slabs = slabs[self._events.has(Flag.VIRTUAL, self.free[slabs])]
        events, free = self._events, self.free[slabs]
        is_suspended = np.zeros(len(self), bool)
        is_suspended[slabs] = (events.op[free] == Op.FREE) & (events.within[free] == 0)
        return is_suspended

    def unmapped_by(self, blocks: Rows, rows: Rows) -> NDArray[np.int32]:
        """For each live block and row, the unmap that had left the block without memory there; else NONE."""
        unmap, parents = np.full(len(blocks), NONE, np.int32), self.parent[blocks]
        late = np.flatnonzero((parents != NONE) & self.is_suspended[parents] & ~self.is_live(parents, rows))
        late = late[np.argsort(parents[late], kind="stable")]
        mappings = np.flatnonzero((self.pool == 0) & self.has(Flag.VIRTUAL))
        for uses in np.split(late, np.flatnonzero(np.diff(parents[late])) + 1) if len(late) else ():
            offsets = self.address[parents[uses[0]]] - self.address[mappings]
            here = mappings[offsets < self.size[mappings].view(np.uint64)]
            latest = here[np.searchsorted(self.alloc[here], rows[uses]) - 1] if len(here) else parents[uses]
            unmap[uses] = np.where(self.is_live(latest, rows[uses]), NONE, self.free[latest])
        return unmap

    def is_held_after(self, row: Row, blocks: Rows | slice = slice(None)) -> Mask:
        """Whether each block had been allocated, and not yet freed, just after this row."""
        return np.asarray((self.alloc[blocks] <= row) & self.is_live(blocks, row + 1))

    def is_live(self, blocks: Rows | slice | int, rows: Rows | int) -> Mask:
        """Whether each block, which must not be NONE, was still the program's when its row began."""
        free = self.free[blocks]
        return np.asarray((free == NONE) | (free >= rows))
