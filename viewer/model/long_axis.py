"""The axis of a long trace. It spans the whole run, while its rows are those of the part that is loaded."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Rows
from allotrace.trace.outline.outline import Outline
from allotrace.trace.trace import Trace
from allotrace.viewer.model.axis import Axis, is_mostly_idle

GUESSED: Final = 100
"""Outside the loaded part a time is known only to its stretch, so no step is finer than this many stretches."""


class LongAxis(Axis):
    """Outside the loaded part, the events of a stretch are taken to be evenly spread."""

    def __init__(self, part: Trace, outline: Outline, count: int, by_time: bool | None = None) -> None:
        self._trace, self._events, self._outline, self._count = part, part.events, outline, count
        self.first_row = self.older = part.meta.first_event
        self.loaded = (part.number(self.first_row), part.number(len(part) - 1) + 1) if len(part) else (0, 0)
        """The first event of the loaded part, and the one after its last."""
        self._first, self.has_history = 0, True
        times = outline.times
        # Times are known only as far as the outline goes.
        self.has_times = outline.stop == count and int(times[-1] - times[0]) > 2 * count
        self.by_time = self.has_times and (not is_mostly_idle(times) if by_time is None else by_time)
        self._knots = np.minimum(outline.edges, max(outline.stop - 1, 0)).astype(np.float64), times.astype(np.float64)
        self._last_time = float(times[-1])
        self.edges = self._knots[1] if self.by_time else outline.edges.astype(np.float64)
        """Where each stretch begins, and then where the last one ends."""
        self._set_ends(*((self.edges[0], self.edges[-1]) if self.by_time else (0, count)))

    def switched(self, by_time: bool) -> "LongAxis":
        return LongAxis(self._trace, self._outline, self._count, by_time)

    def holds(self, start: int, stop: int) -> bool:
        return self.loaded[0] <= start and stop <= self.loaded[1] and start < self.loaded[1]

    def stretches(self, low: float, high: float) -> tuple[int, int]:
        """Those that may have events between two places: the first, and the one after the last."""
        count = len(self.edges) - 1
        first = min(max(int(self.edges.searchsorted(low, "left" if self.by_time else "right")) - 1, 0), count - 1)
        return max(first, 0), min(max(int(self.edges.searchsorted(high, "right")), first + 1), count)

    def events_around(self, low: float, high: float) -> tuple[int, int]:
        if not self.by_time:
            start = min(max(int(low), 0), self._count - 1)
            return start, min(max(int(high) + 1, start + 1), self._count)
        first, stop = self.stretches(low, high)
        return int(self._outline.edges[first]), int(self._outline.edges[stop])

    def events_between(self, low: float, high: float) -> tuple[int, int]:
        if not self.holds(*(around := self.events_around(low, high))):
            return around
        rows = np.maximum(self.rows((low, high)), self.first_row) - self.first_row + self.loaded[0]
        return int(rows[0]), int(rows[1])

    def place_of(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        return self._time_of(numbers) if self.by_time else numbers.astype(np.float64)

    def times_at(self, places: NDArray[np.float64]) -> NDArray[np.int64]:
        return np.ceil(places if self.by_time else self._time_of(np.ceil(places).astype(np.int64))).astype(np.int64)

    def _time_of(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        times = np.interp(numbers, *self._knots)
        is_loaded = (numbers >= self.loaded[0]) & (numbers < self.loaded[1])
        times[is_loaded] = self._events.time[numbers[is_loaded] - self.loaded[0] + self.first_row]
        return np.asarray(times)

    def rows(self, places: Any) -> NDArray[np.int32]:
        whole = np.ceil(places).astype(np.int64)
        found = self._events.time.searchsorted(whole) if self.by_time else self._trace.rows_from(np.maximum(whole, 0))
        return np.asarray(found, np.int32)

    def start(self, rows: Rows | int) -> NDArray[np.float64]:
        rows = np.maximum(rows, 0)
        return np.asarray(self._events.time[rows] if self.by_time else self._trace.numbers_of(rows), np.float64)

    def text(self, place: float, step: float) -> str:
        if self.by_time or self.holds(int(place), int(place) + 1):
            return super().text(place, step)
        return super().text(place, max(step, GUESSED * self._count / len(self.edges)))

    @property
    def detailed(self) -> tuple[float, float]:
        low, high = self.start(np.array([self.first_row, len(self._events) - 1])).tolist()
        return low, max(high + 1, low + self.shortest)
