"""One block's whole life, and the blocks of one event."""

from dataclasses import dataclass

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.trace.trace import span_of


@dataclass(frozen=True)
class BlockHistory:
    """Fields are event rows, but for `block` and the tenants, which are block ids. What never happened is NONE."""

    block: BlockId
    generation: int  # 1 for the first block to start at this address
    alloc: Row
    uses: Rows  # rising; some may follow the free
    doubtful: Rows  # the uses known only by a word that may be stale
    free: Row
    reclaim: Row
    previous_tenant: BlockId
    next_tenant: BlockId

    @property
    def rows(self) -> Rows:
        rows: Rows = np.union1d(self.uses, [self.alloc, self.free, self.reclaim])
        return np.asarray(rows[rows != NONE])


def history_of(analysis: Analysis, block: BlockId) -> BlockHistory:
    blocks, pointers = analysis.blocks, analysis.trace.pointers
    alloc, free, reclaim = (Row(column[block]) for column in (blocks.alloc, blocks.free, blocks.reclaim))
    direct = np.flatnonzero((blocks.target[alloc:] == block) | (blocks.source[alloc:] == block)) + alloc
    words = np.flatnonzero(blocks.pointee == block)
    rows, is_use = pointers["row"][words], analysis.arguments.pointer_is_use[words]
    by_table = analysis.uploads.row[analysis.uploads.block == block]
    watched = analysis.footprints.row[analysis.footprints.block == block]
    certain = np.setdiff1d(np.concatenate([direct, rows[is_use], by_table, watched]), [alloc, free, reclaim])
    doubtful = np.setdiff1d(rows[~is_use & blocks.is_live(block, rows)], certain)

    start, size = blocks.address[block], np.uint64(blocks.size[block])
    # Either block starts within the other. A start that lies before wraps round to a huge offset.
    near = np.flatnonzero((blocks.address - start < size) | (start - blocks.address < blocks.size.view(np.uint64)))
    near = near[blocks.table["depth"][near] == blocks.table["depth"][block]]
    before, after = near[near < block], near[near > block]
    return BlockHistory(
        block,
        1 + int((blocks.address[before] == start).sum()),
        alloc,
        np.union1d(certain, doubtful),
        doubtful,
        free,
        reclaim,
        BlockId(before[-1]) if len(before) else NONE,
        BlockId(after[0]) if len(after) else NONE,
    )


def blocks_of(analysis: Analysis, row: Row) -> list[BlockId]:
    """The blocks that an event names: its target, its source, then those that its arguments use."""
    blocks = analysis.blocks
    span = span_of(analysis.trace.pointers, row, row + 1)
    pointees = blocks.pointee[span][analysis.arguments.pointer_is_use[span]].tolist()
    pointees += analysis.uploads.block[analysis.uploads.row == row].tolist()
    pointees += analysis.footprints.block[analysis.footprints.at_event(row)].tolist()
    named = dict.fromkeys([BlockId(blocks.target[row]), BlockId(blocks.source[row]), *pointees])
    return [block for block in named if block != NONE]
