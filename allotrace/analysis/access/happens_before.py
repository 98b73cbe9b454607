"""Happens-before: which uses of a block nothing orders, and when the host knew that work had finished."""

import ctypes
from enum import IntEnum
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.native.bridge import return_freed_memory, run_pass, view_of
from allotrace.native.layout import BLOCK_ID, INDEX, ROW, record
from allotrace.trace.events import Events, columns_of
from allotrace.trace.schema import NONE


class Hazard(IntEnum):
    DATA = 0  # two accesses overlap, and one writes
    FREE = 1  # `first` is not ordered before the release at `second_row`
    ALLOC = 2  # `second` is not ordered after the stream-ordered allocation at `first_row`
    REUSE = 3  # `second` (or, in a pinned pool, the allocation itself) is not ordered after an earlier tenant's `first`


PAIR: Final = record(
    "Pair",
    hazard=Hazard,
    block=BLOCK_ID,
    first=INDEX,  # an access, or NONE
    second=INDEX,
    first_row=ROW,  # where it ran: for captured work, the launch of its graph
    second_row=ROW,
    order_unknown="?",  # a wait that we could not pair may order the two
    exposed="?",  # FREE: the block's stream allocated from its pool again while the use was still unordered
    before_allocation="?",  # REUSE: the pool did order `first` before the new block's allocation
)


class Order:
    """With `promised_only`, the waits that CUDA makes in practice and does not promise are left out."""

    def __init__(
        self,
        events: Events,
        blocks: Blocks,
        accesses: NDArray[np.void],
        strides: NDArray[np.void],
        promised_only: bool = False,
    ) -> None:
        views = map(view_of, (blocks.table, blocks.handovers, blocks.target, accesses, strides))
        inputs = [columns_of(events), *views, ctypes.c_bool(promised_only)]
        if len(accesses) > 1 << 20:
            return_freed_memory()
        done, capture, pairs, weak_waits = run_pass("order", inputs, ["i4", "i4", PAIR, "i8"])

        self.done: NDArray[np.int32] = done
        """For each launch, copy, memset and prefetch, the row by which the host knew it had finished, or NONE."""
        self.capture: NDArray[np.int32] = capture if len(capture) else np.broadcast_to(np.int32(NONE), len(events))
        """For captured work, the capture that holds it; for a graph launch, the capture that it runs. Else NONE."""
        self.pairs: NDArray[np.void] = pairs
        self.has_weak_waits = bool(weak_waits[0])

    def of(self, hazard: Hazard) -> NDArray[np.void]:
        found: NDArray[np.void] = self.pairs[self.pairs["hazard"] == hazard]
        return found
