"""Finds where one instruction of a watched kernel runs from one of its arguments into the next."""

from typing import NamedTuple

import numpy as np

from allotrace.analysis.access.footprints import Footprints
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.trace.events import Rows
from allotrace.trace.schema import Footprint


class Spills(NamedTuple):
    """Pairs of footprints of one instruction."""

    home: Rows  # in the block where it does most of its work
    stray: Rows  # in the neighbour


def find_spills(seen: Footprints, blocks: Blocks) -> Spills:
    """The instruction works through a block and a little way into the next, which other instructions use."""
    some = np.flatnonzero(seen.has(Footprint.ONE_INSTRUCTION))
    launch, pc = pair_keys(seen.row[some], seen.kernel_row[some]), seen.table["pc"][some]
    order = np.lexsort((seen.table["start"][some], pc, launch))
    some, launch, pc = some[order], launch[order], pc[order]
    is_same = np.concatenate([[False], (launch[1:] == launch[:-1]) & (pc[1:] == pc[:-1]), [False]])
    pairs = np.flatnonzero(is_same[1:-1] & ~is_same[:-2] & ~is_same[2:])
    low, high = some[pairs], some[pairs + 1]
    sizes = blocks.size[seen.block[low]], blocks.size[seen.block[high]]
    is_adjacent = blocks.address[seen.block[low]] + sizes[0].view(np.uint64) == blocks.address[seen.block[high]]
    shares = 1 - seen.offset[low] / sizes[0], seen.end[high] / sizes[1]
    is_suspect = is_adjacent & (np.minimum(*shares) < 0.5) & (np.maximum(*shares) > 0.5)
    is_suspect &= (seen.end[low] > sizes[0] / 2) & (seen.offset[high] < sizes[1] / 2)
    home, stray = (np.where(shares[0] > shares[1], *both)[is_suspect] for both in ((low, high), (high, low)))
    is_spill = np.array([_has_own_code(seen, *pair) for pair in zip(stray.tolist(), home.tolist(), strict=True)], bool)
    return Spills(home[is_spill], stray[is_spill])


def _has_own_code(seen: Footprints, neighbour: int, home: int) -> bool:
    others = seen.of_launch(neighbour)
    others = others[seen.table["flags"][others] & np.uint16(Footprint.ONE_INSTRUCTION) != 0]
    pcs = (seen.table["pc"][others[seen.block[others] == seen.block[index]]] for index in (neighbour, home))
    return len(np.setdiff1d(*pcs)) > 0
