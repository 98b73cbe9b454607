"""What a replay must know of a whole recording before it starts.

A long trace is surveyed a window at a time. Its last window then stands for all of it: it has the rows that show which
allocators there were, and the totals here. A trace that is held whole is its own last window.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.memory.moments import keep_moment
from allotrace.analysis.memory.room import CardReadings
from allotrace.arrays import append
from allotrace.replay.device_requests import DeviceRequests
from allotrace.replay.plan import Plan
from allotrace.replay.requests import Kind
from allotrace.trace.events import Mask, Rows


class Counts(NamedTuple):
    """Each array has an entry for each of a window's rows."""

    numbers: NDArray[np.int64]  # of the events
    before: NDArray[np.int64]  # how many of the device's requests came before it
    through: NDArray[np.int64]  # likewise, with its own
    asked_bytes: NDArray[np.float64]  # for an allocation, all that its pool was asked for up to and with it
    totals: dict[int, float]  # the latest of those, by key


class Readings(NamedTuple):
    """Each time that the card's free bytes were read; `CardReadings` explains the columns."""

    request: NDArray[np.int64]  # the first at or after it
    is_refusal: Mask
    certain: NDArray[np.int64]
    doubtful: NDArray[np.int64]


class Stretches(NamedTuple):
    """Runs of requests. One ends at each reading's request, and at some others."""

    last: NDArray[np.int64]  # request
    held: NDArray[np.int64]  # what the blocks took of the card after that one
    most_held: NDArray[np.int64]  # after any


class DeviceSurvey:
    """Requests are named by their places among all of the device's, unless they are said to be the window's."""

    def __init__(self, plan: Plan, device: int) -> None:
        self.own = DeviceRequests(plan, device)
        self._analysis, self._past, self._device = plan.analysis, plan.analysis.past, device

    def gather(self) -> None:
        _ = self.counts, self.readings, self.stretches, self.peak_demand, self.least_demand
        keep_moment(self._analysis, self._card.cached.peak_row)  # what a later reading is in doubt of

    @cached_property
    def peak_demand(self) -> int:
        return self._past.merged(f"demand on {self._device}", self.own.peak_demand, max)

    @cached_property
    def least_demand(self) -> int:
        """The peak without the requests that failed in the recording. No allocator can do with less."""
        may_fail, peak = self.own.table["may_fail"], self.peak_demand
        if self._past.tally(("failed requests", self._device), np.count_nonzero(may_fail)):
            peak = self.own.plan.peak_demand(self._device, Kind.ALLOCATE, ~may_fail)
        return self._past.merged(f"least demand on {self._device}", peak, max)

    @cached_property
    def counts(self) -> Counts:
        own, first_new, count = self.own, self._past.first_new, len(self._analysis.events)
        earlier: Counts | None = self._past.left(f"requests on {self._device}")
        each = np.bincount(own.rows[own.start :], minlength=count)
        through = np.cumsum(each) + (earlier.through[-1] if earlier else 0)
        numbers, totals = self._analysis.trace.numbers_of(np.arange(count)), dict(earlier.totals if earlier else {})
        counts = Counts(numbers, through - each, through, np.zeros(count), totals)
        if earlier:
            carried = np.searchsorted(earlier.numbers, numbers[:first_new])
            for column, old in zip(counts[1:4], earlier[1:4], strict=True):
                column[:first_new] = old[carried]
        asked, keys, _ = own.allocations
        for key in np.flatnonzero(np.bincount(keys[asked >= own.start])).tolist():
            some = asked[(keys == key) & (asked >= own.start)]
            sums = totals.get(key, 0.0) + np.cumsum(own.table["size"][some], dtype=float)
            counts.asked_bytes[own.rows[some]], totals[key] = sums, sums[-1]
        return self._past.leave(f"requests on {self._device}", counts)

    @cached_property
    def count(self) -> int:
        return int(self.counts.through[-1])

    def at(self, rows: Rows | int) -> Rows:
        """The first request at or after each of the window's rows."""
        return append(self.counts.before, self.count)[rows]

    def placed(self, requests: Rows) -> Rows:
        """Where these of the window's requests stand among all."""
        rows = self.own.rows[requests]
        # Those of one row that were not carried are frees, which come first.
        return np.asarray(self.counts.through[rows] - (np.searchsorted(self.own.rows, rows, "right") - requests))

    def bytes_asked(self, requests: Rows) -> float:
        """From the first of these allocations of one pool, which are the window's, to the last."""
        if not len(requests):
            return 0.0
        first, last = self.counts.asked_bytes[self.own.rows[requests[[0, -1]]]]
        return float(last - first + self.own.table["size"][requests[0]])

    @cached_property
    def _card(self) -> CardReadings:
        return CardReadings(self._analysis, self._device)

    @cached_property
    def readings(self) -> Readings:
        card = self._card
        is_new = card.rows >= self._past.first_new
        found = Readings(
            self.at(card.rows[is_new]), card.is_refusal[is_new], card.certain[is_new], card.doubtful[is_new]
        )
        return self._past.merged(f"readings of {self._device}", found, lambda *both: Readings(*_joined(*both)))

    @cached_property
    def stretches(self) -> Stretches:
        held = self._card.held.sample(self.own.rows[self.own.start :])
        first, read = self.count - len(held), self.readings.request
        last = np.unique(np.concatenate([read[(first <= read) & (read < self.count)] - first, [0, len(held) - 1]]))
        found = Stretches(held, held, held)
        if len(held):
            found = Stretches(first + last, held[last], np.maximum.reduceat(held, append(0, last[:-1] + 1)))
        return self._past.merged(f"stretches on {self._device}", found, lambda *both: Stretches(*_joined(*both)))


def _joined(earlier: tuple[NDArray[np.generic], ...], later: tuple[NDArray[np.generic], ...]) -> list[np.ndarray]:
    return [np.concatenate(pair) for pair in zip(earlier, later, strict=True)]
