"""The earliest possible write to each block."""

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.copy_ranges import CopyRanges
from allotrace.analysis.access.footprints import Footprints
from allotrace.analysis.access.indirect_pointers import IndirectPointers
from allotrace.analysis.access.kernel_arguments import Arguments
from allotrace.analysis.model.blocks import Blocks
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.stacks import Stacks
from allotrace.trace.trace import Trace


class FirstWrites:
    def __init__(
        self,
        trace: Trace,
        blocks: Blocks,
        ranges: CopyRanges,
        arguments: Arguments,
        uploads: IndirectPointers,
        seen: Footprints | None = None,
    ) -> None:
        """The launches that `seen` accounts for are left out, so that only writes of unknown extent remain."""
        events, past = trace.events, blocks.past

        self.first_escape: NDArray[np.int32] = np.full(len(blocks), len(events), np.int32)
        """The first row at which the block's address went to a kernel, an upload or another process."""
        words = slice(None) if seen is None else ~seen.explains(arguments)
        np.minimum.at(self.first_escape, arguments.block[words], arguments.row[words])
        np.minimum.at(self.first_escape, uploads.carried_block, uploads.carried_row)
        shares = events.where(Op.SHARE, Op.WRITE_VALUE)
        past.keep(exports := shares[events.has(Flag.VIRTUAL, shares)])
        handles = events.value[exports]
        shares = shares[blocks.target[shares] != NONE]
        np.minimum.at(self.first_escape, blocks.target[shares], shares.astype(np.int32))
        # A whole slab is shared at once. Others' blocks, older blocks and mappings may come already written.
        foreign = Flag.EXTERNAL | Flag.IMPLICIT | Flag.VIRTUAL
        is_foreign = blocks.has(foreign | Flag.GRAPH_POOL if seen is None else foreign)
        # A suspended slab is saved and restored whole.
        is_written_whole = blocks.is_suspended.copy()
        is_written_whole[blocks.target[shares]] = True
        if len(handles):
            is_written_whole |= blocks.has(Flag.VIRTUAL) & np.isin(events.value[blocks.alloc], handles)
        is_written_whole = past.highest_ever("slabs written whole", is_written_whole & blocks.is_slab, blocks.alloc)
        if is_written_whole.any():
            is_foreign |= (blocks.parent != NONE) & is_written_whole[blocks.parent]
        self.first_escape[is_foreign] = NONE
        self.first_escape = past.earliest_row("first escape", self.first_escape)

        self.first_touch: NDArray[np.int32] = self.first_escape.copy()
        written = ranges.is_access & ~ranges.is_source
        np.minimum.at(self.first_touch, ranges.block[written], ranges.row[written])
        self.first_touch = past.earliest_row("first touch", self.first_touch)

        unseen = append(_rows_with_unseen_writes(trace, blocks, arguments, seen), len(events)).astype(np.int32)
        self.first_unseen = past.earliest_row("first unseen", unseen[np.searchsorted(unseen, blocks.alloc)])
        if (cufile := _first_row_of_cufile(trace)) < len(events):
            past.keep(cufile)
            self.first_unseen = np.minimum(self.first_unseen, cufile)

    def has_unseen_writes(self, blocks: Rows, rows: Rows) -> Mask:
        """Whether, between each block's allocation and its row, there was work whose pointers we could not all see."""
        return np.asarray(self.first_unseen[blocks] < rows)

    @property
    def untouched_until(self) -> NDArray[np.int32]:
        """For each block, the first row that may have written it."""
        return np.minimum(self.first_touch, self.first_unseen)

    def is_untouched(self, blocks: Rows, rows: Rows) -> Mask:
        return np.asarray(self.untouched_until[blocks] >= rows)


def _is_in_cufile(stacks: Stacks) -> Mask:
    return stacks.innermost(np.array(["/libcufile" in frame.module for frame in stacks.frames], bool)) >= 0


def _first_row_of_cufile(trace: Trace) -> int:
    """Once cuFile has set itself up, it can read a file into device memory with no CUDA call."""
    if not (is_cufile := trace.stacks.derived(_is_in_cufile)).any():
        return len(trace)
    rows = np.flatnonzero(is_cufile[trace.events.stack])
    return int(rows[0]) if len(rows) else len(trace)


def _rows_with_unseen_writes(trace: Trace, blocks: Blocks, arguments: Arguments, seen: Footprints | None) -> Rows:
    """The work that may write memory to which we saw no pointer."""
    events = trace.events
    is_unseen = events.has(Flag.TRUNCATED)
    is_unseen[events.where(Op.GRAPH_LAUNCH, Op.HOST_FUNCTION)] = True
    if any(is_nccl := [label.startswith("nccl") for label in trace.labels]):
        is_unseen |= np.array(is_nccl)[events.label]
    # The host can put pointers in memory that it shares with the device, and we would not see them.
    is_shared = (blocks.memory != Memory.DEVICE).take(arguments.block)
    is_unseen[arguments.row[is_shared & arguments.is_live & ~arguments.is_exact]] = True
    if seen is not None:
        is_unseen[seen.watches["row"]] = True
        is_unseen &= ~seen.is_seen_whole
    return np.flatnonzero(is_unseen)
