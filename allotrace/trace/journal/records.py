"""The journal's records, as native/recorder/journal/records.hpp lays them out."""

from enum import IntEnum
from typing import Any, Final

import numpy as np

SLOT_BYTES: Final = 96
JOURNAL_VERSION: Final = 1
MAGIC: Final = b"\x01allotrace\n"
CHUNK_SLOTS: Final = 8192
"""No record crosses a multiple of this."""


class SlotType(IntEnum):
    EMPTY = 0
    HEADER = 1
    EVENT = 2
    POINTERS = 3
    SHAPE = 4
    TEXT = 5
    FRAME = 6
    NOISY_SLOT = 7


def _slot(**members: Any) -> np.dtype[np.void]:
    struct = np.dtype([("type", "u1"), *members.items()], align=True)
    assert struct.fields is not None
    formats, offsets = zip(*(field[:2] for field in struct.fields.values()), strict=True)
    return np.dtype({"names": list(struct.fields), "formats": formats, "offsets": offsets, "itemsize": SLOT_BYTES})


WORD: Final = np.dtype(
    [
        ("address", "u8"),
        *dict.fromkeys(["offset", "parameter", "parameter_size"], "u2").items(),
        ("memory", "u1"),
        ("flags", "u1"),
    ],
    align=True,
)

LAYOUTS: Final = {
    SlotType.HEADER: _slot(
        magic="S11",
        version="u4",
        started="i8",
        sealed="i4",
        error="i4",
        lost="i8",
        cap="i8",
        kept="u4",
        first_chunk="u4",
        before_cut="i8",
    ),
    SlotType.EVENT: _slot(
        **dict.fromkeys(["op", "memory", "source_memory"], "u1"),
        **dict.fromkeys(["device", "result"], "i2"),
        **dict.fromkeys(["time", "duration"], "i8"),
        **dict.fromkeys(["name", "label", "thread", "stream", "cuda_event", "graph", "stack", "origin"], "i4"),
        flags="u4",
        **dict.fromkeys(["pool", "within"], "i2"),
        **dict.fromkeys(["address", "size", "source"], "u8"),
        value="i8",
    ),
    SlotType.POINTERS: _slot(count="u1", back="u4", words=(WORD, 5)),
    SlotType.SHAPE: _slot(
        back="u4", **dict.fromkeys(["width", "height", "depth", "pitch", "slice", "source_pitch", "source_slice"], "i8")
    ),
    SlotType.TEXT: _slot(length="u1", is_note="u1", id="i4", text=("u1", SLOT_BYTES - 8)),
    SlotType.FRAME: _slot(is_native="u1", id="i4", parent="i4", file="i4", function="i4", line="i8"),
    SlotType.NOISY_SLOT: _slot(label="i4", parameter="i4", offset="i4"),
}
