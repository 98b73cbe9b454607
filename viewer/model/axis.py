"""The horizontal axis that all plots share: nanoseconds, or one unit for each event."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Events, Rows
from allotrace.trace.schema import Flag, Op
from allotrace.trace.trace import Trace

_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns"))


def format_duration(nanoseconds: float) -> str:
    scale, unit = next((pair for pair in _UNITS if abs(nanoseconds) >= pair[0]), _UNITS[-1])
    return f"{nanoseconds / scale:,.0f} {unit}" if nanoseconds >= 1e12 else f"{nanoseconds / scale:.4g} {unit}"


def has_times(events: Events) -> bool:
    """A trace made from a file without times has its events 1 ns apart."""
    return len(events) > 1 and int(events.time[-1] - events.time[0]) > 2 * len(events)


def is_mostly_idle(times: NDArray[np.int64]) -> bool:
    """Whether imports and compilation would leave most of a time axis blank, and crowd the events into the rest."""
    slots = min(len(times), 200)
    edges = np.linspace(times[0], times[-1] + 1, slots + 1).astype(np.int64)
    return bool(np.count_nonzero(np.diff(np.searchsorted(times, edges))) < 0.4 * slots)


def count_older(events: Events) -> int:
    """How many rows at the start only state the blocks that are older than the trace."""
    is_state = events.has(Flag.IMPLICIT)
    count = len(events) if is_state.all() else int(is_state.argmin())
    return count if (events.op[:count] == Op.ALLOC).any() else 0


class Axis:
    """The blocks that are older than the trace share one place, since the order of their rows means nothing."""

    BEFORE, AFTER = 0.01, 0.02
    """The room on each side of the events, as shares of their length."""

    def __init__(self, trace: Trace, by_time: bool | None = None) -> None:
        """By default, it is by time where that gives a fair picture."""
        self._trace, events, first_row = trace, trace.events, trace.meta.first_event
        self._events, self.has_times = events, has_times(events)
        self._shift = trace.number(len(events) - 1) + 1 - len(events) if len(events) else 0
        """From a row to its event's number. They differ in a part of a long trace."""
        self._count = len(events) + self._shift
        by_time = self.has_times and not is_mostly_idle(events.time) if by_time is None else by_time
        self.first_row = max(min(first_row, len(events) - 1), 0)
        """In a part of a trace, the rows before this one hold only the state at its start."""
        self.by_time = by_time and len(events) > 0
        self.older = first_row or count_older(events)
        self.has_history = not 0 < self.older == len(events)
        self._first = self.first_row or max(self.older - 1, 0)
        self._last_time = float(events.time[-1]) if len(events) else 0.0
        last = float(events.time[-1] + events.duration[-1]) if self.by_time else float(self._count)
        self._set_ends(float(self.start(0)), last)

    def _set_ends(self, first: float, last: float) -> None:
        # Beyond this a float cannot tell one pixel from the next.
        self.shortest = max(50.0 if self.by_time else 4.0, last * 1e-12)
        length = max(last - first, self.shortest)
        self._first_place, self.whole = first, (first - length * self.BEFORE, first + length * (1 + self.AFTER))

    @property
    def detailed(self) -> tuple[float, float]:
        """The places between which every event is loaded."""
        return self.whole

    def switched(self, by_time: bool) -> "Axis":
        return Axis(self._trace, by_time)

    def holds(self, start: int, stop: int) -> bool:
        """Whether the events from number `start` up to `stop` are loaded."""
        return True

    def events_around(self, low: float, high: float) -> tuple[int, int]:
        """Like `events_between`, but it may take in a few more, and does not depend on what is loaded."""
        return self.events_between(low, high)

    def events_between(self, low: float, high: float) -> tuple[int, int]:
        """The number of the first event between two places, and of the one after the last."""
        start, stop = self.rows((low, high)).tolist()
        return min(max(start, self.first_row), stop) + self._shift, stop + self._shift

    def place_of(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        """Of events, by their numbers."""
        return self.start(self._trace.rows_from(numbers))

    def times_at(self, places: NDArray[np.float64]) -> NDArray[np.int64]:
        if self.by_time:
            return np.ceil(places).astype(np.int64)
        return self._events.time[np.minimum(self.rows(places), len(self._events) - 1)]

    def _time_of(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(self._events.time[np.maximum(numbers - self._shift, 0)], np.float64)

    def start(self, rows: Rows | int) -> NDArray[np.float64]:
        rows = np.maximum(rows, self._first)
        return np.asarray(self._events.time[rows] if self.by_time else rows + self._shift, np.float64)

    def end(self, rows: Rows | int) -> NDArray[np.float64]:
        """When each call returned."""
        return np.asarray(self.start(rows) + (self._events.duration[rows] if self.by_time else 0.85))

    def rows(self, places: Any) -> NDArray[np.int32]:
        """The first row at or after each place."""
        whole = np.ceil(places).astype(np.int64)
        found = (
            np.searchsorted(self._events.time, whole)
            if self.by_time
            else np.clip(whole - self._shift, 0, len(self._events))
        )
        return np.asarray(np.where(found > self._first, found, 0), np.int32)

    def row_before(self, place: float) -> int:
        """The last row that had begun by this place; -1 if none had."""
        return int(self.rows(math.floor(place) + 1)) - 1

    def length_text(self, length: float) -> str:
        return format_duration(length) if self.by_time else f"{length:,.0f} events"

    def text(self, place: float, step: float) -> str:
        """A place, with enough digits to tell it from one a step away."""
        if not self.has_history:
            return "the final state"
        if not self.by_time:
            number = max(math.floor(place), 0)
            if number >= self._count or not self.has_times:
                return f"#{number:,}"
            before, time, after = self._time_of((number + np.arange(-1, 2) * round(step)).clip(0, self._count - 1))
            return f"#{number:,} · {self._time_text(time, max((after - before) / 100, self._last_time / 1e8))}"
        return self._time_text(place, step)

    def _time_text(self, time: float, step: float) -> str:
        scale, unit = next((pair for pair in _UNITS if self._last_time >= pair[0]), _UNITS[-1])
        return f"{time / scale:,.{max(0, math.ceil(math.log10(scale / max(step, 1)) - 1e-9))}f} {unit}"

    def ticks(self, low: float, high: float, most: float) -> list[tuple[float, str]]:
        if not self.has_history:
            return [((low + high) / 2, "the final state: this file has no history")]
        rough = max((high - low) / max(most, 1), 1)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        high = high if self.by_time else min(high, self._count - 1)
        counts = range(max(math.ceil(max(low, self._first_place) / step), 0), math.floor(high / step) + 1)
        return [(count * step, self.text(count * step, step)) for count in counts]
