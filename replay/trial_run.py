"""Replays one device up to a request that failed, under one layout after another, within a budget."""

from collections.abc import Callable

from allotrace.replay.layout import Layout
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.requests import ChangeKind
from allotrace.units import MIB


class TrialRun:
    """Sizes are whole MiB. When the budget runs short, an answer is coarser, and errs towards needing more room."""

    def __init__(self, device: RecordedDevice, last: int, budget: int) -> None:
        self.last, self.budget = last, budget
        self._requests = device.requests[: last + 1]
        self._scale = device.peak_demand + int(self._requests["size"][last])

    def first_failure(self, layout: Layout) -> int | None:
        """Earlier requests that failed in the recording may fail again."""
        self.budget -= len(self._requests)
        failed = layout.simulate(self._requests, False).failures["request"].tolist()
        return next(
            (int(each) for each in failed if each in (self.last, -1) or not self._requests["may_fail"][each]), None
        )

    def fits(self, layout: Layout) -> bool:
        return self.first_failure(layout) is None

    def headroom(self, layout: Layout, sharers: int) -> int | None:
        """How much smaller the room and the limits could be; None if there are none. `sharers` divide the budget."""
        bounds = layout.changes["size"][layout.changes["kind"] == ChangeKind.ROOM].tolist()[-1:]
        bounds += filter(None, (layout.limit_at(self.last, number) for number in range(len(layout.specs))))
        if not bounds:
            return None
        return -self._least(lambda more: self.fits(layout.widened(more)), -min(bounds) // MIB, 0, sharers)

    def shortfall(self, layout: Layout, sharers: int, among: int | None = None) -> int | None:
        """How much larger they would have to be; None if that does not help."""
        fits: Callable[[int], bool] = lambda more: self.fits(layout.widened(more, among))  # noqa: E731
        low, high = 0, int(self._requests["size"][-1]) // MIB + 21
        while not fits(high * MIB):
            if high * MIB > 2 * self._scale or self.budget <= 0:
                return None
            low, high = high, 4 * high
        return self._least(fits, low, high, sharers)

    def _least(self, fits: Callable[[int], bool], failing: int, fitting: int, sharers: int) -> int:
        for _ in range(max(self.budget, 0) // sharers // len(self._requests)):
            if fitting - failing <= 1:
                break
            middle = (failing + fitting) // 2
            failing, fitting = (failing, middle) if fits(middle * MIB) else (middle, fitting)
        return fitting * MIB
