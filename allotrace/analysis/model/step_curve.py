"""Bytes over the course of a trace."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.compat import Self
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE


@dataclass(frozen=True)
class Curve:
    """A step function: `bytes[k]` holds from just after `rows[k]` until the next step. It starts at zero."""

    rows: NDArray[np.int32]
    bytes: NDArray[np.int64]

    @classmethod
    def of(cls, starts: Rows, ends: Rows, sizes: NDArray[np.int64]) -> Self:
        """The sum of `sizes`, each held from its start row to its end row. An end of NONE is never."""
        ended = ends != NONE
        ends = ends[ended]
        count, steps = int(max(starts.max(initial=-1), ends.max(initial=-1))) + 1, None
        # A slot for every row of the trace saves a sort, unless only a few rows are concerned.
        if len(starts) * 32 < count:
            steps, slots = np.unique(np.concatenate([starts, ends]), return_inverse=True)
            count, starts, ends = len(steps), slots[: len(starts)], slots[len(starts) :]
        change = np.zeros(count, np.int64)
        np.add.at(change, starts, sizes)
        np.subtract.at(change, ends, sizes[ended])
        moved = np.flatnonzero(change != 0)
        change = change.take(moved)
        return cls((moved if steps is None else steps[moved]).astype(np.int32), np.cumsum(change, out=change))

    @property
    def peak(self) -> int:
        return int(self.bytes.max(initial=0))

    @property
    def peak_row(self) -> Row:
        """The first row that reached the peak; NONE for an empty curve."""
        return Row(self.rows[self.bytes.argmax()]) if len(self.rows) else NONE

    @property
    def final(self) -> int:
        return int(self.bytes[-1]) if len(self.bytes) else 0

    def at(self, row: int) -> int:
        """The bytes just after this row, which may lie outside the trace."""
        return int(self.sample(np.array([row]))[0])

    def sample(self, rows: NDArray[Any]) -> NDArray[np.int64]:
        """The bytes just after each of these rows."""
        if not len(self.rows):
            return np.zeros(len(rows), np.int64)
        step = np.searchsorted(self.rows, rows.astype(np.int32), "right") - 1
        return np.where(step >= 0, self.bytes[step], 0)

    def thinned(self, edges: NDArray[Any]) -> Self:
        """From each edge up to the next, only the first highest step, the first lowest and the last."""
        bounds = np.unique(np.searchsorted(self.rows, edges))
        values, starts = self.bytes[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0]
        kept = [bounds[1:] - 1]
        for extreme in (np.maximum, np.minimum) if len(values) else ():
            found = np.flatnonzero(values == np.repeat(extreme.reduceat(values, starts), np.diff(bounds)))
            kept.append(found[np.searchsorted(found, starts)] + bounds[0])
        steps = np.unique(np.concatenate(kept))
        return type(self)(self.rows[steps], self.bytes[steps])

    def envelope(self, edges: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The lowest and highest value over the rows from each edge up to the next, so that a chart loses no spike."""
        steps = np.searchsorted(self.rows, edges.astype(np.int32))
        low = self.sample(np.minimum(edges[:-1], edges[1:] - 1))
        high = low.copy()
        if len(busy := np.flatnonzero(steps[1:] > steps[:-1])):
            values = self.bytes[: steps[-1]]
            low[busy] = np.minimum(low[busy], np.minimum.reduceat(values, steps[busy]))
            high[busy] = np.maximum(high[busy], np.maximum.reduceat(values, steps[busy]))
        return low, high
