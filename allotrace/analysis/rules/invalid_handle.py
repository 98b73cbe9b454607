"""A call names a stream or an event that has been destroyed, or that belongs to another device."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import call_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.arrays import append
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Op, Result

KIND = "invalid-handle"


def _rows_of(analysis: Analysis, op: Op, column: Rows, ids: Rows) -> Rows:
    """The first successful `op` on each of `ids`, or NONE."""
    rows = analysis.events.where(op)
    rows = rows[analysis.events.result[rows] == 0]
    known, first = np.unique(column[rows], return_index=True)
    place = np.searchsorted(known, ids)
    return np.where(append(known, NONE - 1)[place] == ids, append(rows[first], NONE)[place], NONE)


def find(analysis: Analysis) -> Iterator[Finding]:
    events = analysis.events
    explained = []
    for noun, column, destroy in (
        ("stream", events.stream, Op.STREAM_DESTROY),
        ("event", events.cuda_event, Op.EVENT_DESTROY),
    ):
        if not len(destroys := events.where(destroy)):
            continue
        # A pool only notes a stream's handle. If it makes a call with it, that call is here too.
        rows = np.flatnonzero(np.isin(column, column[destroys]) & (column != NONE) & (events.pool == 0))
        rows = rows[rows < analysis.first_fault]
        destroyed = _rows_of(analysis, destroy, column, column[rows])
        is_late = (destroyed != NONE) & (destroyed < rows)
        rows, destroyed = rows[is_late], destroyed[is_late]
        explained.append(rows)
        for index, count in analysis.repeats(rows, destroyed, key=("destroyed", noun)):
            row = Row(rows[index])
            message = f"{call_name(analysis.trace, row)} is given a destroyed {noun}"
            fix = f"destroy the {noun} only after its last use on any thread"
            if events.within[row]:
                fix = "keep the stream alive until every block allocated on it has been freed"
            ops = [("use", row), ("destroy", destroyed[index])]
            yield analysis.finding(KIND, Severity.ERROR, message, fix, ops, count=count)
    yield from _refused(analysis, np.concatenate([np.zeros(0, np.intp), *explained]))


def _refused(analysis: Analysis, explained: Rows) -> Iterator[Finding]:
    events = analysis.events
    rows = np.setdiff1d(np.flatnonzero(events.result == Result.INVALID_HANDLE), explained)
    # Asking the time between events that were never recorded, or that keep no time, fails the same way.
    rows = rows[
        ((events.stream[rows] != NONE) | (events.cuda_event[rows] != NONE)) & (events.op[rows] != Op.EVENT_QUERY)
    ]
    created = _rows_of(analysis, Op.EVENT_CREATE, events.cuda_event, events.cuda_event[rows])
    for index, count in analysis.repeats(rows, key="refused handles"):
        row, stream = Row(rows[index]), analysis.streams[int(events.stream[rows[index]])]
        call = call_name(analysis.trace, row)
        if created[index] != NONE and stream.id != NONE and events.device[created[index]] != stream.device:
            home = events.device[created[index]]
            message = f"{call} is given an event of device {home} and a stream of device {stream.device}"
            fix, made = "create the event while the stream's device is current", created[index]
        elif stream.id != NONE and stream.device != events.device[row]:
            message = f"{call} is given a stream of device {stream.device} while device {events.device[row]} is current"
            fix, made = "make the stream's device current first", stream.created
        else:
            message, made = f"{call} is given a handle that CUDA does not know", NONE
            fix = "check that the stream or event was created, and in this context"
        yield analysis.finding(KIND, Severity.ERROR, message, fix, [("use", row), ("create", made)], count=count)
