"""The journal's records. Each takes one slot, so that NumPy can read a journal as a table.

A reader passes over the slots whose type it does not know, so the journal grows by new types, with no new version.
"""

import json
from enum import IntEnum
from typing import Any, Final

import numpy as np

from allotrace.native.layout import INDEX, Field, aligned_record
from allotrace.trace.events import FIELDS
from allotrace.trace.schema import PENDING, SHAPE_FIELDS, Memory
from allotrace.trace.side_tables import MAX_RECORD_BYTES

SLOT_BYTES: Final = 96
JOURNAL_VERSION: Final = 1
COMPACTED_VERSION: Final = 2
"""A journal takes this one as its compactor starts, since an earlier release would read it wrongly."""
MAGIC: Final = b"\x01allotrace\n"
CHUNK_SLOTS: Final = 8192
"""No record crosses a multiple of this."""
GAP_CHUNKS: Final = 16
"""The hole that the recorder leaves after its first chunk, for the first compacted batch; see stored.py."""


class SlotType(IntEnum):
    """A slot's type is written last, so a killed writer leaves EMPTY slots and never half a record."""

    EMPTY = 0
    HEADER = 1
    EVENT = 2
    POINTERS = 3
    SHAPE = 4
    TEXT = 5
    FRAME = 6
    NOISY_SLOT = 7
    SIDE_RECORD = 8
    AMENDMENT = 9


class LockByte(IntEnum):
    """Locks on a journal's bytes. Unlike the lock on the whole file, they can be tested without being taken."""

    SIZE_CAP = 0
    WRITER = 1
    COMPACTOR = 2


def _slot(kind: SlotType, **members: Any) -> np.dtype[np.void]:
    name = kind.name.title().replace("_", "") + "Slot"
    return aligned_record(name, type=Field("u1", default=kind, enum=SlotType), **members)


def _whole_slot(struct: np.dtype[np.void]) -> np.dtype[np.void]:
    assert struct.fields is not None
    formats, offsets = zip(*(field[:2] for field in struct.fields.values()), strict=True)
    return np.dtype({"names": list(struct.fields), "formats": formats, "offsets": offsets, "itemsize": SLOT_BYTES})


def _columns(*names: str) -> dict[str, Field]:
    return {name: FIELDS[name] for name in names}


CUT: Final = aligned_record("Cut", kept="u4", chunk="u4")
"""Under a size cap, the slots from `kept` up to the start of `chunk` are not to be read. Both change in one store."""

WORD: Final = aligned_record(
    "PointerWord",
    address="u8",
    offset="u2",
    parameter="u2",
    parameter_size="u2",
    memory=Memory,
    flags="u1",
)
GEOMETRY: Final = aligned_record("Shape", **SHAPE_FIELDS)

STRUCTS: Final = {
    SlotType.HEADER: _slot(
        SlotType.HEADER,
        magic=Field("u1", "char", json.dumps(MAGIC[1:].decode()), length=11),
        version=Field("u4", default=JOURNAL_VERSION),
        started="i8",  # ns since the Unix epoch
        sealed="i4",  # the recording was stopped in good order
        error="i4",  # the errno that cut it short
        lost="i8",  # events that came after that
        cap="i8",  # in bytes. The next two are used only under a cap
        cut=Field(CUT, "alignas(8) Cut"),
        before_cut="i8",  # how many events there were, the kept ones included
        settled="i8",  # the recorder changes no slot before this offset. 0 until it starts a compactor
        compacted="i8",  # where the compactor's batches end, or 0
        asked="u4",  # another process asks for holders by raising this above `answered`
        answered="u4",  # 0 while the recorder does not listen
    ),
    SlotType.EVENT: _slot(
        SlotType.EVENT,
        **_columns("op", "memory", "source_memory", "device"),
        result=Field("i2", default=PENDING),
        **_columns("time", "duration", "name", "label", "thread", "stream", "cuda_event", "graph", "stack", "origin"),
        **_columns("flags", "pool", "within", "address", "size", "source", "value"),
    ),
    # `back` is how many slots before this one its event lies.
    SlotType.POINTERS: _slot(SlotType.POINTERS, count="u1", back="u4", words=Field(WORD, length=5)),
    SlotType.SHAPE: _slot(SlotType.SHAPE, back="u4", shape=GEOMETRY),
    # A piece of a text; pieces with the same id follow each other. A note is a text of the form "key\0value".
    SlotType.TEXT: _slot(SlotType.TEXT, length="u1", is_note="?", id="i4", text=Field("u1", "char", length=88)),
    # A stack is its innermost frame, and `parent` leads outwards. A native frame has an offset for a line.
    SlotType.FRAME: _slot(SlotType.FRAME, is_native="?", id="i4", parent=INDEX, file="i4", function="i4", line="i8"),
    SlotType.NOISY_SLOT: _slot(SlotType.NOISY_SLOT, label="i4", parameter="i4", offset="i4"),
    SlotType.SIDE_RECORD: _slot(
        SlotType.SIDE_RECORD,
        length="u1",
        texts="u1",  # how many of the record's fields after `row` are ids of texts
        is_exact="?",  # it is about the event of that very time, and not just the latest one by then
        table="i4",  # the id of the text that names it
        time="i8",
        record=Field("u1", length=MAX_RECORD_BYTES),
    ),
    # A change to the event of that time, whose own slot was already settled.
    SlotType.AMENDMENT: _slot(
        SlotType.AMENDMENT,
        is_erased="?",
        result="i2",
        cleared_flags="u4",
        time="i8",
        duration="i8",
    ),
}
LAYOUTS: Final = {kind: _whole_slot(struct) for kind, struct in STRUCTS.items()}
