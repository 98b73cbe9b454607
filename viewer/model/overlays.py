"""Curves from other traces, made ready to be drawn over this one's. There is no Qt here."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.memory.max_pyramid import MaxPyramid
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.step_curve import Curve
from allotrace.compat import Self
from allotrace.report.run_overview import ProcessRow, Standing
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE
from allotrace.viewer.model.block_map import ReplayLayout


@dataclass(frozen=True)
class Overlay:
    curves: dict[int | None, MaxPyramid]  # by device; None is for any
    times: NDArray[np.int64] | None = None  # of each step; without them, a step's row is the recording's
    failed_row: Row = NONE
    standing: Standing | None = None  # of another process; None for a replay
    layout: ReplayLayout | None = None

    def curve_on(self, device: int) -> MaxPyramid | None:
        return None if device == HOST else self.curves.get(device, self.curves.get(None))

    @classmethod
    def of_process(cls, row: ProcessRow, started: int) -> Self:
        """Its live bytes, on the clock of a trace that began at `started`. Without both clocks, they begin together."""
        assert row.live
        own = max(row.process.meta.started, 0)
        steps = MaxPyramid(Curve(np.arange(len(row.live.bytes), dtype=np.int32), row.live.bytes))
        return cls(
            {None: steps}, row.live.times - min(started if own and started > 0 else own, 1 << 62), NONE, row.standing
        )

    @classmethod
    def of_replay(cls, replayed: Analysis, recording: Analysis, failed_row: Row | None) -> Self:
        # The allocator's own calls have no origin, and count with the last event that has one.
        origin, accounts = np.maximum.accumulate(np.maximum(replayed.events.origin, 0)), replayed.accounts
        curves: dict[int | None, MaxPyramid] = {
            device: MaxPyramid(Curve(origin[accounts.reserved(device).rows], accounts.reserved(device).bytes))
            for device in accounts.devices
        }
        layout = ReplayLayout.of(replayed, recording, origin)
        return cls(curves, None, NONE if failed_row is None else failed_row, layout=layout)
