"""Replays the trace under another allocator."""

from dataclasses import replace
from functools import partial
from typing import Final

from PySide6.QtWidgets import QComboBox, QGridLayout, QPushButton, QWidget

from allotrace.analysis import Analysis, Finding
from allotrace.replay import Result, replay
from allotrace.report.text.findings import tally
from allotrace.trace.events import Events
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.model.overlays import Overlay
from allotrace.viewer.panels.findings import MOST_LISTED, write_entry
from allotrace.viewer.plots.stack import column
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.rich_text import Document, sentence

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


Outcome = tuple[Result, Overlay]


def _replay(analysis: Analysis, spec: str, backend: str, job: Job[Outcome]) -> Outcome:
    result = replay(analysis, spec, backend, progress=job.progress)
    accounts = Analysis(result.trace).accounts
    curves = {device: accounts.reserved(device) for device in accounts.devices}
    overlay = Overlay.of_replay(result.trace, curves, result.failed_event)
    # The replayed trace is as large as the recording, and is not needed again.
    return replace(result, trace=Trace(result.trace.meta, Events.of(0))), overlay


class Results(Document):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Replays")
        self.results: dict[str, Result] = {}
        self.problem = ""
        self._lit: Finding | None = None
        session.filled.connect(self.rewrite)
        session.selected.connect(self._follow_selection)

    def _follow_selection(self) -> None:
        if self.session.selection.finding is not self._lit:
            self.rewrite()

    def remove(self, spec: str) -> None:
        del self.results[spec]
        self.session.overlays.pop(spec, None)
        self.session.filled.emit()

    def write(self) -> None:
        session, theme = self.session, self.session.theme
        self._lit = session.selection.finding
        if self.problem:
            self.line().add(self.problem, theme.error)
        if not session.parts or not session.parts.holdings:
            self.line().dim(session.why_missing())
        elif not self.results:
            self.line().dim("Pick or type an allocator, and the same requests are run against it.")
            self.line(gap=6).dim("What it reserves is drawn over the memory plot, and its findings are listed here.")
        for spec, result in reversed(self.results.items()):
            self._write_result(spec, result)

    def _write_result(self, spec: str, result: Result) -> None:
        session, theme = self.session, self.session.theme
        self.line(gap=14).add("▬ ", session.overlay_colours()[spec]).add(spec, bold=True, scale=1.1)
        self.add("  remove", link=partial(self.remove, spec))
        self.line().dim("On a model" if result.backend == "model" else "On the GPU")
        self.dim(f", as {result.resolved_mr}" if result.resolved_mr != spec else "")
        self.line(gap=4).add("Peak reserved: about " if result.is_estimate else "Peak reserved: ")
        self.add(format_bytes(result.peak_reserved_bytes), bold=True)
        if result.peak_other_bytes:
            self.dim(f", beside {format_bytes(result.peak_other_bytes)} that stayed as recorded")
        if (parts := session.parts) and parts.holdings and parts.holdings.knows_reserved:
            self.line().dim(f"The recording reserved {format_bytes(parts.holdings.most_reserved)} in all.")
        self.line(gap=4)
        if (row := result.failed_event) is not None:
            self.add("Fails at ", theme.error, bold=True)
            self.add(f"event {row:,}", link=partial(navigation.show_event, session, row)).line()
        self.add(sentence(result.error) or "Runs to the end.")
        for notice in result.notices:
            self.line(gap=4).dim(notice)
        self.line(gap=4).add(tally(result.findings).capitalize())
        for finding in result.findings[:MOST_LISTED]:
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
        self.page = Results(session)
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
        self.page.results, self.page.problem = {}, ""

    def _start(self) -> None:
        if (parts := self._session.parts) and self._can_start():
            spec, backend = self.spec.currentText().strip(), BACKENDS[self.backend.currentText()]
            self._complain("")
            work = partial(_replay, parts.analysis, spec, backend)
            self._session.background.run("replay", work, self._add, self._complain, f"Replaying under {spec}")

    def _complain(self, problem: str) -> None:
        self.page.problem = problem
        self.page.rewrite()

    def _add(self, outcome: Outcome) -> None:
        result, overlay = outcome
        self.page.results[result.mr], self._session.overlays[result.mr] = result, overlay
        self._session.filled.emit()
