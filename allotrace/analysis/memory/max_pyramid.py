"""Finds a curve's highest point in each of many intervals, in a time that does not grow with their length."""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE

FAN: Final = 16


class MaxPyramid:
    """A pyramid over a curve: each level holds the highest of every FAN values of the level below."""

    def __init__(self, curve: Curve) -> None:
        self.curve = curve
        self._values = [curve.bytes]
        self._places: list[Rows] = []  # where on each level the values of the next one lie
        while len(values := self._values[-1]) > FAN:
            groups = values[: len(values) // FAN * FAN].reshape(-1, FAN)
            self._places.append(groups.argmax(axis=1) + np.arange(len(groups)) * FAN)
            self._values.append(values[self._places[-1]])

    def highest(self, edges: Rows) -> tuple[Rows, NDArray[np.int64]]:
        """For the rows from each edge up to the next: the row that first set the highest value, and that value.

        The value that an interval inherits counts too. Before the curve's first step, the row is NONE.
        """
        steps = np.searchsorted(self.curve.rows, edges.astype(np.int32))
        rows, values = np.full(len(edges) - 1, NONE, np.int32), np.zeros(len(edges) - 1, np.int64)
        if len(begun := np.flatnonzero(steps[1:])):
            best = self._best(0, np.maximum(steps[begun] - 1, 0), steps[begun + 1])
            rows[begun], values[begun] = self.curve.rows[best], self.curve.bytes[best]
        return rows, values

    def _best(self, level: int, start: Rows, stop: Rows) -> Rows:
        values = self._values[level]

        def scan(first: Rows, end: Rows) -> Rows:
            offsets = np.arange(min(FAN, int((end - first).max())))
            return np.asarray(first + values[np.minimum(first[:, None] + offsets, end[:, None] - 1)].argmax(axis=1))

        def offer(which: Rows, rivals: Rows) -> None:
            best[which] = np.where(values[rivals] > values[best[which]], rivals, best[which])

        best = scan(start, stop)
        first_group, end_group = start // FAN + 1, stop // FAN
        if len(wide := np.flatnonzero(first_group < end_group)):
            offer(wide, self._places[level][self._best(level + 1, first_group[wide], end_group[wide])])
        if len(long := np.flatnonzero(stop - start > FAN)):
            offer(long, scan(stop[long] - FAN, stop[long]))
        return best
