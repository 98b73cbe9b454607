"""Reads a journal once, from its start, while its writer, its size cap and its compactor go on changing it.

It takes no lock. After each read it asks the header whether those slots were still there, and if not, goes on from the
batch or the cut that has replaced them.
"""

from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.arrow.late_facts import Amendment, LateFacts, amend
from allotrace.trace.arrow.writer import BATCH_ROWS
from allotrace.trace.journal import stored
from allotrace.trace.journal.catalog import Catalog
from allotrace.trace.journal.conversion import check, convert, event_slots
from allotrace.trace.journal.locks import is_locked
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.piece import CHUNK_BYTES, EVENT, Piece
from allotrace.trace.journal.records import SLOT_BYTES, LockByte, SlotType
from allotrace.trace.journal.reorder import LateEvents
from allotrace.trace.journal.side_records import SideRecords
from allotrace.trace.journal.size_cap import Cut, kept_in_order
from allotrace.trace.schema import PENDING
from allotrace.trace.side_tables import text_fields
from allotrace.trace.trace import Trace

MOST_CHUNKS: Final = 64
"""In one piece. Launches with many pointers fill these before they fill a batch."""

_TRIES: Final = 50
_NEVER: Final = (1 << 63) - 1


class Limit(NamedTuple):
    """How far to read."""

    offset: int  # no event at or after this is taken
    ahead: int  # up to here, slots are read for what they say about earlier events
    latest: int = _NEVER  # the time of the last event before `offset`
    open_since: int = _NEVER  # reading stops at a call that began later than this, and has not returned
    whole_batches: bool = False  # it waits until a batch is full


class _Window(NamedTuple):
    body: bytes
    ahead: bytes
    end: int


class _OvertakenError(Exception):
    """The slots were dropped or compacted while they were read."""


