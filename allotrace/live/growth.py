"""How fast a device's memory grows. Steps come and go, so it is the least that is live that counts."""

from collections import Counter, deque
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.trace.ids import Row

SECOND: Final = 1_000_000_000
SPANS: Final = (300, 30, 6)
"""Seconds. The longest one over which memory has kept rising gives the rate."""


class Rise(NamedTuple):
    bytes_a_second: float
    seconds: int  # over which it was measured
    highest: int  # the most that was live lately
    sites: list[tuple[str, int]]  # and what each gained meanwhile


class Growth:
    def __init__(self, device: int) -> None:
        self._device, self._live, self._events_seen = device, 0, 0
        self._seconds: dict[int, tuple[int, int]] = {}  # the least and the most that was live in each
        self._sites: deque[tuple[int, Counter[str]]] = deque()  # at each window's lowest point

    def add(self, window: Analysis) -> None:
        time, accounts, past = window.events.time, window.accounts, window.past
        # A window may begin with the run again.
        first_row, self._events_seen = max(past.first_new, self._events_seen * past.is_first), past.event_count
        live, now = accounts.live(self._device), int(time[-1]) // SECOND
        if first_row >= len(time):
            return
        seconds = np.arange(max(int(time[first_row]) // SECOND, now - SPANS[0]), now + 2)
        self.wait_until(int(seconds[0]) - 1)
        edges = np.searchsorted(time, seconds * SECOND).clip(first_row)
        for second, low, high in zip(seconds.tolist(), *(side.tolist() for side in live.envelope(edges)), strict=False):
            before = self._seconds.get(second, (low, high))
            self._seconds[second] = min(low, before[0]), max(high, before[1])
        self._live = live.final
        for second, rows in _stretches(time, int(edges[0])):
            steps = slice(*np.searchsorted(live.rows, rows))
            row = Row(live.rows[steps][live.bytes[steps].argmin()] if steps.start < steps.stop else rows[0])
            groups = accounts.by_site(accounts.live_at(row, self._device))
            self._sites.append((second, Counter({group.name: group.bytes for group in groups})))
        self.wait_until(now)

    def wait_until(self, now: int) -> None:
        """Nothing changed up to this second of the run."""
        for second in range(max(max(self._seconds, default=now), now - SPANS[0]) + 1, now + 1):
            self._seconds[second] = self._live, self._live
        self._seconds = {second: each for second, each in self._seconds.items() if second >= now - SPANS[0]}
        while self._sites and self._sites[0][0] < now - SPANS[0]:
            self._sites.popleft()

    @property
    def rise(self) -> Rise | None:
        now, figures = max(self._seconds, default=0), np.array(list(self._seconds.values()))
        for span in (span for span in SPANS if span <= len(figures)):
            lows, third = figures[-span:, 0], span // 3
            first, middle, last = lows.reshape(3, -1).min(axis=1).tolist()
            if first < middle < last < lows[-max(span // 12, 1) :].min():
                gains = self._lowest(now - third, now) - self._lowest(now - span, now - 2 * third)
                return Rise((last - middle) / third, span, int(figures[-third:, 1].max()), gains.most_common())
        return None

    def _lowest(self, after: int, until: int) -> Counter[str]:
        """The sites at the lowest point of these seconds, or else at the nearest to them."""
        inside = [sites for second, sites in self._sites if after < second <= until]
        nearest = min(self._sites, key=lambda entry: abs(entry[0] - until), default=(0, Counter()))[1]
        return min(inside, key=Counter.total, default=nearest)


def _stretches(time: NDArray[np.int64], first_row: int) -> list[tuple[int, tuple[int, int]]]:
    """A window that covers many seconds is looked at in several stretches: each one's last second, and its rows."""
    count = min((int(time[-1]) - int(time[first_row])) // SECOND + 1, 10)
    edges = np.unique(np.linspace(first_row, len(time), count + 1).astype(int)).tolist()
    return [(int(time[stop - 1]) // SECOND, (start, stop)) for start, stop in pairwise(edges)]
