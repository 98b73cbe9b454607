"""Gives every row of a replay a nanosecond of its own, and keeps which calls had returned when each other began."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Rows
from allotrace.trace.trace import Trace

MOST_WAITING: Final = 1 << 20
"""A call that outlasts so many rows is not waited for. It then ends a nanosecond early for each further one."""


@dataclass
class _Waiting:
    piece: Trace
    rows: Rows  # the calls that had not returned when the latest row began
    ends: NDArray[np.int64]  # when they did, in the recording


class Spacing:
    """A call lasts a nanosecond longer for each row that begins during it, so a piece may wait for later ones."""

    def __init__(self) -> None:
        self._waiting: deque[_Waiting] = deque()
        self._count = 0

    def add(self, piece: Trace, covering: Rows) -> None:
        """A row lasts over one more of the rows after it for each time it is listed in `covering`."""
        events = piece.events
        if not len(events) and self._waiting:
            return
        for each in self._waiting:
            during = np.searchsorted(events.time, each.ends)
            each.piece.events.duration[each.rows] += during
            each.rows, each.ends = each.rows[during == len(events)], each.ends[during == len(events)]
        # Most calls return before the next begins, and need no search.
        gaps = np.zeros(len(events), np.int64)
        np.subtract(events.time[1:], events.time[:-1], out=gaps[:-1])
        long = np.flatnonzero(events.duration > gaps)
        ends = events.time[long] + events.duration[long]
        after = np.searchsorted(events.time, ends)
        del gaps
        events.duration[long] += after - long - 1
        events.duration += 1
        np.add.at(events.duration, covering, 1)
        events.time += np.arange(self._count, self._count + len(events))
        self._count += len(events)
        self._waiting.append(_Waiting(piece, long[after == len(events)], ends[after == len(events)]))

    def ready(self) -> Iterator[Trace]:
        """The pieces that are done. The latest stays, since it may be the last."""
        waiting = self._waiting
        while len(waiting) > 1:
            if len(waiting[0].rows) and sum(len(each.piece) for each in waiting) - len(waiting[0].piece) < MOST_WAITING:
                return
            yield waiting.popleft().piece

    def rest(self) -> Iterator[tuple[Trace, bool]]:
        """Each with whether it is the last."""
        while self._waiting:
            yield self._waiting.popleft().piece, not self._waiting
