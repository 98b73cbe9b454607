"""The native pass that finds each block's life. The analysis and the outline of a long trace both rest on it."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.native.bridge import run_pass, view_of
from allotrace.native.layout import BLOCK_ID, ROW, record
from allotrace.trace.events import Events, columns_of

BLOCK: Final = record(
    "Block", alloc=ROW, free=ROW, reclaim=ROW, parent=BLOCK_ID, depth="u1", has_children="?", freed_by_call="?"
)
HANDOVER: Final = record("Handover", tenant=BLOCK_ID, previous=BLOCK_ID)

LARGEST_BLOCK: Final = 1 << 56
"""No real block reaches this size, and capping them keeps a corrupt size from wrapping round."""


def follow_blocks(events: Events, pointers: NDArray[np.void]) -> list[NDArray[Any]]:
    """The blocks at the events' addresses, at the copies' sources and at the pointers; then BLOCK and HANDOVER."""
    return run_pass("blocks", [columns_of(events), view_of(pointers)], ["i4", "i4", "i4", BLOCK, HANDOVER])
