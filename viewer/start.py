"""What the command line asks the window to show, once the trace has loaded."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from allotrace.analysis import Finding, Severity
from allotrace.analysis.findings.finding import choose_finding
from allotrace.analysis.findings.suppressions import Policy
from allotrace.errors import UserError
from allotrace.viewer.session import navigation
from allotrace.viewer.workspace import Workspace


@dataclass(frozen=True)
class Start:
    finding: str = ""  # a number from 1, or a kind
    policy: Policy | None = None  # the findings that `check` hides have no number
    pane: str = ""
    grouping: str = ""
    other: Path | None = None  # a run to compare with

    def steps(self, window: Workspace, is_picture: bool) -> Iterator[None]:
        """Each step is taken when no job is running. By default, a picture shows the worst finding or the peak."""
        session = window.session
        if not (parts := session.parts) or parts.findings is None:
            return
        if self.grouping:
            session.set_grouping(self.grouping)
            yield
        findings = session.run.overview.findings if session.run.overview else parts.findings
        if self.finding:
            navigation.show_run_finding(session, self._choose(findings))
        elif is_picture and not session.selection.finding:
            if findings and findings[0].severity != Severity.NOTE:
                navigation.show_run_finding(session, findings[0])
            else:
                navigation.show_peak(session)
        yield
        if self.other:
            window.compare_with(self.other)
            yield
            if window.compare.problem:
                raise UserError(window.compare.problem)
        if self.pane:
            window.bring_up(next(name for name in window.docks if name.lower().replace(" ", "-") == self.pane))
        yield

    def _choose(self, findings: list[Finding]) -> Finding:
        findings = self.policy.apply(findings)[0] if self.policy else findings
        return choose_finding(findings, str(self.finding))