class Cursor:
    """Its methods raise ValueError for a damaged journal."""

    def __init__(self, journal: OpenJournal, start: int = 0, rows: int = BATCH_ROWS) -> None:
        """Of the events before `start`, or before its batch, only those that create streams are given."""
        self.journal, self.catalog, self.stored = journal, Catalog(), stored.StoredBatches()
        self.offset = 0
        self.header: Any = None
        self.drops = 0
        """How often the size cap has dropped events that had not been read."""
        self.lasting = b""
        """`Piece.lasting` of the slots that the last call of `next` read."""
        self._start, self._rows, self._batch, self._time = start, rows, 0, -1
        self._worth_reading = self._looked_until = 0
        self._cut: Cut | None = None
        self._carried = b""
        self._unapplied: dict[int, Amendment] = {}
        self._applied: set[int] = set()
        self.refresh()

    def refresh(self) -> None:
        header = self.journal.header()
        for piece in self.stored.catch_up(self.journal, header):
            self._absorb(piece)
            if self.stored.end <= self._start:
                self._carried += piece.slots[piece.types == SlotType.EVENT].tobytes()
                self.offset = self.stored.end
        self.header = header or self.stored.header

    def head(self, afresh: bool = False) -> Trace:
        return self.catalog.head(self.header, afresh)

    def has_events(self, limit: Limit) -> bool:
        """Whether any are left, in a journal that nobody else changes."""
        at = self.offset
        while at < limit.offset:
            if len(event_slots(Piece(self._slots(at, _chunk_end(at))), limit.latest, None)):
                return True
            at = _chunk_end(at)
        return False

    def late_facts(self) -> LateFacts:
        """What the pieces so far have lacked."""
        return LateFacts(sorted(self._unapplied.values()), self.catalog.late_noisy_slots())

    def first_slot(self) -> int:
        """The offset of the first slot that is still to be read, and is still there."""
        return max(self.offset, self.stored.end, int(self.header["cut"]["chunk"]) * CHUNK_BYTES)

    def look_ahead(self, limit: Limit) -> None:
        """Learns how the calls ended that returned after their slots had settled."""
        while self.header["settled"] and not self.stored.is_finished:
            if (start := max(self._looked_until, self.first_slot())) >= limit.ahead:
                return
            try:
                self._absorb_amendments(Piece(self._slots(start, stop := min(_chunk_end(start), limit.ahead))))
                self._looked_until = stop
            except _OvertakenError:
                self.refresh()

    def next(self, limit: Limit) -> Trace | None:
        """The next piece, which may be empty. None if there is none for now."""
        for _ in range(_TRIES):
            self.refresh()
            while self._batch < len(self.stored.batches) and self.stored.batches[self._batch].end <= self.offset:
                self._batch += 1
            if self.offset < self.stored.end and (self.offset < limit.offset or self.stored.is_finished):
                if self._carried and self._time < 0:  # the streams of the batches that were skipped
                    return self._from_slots(_Window(b"", b"", self.offset), limit)
                return self._from_batch(self.stored.batches[self._batch])
            if self.stored.is_finished or self.offset < self.stored.end:
                return None
            if limit.offset <= (self._worth_reading if limit.whole_batches else 0):
                return None
            try:
                kept = self._read_kept() if self.offset < self.first_slot() else None
                window = self._read(self.first_slot(), limit)
            except _OvertakenError:
                continue
            if not window:
                return None
            if kept is not None:
                self._begin_after_cut(kept)
            return self._from_slots(window, limit)
        return None

    def _absorb(self, piece: Piece) -> None:
        self.catalog.absorb(piece)
        self._absorb_amendments(piece)

    def _absorb_amendments(self, piece: Piece) -> None:
        for fields in piece.records(SlotType.AMENDMENT)[list(Amendment._fields)].tolist():
            if (call := Amendment(*fields)).time not in self._applied:
                self._unapplied[call.time] = call

    def _finished(self, trace: Trace) -> Trace:
        for call in amend(trace, list(self._unapplied.values())):
            self._applied.add(self._unapplied.pop(call.time).time)
        check(trace)
        self._time = int(trace.events.time.max(initial=self._time))
        return trace

    def _from_batch(self, batch: stored.Batch) -> Trace:
        raw = self.stored.decode(self.journal, batch.block)
        if self.offset > batch.start:
            raw = raw.take(np.flatnonzero(raw.events.time > self._time))
        self.offset, self._carried = batch.end, b""
        self.catalog.number(raw.events)
        for table in raw.side_tables.values():
            for field in text_fields(table.dtype):
                table[field] = np.maximum(self.catalog.texts.indexes(table[field]), 0)
        tables: dict[str, Any] = {name: getattr(raw, name) for name in ("events", "pointers", "shapes", "side_tables")}
        self.catalog.flag_noisy(trace := replace(self.head(), **tables))
        return self._finished(trace)

    def _from_slots(self, window: _Window, limit: Limit) -> Trace:
        body, ahead = Piece(self._carried + window.body), Piece(window.ahead)
        self.offset, self._carried = window.end, b""
        self.lasting = body.lasting() + ahead.lasting(with_streams=False)
        self._absorb(Piece(self.lasting))
        if self._cut:
            self._cut.gather(body.records(SlotType.EVENT))
        if not len(slots := event_slots(body, limit.latest, self._cut)):
            self._carried = body.slots[body.types == SlotType.SIDE_RECORD].tobytes()
            return self.head()
        (late := LateEvents()).gather(slots)
        later = ahead.records(SlotType.SIDE_RECORD)
        records = np.concatenate([body.records(SlotType.SIDE_RECORD), later[later["is_exact"]]], dtype=later.dtype)
        side = SideRecords(records, self.catalog, int(slots["time"].max()))
        trace = convert(body, slots, late, -1, max(self._time, 0), self.catalog, self.header)
        trace.side_tables = side.of(trace.events.time, -1)
        return self._finished(trace)

    def _slots(self, start: int, stop: int) -> bytes:
        """Within one chunk."""
        data, header = self.journal.read(start, stop), self.journal.header()
        if not header or header["compacted"] > self.stored.length or header["cut"]["chunk"] > start // CHUNK_BYTES:
            raise _OvertakenError
        return b"" if header["settled"] and stored.START <= start < stored.GAP_END else data

    def _read(self, start: int, limit: Limit) -> _Window | None:
        parts, count, at, is_full = [], 0, start, False
        while at < limit.offset and not is_full:
            stop = min(_chunk_end(at), limit.offset)
            piece = Piece(data := self._slots(at, stop))
            if at < self._start:
                data, at = piece.lasting(), stop
                parts += [data] if data else []
                continue
            events = np.flatnonzero(piece.types == SlotType.EVENT)
            taken = min(self._rows - count, self._first_open(piece.slots.view(EVENT), events, limit.open_since))
            if is_cut := taken < len(events):
                data, stop = data[: events[taken] * SLOT_BYTES], at + int(events[taken]) * SLOT_BYTES
            parts += [data] if data else []
            count, at, is_full = count + min(taken, len(events)), stop, is_cut or (len(parts) >= MOST_CHUNKS)
        ahead_end = min(_chunk_end(at) + CHUNK_BYTES, limit.ahead)
        if limit.whole_batches and not (is_full and ahead_end > _chunk_end(at)):
            missing = (self._rows - count) * SLOT_BYTES
            self._worth_reading = min(limit.offset + missing, start + MOST_CHUNKS * CHUNK_BYTES)
            return None
        if at == self.offset:
            return None
        middle = min(_chunk_end(at), ahead_end)
        return _Window(b"".join(parts), self._slots(at, middle) + self._slots(middle, ahead_end), at)

    def _first_open(self, slots: NDArray[Any], events: NDArray[np.intp], since: int) -> int:
        """Its place among `events`; or their number."""
        if since == _NEVER:
            return len(events)
        times = slots["time"][events]
        places = np.flatnonzero((slots["result"][events] == PENDING) & (times > since)).tolist()
        return next((place for place in places if times[place] not in self._unapplied), len(events))

    def _read_kept(self) -> Piece:
        length, start = int(self.header["cut"]["kept"]) * SLOT_BYTES, self.first_slot()
        if not 0 < length <= start < self.journal.length():
            raise ValueError("its cut lies outside it")
        if is_locked(self.journal.file, LockByte.SIZE_CAP):  # what has ended is still being taken out
            raise _OvertakenError
        return kept_in_order(Piece(self.journal.read(0, length)), Piece(self._slots(start, start + CHUNK_BYTES)))

    def _begin_after_cut(self, kept: Piece) -> None:
        self._carried, self._time = kept.slots.tobytes(), -1
        self._cut = Cut(kept.records(SlotType.EVENT))
        self.drops += bool(self.header["before_cut"])


def _chunk_end(offset: int) -> int:
    return (offset // CHUNK_BYTES + 1) * CHUNK_BYTES
