"""What all panes share: the trace, the stretch in view, and the selection. Panes talk to this, never to each other."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PySide6.QtCore import QObject, Signal

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.accounts import Accounts
from allotrace.analysis.lanes import Lanes
from allotrace.analysis.lives import Life, blocks_of, life_of
from allotrace.analysis.waits import Waits
from allotrace.trace.model import Trace
from allotrace.trace.schema import NONE
from allotrace.viewer.axis import Axis, has_times
from allotrace.viewer.background import Background
from allotrace.viewer.jobs import Job
from allotrace.viewer.overlays import Overlay
from allotrace.viewer.reading import start_reading
from allotrace.viewer.scope import Holdings, Scope, scopes_of
from allotrace.viewer.theme import LIGHT

Span = tuple[float, float]


@dataclass(frozen=True)
class Selection:
    row: int = NONE
    life: Life | None = None
    finding: Finding | None = None
    source: str = ""  # the allocator under which a replay made the finding

    @property
    def block(self) -> int:
        return self.life.block if self.life else NONE


@dataclass
class Parts:
    """What is known of the open trace so far. Each part is None until its job has ended."""

    analysis: Analysis
    axis: Axis
    lanes: Lanes | None = None
    waits: Waits | None = None
    accounts: Accounts | None = None
    scopes: dict[Scope, str] | None = None
    holdings: Holdings | None = None
    findings: list[Finding] | None = None
    limits: list[str] | None = None
    stopped: str = ""  # why the missing parts will not come


class Session(QObject):
    opened = Signal()
    refused = Signal(str)
    filled = Signal()  # a part arrived, or the theme or an overlay changed
    moved = Signal()
    selected = Signal()
    hovered = Signal()
    ranged = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.background = Background(self)
        self.theme = LIGHT
        self.parts: Parts | None = None
        self.path: Path | None = None
        self._reset()

    def _reset(self) -> None:
        self.view: Span = self.parts.axis.whole if self.parts else (0, 1)
        self.range: Span | None = None
        self.hover: float | None = None
        self.selection = Selection()
        self.overlays: dict[str, Overlay] = {}
        self._history: list[Span] = []

    def open(self, path: Path, reading: Job[Trace] | None = None) -> None:
        """The trace that is open stays so until the new one has been read."""
        job, title = reading or start_reading(path), f"Reading {path.name}"
        self.background.run("read", job, lambda trace: self.show(trace, path), self.refused.emit, title)
        self.filled.emit()

    def show(self, trace: Trace, path: Path | None = None) -> None:
        self.background.cancel()
        analysis = Analysis(trace)
        self.parts = parts = Parts(analysis, Axis(trace.events, has_times(trace.events)))
        self.path = path
        self._reset()

        def account(
            job: Job[tuple[Accounts, dict[Scope, str], Holdings]],
        ) -> tuple[Accounts, dict[Scope, str], Holdings]:
            accounts = Accounts(analysis)
            job.progress()
            len(accounts.marks)  # worked out here, not at the first paint
            scopes = scopes_of(analysis, accounts)
            job.progress()
            return accounts, scopes, Holdings(analysis, accounts, Scope(accounts.fullest))

        def sorted_(lanes: Lanes) -> None:
            self._fill(lanes=lanes)
            self.background.run("waits", lambda _: Waits(trace.events), lambda w: self._fill(waits=w), self._stop)

        def accounted(result: tuple[Accounts, dict[Scope, str], Holdings]) -> None:
            self.background.run("check", check, checked, self._stop, "Checking for races and invalid calls")
            self._fill(accounts=result[0], scopes=result[1], holdings=result[2])

        def check(_: object) -> tuple[list[Finding], list[str]]:
            return analysis.findings, analysis.limits

        def checked(result: tuple[list[Finding], list[str]]) -> None:
            self._fill(findings=result[0], limits=result[1])

        self.background.run("lanes", lambda _: Lanes(parts.analysis), sorted_, self._stop, "Sorting events into lanes")
        self.background.run("accounts", account, accounted, self._stop, "Following every block")
        self.opened.emit()
        self.filled.emit()

    def _fill(self, **parts: object) -> None:
        vars(self.parts).update(parts)
        self.filled.emit()

    def _stop(self, why: str) -> None:
        self._fill(stopped=why)

    def cancel(self) -> None:
        loading = self.background.is_running("lanes", "accounts", "check")
        self.background.cancel_titled()
        if loading:
            self._stop("Loading was cancelled. File > Reload starts it again.")
        self.filled.emit()

    def why_missing(self) -> str:
        """What a pane says while the part it needs is None."""
        if self.parts:
            return self.parts.stopped or "Working…"
        return "Reading…" if self.background.is_running("read") else "No trace is open."

    def overlay_colours(self) -> dict[str, str]:
        colours = self.theme.overlays
        return {name: colours[number % len(colours)] for number, name in enumerate(self.overlays)}

    def set_scope(self, scope: Scope) -> None:
        if (parts := self.parts) and (accounts := parts.accounts):
            self.background.run(
                "scope",
                lambda _: Holdings(parts.analysis, accounts, scope),
                lambda holdings: self._fill(holdings=holdings),
                title="Adding up memory",
            )

    def set_by_time(self, by_time: bool) -> None:
        if not (parts := self.parts) or by_time == parts.axis.by_time or not len(parts.analysis.events):
            return
        old, parts.axis = parts.axis, Axis(parts.analysis.events, by_time)

        def convert(span: Span) -> Span:
            first, stop = old.rows(span).tolist()
            first = min(first, len(parts.analysis.events) - 1)
            return float(parts.axis.start(first)), float(parts.axis.start(max(stop - 1, first))) + 1

        self._history.clear()
        self.range, self.hover = self.range and convert(self.range), None
        self.set_view(*(parts.axis.whole if self.view == old.whole else convert(self.view)))
        self.filled.emit()
        self.ranged.emit()

    def set_view(self, low: float, high: float, remember: bool = False) -> None:
        if not self.parts:
            return
        if remember:
            self._history.append(self.view)
        first, last = whole = self.parts.axis.whole
        length = max(high - low, self.parts.axis.shortest)
        low = min(max((low + high - length) / 2, first), last - length)
        self.view = whole if length >= last - first else (low, low + length)
        self.moved.emit()

    def zoom(self, factor: float, around: float | None = None) -> None:
        """Without a place: around the selected event if it is in view, or else the middle."""
        if not self.parts:
            return
        low, high = self.view
        if around is None:
            chosen = float(self.parts.axis.start(self.selection.row)) if self.selection.row != NONE else -np.inf
            around = chosen if low <= chosen <= high else (low + high) / 2
        factor = max(factor, self.parts.axis.shortest / (high - low))
        self.set_view(around - (around - low) * factor, around + (high - around) * factor)

    def pan(self, share: float) -> None:
        low, high = self.view
        self.set_view(low + (high - low) * share, high + (high - low) * share)

    def go_back(self) -> None:
        if self._history:
            self.set_view(*self._history.pop())

    def set_hover(self, place: float | None) -> None:
        self.hover = place
        self.hovered.emit()

    def set_range(self, span: Span | None) -> None:
        self.range = (min(span), max(span)) if span and span[0] != span[1] else None
        self.ranged.emit()

    @property
    def range_rows(self) -> tuple[int, int]:
        """The first row of the range and the one after its last; all rows when there is no range."""
        if not self.parts:
            return 0, 0
        start, stop = self.parts.axis.rows(self.range or self.parts.axis.whole).tolist()
        return start, stop

    @property
    def cursor(self) -> int:
        """The selected row; until there is one, the peak of the range."""
        if self.selection.row != NONE or not self.parts or not self.parts.holdings:
            return self.selection.row
        return int(self.parts.holdings.live.highest(np.array(self.range_rows))[0][0])

    def select(self, row: int = NONE, block: int = NONE, finding: Finding | None = None, source: str = "") -> None:
        """An event alone brings its first block with it, and a block alone its allocation."""
        life = None
        if (parts := self.parts) and (accounts := parts.accounts):
            if block == NONE and row != NONE:
                named = blocks_of(parts.analysis, row)
                block = self.selection.block if self.selection.block in named else next(iter(named), NONE)
            if block != NONE:
                life = self.selection.life if block == self.selection.block else life_of(parts.analysis, block)
                row = int(parts.analysis.blocks.alloc[block]) if row == NONE else row
                if parts.holdings and finding and (place := int(accounts.place[block])) != parts.holdings.scope.device:
                    self.set_scope(Scope(place))
        self.selection = Selection(row, life, finding, source)
        self.selected.emit()
