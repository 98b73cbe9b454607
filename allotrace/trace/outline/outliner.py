"""Makes a trace's outline as its events go by, in memory that grows only with what is open."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.trace.events import Events
from allotrace.trace.outline.open_blocks import BLOCK_COLUMNS, BLOCK_OPS, SectionBlocks
from allotrace.trace.outline.open_handles import OpenHandles
from allotrace.trace.outline.section import Change, Section
from allotrace.trace.trace import Trace

STRETCH = 1 << 10


class Outliner:
    def __init__(self, slabs: Mapping[int, int] = {}) -> None:
        """`slabs` are the `late_slabs` that an earlier pass over the same trace found."""
        self._known = np.array(list(slabs.items()), np.int64).reshape(-1, 2)
        self._start = self._stop = 0
        self._handles = OpenHandles()
        self._columns: list[dict[str, NDArray[Any]]] = []  # of the carried events on blocks, and then of the new ones
        self._times: list[NDArray[np.int64]] = []
        self._last_time = 0
        self._state = self._cited = self._slabs = np.zeros(0, np.int64)

    def add(self, piece: Trace, is_last: bool) -> Section | None:
        """Gives the section that ends with this piece, which must not be empty, if one does."""
        events, first = piece.events, self._stop
        rows = events.where(*BLOCK_OPS)
        columns = {name: getattr(events, name)[rows] for name in BLOCK_COLUMNS} | {"number": rows + first}
        self._columns.append(columns)
        self._handles.add(piece, first)
        self._times.append(events.time[(self._start - first) % STRETCH :: STRETCH].copy())
        self._stop, self._last_time = first + len(events), int(events.time[-1])
        # Each section goes through all that is open, so it takes at least as many new events to keep the work linear.
        return self.close() if is_last or self._stop - self._start >= len(self._state) else None

    def close(self) -> Section | None:
        """The section of the events that none has had yet, if there are any."""
        if self._start == self._stop:
            return None
        columns = {name: np.concatenate([each[name] for each in self._columns]) for name in self._columns[0]}
        numbers = columns["number"]
        known, later_owners = self._known, np.zeros(len(numbers), np.int16)
        known = known[np.isin(known[:, 0], numbers, assume_unique=True)]
        later_owners[numbers.searchsorted(known[:, 0])] = known[:, 1]
        blocks = SectionBlocks(Events.of(len(numbers), **{name: columns[name] for name in BLOCK_COLUMNS}), later_owners)
        firsts = np.arange(self._start, self._stop, STRETCH)
        devices = blocks.figures(numbers.searchsorted(firsts, "right"), numbers.searchsorted(firsts + STRETCH))

        slabs, owners = numbers[blocks.alloc[blocks.is_unmarked_slab]], blocks.owner[blocks.is_unmarked_slab]
        is_late = (slabs < self._start) & ~np.isin(slabs, append(self._slabs, known[:, 0])) & (owners != 0)
        rows = blocks.open_rows()
        state, cited = (
            np.sort(append(numbers[rows], self._handles.state())),
            self._handles.cited(blocks.live_starts()),
        )
        section = Section(
            self._start,
            self._stop,
            STRETCH,
            append(np.concatenate(self._times), self._last_time),
            devices,
            Change.between(self._state, state),
            Change.between(self._cited, cited),
            list(zip(slabs[is_late].tolist(), owners[is_late].tolist(), strict=True)),
        )
        self._columns, self._times = [{name: column[rows] for name, column in columns.items()}], []
        self._start, self._state, self._cited, self._slabs = self._stop, state, cited, slabs
        return section
