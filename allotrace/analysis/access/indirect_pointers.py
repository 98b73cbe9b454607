"""Pointers carried in small uploads. A kernel that is given the block that holds them can reach their blocks too."""

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.copy_ranges import CopyRanges
from allotrace.analysis.access.kernel_arguments import Arguments
from allotrace.analysis.access.kernel_signatures import Direction
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.arrays import append
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace

MAX_REACHED = 1 << 22


class IndirectPointers:
    def __init__(self, trace: Trace, blocks: Blocks, ranges: CopyRanges, arguments: Arguments, is_opaque: Mask) -> None:
        events, pointers = trace.events, trace.pointers
        carried = np.flatnonzero((events.op == Op.COPY).take(pointers["row"]) & (blocks.pointee != NONE))
        self.carried_row: NDArray[np.int32] = pointers["row"][carried]
        self.carried_block: NDArray[np.int32] = blocks.pointee[carried]
        """Every block whose address went to the device in an upload."""

        holder = blocks.target[self.carried_row]
        is_start = pointers["address"][carried] == blocks.address[self.carried_block]
        good = (holder != NONE) & is_start & blocks.is_live(self.carried_block, self.carried_row)
        # An upload that was carried for another reason may have lost the write that replaced it.
        is_known = np.isin(trace.numbers_of(self.carried_row), blocks.past.shown("tables"))
        good &= is_known | (self.carried_row >= blocks.past.first_new)
        good[good] = ~is_opaque[holder[good]]
        upload, held, holder = self.carried_row[good], self.carried_block[good], holder[good]

        # We know what a table holds only from its upload until its block is next written.
        written = ranges.is_access & ~ranges.is_source
        by_kernel = arguments.is_exact & (arguments.direction == Direction.WRITE)
        writes = np.sort(
            np.concatenate(
                [
                    [NONE],  # stands for no write: every upload may have failed
                    pair_keys(ranges.block[written], ranges.row[written]),
                    pair_keys(arguments.block[by_kernel], arguments.row[by_kernel]),
                ]
            )
            if len(held)
            else np.zeros(0, np.int64)
        )
        given = np.flatnonzero(np.isin(arguments.block, holder) & arguments.is_use)
        given = given[arguments.is_live[given] & ~arguments.is_operand[given]]
        last_write = writes[np.searchsorted(writes, pair_keys(arguments.block[given], arguments.row[given])) - 1]
        order = np.argsort(tables := pair_keys(holder, upload), kind="stable")
        first, end = (np.searchsorted(tables[order], last_write, side) for side in ("left", "right"))
        counts = np.where(
            (last_write >> 32 == arguments.block[given]) & (last_write & 0xFFFF_FFFF < arguments.row[given]),
            end - first,
            0,
        )
        counts[np.cumsum(counts) > MAX_REACHED] = 0
        entries = order[np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)]

        self.row: NDArray[np.int32] = np.repeat(arguments.row[given], counts)
        """Each launch that can reach a block through a table, with that `block` and the table's `upload`."""
        self.block: NDArray[np.int32] = held[entries]
        self.upload: NDArray[np.int32] = upload[entries]
        self.is_live: Mask = blocks.is_live(self.block, self.row)
        self.may_be_repointed: Mask = np.repeat(_follows_other_kernel(events, arguments, given, last_write), counts)
        """Since the upload, another kernel was able to write the table."""
        self._uploads, self._blocks, self._events = np.unique(upload), blocks, events
        self._writes, self._arguments = writes[1:], arguments

    def keep_tables(self) -> None:
        """Keeps the uploads that still stand. For those and any others that are kept, what wrote their block since."""
        blocks, arguments, past = self._blocks, self._arguments, self._blocks.past
        if not len(self._uploads):
            return
        holders = blocks.target[self._uploads]
        last = (
            self._writes[np.searchsorted(self._writes, pair_keys(holders, np.int32(len(self._events)))) - 1]
            & 0xFFFF_FFFF
        )
        is_kept = (last == self._uploads) & (blocks.free[holders] == NONE)
        is_kept |= np.isin(self._uploads, np.concatenate([last[:0], *past.kept_rows]))
        past.keep(self._uploads[is_kept], last[is_kept])
        past.show("tables", *past.numbers[self._uploads[is_kept]].tolist())
        may_write = np.isin(arguments.block, holders[is_kept]) & (arguments.direction != Direction.READ)
        writers = np.unique(pair_keys(arguments.block[may_write], arguments.row[may_write]))
        rows = writers & 0xFFFF_FFFF
        # The first kernel that could write the table, and the first of another name.
        changes = np.flatnonzero(np.diff(self._events.label[rows], prepend=NONE))
        first = np.searchsorted(writers, pair_keys(holders[is_kept], self._uploads[is_kept]))
        second = append(changes, len(rows))[np.searchsorted(changes, first, "right")]
        past.keep(append(rows, NONE)[np.concatenate([first, second])])


def _follows_other_kernel(events: Events, arguments: Arguments, given: Rows, since: NDArray[np.int64]) -> Mask:
    """For each of these arguments: whether a kernel of another name could write its block after the key in `since`."""
    if not len(given):
        return np.zeros(0, bool)
    writers = np.flatnonzero(np.isin(arguments.block, arguments.block[given]) & (arguments.direction != Direction.READ))
    keys, order = np.unique(pair_keys(arguments.block[writers], arguments.row[writers]), return_index=True)
    labels = append(events.label[arguments.row[writers[order]]], NONE)
    changes = np.concatenate([[0], np.cumsum(labels[1:] != labels[:-1])])
    first = np.searchsorted(keys, since, "right")
    end = np.searchsorted(keys, pair_keys(arguments.block[given], arguments.row[given]))
    is_mixed = changes[end - 1] != changes[first]
    return np.asarray((end > first) & (is_mixed | (labels[first] != events.label[arguments.row[given]])))
