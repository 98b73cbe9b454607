"""Finds how far a journal can be read."""

import numpy as np

from allotrace.arrays import append
from allotrace.trace.journal import stored
from allotrace.trace.journal.cursor import Cursor, Limit
from allotrace.trace.journal.piece import CHUNK_BYTES, EVENT, Piece
from allotrace.trace.journal.records import SLOT_BYTES, SlotType
from allotrace.trace.schema import PENDING


def _last_event(cursor: Cursor, must_have_returned: bool) -> tuple[int, int]:
    """Where it and the records that follow it end, and its time. If none is unread, the cursor's offset and 0."""
    cursor.refresh()
    first, later = cursor.first_slot(), b""
    for chunk in range((cursor.journal.length() - 1) // CHUNK_BYTES, first // CHUNK_BYTES - 1, -1):
        start = max(chunk * CHUNK_BYTES, first)
        if cursor.stored.is_finished or (cursor.header["settled"] and stored.START <= start < stored.GAP_END):
            later = b""
            continue
        piece = Piece((data := cursor.journal.read(start, (chunk + 1) * CHUNK_BYTES)) + later)
        events, is_found = piece.slots.view(EVENT), piece.types == SlotType.EVENT
        if must_have_returned:
            is_found &= events["result"] != PENDING
        if len(rows := np.flatnonzero(is_found)):
            following = append(piece.types[rows[-1] + 1 :], SlotType.EMPTY)
            following = following[: np.isin(following, (SlotType.EMPTY, SlotType.EVENT)).argmax()]
            # The last text may have more pieces to come.
            count = int(np.flatnonzero(following != SlotType.TEXT).max(initial=-1)) + 1
            return start + (int(rows[-1]) + 1 + count) * SLOT_BYTES, int(events["time"][rows[-1]])
        later = data
    return first, 0


def final_limit(cursor: Cursor) -> Limit:
    """For a journal whose writer has gone."""
    latest = _last_event(cursor, must_have_returned=False)[1]
    length = cursor.journal.length() // SLOT_BYTES * SLOT_BYTES
    return Limit(length, length, latest)


def present_limit(cursor: Cursor) -> Limit:
    """For one look at a live journal, with the calls that are still open."""
    offset, latest = _last_event(cursor, must_have_returned=False)
    return Limit(offset, offset, latest)


def live_limit(cursor: Cursor) -> Limit:
    """For following a live journal. The writer may still take back the slots after the last call that has returned."""
    offset, latest = _last_event(cursor, must_have_returned=True)
    return Limit(offset, offset, latest)
