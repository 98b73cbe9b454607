"""Replays the trace under another allocator."""

from dataclasses import dataclass
from functools import partial
from typing import Final

from PySide6.QtWidgets import QComboBox, QGridLayout, QPushButton, QWidget

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.accounts import Accounts
from allotrace.report.findings import tally
from allotrace.trace.model import Trace
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes
from allotrace.viewer import moves
from allotrace.viewer.document import Document
from allotrace.viewer.findings import MOST_LISTED, write_entry
from allotrace.viewer.jobs import Job
from allotrace.viewer.overlays import Overlay
from allotrace.viewer.plots import column
from allotrace.viewer.session import Session

SUGGESTIONS: Final = (
    "pool",
    "pool,initial=256MiB,max=8GiB",
    "async",
    "arena",
    "binning:pool",
    "cuda",
    "managed",
    "prefetch:pool:managed",
    "torch",
    "torch,expandable=true",
    "cupy",
)
BACKENDS: Final = {"On a GPU if there is one": "auto", "On the GPU": "gpu", "On a model": "model"}


@dataclass(frozen=True)
class Outcome:
    spec: str
    backend: str
    ok: bool
    peak_reserved: int
    findings: list[Finding]
    overlay: Overlay


def _replay(trace: Trace, spec: str, backend: str, job: Job[Outcome]) -> Outcome:
    from allotrace.replay import replay

    result = replay(trace, spec, backend=backend)
    job.progress()
    accounts = Accounts(Analysis(result.trace))
    curves = {device: accounts.reserved(device) for device in accounts.devices}
    overlay = Overlay.of_replay(result.trace, curves, result.failed_event)
    return Outcome(result.mr, result.backend, result.ok, result.peak_reserved_bytes, list(result.findings), overlay)


class Outcomes(Document):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Replays")
        self.outcomes: dict[str, Outcome] = {}
        self.problem = ""
        self._lit: Finding | None = None
        session.filled.connect(self.rewrite)
        session.selected.connect(self._follow_selection)

    def _follow_selection(self) -> None:
        if self.session.selection.finding is not self._lit:
            self.rewrite()

    def remove(self, spec: str) -> None:
        del self.outcomes[spec]
        self.session.overlays.pop(spec, None)
        self.session.filled.emit()

    def write(self) -> None:
        session, theme = self.session, self.session.theme
        self._lit = session.selection.finding
        if self.problem:
            self.line().add(self.problem, theme.error)
        if not session.parts or not session.parts.holdings:
            self.line().dim(session.why_missing())
        elif not self.outcomes:
            self.line().dim("Pick or type an allocator, and the same requests are run against it.")
            self.line(gap=6).dim("What it reserves is drawn over the memory plot, and its findings are listed here.")
        colours = session.overlay_colours()
        for spec, outcome in reversed(self.outcomes.items()):
            self.line(gap=14).add("▬ ", colours[spec]).add(spec, bold=True, scale=1.1)
            self.add("  remove", link=partial(self.remove, spec))
            self.line().dim("On a model of the allocator" if outcome.backend == "model" else "On the GPU")
            self.line(gap=3).add("Peak reserved: ").add(format_bytes(outcome.peak_reserved), bold=True)
            if session.parts and (accounts := session.parts.accounts) and (own := session.parts.holdings):
                self.dim(f" (recorded: {format_bytes(accounts.reserved().peak)})" if own.knows_reserved else "")
            if (row := outcome.overlay.failed_row) != NONE:
                show = partial(moves.show_event, session, row)
                self.line().add("Fails at ", theme.error, bold=True).add(f"event {row:,}", link=show)
            else:
                self.line().add("Runs to the end." if outcome.ok else "The replay failed.")
            self.line().add(tally(outcome.findings).capitalize())
            for finding in outcome.findings[:MOST_LISTED]:
                write_entry(self, finding, spec)


class WhatIf(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.spec = QComboBox(editable=True)
        self.spec.setAccessibleName("Allocator")
        self.spec.addItems(SUGGESTIONS)
        self.spec.setCompleter(None)  # type: ignore[arg-type]
        self.backend = QComboBox()
        self.backend.setAccessibleName("Where to replay")
        self.backend.addItems(list(BACKENDS))
        for box in (self.spec, self.backend):
            box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.start = QPushButton("Replay")
        self.page = Outcomes(session)
        form = QWidget()
        grid = QGridLayout(form)
        grid.setContentsMargins(6, 6, 6, 6)
        grid.addWidget(self.spec, 0, 0, 1, 2)
        grid.addWidget(self.backend, 1, 0)
        grid.addWidget(self.start, 1, 1)
        grid.setColumnStretch(0, 1)
        column(self, form, self.page)
        self.setFocusProxy(self.spec)
        self.start.clicked.connect(self._start)
        if edit := self.spec.lineEdit():
            edit.returnPressed.connect(self._start)
        session.opened.connect(self._forget)
        session.filled.connect(lambda: self.start.setEnabled(self._can_start()))

    def _can_start(self) -> bool:
        parts = self._session.parts
        return bool(parts and parts.holdings and not parts.is_head)

    def _forget(self) -> None:
        self.page.outcomes, self.page.problem = {}, ""

    def _start(self) -> None:
        if (parts := self._session.parts) and self._can_start():
            spec, backend = self.spec.currentText().strip(), BACKENDS[self.backend.currentText()]
            self._complain("")
            work = partial(_replay, parts.analysis.trace, spec, backend)
            self._session.background.run("replay", work, self._add, self._complain, f"Replaying under {spec}")

    def _complain(self, problem: str) -> None:
        self.page.problem = problem
        self.page.rewrite()

    def _add(self, outcome: Outcome) -> None:
        self.page.outcomes[outcome.spec] = outcome
        self._session.overlays[outcome.spec] = outcome.overlay
        self._session.filled.emit()
