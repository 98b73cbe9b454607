"""Pairs the blocks of two runs of one program at different sizes.

The runs allocate in the same order from the same places, but for the few blocks of a library that chose another kernel,
and for loops that went round more often. So this is a sequence alignment, done a window at a time.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import StackId
from allotrace.trace.schema import NONE

_SLACK: Final = 0.02
_WINDOW: Final = 192
_ANCHOR: Final = 12
"""After a window with few pairs, the runs are picked up again where this many places in a row agree."""


@dataclass(frozen=True)
class Allocations:
    """A run's own blocks on the device, in order. Equal numbers are the same place in any run that shares `places`."""

    blocks: Rows
    made_at: NDArray[np.int64]
    freed_at: NDArray[np.int64]
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, analysis: Analysis, places: dict[object, int]) -> Self:
        blocks, stacks = analysis.blocks, analysis.events.stack
        own = np.flatnonzero(analysis.accounts.is_programs & blocks.on_device)
        used = np.concatenate(
            [stacks[blocks.alloc[own]], np.where(blocks.free[own] == NONE, NONE, stacks[blocks.free[own]])]
        )
        ids, which = np.unique(used, return_inverse=True)
        numbers = np.array([places.setdefault(_place(analysis, each), len(places)) for each in ids.tolist()], np.int64)
        return cls(own, numbers[which[: len(own)]], numbers[which[len(own) :]], blocks.size[own])

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, part: slice) -> Self:
        return type(self)(self.blocks[part], self.made_at[part], self.freed_at[part], self.sizes[part])


def _place(analysis: Analysis, stack: StackId) -> object:
    """Files may have been copied or moved between the runs, and native frames differ with the kernel that is chosen."""
    lines = tuple((frame.function, frame.line) for frame in analysis.trace.stacks[stack] if not frame.module)
    site = None if lines else analysis.sites.frame(stack)
    return lines or (site and site.function)


def is_regular(small: NDArray[np.int64], large: NDArray[np.int64], ratio: float) -> Mask:
    """Whether a size stayed, or grew as the batch or its square did, but for a header or some rounding."""
    slack = large * _SLACK + 1
    return np.asarray(
        (small == large) | (np.abs(small * ratio - large) < slack) | (np.abs(small * ratio**2 - large) < slack)
    )


def match(small: Allocations, large: Allocations, ratio: float) -> Rows:
    """For each of the larger run's allocations, the smaller run's, or NONE."""
    partners = np.full(len(large), NONE, np.int64)
    anchors = _anchors(small), _anchors(large)
    i = j = 0
    while i < len(small) and j < len(large):
        if same := _same_start(small[i : i + 16 * _WINDOW], large[j : j + 16 * _WINDOW], ratio):
            partners[j : j + same] = np.arange(i, i + same)
            i, j = i + same, j + same
        left, right = small[i : i + _WINDOW], large[j : j + _WINDOW]
        pairs = _align(left, right, ratio)
        if len(pairs) * 2 >= min(len(left), len(right)):
            # The end of a window's alignment is distorted by what lies beyond it.
            is_last = i + _WINDOW >= len(small) and j + _WINDOW >= len(large)
            pairs = pairs if is_last else pairs[: (len(pairs) + 1) // 2]
            partners[j + pairs[:, 1]] = i + pairs[:, 0]
            i, j = i + int(pairs[-1, 0]) + 1, j + int(pairs[-1, 1]) + 1
            continue
        # What still agrees at the start belongs before the gap.
        start = pairs[(pairs[:, 0] < 2 * np.arange(len(pairs)) + 4) & (pairs[:, 1] < 2 * np.arange(len(pairs)) + 4)]
        partners[j + start[:, 1]] = i + start[:, 0]
        skipped = start[-1] + 1 if len(start) else (0, 0)
        i, j = _next_anchor(anchors, i + int(skipped[0]), j + int(skipped[1]), len(start) == 0)
    return partners


def _same_start(small: Allocations, large: Allocations, ratio: float) -> int:
    """How many pairs are beyond doubt, less a few for the alignment to begin with."""
    count = min(len(small), len(large))
    small, large = small[:count], large[:count]
    agrees = (
        (small.made_at == large.made_at)
        & (small.freed_at == large.freed_at)
        & is_regular(small.sizes, large.sizes, ratio)
    )
    return max(int(append(agrees, False).argmin()) - _ANCHOR, 0)


def _align(small: Allocations, large: Allocations, ratio: float) -> Rows:
    """The rising pairs of indices with the highest score. A pair has one place, and scores for each likeness."""
    before, after = small.sizes[:, None], large.sizes[None, :]
    is_plausible = (before <= after) & (after <= before * ratio**2 * (1 + _SLACK))
    # Where sizes halve from layer to layer, pairs that are off by one look constant and quadratic in turn.
    is_linear = np.abs(before * ratio - after) < after * _SLACK + 1
    likeness = 1 + is_plausible * (
        2 + 3 * (small.freed_at[:, None] == large.freed_at) + 4 * is_regular(before, after, ratio) + is_linear
    )
    scores = np.where(small.made_at[:, None] == large.made_at, likeness, 0)
    best = np.zeros((len(small) + 1, len(large) + 1), np.int64)
    for i, row in enumerate(scores):
        np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + row), out=best[i + 1, 1:])
    pairs, i, j = [], len(small), len(large)
    while i and j:
        # Skipping first puts the pairs as early as they can be.
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            pairs.append((i := i - 1, j := j - 1))
    return np.array(pairs[::-1], np.int64).reshape(-1, 2)


def _anchors(run: Allocations) -> NDArray[np.uint64]:
    """A hash of the places of each stretch of allocations."""
    hashes = np.zeros(max(len(run) - _ANCHOR + 1, 0), np.uint64)
    for offset in range(_ANCHOR if len(hashes) else 0):
        hashes = hashes * np.uint64(1_000_003) + run.made_at[offset : offset + len(hashes)].view(np.uint64)
    return hashes


def _next_anchor(
    anchors: tuple[NDArray[np.uint64], NDArray[np.uint64]], i: int, j: int, must_move: bool
) -> tuple[int, int]:
    """The nearest pair of positions where the runs agree again; past their ends if there is none."""
    reach = 4 * _WINDOW
    while True:
        _, left, right = np.intersect1d(anchors[0][i : i + reach], anchors[1][j : j + reach], return_indices=True)
        if len(left):
            nearest = (left + right).argmin()
            stuck = int(must_move and left[nearest] + right[nearest] == 0)
            return i + int(left[nearest]) + stuck, j + int(right[nearest]) + stuck
        if i + reach >= len(anchors[0]) and j + reach >= len(anchors[1]):
            return i + reach + _ANCHOR, j + reach + _ANCHOR
        reach *= 4
