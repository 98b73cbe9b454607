"""The earliest possible write to each block."""

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.copy_ranges import CopyRanges
from allotrace.analysis.access.indirect_pointers import IndirectPointers
from allotrace.analysis.access.kernel_arguments import Arguments
from allotrace.analysis.model.blocks import Blocks
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.trace import Trace


class FirstWrites:
    def __init__(
        self, trace: Trace, blocks: Blocks, ranges: CopyRanges, arguments: Arguments, uploads: IndirectPointers
    ) -> None:
        events = trace.events
        self._alloc = blocks.alloc

        self.first_escape: NDArray[np.int32] = np.full(len(blocks), len(events), np.int32)
        """The first row at which the block's address went to a kernel, an upload or another process."""
        np.minimum.at(self.first_escape, arguments.block, arguments.row)
        np.minimum.at(self.first_escape, uploads.carried_block, uploads.carried_row)
        shares = events.where(Op.SHARE, Op.WRITE_VALUE)
        handles = events.value[shares[events.has(Flag.VIRTUAL, shares)]]
        shares = shares[blocks.target[shares] != NONE]
        np.minimum.at(self.first_escape, blocks.target[shares], shares.astype(np.int32))
        # A whole slab is shared at once. Others' blocks, older blocks and mappings may come already written.
        is_foreign = events.has(Flag.EXTERNAL | Flag.IMPLICIT | Flag.GRAPH_POOL, blocks.alloc)
        is_foreign |= np.isin(blocks.parent, blocks.target[shares]) | (events.has(Flag.VIRTUAL, blocks.alloc))
        # A suspended slab is saved and restored whole.
        is_written_whole = blocks.is_suspended.copy()
        if len(handles):
            is_written_whole |= events.has(Flag.VIRTUAL, blocks.alloc) & np.isin(events.value[blocks.alloc], handles)
        is_foreign |= (blocks.parent != NONE) & is_written_whole[blocks.parent]
        self.first_escape[is_foreign] = NONE

        self.first_touch: NDArray[np.int32] = self.first_escape.copy()
        written = ranges.is_access & ~ranges.is_source
        np.minimum.at(self.first_touch, ranges.block[written], ranges.row[written])
        self._unseen = _rows_with_unseen_writes(trace, blocks, arguments)
        self._unseen_from = _first_row_of_cufile(trace)

    def has_unseen_writes(self, blocks: Rows, rows: Rows) -> Mask:
        """Whether, between each block's allocation and its row, there was work whose pointers we could not all see."""
        is_between = np.searchsorted(self._unseen, rows) > np.searchsorted(self._unseen, self._alloc[blocks])
        return np.asarray(is_between | (rows > self._unseen_from))

    def is_untouched(self, blocks: Rows, rows: Rows) -> Mask:
        untouched = np.asarray(self.first_touch[blocks] >= rows) & (rows <= self._unseen_from)
        if len(self._unseen):
            untouched[untouched] = ~self.has_unseen_writes(blocks[untouched], rows[untouched])
        return untouched


def _first_row_of_cufile(trace: Trace) -> int:
    """Once cuFile has set itself up, it can read a file into device memory with no CUDA call."""
    is_cufile = np.array(["/libcufile" in frame.module for frame in trace.stacks.frames], bool)
    if not is_cufile.any():
        return len(trace)
    rows = np.flatnonzero(trace.stacks.innermost(is_cufile)[trace.events.stack] >= 0)
    return int(rows[0]) if len(rows) else len(trace)


def _rows_with_unseen_writes(trace: Trace, blocks: Blocks, arguments: Arguments) -> Rows:
    """The work that may write memory to which we saw no pointer."""
    events = trace.events
    is_unseen = events.has(Flag.TRUNCATED)
    is_unseen[events.where(Op.GRAPH_LAUNCH, Op.HOST_FUNCTION)] = True
    if any(is_nccl := [label.startswith("nccl") for label in trace.labels]):
        is_unseen |= np.array(is_nccl)[events.label]
    # The host can put pointers in memory that it shares with the device, and we would not see them.
    is_shared = (blocks.memory != Memory.DEVICE)[arguments.block]
    is_unseen[arguments.row[is_shared & arguments.is_live & ~arguments.is_exact]] = True
    return np.flatnonzero(is_unseen)
