"""What is known of a trace that is too long to hold: its outline, and the part of it that is loaded."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.memory.bands import groupings_of
from allotrace.analysis.model.steps import Phase
from allotrace.trace.events import Events
from allotrace.trace.followed_trace import FollowedTrace
from allotrace.trace.ids import Row
from allotrace.trace.outlined_trace import OutlinedTrace
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace
from allotrace.viewer.model.document import Parts, return_freed_memory
from allotrace.viewer.model.long_axis import LongAxis
from allotrace.viewer.model.outline_memory import OutlineMemory
from allotrace.viewer.model.scope import Scope, ScopeMemory


class LongParts(Parts):
    """`analysis` and all that comes from it are the loaded part's. The findings and the scopes are the whole's."""

    axis: LongAxis

    def __init__(self, trace: OutlinedTrace, path: Path | None, part: Trace | None = None) -> None:
        """At first, no part is loaded."""
        self.trace, self.path, self._outline = trace, path, trace.outline
        self.analysis = Analysis(part or Trace(trace.file.meta, Events.of(0), path=path, numbers=np.zeros(0, np.int64)))
        self.unreadable = ""
        """Why the part that was last asked for could not be loaded."""
        self._by_time: bool | None = True if isinstance(trace, FollowedTrace) else None
        self._device: int | None = None
        self._is_final = False
        if not part:
            self._follow_outline()

    @property
    def count(self) -> int:
        """The events of the whole trace. Of a running program, those that have been taken in."""
        return self._outline.stop if isinstance(self.trace, FollowedTrace) else len(self.trace)

    def take_outline(self) -> None:
        """It may have grown."""
        self._outline = self.trace.outline
        self._follow_outline()

    def _follow_outline(self) -> None:
        self.whole = OutlineMemory(self._outline, self.trace.file.meta, self._device)
        self.scopes = self.whole.scopes
        # The axis must not change under the user once there is a picture.
        self.axis = LongAxis(self.analysis.trace, self._outline, self.count, self._by_time)
        self._by_time = self.axis.by_time

    def set_scope(self, scope: Scope) -> None:
        self._device = scope.device
        self._follow_outline()

    def set_by_time(self, by_time: bool) -> None:
        self.axis, self._by_time = self.axis.switched(by_time), by_time

    def is_current(self, grouping: str) -> bool:
        """Whether the loaded part shows the device and the groups that are asked for."""
        holdings = self.holdings
        is_chosen = holdings and holdings.scope == self.whole.scope and grouping in ("", holdings.grouping)
        return bool(is_chosen) and self._is_final == self.trace.is_outlined

    def loader(self, start: int, stop: int, grouping: str) -> "Callable[[Callable[[], object]], LongParts]":
        """Makes the parts that have these events. It may run on any thread, and keeps none of the loaded ones alive."""
        trace, path, scope, holdings = self.trace, self.path, self.whole.scope, self.holdings
        grouping = grouping or (holdings.grouping if holdings else "")
        colours = {band.name: band.colour for band in holdings.bands} if holdings else {}

        def load(checkpoint: Callable[[], object]) -> LongParts:
            return_freed_memory()
            is_final = trace.is_outlined
            parts = LongParts(trace, path, trace.part(start, stop, checkpoint))
            parts._is_final, analysis = is_final, parts.analysis
            if analysis.trace.meta.first_event:
                analysis.streams.count_no_events()
            parts.take(parts.sort())
            checkpoint()
            parts.accounts = parts.prepare_accounts()
            checkpoint()
            parts.holdings = ScopeMemory(
                analysis, parts.accounts, scope, grouping or groupings_of(analysis)[0], colours
            )
            return parts

        return load

    def carry_on_from(self, old: "LongParts") -> None:
        self.findings, self.limits, self.stopped = old.findings, old.limits, old.stopped
        self._by_time, self._device = old._by_time, old._device
        self._follow_outline()

    @property
    def peak_place(self) -> float:
        """Where the whole run's peak is: at its event if that is loaded, or else in the middle of its stretch."""
        events = self.whole.peak_events
        if self.holdings and self.axis.holds(*events) and self.is_current(""):
            return float(self.axis.start(self.holdings.peak_between(*self.analysis.trace.rows_from(np.array(events)))))
        return float(self.axis.place_of(np.array([sum(events) // 2]))[0])

    def step_text(self, row: Row) -> str:
        """Without the step's number, which only the whole trace could give."""
        phase = Phase(self.analysis.steps.phase_at(np.array([row]))[0])
        return {
            Phase.FORWARD: "in a forward pass",
            Phase.BACKWARD: "in backward",
            Phase.OPTIMIZER: "in the optimizer",
        }.get(phase, "")

    def row_of(self, number: int) -> Row:
        """An earlier event counts only if it made a block: the others are there in name alone."""
        row = super().row_of(number)
        return row if row == NONE or row >= self.axis.first_row or self.analysis.events.op[row] == Op.ALLOC else NONE
