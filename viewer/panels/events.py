"""The table of events, and its search."""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QLabel

from allotrace.analysis.describe import describe_event, kernel_name
from allotrace.analysis.model.call_sites import frame_name
from allotrace.terminal import plural
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row, SiteId
from allotrace.trace.schema import NONE, Op
from allotrace.units import format_bytes
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.model.axis import format_duration, has_times
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.lanes import kinds_of, on_memory
from allotrace.viewer.model.search import search
from allotrace.viewer.panels.page import Page
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import search_field
from allotrace.viewer.widgets.table import Column, Table, ranks


def _columns(session: Session, parts: Parts) -> list[Column]:
    analysis, older = parts.analysis, parts.axis.older
    trace, events, timed = analysis.trace, analysis.events, has_times(analysis.events)

    def call_key(rows: Rows) -> NDArray[Any]:
        order = ranks([*trace.names, *(f"kernel {kernel_name(label)}" for label in trace.labels)])
        return order[np.where(events.op[rows] == Op.LAUNCH, events.label[rows] + len(trace.names), events.name[rows])]

    def site_key(rows: Rows) -> NDArray[Any]:
        return ranks([*map(frame_name, trace.stacks.frames), ""])[analysis.sites.site[events.stack[rows]]]

    def address(rows: Rows | int) -> Any:
        return events.address[rows] * on_memory(events, rows)

    def size(rows: Rows | int) -> Any:
        return events.size[rows] * on_memory(events, rows)

    def stream_text(row: int) -> str:
        return "" if events.stream[row] == NONE else analysis.streams.name(events.stream[row]).removeprefix("the ")

    return [
        Column(
            "Event", max(len(f"{trace.number(len(trace) - 1):,}"), 9), lambda row: f"{trace.number(row):,}", None, True
        ),
        Column("Time, s", 10, lambda row: f"{events.time[row] / 1e9:.6f}" if timed else "", None, True),
        Column(
            "Call",
            32,
            lambda row: ("earlier: " if row < older else "") + describe_event(trace, Row(row)),
            call_key,
            swatch=lambda row: session.theme.kind(kinds_of(events, slice(row, row + 1))[0]),
        ),
        Column("Stream", 20, stream_text, lambda rows: events.stream[rows]),
        Column(
            "Call site", 26, lambda row: analysis.sites.name(SiteId(analysis.sites.site[events.stack[row]])), site_key
        ),
        Column(
            "Address",
            14,
            lambda row: f"{int(events.address[row]):#x}" if address(row) else "",
            address,
            True,
        ),
        Column(
            "Size",
            9,
            lambda row: format_bytes(int(events.size[row])) if size(row) else "",
            size,
            True,
        ),
        Column(
            "Took",
            8,
            lambda row: format_duration(int(events.duration[row])) if timed and events.duration[row] else "",
            lambda rows: events.duration[rows],
            True,
        ),
        Column("Thread", 8, lambda row: str(events.thread[row] or ""), lambda rows: events.thread[rows], True),
    ]


class Events(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.query = search_field(
            "Search: 0x address (interior pointers too), >1MiB, kernel, file.py:12, stream:2, failed"
        )
        self.count = QLabel(textFormat=Qt.TextFormat.PlainText)
        self.table = Table(session, "Events", 0, Qt.SortOrder.AscendingOrder)
        self.lay_out(self.table, (self.query, 1), (self.count, 0))

        self._typing = QTimer(self, singleShot=True, interval=200)
        self._typing.timeout.connect(self.refresh)
        self.query.textChanged.connect(lambda: self._typing.start())
        self.query.returnPressed.connect(lambda: self.refresh(go_to_next=True))
        for signal in (session.filled, session.ranged, self.table.resorted):
            signal.connect(self.refresh)
        session.renumbered.connect(self._forget)
        session.selected.connect(lambda: self.table.follow(session.selection.row))
        self.table.chosen.connect(lambda row: navigation.show_event(session, row))
        self.table.activated.connect(lambda: navigation.frame(session, [session.selection.row]))

    def _forget(self) -> None:
        self._asked = None
        self._fail("Working…")

    def refresh(self, go_to_next: bool = False) -> None:
        session, query = self._session, self.query.text().strip()
        self._typing.stop()
        if not (parts := session.parts) or ((query or session.long) and not parts.accounts):
            self._asked = None
            self._fail(session.why_no_part() if session.long else session.why_missing())
            return
        if session.long and (match := re.fullmatch(r"#([\d,]{1,18})", query)) and go_to_next:
            navigation.show_number(session, int(match[1].replace(",", "") or 0))
            go_to_next = False
        header, (start, stop) = self.table.horizontalHeader(), session.range_rows
        asked = (query, start, stop, session.range_text, header.sortIndicatorSection(), header.sortIndicatorOrder())
        if asked == self._asked and not session.background.is_running("events"):
            self._go_to_next(go_to_next)
            return
        columns = _columns(session, parts)
        sort = partial(self.table.order(), columns)

        def find(job: Job[Rows | range]) -> Rows | range:
            if not query:
                return sort(range(start, stop))
            rows = search(parts.analysis, query)
            job.progress()
            return sort(rows[(rows >= start) & (rows < stop)])

        def show(rows: Rows | range) -> None:
            self._asked = asked
            where = f" in {session.range_text}" if session.range_text else ""
            self.table.show_items(
                columns, rows, f"No event{where} matches." if query else f"There are no events{where}."
            )
            self.count.setText(plural(len(rows), "event" if parts.axis.has_history else "row") + where)
            self.table.follow(session.selection.row)
            self._go_to_next(go_to_next)

        self._asked = None
        self.count.setText("Working…")
        session.background.run("events", find, show, self._fail)

    def _go_to_next(self, wanted: bool) -> None:
        if wanted and len(items := self.table.content.items):
            navigation.show_event(self._session, Row(items[(self.table.currentIndex().row() + 1) % len(items)]))

    def _fail(self, why: str) -> None:
        self.table.show_notice(why)
        self.count.clear()
