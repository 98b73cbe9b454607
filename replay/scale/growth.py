"""How the size of each block of the largest run grows with the batch."""

from collections.abc import Mapping
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.errors import UserError
from allotrace.replay.allocators import MAX_BYTES
from allotrace.replay.scale.matching import Allocations, match
from allotrace.trace.events import Mask
from allotrace.trace.schema import NONE

LEAST_MATCHED: Final = 0.75
"""The share of the shorter run's allocations that must have a partner, and of the bytes that must grow lawfully."""
_SLACK: Final = 0.01
"""A term may be negative by this share of a size, as when sizes are rounded up or a sequence is shifted by one."""


class Growth:
    """`terms[block]` are the fixed, linear and quadratic parts of a block of the largest run, `analysis`."""

    def __init__(self, runs: Mapping[int, Analysis]) -> None:
        *smaller, self.size = sorted(runs)
        self.analysis = runs[self.size]
        places: dict[object, int] = {}
        self._own = own = Allocations.of(self.analysis, places)
        self.matched_share = 1.0
        known = {size: self._sizes_in(size, Allocations.of(runs[size], places)) for size in smaller[-2:]}

        terms, is_lawful = _fitted(known, self.size, own.sizes.astype(float))
        is_matched = ~np.isnan(known[smaller[-1]])
        weights = own.sizes[is_matched].astype(float)
        if known[smaller[-1]][is_matched].sum() > weights.sum():
            raise UserError(
                f"blocks are smaller in the run at {self.size} than in that at {smaller[-1]}. Are the sizes swapped?"
            )
        if (weights * is_lawful[is_matched]).sum() < weights.sum() * LEAST_MATCHED:
            raise UserError(
                "the runs' blocks do not grow with the sizes that were given, nor with their squares. "
                "Something else differs between them."
            )
        if not terms[is_matched & is_lawful, 1:].any():
            raise UserError("no block grows from one run to the next. Were they recorded at the same size?")
        self.terms = np.zeros((len(self.analysis.blocks), 3))
        self.terms[:, 0] = self.analysis.blocks.size
        self.terms[own.blocks] = self._borrowed(terms, is_lawful)
        self.is_guessed: Mask = np.zeros(len(self.terms), bool)
        """The blocks that had no partner, or no lawful one, and are taken to grow in proportion."""
        self.is_guessed[own.blocks] = ~is_lawful

    def _sizes_in(self, size: int, other: Allocations) -> NDArray[np.float64]:
        """Each block's size in a smaller run; NaN where it has no partner."""
        if not len(other) or not len(self._own):
            raise UserError(f"the run at {size if len(self._own) else self.size} has no block on a device.")
        partners = match(other, self._own, self.size / size)
        share = (partners != NONE).sum() / min(len(other), len(self._own))
        if share < LEAST_MATCHED:
            raise UserError(
                f"the runs at {size} and {self.size} look like different programs: only {share:.0%} of their "
                "allocations come from the same lines in the same order. Record one program, changing only the size."
            )
        self.matched_share = min(self.matched_share, float(share))
        return np.where(partners == NONE, np.nan, other.sizes[partners])

    def _borrowed(self, terms: NDArray[np.float64], is_lawful: Mask) -> NDArray[np.float64]:
        """A block with no law takes that of one of its size from its place, as in a step that the smaller run lacks."""
        own = self._own
        keys = np.unique(np.stack([own.made_at, own.freed_at, own.sizes]), axis=1, return_inverse=True)[1].ravel()
        lender = np.full(keys.max() + 1, NONE)
        lender[keys[is_lawful]] = np.flatnonzero(is_lawful)
        borrows = ~is_lawful & (lender[keys] != NONE)
        terms[borrows] = terms[lender[keys[borrows]]]
        is_lawful |= borrows
        return terms

    def sizes_at(self, size: int) -> NDArray[np.int64]:
        """For each block. A private pool's slab grows as the blocks in it do together."""
        blocks = self.analysis.blocks
        sizes = np.clip(np.rint(self.terms @ [1.0, size, float(size) ** 2]), blocks.size > 0, MAX_BYTES)
        inside = self._own.blocks[blocks.parent[self._own.blocks] != NONE]
        before, after = (np.bincount(blocks.parent[inside], each[inside], len(sizes)) for each in (blocks.size, sizes))
        sizes[before > 0] *= after[before > 0] / before[before > 0]
        return np.asarray(np.minimum(sizes, MAX_BYTES).astype(np.int64))


def _fitted(
    known: Mapping[int, NDArray[np.float64]], size: int, largest: NDArray[np.float64]
) -> tuple[NDArray[np.float64], Mask]:
    """The simplest law that goes through the points with no negative term; in proportion where there is none."""
    *earlier, near = known
    zero = np.zeros(len(largest))
    slope = (largest - known[near]) / (size - near)
    laws = [np.stack([largest - slope * size, slope, zero], 1)]
    # Two points cannot show a curve, but can fit the bare square exactly.
    is_square = np.abs(known[near] * (size / near) ** 2 - largest) <= largest * _SLACK
    laws.append(np.where(is_square[:, None], np.stack([zero, zero, largest / size**2], 1), np.nan))
    for far in earlier:
        bend = (slope - (known[near] - known[far]) / (near - far)) / (size - far)
        # A bend that small is rounding, and would be magnified.
        bend[~(np.abs(bend) * size**2 > largest * _SLACK) | (bend < 0)] = np.nan
        linear = slope - bend * (size + near)
        laws.insert(0, np.stack([largest - linear * size - bend * size**2, linear, bend], 1))
    terms, is_lawful = np.stack([zero, largest / size, zero], 1), np.zeros(len(largest), bool)
    for law in laws:
        parts = law * [1, size, size**2]
        is_good = ~is_lawful & (parts >= -np.maximum(largest * 4 * _SLACK, 512)[:, None]).all(1) & (slope >= 0)
        terms[is_good], is_lawful = law[is_good], is_lawful | is_good
    return terms, is_lawful
