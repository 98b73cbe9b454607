"""The page that the viewer opens on."""

import shlex
from functools import partial
from typing import Final

import numpy as np
from PySide6.QtCore import Signal

from allotrace.analysis import Severity
from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.analysis.memory.groupings import group_blocks
from allotrace.analysis.model.accounting import Group
from allotrace.report.text.findings import tally
from allotrace.terminal import plural
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes
from allotrace.viewer.model.axis import format_duration, has_times
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.long_parts import LongParts
from allotrace.viewer.model.outline_memory import OutlineMemory
from allotrace.viewer.model.scope import ScopeMemory
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.rich_text import Document, sentence

SOURCES: Final = {
    "rmm-log": "RMM log",
    "torch-snapshot": "PyTorch snapshot",
    "torch-profile": "PyTorch profile",
    "replay": "Replay",
}
SHOWN: Final = 5


class Summary(Document):
    run_requested = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__(session, "Summary")
        self._asked: object = None
        self._groups: list[Group] = []
        session.renumbered.connect(self._forget)
        session.filled.connect(self.rewrite)
        session.ranged.connect(self.rewrite)
        session.run.changed.connect(self.rewrite)

    def _forget(self) -> None:
        self._asked, self._groups = None, []

    def write(self) -> None:
        session, theme = self.session, self.session.theme
        if not (parts := session.parts):
            self.line().add(session.why_missing(), bold=True, scale=1.1)
            self.line(gap=8).add("Drop a trace, an RMM log or a PyTorch snapshot here, or use File > Open.")
            self.line(gap=8).add("To record one:").line(12).add("ALLOTRACE=1 python app.py", fixed=True)
            return
        meta = session.long.trace.file.meta if session.long else parts.analysis.trace.meta
        events = parts.analysis.events[parts.axis.first_row :]
        self.line().add(session.title, bold=True, scale=1.25)
        if meta.command:
            words = [word.rpartition("/")[2] if word.startswith("/") else word for word in meta.command]
            self.line().add(shlex.join(words)[:200], theme.dim, fixed=True, tip=shlex.join(meta.command))
        count = plural(parts.totals.events if parts.totals else len(events), "event")
        count = count if parts.axis.has_history else "with no history"
        length = f" in {format_duration(int(events.time[-1] - events.time[0]))}" if has_times(events) else ""
        if long := session.long:
            count, times = plural(long.count, "event"), long.whole.outline.times
            length = f" in {format_duration(int(times[-1] - times[0]))}" if long.axis.has_times else ""
        self.line().dim(f"{SOURCES.get(meta.source, 'Recording')}, {count}{length}")
        if parts.is_head:
            rest = "" if parts.stopped else " The rest is loading."
            self.line(gap=6).add(f"Only the start of the trace is shown.{rest}", theme.warning, bold=True)
        if long and long.trace.is_growing:
            self.line(gap=6).add(long.stopped or "Following the running program.", theme.link, bold=True)
        elif not meta.complete:
            self.line(gap=6).add("Incomplete: the run was killed, or events were lost.", theme.warning, bold=True)
        self._write_run()
        self._write_findings(parts)
        if long and not session.is_loaded(session.range or long.axis.whole):
            self._write_outline(long)
        elif parts.holdings:
            self._write_memory(parts, parts.holdings)
        else:
            self.heading("Memory").line().dim(session.why_missing())
        if limits := meta.notices if parts.limits is None else parts.limits:
            self.heading("What this trace cannot show")
            for limit in limits:
                self.line(gap=4).dim(limit)

    def _write_run(self) -> None:
        """One process's findings must not pass for the run's."""
        session, run = self.session, self.session.run
        if session.path not in run.names:
            return
        self.heading("The run").line().add(f"This is {run.names[session.path]}, of {len(run.names):,} processes. ")
        if not run.overview:
            self.add("Check the others", link=self.run_requested.emit)
            return
        self.add(f"Together they have {tally(run.overview.findings)}.", link=self.run_requested.emit)
        for row in [row for row in run.overview.rows if row.alarms][:3]:
            self.line(gap=3).add(f"{row.process.name[:80]}: ", link=partial(navigation.show_process, session, row))
            self.add(row.verdict, session.theme.standing(row.standing), bold=True)
        for problem in run.overview.run.problems[:3]:
            self.line(gap=3).add(f"Left out: {problem}", session.theme.warning)

    def _write_findings(self, parts: Parts) -> None:
        session = self.session
        whose = f" of {session.run.names[session.path][:80]}" if session.path in session.run.names else ""
        self.heading(f"Findings{whose} in the selected range" if session.range else f"Findings{whose}")
        if parts.findings is None:
            self.line().dim(session.why_missing())
            return
        findings = navigation.findings_in_range(session)
        self.line().add(tally(findings).capitalize())
        for finding in findings[:SHOWN]:
            show = partial(navigation.show_finding, session, finding)
            self.line(gap=5).add(f"{finding.severity}: ", session.theme.severity(finding.severity), bold=True)
            self.add(finding.kind, link=show, bold=True)
            self.line().add(sentence(finding.message), session.theme.dim if finding.severity == Severity.NOTE else "")
        if len(findings) > SHOWN:
            self.line(gap=5).dim(f"and {len(findings) - SHOWN:,} more in the Findings tab")

    def _write_peaks(self, parts: Parts, memory: ScopeMemory | OutlineMemory, live: int, reserved: int) -> None:
        session, holdings = self.session, parts.holdings
        self.line().dim((parts.scopes or {})[memory.scope])
        self.line(gap=4).add("Peak live: ")
        self.add(format_bytes(live), bold=True, link=partial(navigation.show_peak, session))
        when = parts.step_text(holdings.peak_between(*session.range_rows)) if holdings and session.has_peak else ""
        self.dim(f" ({live:,} bytes) {when}".rstrip())
        if memory.knows_reserved:
            show = partial(navigation.show_peak, session, of_reserved=True)
            self.line().add("Peak reserved: ").add(format_bytes(reserved), link=show)
            self.dim(f" of {format_bytes(memory.capacity)}" if memory.capacity else "")

    def _last_title(self) -> str:
        long = self.session.long
        return "Live now: " if long and long.trace.is_growing and not self.session.range else "Live at the end: "

    def _write_outline(self, parts: LongParts) -> None:
        """An outline knows only whole stretches, so the heading says which events the figures are for."""
        session, whole = self.session, parts.whole
        start, stop = whole.outline.edges[list(parts.axis.stretches(*(session.range or parts.axis.whole)))].tolist()
        if start == stop:
            self.heading("Memory").line().dim(session.why_missing())
            return
        self.heading("Memory" if stop - start == parts.count else f"Memory in events {start:,} to {stop - 1:,}")
        if not parts.trace.is_outlined:
            self.line().add(parts.stopped or "These figures may change while the file is read.", session.theme.warning)
        self._write_peaks(parts, whole, session.outline_peak()[1], session.outline_peak(of_reserved=True)[1])
        if stop == parts.count:
            show = partial(navigation.show_number, session, stop - 1)
            self.line().add(self._last_title()).add(format_bytes(whole.curves.final), link=show)
        if parts.holdings and session.has_peak:
            self._write_holders(parts, parts.holdings)
        elif whole.peak:
            self.heading("Held at the peak").line(gap=4).dim("It is not in the loaded part. ")
            self.add("Go to it", link=partial(navigation.show_peak, session))

    def _write_memory(self, parts: Parts, holdings: ScopeMemory) -> None:
        session, theme = self.session, self.session.theme
        start, stop = session.range_rows
        self.heading("Memory in the selected range" if session.range else "Memory")
        live, reserved = (
            int(curve.highest(np.array([start, stop]))[1][0]) for curve in (holdings.live, holdings.reserved)
        )
        self._write_peaks(parts, holdings, live, reserved)
        left = format_bytes(holdings.live.curve.at(stop - 1))
        self.line().add(self._last_title()).add(left, link=partial(navigation.show_event, session, Row(stop - 1)))
        if len(failures := holdings.failures[(holdings.failures >= start) & (holdings.failures < stop)]):
            show = partial(navigation.show_event, session, Row(failures[-1]))
            self.line().add(plural(len(failures), "failed allocation"), theme.error, bold=True, link=show)
        self._write_holders(parts, holdings)

    def _write_holders(self, parts: Parts, holdings: ScopeMemory) -> None:
        session, theme = self.session, self.session.theme
        peak, live = (int(column[0]) for column in holdings.live.highest(np.array(session.range_rows)))
        if peak == NONE or not live:
            return
        self.heading(f"Held at the peak, by {GROUPINGS[holdings.grouping]}")
        if self._asked != (holdings, peak):
            self._asked, self._groups = (holdings, peak), []
            session.background.run(
                "holders",
                lambda _: group_blocks(parts.analysis, holdings.live_at(Row(peak)), holdings.grouping),
                self._take,
            )
        for group in self._groups[: SHOWN + 3]:
            self.line(gap=4).add("■ ", theme.bands[holdings.colour[group.largest]])
            self.add(format_bytes(group.bytes), bold=True)
            self.dim(f" {group.bytes / live:.0%}, {plural(len(group.blocks), 'block')}")
            self.line(15).add(group.name[:120], link=partial(navigation.show_block, session, group.largest))

    def _take(self, groups: list[Group]) -> None:
        self._groups = groups
        self.rewrite()
