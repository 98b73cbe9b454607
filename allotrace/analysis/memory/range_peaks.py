"""The most that was live during each marked range and each library operation."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.marks import Marks
from allotrace.analysis.model.step_curve import Curve
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import Row

_UNUSED: Final = -2
"""Stands for any device that has had no block."""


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
    sizes = append(live.at(begin), live.bytes[inside])
    return Row(append(begin, live.rows[inside])[sizes.argmax()])


def range_peaks(live: Curve, ranges: Marks, chosen: Mask | slice = slice(None)) -> list[RangePeak]:
    """The greatest rise comes first. Other threads' blocks count too, as they share the device."""
    begin, end, marks = ranges.begin[chosen], ranges.end[chosen], np.arange(len(ranges))[chosen]
    if not len(marks):
        return []
    peaks = highest(live, begin, end)
    rises, codes, found = peaks - live.sample(begin), ranges.names.codes[chosen], []
    order = np.argsort(codes, kind="stable")
    for same in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        top = same[peaks[same].argmax()]
        row = peak_row(live, int(begin[top]), int(end[top]))
        found.append(RangePeak(ranges.names[marks[top]], len(same), int(rises[same].max()), int(peaks[top]), row))
    return sorted(found, key=_greatest_first)


def _greatest_first(each: RangePeak) -> tuple[int, int, str]:
    return -each.rise, -each.peak, each.name


class _Gathered(NamedTuple):
    ended: dict[str, RangePeak]
    open: dict[int, RangePeak]  # by the number of its beginning


def gather_ranges(analysis: Analysis) -> list[RangePeak]:
    """The user's and then libraries', on the fullest device and over all windows so far. Rows are event numbers."""
    accounts = analysis.accounts
    return [*_gather(analysis, accounts.marks, "marks"), *_gather(analysis, accounts.operations, "operations")]


def _gather(analysis: Analysis, ranges: Marks, name: str) -> list[RangePeak]:
    accounts, past = analysis.accounts, analysis.past
    before = past.before(name, {_UNUSED: _Gathered({}, {})})
    # A device that comes into use later has had all these ranges too, with nothing live.
    devices = [accounts.fullest] if past.is_whole else {*before, *accounts.devices, accounts.fullest}
    after = {
        each: _gathered(analysis, accounts.live(each), ranges, before.get(each, before[_UNUSED])) for each in devices
    }
    return sorted(past.leave(name, after)[accounts.fullest].ended.values(), key=_greatest_first)


def _gathered(analysis: Analysis, live: Curve, ranges: Marks, before: _Gathered) -> _Gathered:
    trace, past = analysis.trace, analysis.past
    goes_on = ranges.is_open & (not past.is_last)
    is_inside = (ranges.begin >= past.first_new) & ~goes_on
    found = [each._replace(peak_row=Row(trace.number(each.peak_row))) for each in range_peaks(live, ranges, is_inside)]
    after = _Gathered(dict(before.ended), {})
    for mark in np.flatnonzero(~is_inside & (ranges.end >= past.first_new)).tolist():
        begin, number = max(int(ranges.begin[mark]), past.first_new), trace.number(ranges.begin[mark])
        so_far = before.open.get(number) or RangePeak(ranges.names[mark], 1, 0, live.at(begin), Row(number))
        row = peak_row(live, begin, int(ranges.end[mark]))
        if (more := live.at(row) - so_far.peak) > 0:
            so_far = RangePeak(so_far.name, 1, so_far.rise + more, so_far.peak + more, Row(trace.number(row)))
        if goes_on[mark]:
            after.open[number] = so_far
        else:
            found.append(so_far)
    for each in found:
        if other := after.ended.get(each.name):
            top = max(each, other, key=lambda peak: (peak.peak, -peak.peak_row))
            each = top._replace(times=each.times + other.times, rise=max(each.rise, other.rise))
        after.ended[each.name] = each
    return after
