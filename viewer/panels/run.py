"""The overview of a run: every process's findings, curve and peak, worst first."""

from typing import Final

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter

from allotrace.report.run_overview import RunOverview
from allotrace.report.text.findings import tally
from allotrace.report.text.run_summary import PROCESS_COLUMNS, process_row, run_title
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes
from allotrace.viewer.model.axis import format_duration
from allotrace.viewer.panels.page import Caption, Page
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import search_field
from allotrace.viewer.widgets.drawing import fill_curve
from allotrace.viewer.widgets.table import Column, Table, ranks

_FIGURES: Final = {"peak live": 10, "peak reserved": 12}


class RunPage(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.caption, self.query = Caption(), search_field("Filter by name or finding")
        self.table = Table(session, "Processes", 1, Qt.SortOrder.AscendingOrder)
        self.lay_out(self.table, (self.caption, 3), (self.query, 1))
        self.setFocusProxy(self.table)
        for signal in (session.run.changed, session.opened, self.query.textChanged, self.table.resorted):
            signal.connect(self.refresh)
        self.table.chosen.connect(self._open)

    def _open(self, item: int) -> None:
        if overview := self._session.run.overview:
            navigation.show_process(self._session, overview.rows[item])

    def refresh(self) -> None:
        session, run = self._session, self._session.run
        if self._on_show:
            run.ask_for_overview()
        if not (overview := run.overview):
            self.caption.say("")
            alone = "No other process of this run lies beside the trace." if session.parts else session.why_missing()
            self.table.show_notice(run.problem or ("Working…" if run.names else alone))
            return
        lost = f" {len(problems):,} left out: {problems[0]}" if (problems := overview.run.problems) else ""
        scale = f"Curves span {format_duration(overview.nanoseconds)} and {format_bytes(overview.highest)}."
        self.caption.say(f"{run_title(overview.run)}: {tally(overview.findings)}.{lost} {scale}")
        words, texts = (
            self.query.text().lower().split(),
            (f"{r.process.name} {r.verdict} {r.remark}" for r in overview.rows),
        )
        matches = np.flatnonzero([all(word in text.lower() for word in words) for text in texts])
        columns = self._columns(overview)
        items = self.table.order()(columns, matches)
        # Showing the same rows again would lose the user's place among hundreds.
        if self._asked != (asked := (overview, list(items))) or not len(self.table.content.items):
            self._asked = asked
            self.table.show_items(columns, items, "No process matches.")
        self.table.follow(next((k for k, row in enumerate(overview.rows) if row.process.path == session.path), NONE))

    def _columns(self, overview: RunOverview) -> list[Column]:
        rows = overview.rows
        order = {name: place for place, name in enumerate(self._session.run.names.values())}
        peaks = np.array([row.process.totals.peak_live_bytes for row in rows])
        keys = {"peak live": peaks, "peak reserved": np.array([row.process.peak_reserved for row in rows])}
        places, remarks = np.array([order[row.process.name] for row in rows]), [row.remark for row in rows]

        def colour(item: int) -> str:
            return self._session.theme.standing(rows[item].standing)

        def paint(painter: QPainter, box: QRectF, item: int) -> None:
            fill_curve(painter, colour(item), box.adjusted(4, 2, -4, -1), rows[item].curve, overview.highest)

        def figure(title: str, characters: int) -> Column:
            place = 1 + PROCESS_COLUMNS.index(title)
            return Column(
                title.capitalize(),
                characters,
                lambda item: process_row(rows[item].process)[place],
                keys[title].__getitem__,
                True,
            )

        return [
            Column("Process", 14, lambda item: rows[item].process.name, places.__getitem__),
            Column("Findings, worst first", 24, lambda item: rows[item].verdict, None, swatch=colour),
            Column("Live bytes", 24, lambda _: "", peaks.__getitem__, paint=paint),
            *(figure(*pair) for pair in _FIGURES.items()),
            Column("Stands out", 34, remarks.__getitem__, ranks(remarks).__getitem__),
        ]
