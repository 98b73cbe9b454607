"""Reads the latest part of a live journal, in time and memory that do not grow with what came before it."""

import os
from pathlib import Path

import numpy as np

from allotrace.trace.journal.piece import CHUNK_BYTES, Piece
from allotrace.trace.journal.reader import PIECE_BYTES, Skipped
from allotrace.trace.journal.records import LAYOUTS, SlotType

_latest: dict[int, Skipped] = {}
"""By the time when the journal was started, since its path changes if the program removes it."""


def current_chunk(path: Path) -> int:
    """An offset that every event from now on lies after. It is 0 under a size cap, which keeps a journal short."""
    header = np.fromfile(path, LAYOUTS[SlotType.HEADER], 1)
    return 0 if header["cap"].any() else max(path.stat().st_size // CHUNK_BYTES - 1, 0) * CHUNK_BYTES


def skip_to(path: Path, offset: int) -> Skipped:
    """What later events need from before `offset`. Successive calls read each chunk once."""
    header = np.fromfile(path, LAYOUTS[SlotType.HEADER], 1)[0]
    if header["settled"]:
        return Skipped(offset, b"")  # it is read from the batches' records
    known = _latest.get(started := int(header["started"]))
    start, slots = known if known and known.length <= offset else (0, b"")
    parts = [slots]
    with path.open("rb") as file:
        for at in range(start, offset, PIECE_BYTES):
            parts.append(Piece(os.pread(file.fileno(), min(offset - at, PIECE_BYTES), at)).lasting())
    _latest.clear()
    _latest[started] = skipped = Skipped(offset, b"".join(parts))
    return skipped
