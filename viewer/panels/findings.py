"""The list of findings."""

from functools import partial
from typing import Final

from allotrace.analysis import Finding
from allotrace.analysis.model.call_sites import frame_name
from allotrace.report.text.findings import tally
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.rich_text import Document, sentence

MOST_LISTED: Final = 300


def write_entry(page: Document, finding: Finding, source: str = "") -> None:
    """A finding in three lines, lit up while it is the selected one."""
    session, theme = page.session, page.session.theme
    fill = theme.highlight if finding is session.selection.finding else ""
    show = partial(navigation.show_finding, session, finding, source)
    page.line(gap=10, fill=fill).add(f"{finding.severity}: ", theme.severity(finding.severity), bold=True, link=show)
    page.add(finding.kind, bold=True, link=show).dim(f"  {finding.count:,} times" if finding.count > 1 else "")
    page.line(gap=0, fill=fill).add(sentence(finding.message), theme.text, link=show)
    if session.parts and finding.ops and (site := session.parts.stack_of(finding.ops[0])[1]):
        page.line(gap=0, fill=fill).add(frame_name(site)[:120], theme.dim, link=show)


class Findings(Document):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Findings")
        self._lit: Finding | None = None
        self._lit_at = 0
        session.filled.connect(self.rewrite)
        session.ranged.connect(self.rewrite)
        session.selected.connect(self._follow_selection)

    def _follow_selection(self) -> None:
        if self.session.selection.finding is not self._lit:
            self.rewrite()
            if self._lit_at:
                cursor = self.textCursor()
                cursor.setPosition(self._lit_at)
                self.setTextCursor(cursor)

    def write(self) -> None:
        session = self.session
        self._lit, self._lit_at = session.selection.finding, 0
        if not session.parts or session.parts.findings is None:
            self.line().dim(session.why_missing())
            return
        findings = navigation.findings_in_range(session)
        self.line().add(tally(findings).capitalize(), bold=True).add(" in the selected range" if session.range else "")
        if findings:
            self.line().dim("Click one, or press N for the next.")
        for finding in findings[:MOST_LISTED]:
            write_entry(self, finding)
            if finding is self._lit:
                self._lit_at = self.document().characterCount() - 1
        if len(findings) > MOST_LISTED:
            self.line(gap=10).dim(f"N steps on through {len(findings) - MOST_LISTED:,} more.")
        limits = session.parts.limits or []
        if not limits and not session.parts.analysis.trace.meta.ordered:
            limits = ["This file has no launches, copies or syncs, so it cannot show races."]
        for limit in limits:
            self.line(gap=10).dim(limit)
