"""What the program's kernels, copies and prefetches did with its blocks."""

from collections.abc import Iterator
from functools import cached_property
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Flag, Memory, Op

_DIRECTIONS: Final = ("host to host", "host to device", "device to host", "device to device", "between devices")
_HOST_MEMORY: Final = (Memory.PINNED, Memory.REGISTERED, Memory.PAGEABLE, Memory.UNMAPPED)


class Traffic(NamedTuple):
    direction: str
    bytes: int
    copies: int
    pageable_bytes: int


class Usage:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._events = analysis.events

    def _done(self, *ops: Op) -> Rows:
        rows = self._events.where(*ops)
        return np.asarray(rows[self._events.result[rows] <= 0])

    @cached_property
    def _touches(self) -> list[tuple[Rows, Rows]]:
        """Pairs of columns: rising rows, and the block that each touched, which may be NONE."""
        blocks, rows = self._analysis.blocks, self._done(Op.COPY, Op.MEMSET).astype(np.int32)
        launches = np.ascontiguousarray(self._analysis.trace.pointers["row"])
        return [(rows, blocks.target[rows]), (rows, blocks.source_of(rows)), (launches, blocks.pointee)]

    @cached_property
    def last_touch(self) -> NDArray[np.int32]:
        """For each block, the last row that copied it, set it or pointed to it; NONE if none did."""
        return self._analysis.trace.rows_from(self.last_touch_number)

    @cached_property
    def last_touch_number(self) -> NDArray[np.int64]:
        last = np.full(len(self._analysis.blocks) + 1, NONE, np.int32)  # the last entry takes NONE
        for rows, touched in self._touches:
            np.maximum.at(last, touched, rows)
        return self._analysis.past.highest("last touch", self._analysis.trace.numbers_of(last[:-1]))

    def touched_between(self, start: int, stop: int) -> Mask:
        found = np.zeros(len(self._analysis.blocks) + 1, bool)
        for rows, touched in self._touches:
            found[touched[slice(*np.searchsorted(rows, np.array([start, stop], np.int32)))]] = True
        return found[:-1]

    def traffic(self) -> Iterator[Traffic]:
        """The bytes copied in each direction. Managed memory counts as the device's."""
        events, rows, past = self._events, self._done(Op.COPY), self._analysis.past
        rows = rows[rows >= past.first_new]
        target, source = events.memory[rows], events.source_memory[rows]
        direction = ~np.isin(target, _HOST_MEMORY) + 2 * ~np.isin(source, _HOST_MEMORY)
        direction[events.has(Flag.PEER, rows) & (events.value[rows] != events.device[rows])] = len(_DIRECTIONS) - 1
        pageable = (target == Memory.PAGEABLE) | (source == Memory.PAGEABLE)
        sizes = events.size[rows]
        for code in (1, 2, 3, 4, 0):
            these = direction == code
            figures = sizes[these].sum(), np.count_nonzero(these), sizes[these & pageable].sum()
            traffic = Traffic(_DIRECTIONS[code], *(past.tally(("copied", code, k), n) for k, n in enumerate(figures)))
            if traffic.copies:
                yield traffic

    @cached_property
    def _prefetches(self) -> Rows:
        """The prefetches of managed blocks to a device."""
        blocks, rows = self._analysis.blocks, self._done(Op.PREFETCH)
        rows = rows[(blocks.target[rows] != NONE) & (self._events.value[rows] >= 0)]
        return np.compress((blocks.memory[blocks.target[rows]] == Memory.MANAGED) & (self._events.size[rows] > 0), rows)

    def _reach(self, rows: Rows) -> Iterator[tuple[Rows, Rows]]:
        """Each prefetch with the block it names, and then with each slab around that block that it goes on into."""
        blocks = self._analysis.blocks
        named: Rows = blocks.target[rows]
        while len(rows):
            yield rows, named
            ends = blocks.address[named] + blocks.size[named].astype(np.uint64)
            beyond = self._events.address[rows] + self._events.size[rows] >= ends + np.uint64(512)
            beyond &= blocks.parent[named] != NONE
            rows, named = rows[beyond], blocks.parent[named[beyond]]

    def _with_slabs(self, some: Rows) -> Iterator[tuple[Rows, Rows]]:
        """Positions in `some` with their blocks, then with those blocks' slabs, and so on outwards."""
        positions: Rows = np.arange(len(some))
        while len(some):
            yield positions, some
            some = self._analysis.blocks.parent[some]
            positions, some = positions[some != NONE], some[some != NONE]

    def unprefetched(self) -> Rows:
        """Managed blocks that a kernel first used in a new row, before they or their slab went to a device."""
        blocks, past = self._analysis.blocks, self._analysis.past
        managed = append((blocks.memory == Memory.MANAGED) & ~blocks.is_slab, False)
        first_use, first_prefetch = np.full((2, len(blocks)), len(self._events), np.int32)
        if past.is_ever("managed blocks", managed.any()):  # launches without one bear on trust too
            arguments = self._analysis.arguments
            uses = np.flatnonzero(managed[arguments.block] & arguments.is_use & arguments.is_live)
            np.minimum.at(first_use, arguments.block[uses], arguments.row[uses])
        for prefetches, named in self._reach(self._prefetches):
            np.minimum.at(first_prefetch, named, prefetches.astype(np.int32))
        first_use, first_prefetch = (
            past.earliest_row("first use", first_use),
            past.earliest_row("first prefetch", first_prefetch),
        )
        used = np.flatnonzero((first_use >= past.first_new) & (first_use < len(self._events)))
        first_use = first_use[used]
        prepared = np.zeros(len(used), bool)
        for positions, around in self._with_slabs(used):
            prepared[positions] |= first_prefetch[around] < first_use[positions]
        return used[~prepared]

    def unused_prefetches(self) -> Rows:
        """Prefetches to a device after which no kernel, copy or memset touched that memory.

        One that a later window may yet see used is kept, and is given by that window.
        """
        rows, past, trace = self._prefetches, self._analysis.past, self._analysis.trace
        rows = rows[(rows >= past.first_new) | np.isin(trace.numbers_of(rows), past.shown("prefetches"))]
        if not len(rows):
            return rows
        last = self.last_touch.copy()
        touched = np.flatnonzero(last != NONE)
        for positions, around in self._with_slabs(touched):
            np.maximum.at(last, around, self.last_touch[touched[positions]])
        used = [prefetches[last[named] > prefetches] for prefetches, named in self._reach(rows)]
        unused = np.setdiff1d(rows, np.concatenate(used))
        for prefetches, named in list(self._reach(unused)) if not past.is_last else ():
            past.keep(pending := prefetches[np.isin(named, self._analysis.blocks.extents["block"])])
            past.show("prefetches", *trace.numbers_of(pending).tolist())
            unused = np.setdiff1d(unused, pending)
        return unused
