"""Follows a failed runtime call's error to the cudaGetLastError that returns it."""

from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.trace.ids import Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Op

HORIZON: Final = 1 << 20  # events searched after a failure


def later_rows(analysis: Analysis, row: Row) -> np.ndarray:
    """The thread's next events, up to and including the one that collects or replaces this row's error."""
    events, trace = analysis.events, analysis.trace
    end = trace.rows_from(np.array([trace.number(row) + HORIZON]))[0]
    rows = np.flatnonzero(events.thread[row + 1 : end] == events.thread[row]) + row + 1
    rows = rows[~events.has(Flag.BATCH | Flag.IMPLICIT, rows)]
    ends = np.flatnonzero(events.op[rows] == Op.LAST_ERROR)
    return rows[: ends[0] + 1] if len(ends) else rows


def collector(analysis: Analysis, row: Row) -> Row:
    """The cudaGetLastError that returned this row's error, or NONE."""
    events, rows = analysis.events, later_rows(analysis, row)
    if events.has(Flag.RUNTIME, row) and len(rows) and events.op[rows[-1]] == Op.LAST_ERROR:
        return Row(rows[-1]) if events.value[rows[-1]] == events.result[row] else NONE
    return NONE


def blamed(analysis: Analysis, row: Row) -> Row:
    """The last successful work between the failure and the collection of its error, or NONE."""
    events, rows = analysis.events, later_rows(analysis, row)
    # A later failure overwrites the slot, and then it is that call's own error that is collected.
    alike = rows[events.result[rows] == events.result[row]]
    work = rows[np.isin(events.op[rows], ops_with(Trait.WORK)) & (events.result[rows] == 0)]
    analysis.past.keep(alike[:1], work[-1:], rows[-1:])
    return Row(work[-1]) if len(work) and not len(alike) and collector(analysis, row) != NONE else NONE
