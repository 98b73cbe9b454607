"""Pairs each wait for a CUDA event with the record that it waited for."""

import numpy as np

from allotrace.trace.events import Events, Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Op


class Waits:
    """Two columns of rows, in the waits' order. A wait for an event that was never recorded is left out."""

    def __init__(self, events: Events) -> None:
        rows = events.where(Op.EVENT_RECORD, Op.STREAM_WAIT, Op.EVENT_SYNC)
        rows = rows[(events.result[rows] <= 0) & (events.cuda_event[rows] != NONE)]
        rows = rows[np.argsort(events.cuda_event[rows], kind="stable")]
        is_record = events.op[rows] == Op.EVENT_RECORD
        latest = np.maximum.accumulate(np.where(is_record, np.arange(len(rows)), -1))
        paired = ~is_record & (latest >= 0) & (events.cuda_event[rows[latest]] == events.cuda_event[rows])
        order = np.argsort(rows[paired])
        self.wait: Rows = rows[paired][order]
        self.record: Rows = rows[latest[paired]][order]

    def crossing(self, start: int, stop: int) -> Rows:
        """The pairs that have any part in the rows from `start` up to `stop`."""
        first = int(np.searchsorted(self.wait, start))
        return np.flatnonzero(self.record[first:] < stop) + first

    def partners(self, row: Row) -> Rows:
        """A wait's record, or a record's waits."""
        return np.concatenate([self.record[self.wait == row], self.wait[self.record == row]])
