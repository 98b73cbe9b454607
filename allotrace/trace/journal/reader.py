"""Reads a journal that has no compactor, whether its process ended well, died, or is still running."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.trace.arrow.messages import MAGIC as ARROW_MAGIC
from allotrace.trace.journal.catalog import Catalog
from allotrace.trace.journal.conversion import convert, event_slots
from allotrace.trace.journal.piece import CHUNK_BYTES, Piece, header_of, naming_damage
from allotrace.trace.journal.records import SLOT_BYTES, SlotType
from allotrace.trace.journal.reorder import LateEvents
from allotrace.trace.journal.side_records import SideRecords
from allotrace.trace.journal.size_cap import Cut, kept_in_order, pause_size_cap
from allotrace.trace.metadata import Meta
from allotrace.trace.trace import Trace

PIECE_BYTES = 24 * CHUNK_BYTES


class Skipped(NamedTuple):
    """The first `length` bytes of a journal, and the slots that stand for them."""

    length: int
    slots: bytes


class CompactedError(Exception):
    """The journal has a compactor, or has been given one while it was read. Read it with a `Cursor`."""


def read_header(path: Path) -> Meta:
    """What a journal's start says of its process. Here, `complete` is whether its writer has stopped."""
    try:
        with path.open("rb") as file:
            header = header_of(path, first := file.read(CHUNK_BYTES))
            if header["cap"]:
                first = first[: int(header["cut"]["kept"]) * SLOT_BYTES]
                first += os.pread(file.fileno(), CHUNK_BYTES, int(header["cut"]["chunk"]) * CHUNK_BYTES)
        (catalog := Catalog()).absorb(Piece(first))
        return replace(catalog.noted(), started=int(header["started"]), complete=bool(header["sealed"]))
    except (OSError, ValueError, TraceError):
        return Meta(complete=False)


class Journal:
    """Reads the file twice: first for what the events refer to, and then for the events, a piece at a time."""

    def __init__(self, path: Path, skipped: Skipped | None = None) -> None:
        """A journal with a size cap is short, and is read whole whatever is `skipped`."""
        self.path = path
        # Kept open, because another process may convert and delete the journal between our two readings.
        self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._file)
        self._start, self._latest = skipped.length if skipped else 0, 0
        self._kept = Piece(skipped.slots) if skipped else None
        self._cut: Cut | None = None
        self._late, self._catalog = LateEvents(), Catalog()
        with naming_damage(path):
            self._header = self._read_header()
            self.head = self._read_head()

    def _pieces(self) -> Iterator[Piece]:
        if self._kept:
            yield self._kept
        for start in range(self._start, self._length, PIECE_BYTES):
            piece = Piece(os.pread(self._file, min(self._length - start, PIECE_BYTES), start))
            self._uncompacted_header()
            yield piece

    def _uncompacted_header(self) -> Any:
        first = os.pread(self._file, SLOT_BYTES, 0)
        if first.startswith(ARROW_MAGIC) or (header := header_of(self.path, first))["settled"]:
            raise CompactedError
        return header

    def _read_header(self) -> Any:
        header = self._uncompacted_header()
        if header["cap"]:
            pause_size_cap(self._file)
            header = self._uncompacted_header()
            self._start = int(header["cut"]["chunk"]) * CHUNK_BYTES
        self._length = os.fstat(self._file).st_size
        if header["cap"]:
            if not 0 < (length := int(header["cut"]["kept"]) * SLOT_BYTES) <= self._start < self._length:
                raise ValueError("its cut lies outside it")
            kept, first_chunk = os.pread(self._file, length, 0), os.pread(self._file, CHUNK_BYTES, self._start)
            self._kept = kept_in_order(Piece(kept), Piece(first_chunk))
            self._cut = Cut(self._kept.records(SlotType.EVENT))
        return header

    def _read_head(self) -> Trace:
        catalog, side, used = self._catalog, [], defaultdict[str, list[NDArray[Any]]](list)
        slots = end = 0
        for piece in self._pieces():
            catalog.absorb(piece)
            side.append(piece.records(SlotType.SIDE_RECORD))
            events = piece.records(SlotType.EVENT)
            self._late.gather(events)
            self._latest = int(events["time"].max(initial=self._latest))
            for column in ("name", "label", "stack"):
                used[column].append(np.unique(events[column]))
            if piece is self._kept:
                continue
            if self._cut:
                self._cut.gather(events)
            if len(filled := np.flatnonzero(piece.types)):
                end = slots + int(filled[-1]) + 1
            slots += len(piece.types)
        # A live writer goes on, and its later events may refer to texts that we have not read.
        self._length = self._start + end * SLOT_BYTES
        for column, numbering in (("name", catalog.names), ("label", catalog.labels), ("stack", catalog.stacks)):
            numbering.indexes(np.unique(np.concatenate(used[column])))
            numbering.freeze()
        self._side = SideRecords(np.concatenate(side), catalog, self._latest)
        return catalog.head(self._header)

    def pieces(self) -> Iterator[Trace]:
        now, merged_until, recorded_until = 0, -1, -1
        for piece in self._pieces():
            if not len(slots := event_slots(piece, self._latest, self._cut)):
                continue
            after, merged_until = merged_until, max(merged_until, int(slots["time"].max()))
            with naming_damage(self.path):
                trace = convert(piece, slots, self._late, after, now, self._catalog, self._header)
            if len(trace):
                now = int(trace.events.time[-1])
                trace.side_tables, recorded_until = self._side.of(trace.events.time, recorded_until), now
                yield trace
