"""The most that was live during each marked range and each library operation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.marks import Marks
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row


class RangePeak(NamedTuple):
    """Of all the ranges with one name."""

    name: str
    times: int
    rise: int  # the most by which live bytes rose above their level at a range's start
    peak: int
    peak_row: Row


def highest(live: Curve, begins: Rows, ends: Rows) -> NDArray[np.int64]:
    """From each beginning to its end, both included."""
    values = np.concatenate([[0], live.bytes, [0]])
    edges = np.searchsorted(live.rows, np.column_stack([begins, ends]), "right") + np.array([0, 1])
    return np.asarray(np.maximum.reduceat(values, edges.ravel())[::2]) if len(begins) else values[:0]


def peak_row(live: Curve, begin: int, end: int) -> Row:
    """The first row, from `begin` to `end`, that has the most."""
    inside = slice(*np.searchsorted(live.rows, [begin, end], "right"))
    sizes = np.append(live.at(begin), live.bytes[inside])
    return Row(np.append(begin, live.rows[inside])[sizes.argmax()])


def range_peaks(live: Curve, ranges: Marks) -> list[RangePeak]:
    """The greatest rise comes first. Other threads' blocks count too, as they share the device."""
    if not len(ranges):
        return []
    peaks = highest(live, ranges.begin, ranges.end)
    rises, codes, found = peaks - live.sample(ranges.begin), ranges.names.codes, []
    order = np.argsort(codes, kind="stable")
    for same in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        top = same[peaks[same].argmax()]
        row = peak_row(live, int(ranges.begin[top]), int(ranges.end[top]))
        found.append(RangePeak(ranges.names[top], len(same), int(rises[same].max()), int(peaks[top]), row))
    return sorted(found, key=lambda each: (-each.rise, -each.peak))
