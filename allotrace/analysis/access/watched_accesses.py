"""Puts what watched kernels touched in the place of the guesses from their arguments."""

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.accesses import ACCESS, Basis, Reach
from allotrace.analysis.access.footprints import Footprints
from allotrace.analysis.access.kernel_signatures import Trust
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.past import first_of_each
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Footprint, Watch


def with_footprints(
    guesses: NDArray[np.void], blocks: Blocks, is_opaque: Mask, seen: Footprints, first_stride: int
) -> tuple[NDArray[np.void], Rows]:
    """The ACCESS table, and each access's footprint or NONE. The footprints' strides are to follow the copies'."""
    # A stray of the program's own kernel that no pointer leads to is out of bounds, and is reported as that.
    is_wild = seen.has(Footprint.STRAY) & ~seen.has(Footprint.POINTED_AT) & seen.watch_has(Watch.OWN)
    some = np.flatnonzero(seen.is_range & ~(is_wild & ~seen.watch_has(Watch.READ_FOREIGN)))
    some = some[~is_opaque[seen.block[some]]]

    # Within a capture, its first watched launch stands for all.
    replayed = some[seen.row[some] != seen.kernel_row[some]]
    firsts = first_of_each(replayed, seen.kernel_row[replayed])
    runs = pair_keys(seen.row, seen.kernel_row)
    captured = replayed[np.isin(runs[replayed], runs[firsts]) & ~seen.has(Footprint.STRAY)[replayed]]
    index, row = np.concatenate([some, captured]), np.concatenate([seen.row[some], seen.kernel_row[captured]])
    is_live = blocks.is_live(seen.block[index], row)
    index, row = index[is_live], row[is_live]

    more, block, is_exact = np.zeros(len(index), ACCESS), seen.block[index], seen.has(Footprint.EXACT)[index]
    is_flat = seen.table["pitch"][index] == 0
    more["row"], more["block"], more["trust"] = row, block, Trust.SURE
    more["start"], more["end"] = seen.table["start"][index], seen.table["end"][index]
    more["stride"], more["writes"] = np.where(is_flat, NONE, first_stride + index), seen.has(Footprint.WRITE)[index]
    is_whole = seen.is_solid[index] & (seen.end[index] - seen.offset[index] == blocks.size[block])
    more["reach"] = np.where(is_whole, Reach.WHOLE_RANGE, Reach.RANGE)
    more["basis"] = np.where(is_exact, Basis.SEEN, Basis.SEEN_IN_PART)

    # A rough footprint proves no race, so there the guess stays.
    fine = some[~seen.has(Footprint.ROUGH)[some]]
    is_replaced = np.isin(
        pair_keys(guesses["row"], guesses["block"]), pair_keys(seen.kernel_row[fine], seen.block[fine])
    )
    guesses["basis"][is_replaced] = Basis.REPLACED
    guesses = guesses[~is_replaced | np.isin(guesses["row"], seen.kernel_row[replayed])]
    order = np.argsort(np.concatenate([guesses["row"], row]), kind="stable")
    return np.concatenate([guesses, more])[order], np.concatenate([np.full(len(guesses), NONE), index])[order]


def surely_overlap(one: NDArray[np.void], other: NDArray[np.void], is_rough: Mask) -> Mask:
    """Of pairs whose ranges overlap. Of a range that was touched in part, only the ends are known, unless rough."""

    def holds(outer: NDArray[np.void], inner: NDArray[np.void]) -> Mask:
        is_full = (
            (outer["basis"] != Basis.SEEN_IN_PART) & (outer["reach"] <= Reach.WHOLE_RANGE) & (outer["stride"] == NONE)
        )
        has_first, has_last = (
            (outer["start"] <= at) & (at < outer["end"]) for at in (inner["start"], inner["end"] - 1)
        )
        return np.asarray(is_full & np.where(is_rough, has_first & has_last, has_first | has_last))

    is_partial = (one["basis"] == Basis.SEEN_IN_PART) | (other["basis"] == Basis.SEEN_IN_PART)
    is_partial_one = one["basis"] == Basis.SEEN_IN_PART
    return np.asarray(~is_partial | np.where(is_partial_one, holds(other, one), holds(one, other)))
