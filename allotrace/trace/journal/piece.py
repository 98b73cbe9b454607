"""A journal's slots in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.trace.journal.records import CHUNK_SLOTS, COMPACTED_VERSION, LAYOUTS, MAGIC, SLOT_BYTES, SlotType
from allotrace.trace.schema import Op

CHUNK_BYTES: Final = CHUNK_SLOTS * SLOT_BYTES
EVENT: Final = LAYOUTS[SlotType.EVENT]

_LASTING: Final = (SlotType.TEXT, SlotType.FRAME, SlotType.NOISY_SLOT, SlotType.AMENDMENT)


class Piece:
    """Some slots, which do not part an event from its pointers."""

    def __init__(self, data: bytes) -> None:
        self.slots = np.frombuffer(data, f"V{SLOT_BYTES}", len(data) // SLOT_BYTES)
        self.types = np.frombuffer(data, np.uint8, len(self.slots) * SLOT_BYTES)[::SLOT_BYTES].copy()

    def records(self, kind: SlotType) -> NDArray[Any]:
        return np.asarray(self.slots[self.types == kind].view(LAYOUTS[kind]))

    def attached(self, kind: SlotType) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The records of this kind that belong to an event, and those events' rows in the piece."""
        records, is_event = self.records(kind), self.types == SlotType.EVENT
        owners = np.flatnonzero(self.types == kind) - records["back"]
        whole = (owners >= 0) & is_event[np.maximum(owners, 0)]  # a kill can come before the event is written
        return records[whole], (np.cumsum(is_event) - 1)[owners[whole]]

    def drop_moved(self, latest: int) -> None:
        """A kill can leave both copies of an event that was being moved. The old one has a negative duration."""
        rows, duration = np.flatnonzero(self.types == SlotType.EVENT), self.slots.view(EVENT)["duration"]
        self.types[rows[(duration[rows] < 0) & (duration[rows] >= -latest)]] = SlotType.EMPTY

    def lasting(self, with_streams: bool = True) -> bytes:
        """The slots that a reader of later events alone still needs."""
        wanted = np.isin(self.types, _LASTING)
        if with_streams:
            events = self.slots.view(EVENT)
            wanted |= (self.types == SlotType.EVENT) & (events["op"] == Op.STREAM_CREATE) & (events["result"] == 0)
        return self.slots[wanted].tobytes()


def header_of(path: Path, first: bytes) -> Any:
    if len(first) < SLOT_BYTES or not first.startswith(MAGIC):
        raise ValueError("it has no header")
    header = np.frombuffer(first, LAYOUTS[SlotType.HEADER], 1)[0]
    if header["version"] > COMPACTED_VERSION:
        raise TraceError(f"{path} was written by a later allotrace. Upgrade allotrace to open it.")
    return header


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, OverflowError, OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:  # pyarrow's have none
            raise
        raise TraceError(f"{path} is a corrupt journal: {' '.join(str(error).split())[:200]}") from error
