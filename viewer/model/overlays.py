"""Curves from other traces, made ready to be drawn over this one's. There is no Qt here."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace
from allotrace.viewer.model.max_pyramid import MaxPyramid


@dataclass(frozen=True)
class Overlay:
    curves: dict[int | None, MaxPyramid]  # by device; None is for any
    times: NDArray[np.int64] | None = None  # of each step; without them, a step's row is the recording's
    failed_row: Row = NONE

    def curve_on(self, device: int) -> MaxPyramid | None:
        return None if device == HOST else self.curves.get(device, self.curves.get(None))

    @classmethod
    def of_replay(cls, replayed: Trace, curves: dict[int, Curve], failed_row: Row | None) -> Self:
        # The allocator's own calls have no origin, and count with the last event that has one.
        origin = np.maximum.accumulate(np.maximum(replayed.events.origin, 0))
        moved: dict[int | None, MaxPyramid] = {
            device: MaxPyramid(Curve(origin[curve.rows], curve.bytes)) for device, curve in curves.items()
        }
        return cls(moved, None, NONE if failed_row is None else failed_row)
