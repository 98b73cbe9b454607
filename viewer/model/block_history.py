"""One block's whole life, and the blocks of one event."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Op, PointerFlag
from allotrace.trace.trace import span_of

_SMALL_PARAMETER: Final = 64
"""Larger structs have unused slots, whose stale words may look like pointers."""


@dataclass(frozen=True)
class BlockHistory:
    """Rows, but for the tenants, which are blocks. What never happened is NONE."""

    block: int
    generation: int  # 1 for the first block to start at this address
    alloc: int
    uses: Rows  # rising; some may follow the free
    doubtful: Rows  # the uses known only by a word that may be stale
    free: int
    reclaim: int
    previous_tenant: int
    next_tenant: int

    @property
    def rows(self) -> Rows:
        rows: Rows = np.union1d(self.uses, [self.alloc, self.free, self.reclaim])
        return np.asarray(rows[rows != NONE])


def history_of(analysis: Analysis, block: int) -> BlockHistory:
    blocks, pointers = analysis.blocks, analysis.trace.pointers
    alloc, free, reclaim = (int(column[block]) for column in (blocks.alloc, blocks.free, blocks.reclaim))
    direct = np.flatnonzero((blocks.target[alloc:] == block) | (blocks.source[alloc:] == block)) + alloc
    words = pointers[np.flatnonzero(blocks.pointee == block)]
    sure = (words["parameter_size"] <= _SMALL_PARAMETER) & (words["flags"] & PointerFlag.NOISY_SLOT == 0)
    sure &= analysis.events.op[words["row"]] == Op.LAUNCH
    certain = np.setdiff1d(np.union1d(direct, words["row"][sure]), [alloc, free, reclaim])
    doubtful = np.setdiff1d(words["row"][~sure & blocks.is_live(block, words["row"])], certain)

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
        int(before[-1]) if len(before) else NONE,
        int(after[0]) if len(after) else NONE,
    )


def blocks_of(analysis: Analysis, row: int) -> list[int]:
    """The blocks that an event names: its target, its source, then those its arguments point into."""
    blocks = analysis.blocks
    span = span_of(analysis.trace.pointers, row, row + 1)
    sizes = analysis.trace.pointers["parameter_size"][span].tolist()
    pointees = [
        block
        for block, size in zip(blocks.pointee[span].tolist(), sizes, strict=True)
        if block != NONE and (size <= _SMALL_PARAMETER or blocks.is_live(block, row))
    ]
    named = dict.fromkeys([int(blocks.target[row]), int(blocks.source[row]), *pointees])
    return [block for block in named if block != NONE]
