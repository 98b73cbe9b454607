"""Two runs side by side: their curves on one scale, and what `allotrace diff` finds between them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPaintEvent
from PySide6.QtWidgets import QPushButton, QSplitter, QWidget

from allotrace.analysis import Finding
from allotrace.multiprocess.diff import Difference, difference
from allotrace.multiprocess.process_summary import summarize_process
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.run_overview import RunOverview
from allotrace.report.text.diff import signed
from allotrace.trace.discovery import find_run
from allotrace.trace.ids import BlockId
from allotrace.units import format_bytes
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.loading.run_files import survey
from allotrace.viewer.panels.page import Caption, Page
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.drawing import draw_text, fill_curve
from allotrace.viewer.widgets.table import Column, Table, ranks


class Comparison(NamedTuple):
    before: RunOverview
    after: RunOverview
    found: Difference


def _count(findings: list[Finding], what: str) -> str:
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in findings))
    return f"{len(findings):,} {what}" + (f" ({kinds})" if kinds else "")


class Curves(QWidget):
    """The live bytes of each run's fullest process, in the order of its events."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.sides: list[tuple[str, RunSummary]] = []

    def paintEvent(self, event: QPaintEvent) -> None:
        theme, line = self._session.theme, self.fontMetrics().height() + 2
        top = max((run.fullest.totals.peak_live_bytes for _, run in self.sides), default=0)
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(theme.base))
            for number, (name, run) in enumerate(self.sides):
                box = QRectF(number * self.width() / 2 + 6, 2, self.width() / 2 - 12, line)
                peak, chart = run.fullest.totals.peak_live_bytes, run.fullest.chart
                whose = f" of {run.fullest.name}" if len(run.summaries) > 1 else ""
                draw_text(painter, theme.text, box, name)
                draw_text(painter, theme.dim, box.translated(0, line), f"peak{whose}: {format_bytes(peak)}")
                box = QRectF(box.left(), 2 * line + 6, box.width(), self.height() - 2 * line - 10)
                painter.fillRect(box, QColor(theme.stripe))
                fill_curve(
                    painter, (theme.other, theme.dim)[number], box, chart.live if chart else np.array([peak]), top
                )


class Compare(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._other: Path | None = None
        self.comparison: Comparison | None = None
        self.problem = ""
        self.caption, self.choose = Caption(), QPushButton("Compare with…")
        self.curves, self.table = Curves(session), Table(session, "Changes", 1, Qt.SortOrder.AscendingOrder)
        halves = QSplitter(childrenCollapsible=False)
        halves.addWidget(self.curves)
        halves.addWidget(self.table)
        halves.setSizes([900, 1100])
        self.curves.hide()
        self.lay_out(halves, (self.caption, 1), (self.choose, 0))
        session.filled.connect(self.refresh)
        session.opened.connect(self._forget)
        self.table.resorted.connect(self._list)
        self.table.chosen.connect(self._show_site)

    def _forget(self) -> None:
        self._asked = None

    def compare_with(self, other: Path) -> None:
        self._other, self._asked = other, None
        self.refresh()

    def _say(self, notice: str) -> None:
        self.comparison, self.curves.sides = None, []
        self.curves.hide()
        self.caption.say("")
        self.table.show_notice(notice)

    def _fail(self, why: str) -> None:
        self.problem = why
        self._say(why)

    def refresh(self) -> None:
        session, other = self._session, self._other
        if not other or not (parts := session.parts) or (findings := parts.findings) is None:
            self._asked = None
            self._say(session.why_missing() if other else "Choose an earlier trace, to see what has changed since.")
            return
        whole = session.run.overview if other.is_dir() else None
        if not self.is_new(other, whole):
            return

        # A long trace's analysis is only that of the loaded part.
        own = session.long.trace.file.path if session.long else parts.analysis

        def summarize(job: Job[Comparison]) -> RunOverview:
            if isinstance(own, Path):
                return survey(find_run(own), job.progress)
            return RunOverview(RunSummary([summarize_process(own, findings=True)]), findings)

        def compare(job: Job[Comparison]) -> Comparison:
            before, after = survey(find_run(other), job.progress), whole or summarize(job)
            return Comparison(before, after, difference(before.run, after.run, before.findings, after.findings))

        self.problem = ""
        self._say("Working…")
        session.background.run("compare", compare, self._show, self._fail, f"Comparing with {other.name}")

    def _show(self, comparison: Comparison) -> None:
        (before, after, found), other = comparison, self._other
        assert other
        self.comparison = comparison
        ours = after.run.fullest.path
        names = other.absolute().name, (ours.absolute().parent if len(after.rows) > 1 else ours).name
        self.curves.sides = [(f"Before: {names[0]}", before.run), (f"After: {names[1]}", after.run)]
        self.curves.show()
        self.curves.update()
        # A run that was cut short has a low peak and few findings, which must not pass for a cure.
        cut = "".join(f"{name} is incomplete. " for name, run in self.curves.sides if not run.totals.complete)
        peak = f"{format_bytes(found.before)} → {format_bytes(found.after)} ({signed(found.after - found.before)})"
        self.caption.say(
            f"{cut}Peak live: {peak}. Findings: {_count(found.new, 'new')}, {_count(found.fixed, 'fixed')}."
        )
        self._list()

    def _list(self) -> None:
        if not self.comparison:
            return
        sites = self.comparison.found.sites
        names = [site.name for site in sites]
        before, after = (np.array([getattr(site, side) for site in sites], np.int64) for side in ("before", "after"))
        columns = [
            Column("Call site", 30, names.__getitem__, ranks(names).__getitem__),
            Column("Change", 10, lambda item: signed(int(after[item] - before[item])), None, True),
            Column("Before", 9, lambda item: format_bytes(int(before[item])), before.__getitem__, True),
            Column("After", 9, lambda item: format_bytes(int(after[item])), after.__getitem__, True),
        ]
        items = self.table.order()(columns, range(len(sites)))
        self.table.show_items(columns, items, "No call site's share of the peak has changed.")

    def _show_site(self, item: int) -> None:
        """Selects the largest block that the site holds at the open trace's peak."""
        session, name = self._session, self.comparison.found.sites[item].name if self.comparison else ""

        def show() -> None:
            if (parts := session.parts) and (holdings := parts.holdings):
                groups = parts.analysis.accounts.by_site(holdings.live_at(holdings.peak_row))
                for block in [BlockId(group.largest) for group in groups if group.name == name][:1]:
                    navigation.show_event(session, holdings.peak_row, block)

        session.when_loaded(session.long.whole.peak_events if session.long else (0, 0), show)
