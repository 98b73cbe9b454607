"""The start of a journal whose oldest events a size cap has dropped. size_cap.hpp gives its layout."""

import fcntl
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.journal.locks import byte_lock
from allotrace.trace.journal.piece import Piece
from allotrace.trace.journal.records import LAYOUTS, LockByte, SlotType
from allotrace.trace.schema import Flag, Op

_CAPTURES = (Op.CAPTURE_BEGIN, Op.CAPTURE_END)
_STATE = (
    *(Op.ALLOC, Op.FREE, Op.RECLAIM, Op.STREAM_CREATE, Op.STREAM_DESTROY, Op.EVENT_CREATE, Op.EVENT_DESTROY),
    *(Op.MARK_BEGIN, Op.MARK_END),
)


def pause_size_cap(file: int) -> None:
    """Until the file is closed, a live recorder drops nothing more from it."""
    for _ in range(200):
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, byte_lock(fcntl.F_RDLCK, LockByte.SIZE_CAP))
            return
        except BlockingIOError:
            time.sleep(0.005)  # it is dropping a chunk
        except OSError:
            return  # not every file system has locks


def kept_in_order(kept: Piece, first_chunk: Piece) -> Piece:
    """Kept events reuse each other's slots, so they are in no order. A kill may leave copies of later ones."""
    later, later_texts = first_chunk.records(SlotType.EVENT), first_chunk.records(SlotType.TEXT)
    is_copy = np.isin(kept.slots.view(LAYOUTS[SlotType.TEXT])["id"], later_texts["id"])
    is_copy &= kept.types == SlotType.TEXT
    later_records = set(first_chunk.slots[first_chunk.types == SlotType.SIDE_RECORD].tolist())
    side = np.flatnonzero(kept.types == SlotType.SIDE_RECORD)
    is_copy[side] = [record in later_records for record in kept.slots[side].tolist()]
    others = kept.slots[(kept.types != SlotType.EVENT) & ~is_copy]
    rows, events = np.flatnonzero(kept.types == SlotType.EVENT), kept.records(SlotType.EVENT)
    order = np.argsort(events["time"])
    order = order[~np.isin(events["time"][order], later["time"])]
    return Piece(others.tobytes() + kept.slots[rows[order]].tobytes())


class Cut:
    """Show it the kept events, then each piece's later ones with `gather`, and then ask it about them.

    Work is recognised as captured by what came before it, so a cut inside a capture moves on to that capture's end.
    """

    def __init__(self, kept: NDArray[Any]) -> None:
        self.time = int(kept["time"].max(initial=-1))
        """Events up to this time are there only for the state that they leave."""
        self._capturing = set(kept["stream"][kept["op"] == Op.CAPTURE_BEGIN].tolist())

    def gather(self, events: NDArray[Any]) -> None:
        for event in events[np.isin(events["op"], _CAPTURES)] if self._capturing else ():
            if event["op"] == Op.CAPTURE_END:
                self._capturing.discard(int(event["stream"]))
            elif event["result"] == 0:
                self._capturing.add(int(event["stream"]))
            if not self._capturing:
                self.time = int(event["time"])
                break

    def apply(self, events: NDArray[Any]) -> NDArray[np.bool_]:
        """Flags the events that only give state, in place, and returns which events to leave out."""
        is_early = events["time"] <= self.time
        events["flags"][is_early] |= np.uint32(Flag.IMPLICIT)
        wanted = (*_STATE, Op.CAPTURE_BEGIN) if self._capturing else _STATE
        return np.asarray(is_early & ~(np.isin(events["op"], wanted) & (events["result"] <= 0)))
