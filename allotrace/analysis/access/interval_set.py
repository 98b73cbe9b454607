"""Sets of bytes inside a block, as sorted arrays of (start, end)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append

Spans = NDArray[np.int64]

NO_SPANS: Spans = np.zeros((0, 2), np.int64)
MAX_ROWS = 1 << 18


def spans_of(offset: int, end: int, strides: np.void | None) -> Spans | None:
    """The bytes of a range; None if it has too many rows to list."""
    if strides is None:
        return np.array([[offset, end]], np.int64)
    width, height, depth, pitch, slice_pitch = strides.tolist()
    if height * depth > MAX_ROWS:
        return None
    starts = (offset + np.arange(depth)[:, None] * slice_pitch + np.arange(height) * pitch).ravel()
    return union(np.column_stack([starts, starts + width]))


def union(*sets: Spans) -> Spans:
    spans = np.concatenate(sets)
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    if not len(spans):
        return spans
    reach = np.maximum.accumulate(spans[:, 1])
    is_first = np.concatenate([[True], spans[1:, 0] > reach[:-1]])
    return np.column_stack([spans[is_first, 0], reach[append(is_first[1:], True)]])


def difference(spans: Spans, without: Spans) -> Spans:
    edges = np.unique(np.concatenate([spans.ravel(), without.ravel()]))

    def holds(some: Spans) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(some.ravel(), edges[:-1], "right") % 2 == 1)

    return union(np.column_stack([edges[:-1], edges[1:]])[holds(spans) & ~holds(without)])


class Padding(NamedTuple):
    width: int
    pitch: int


def padding_of(gaps: Spans, start: int, end: int) -> Padding | None:
    """The rows and pitch that would leave these gaps in a flat read from `start` to `end`, if they are regular."""
    # The read may begin or end inside a gap, and cut it short.
    inner = gaps[(gaps[:, 0] > start) & (gaps[:, 1] < end)]
    if len(gaps) < 2 or not len(inner):
        return None
    widths, lengths = gaps[1:, 0] - gaps[:-1, 1], inner[:, 1] - inner[:, 0]
    if len(np.unique(widths)) > 1 or len(np.unique(lengths)) > 1:
        return None
    return Padding(int(widths[0]), int(widths[0] + lengths[0]))
