"""The horizontal axis that all plots share: nanoseconds, or one unit for each event."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Events, Rows
from allotrace.trace.schema import Flag, Op

_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns"))


def format_duration(nanoseconds: float) -> str:
    scale, unit = next((pair for pair in _UNITS if abs(nanoseconds) >= pair[0]), _UNITS[-1])
    return f"{nanoseconds / scale:,.0f} {unit}" if nanoseconds >= 1e12 else f"{nanoseconds / scale:.4g} {unit}"


def has_times(events: Events) -> bool:
    """A trace made from a file without times has its events 1 ns apart."""
    return len(events) > 1 and int(events.time[-1] - events.time[0]) > 2 * len(events)


def is_mostly_idle(events: Events) -> bool:
    """Whether imports and compilation would leave most of a time axis blank, and crowd the events into the rest."""
    slots = min(len(events), 200)
    edges = np.linspace(events.time[0], events.time[-1] + 1, slots + 1).astype(np.int64)
    return bool(np.count_nonzero(np.diff(np.searchsorted(events.time, edges))) < 0.4 * slots)


def count_older(events: Events) -> int:
    """How many rows at the start only state the blocks that are older than the trace."""
    is_state = events.has(Flag.IMPLICIT)
    count = len(events) if is_state.all() else int(is_state.argmin())
    return count if (events.op[:count] == Op.ALLOC).any() else 0


class Axis:
    """The blocks that are older than the trace share one place, since the order of their rows means nothing."""

    def __init__(self, events: Events, by_time: bool, first_row: int = 0) -> None:
        self._events = events
        self.first_row = max(min(first_row, len(events) - 1), 0)
        """In a part of a trace, the rows before this one hold only the state at its start."""
        self.by_time = by_time and len(events) > 0
        self.older = first_row or count_older(events)
        self.has_history = not 0 < self.older == len(events)
        self._first = self.first_row or max(self.older - 1, 0)
        self._last_time = float(events.time[-1]) if len(events) else 0.0
        self.shortest = 50.0 if self.by_time else 4.0
        last = float(events.time[-1] + events.duration[-1]) if self.by_time else float(len(events))
        first = float(self.start(0))
        # Beyond this a float cannot tell one pixel from the next.
        self.shortest = max(self.shortest, last * 1e-12)
        length = max(last - first, self.shortest)
        self.whole = (first - length * 0.01, first + length * 1.02)

    def start(self, rows: Rows | int) -> NDArray[np.float64]:
        rows = np.maximum(rows, self._first)
        return np.asarray(self._events.time[rows] if self.by_time else rows, np.float64)

    def end(self, rows: Rows | int) -> NDArray[np.float64]:
        """When each call returned."""
        return np.asarray(self.start(rows) + (self._events.duration[rows] if self.by_time else 0.85))

    def rows(self, places: Any) -> NDArray[np.int32]:
        """The first row at or after each place."""
        whole = np.ceil(places).astype(np.int64)
        found = np.searchsorted(self._events.time, whole) if self.by_time else np.clip(whole, 0, len(self._events))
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
            row, time = max(math.floor(place), 0), self._events.time
            if row >= len(time) or not has_times(self._events):
                return f"#{row:,}"
            around = np.ptp(time[np.clip([row - round(step), row + round(step)], 0, len(time) - 1)])
            return f"#{row:,} · {self._time_text(float(time[row]), max(around / 100, self._last_time / 1e8))}"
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
        high = high if self.by_time else min(high, len(self._events) - 1)
        counts = range(max(math.ceil(max(low, float(self.start(0))) / step), 0), math.floor(high / step) + 1)
        return [(count * step, self.text(count * step, step)) for count in counts]
