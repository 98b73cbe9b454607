"""The room that a run had: how much of a card it could take, and its pools' limits."""

from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.libraries import library_of_pool
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import PoolId, Row
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.side_tables import NO_LIMIT, Table
from allotrace.units import GIB, MIB

CONTEXT_BYTES: Final = GIB
"""What a process's own context and modules are taken to need, where they cannot be told from other processes."""
SLAB_ROUNDING: Final = 20 * MIB
"""The most that a pool adds to a request when it asks CUDA for it."""
LIMIT_FIELDS: Final = ("max_bytes", "upstream_bytes", "live_bytes")


def limits_at(analysis: Analysis, row: Row) -> dict[str, int] | None:
    """The limits of the pool that was asked at this row, by their fields in `pool_limits`; None if not recorded."""
    table = analysis.trace.table("pool_limits")
    found: Table = table[table["row"] == row]
    return {name: int(found[name][0]) for name in LIMIT_FIELDS if found[name][0] > NO_LIMIT} if len(found) else None


def slab_for(analysis: Analysis, pool: PoolId, size: int) -> int:
    """The least that a pool asks of CUDA for a request that none of its slabs can hold."""
    if analysis.trace.meta.pools[pool].library != "torch":
        return size
    return 2 * MIB if size <= MIB else SLAB_ROUNDING if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB


class CardReadings:
    """Each time that a device's free bytes were read: in a sample, or at a failure."""

    def __init__(self, analysis: Analysis, device: int) -> None:
        self._analysis, self._device = analysis, device
        events, samples = analysis.events, analysis.trace.table("device_memory")
        self.total = analysis.trace.meta.device(device).total_bytes
        """0 when unknown."""
        failed = np.flatnonzero((events.result == Result.OUT_OF_MEMORY) & (events.op == Op.ALLOC) & (events.value > 0))
        rows = np.concatenate([samples["row"], failed])
        free = np.concatenate([samples["free_bytes"], events.value[failed]]).clip(0, 1 << 56)
        # Pages that have been created and are not yet mapped are in no block.
        is_kept = (analysis.failures.device_of(rows) == device) & ~(
            events.has(Flag.VIRTUAL, rows) & (events.within[rows] != 0)
        )
        order = np.flatnonzero(is_kept)[np.argsort(rows[is_kept], kind="stable")]
        self.rows: Rows = rows[order]
        self._free: NDArray[np.int64] = free[order]
        self.is_refusal: Mask = np.zeros(len(order), bool)
        """Whether the card turned a request down there. It may do so with a little more free than was asked for."""
        for index in np.flatnonzero(order >= len(samples)).tolist():
            row = self.rows[index]
            size, pool = int(events.size[row]), PoolId(events.pool[row])
            is_cards = not pool or (not analysis.trace.meta.ordered and self._free[index] < size + SLAB_ROUNDING)
            if is_cards and size and events.memory[row] != Memory.MANAGED:
                self.is_refusal[index] = True
                self._free[index] = min(self._free[index], slab_for(analysis, pool, size) - 1)

    def _curve(self, chosen: Mask) -> Curve:
        blocks = self._analysis.blocks
        chosen = chosen & (self._analysis.accounts.place == self._device) & (blocks.parent == NONE)
        chosen &= ~blocks.has(Flag.EXTERNAL)
        return Curve.of(blocks.alloc[chosen], blocks.reclaim[chosen], blocks.size[chosen])

    @cached_property
    def held(self) -> Curve:
        """What the trace's blocks take of the card."""
        return self._curve(self._analysis.blocks.memory != Memory.MANAGED)

    @cached_property
    def certain(self) -> NDArray[np.int64]:
        """At each reading, what the program surely held of the card or could still have taken."""
        return self._free + self.held.sample(self.rows)

    @cached_property
    def cached(self) -> Curve:
        """The blocks of pools whose slabs are not seen."""
        blocks, meta = self._analysis.blocks, self._analysis.trace.meta
        subdivides = np.array([library_of_pool(pool).subdivides(pool) for pool in meta.pools])
        return self._curve(subdivides[blocks.pool] | blocks.has(Flag.ASYNC))

    @cached_property
    def doubtful(self) -> NDArray[np.int64]:
        """What else the program may have held: managed pages, and the freed blocks of those pools."""
        freed = Curve(self.cached.rows, np.maximum.accumulate(self.cached.bytes) - self.cached.bytes)
        return freed.sample(self.rows) + self._curve(self._analysis.blocks.memory == Memory.MANAGED).sample(self.rows)

    @property
    def room(self) -> NDArray[np.int64]:
        """By these readings alone."""
        return CardRoom(self.total, self.certain, self.doubtful).room


class CardRoom:
    """What all of a device's readings say together. A `total` of 0 is unknown."""

    def __init__(self, total: int, certain: NDArray[np.int64], doubtful: NDArray[np.int64]) -> None:
        self.total, self._certain, self._doubtful = total, certain, doubtful

    @cached_property
    def room(self) -> NDArray[np.int64]:
        """At each reading, what the program held of the card or could still have taken."""
        certain = self._certain
        if not self.total:
            return certain + self._doubtful
        exact = certain[self._doubtful == 0]
        most = min(int(exact.max()), self.total) if len(exact) else self.total
        return np.asarray(np.minimum(np.maximum(np.minimum(certain + self._doubtful, most), certain), self.total))

    @cached_property
    def outside(self) -> int | None:
        """The most of the card that no block explained: contexts, modules and other processes."""
        return int(self.total - self.room.min()) if self.total and len(self.room) else None

    @property
    def is_shared(self) -> bool:
        """Whether more was missing than one process's context and modules could plausibly take."""
        return (self.outside or 0) > 2 * CONTEXT_BYTES

    @property
    def context(self) -> int | None:
        """What the process would take of any card, beside its blocks."""
        return CONTEXT_BYTES if self.is_shared else self.outside
