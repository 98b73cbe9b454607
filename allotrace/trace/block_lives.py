"""The native pass that finds each block's life. The analysis and the outline of a long trace both rest on it."""

import ctypes
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.native.bridge import run_pass, view_of
from allotrace.native.layout import BLOCK_ID, ROW, record
from allotrace.trace.events import Events, columns_of

BLOCK: Final = record(
    "Block",
    alloc=ROW,
    free=ROW,
    reclaim=ROW,
    parent=BLOCK_ID,
    depth="u1",
    has_children="?",
    freed_by_call="?",
    awaits_remap="?",
)
HANDOVER: Final = record("Handover", tenant=BLOCK_ID, previous=BLOCK_ID)
EXTENT: Final = record("Extent", start="u8", end="u8", block=BLOCK_ID, depth="u1")

LARGEST_BLOCK: Final = 1 << 56
"""No real block reaches this size, and capping them keeps a corrupt size from wrapping round."""


class Resumed(NamedTuple):
    """What the rows before `first_new` left."""

    first_new: int = 0
    table: NDArray[np.void] = np.zeros(0, BLOCK)
    extents: NDArray[np.void] = np.zeros(0, EXTENT)


def follow_blocks(events: Events, pointers: NDArray[np.void], resumed: Resumed | None = None) -> list[NDArray[Any]]:
    """The blocks at the events' addresses, at the copies' sources and at the pointers; then BLOCK, HANDOVER, EXTENT."""
    first_new, *tables = resumed or Resumed()
    inputs = [columns_of(events), view_of(pointers), ctypes.c_int32(first_new), *map(view_of, tables)]
    return run_pass("blocks", inputs, ["i4", "i4", "i4", BLOCK, HANDOVER, EXTENT])
