"""A run's processes, worst first, as the window and the HTML page list them."""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.compat import StrEnum
from allotrace.multiprocess.process_summary import ProcessSummary, Steps
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.text.findings import tally
from allotrace.report.text.run_summary import ranked

CURVE_COLUMNS: Final = 400


class Standing(StrEnum):
    FAILED = "failed"  # it has an error
    UNUSUAL = "unusual"  # it has a warning, or differs from most
    HEALTHY = "healthy"


@dataclass(frozen=True)
class ProcessRow:
    process: ProcessSummary
    findings: list[Finding]  # those of the run that this process has, most severe first
    remark: str  # how it differs from most
    live: Steps | None  # on its fullest card
    curve: NDArray[np.int64]  # the same, in even columns of the run's clock

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != Severity.NOTE]

    @property
    def standing(self) -> Standing:
        if any(finding.severity == Severity.ERROR for finding in self.findings):
            return Standing.FAILED
        return Standing.UNUSUAL if self.alarms or self.remark else Standing.HEALTHY

    @property
    def verdict(self) -> str:
        """`error: out-of-memory, and 2 more`, `1 note` or `no findings`."""
        if not (alarms := self.alarms):
            return tally(self.findings)
        return f"{alarms[0].severity}: {alarms[0].kind}" + (f", and {len(alarms) - 1:,} more" if alarms[1:] else "")


def trace_of(finding: Finding, default: object) -> str:
    """The trace whose events the finding names. In a run of one process, that is `default`."""
    return getattr(finding, "trace", str(default))


class RunOverview:
    def __init__(self, run: RunSummary, findings: list[Finding]) -> None:
        """`findings` are the run's, as `run_findings` orders them."""
        self.run, self.findings = run, findings
        lives = {
            process.name: max((use.live for use in process.cards), key=lambda steps: steps.peak)
            for process in run.summaries
            if process.cards
        }
        start = min((int(steps.times[0]) for steps in lives.values()), default=0)
        self.nanoseconds = max((int(steps.times[-1]) for steps in lives.values()), default=0) - start
        edges = np.array([start + self.nanoseconds * column // CURVE_COLUMNS for column in range(CURVE_COLUMNS + 1)])

        having: dict[str, list[Finding]] = {process.name: [] for process in run.summaries}
        urgency: dict[str, tuple[int, bool]] = {}
        paths = {process.name: str(process.path) for process in run.summaries}
        for place, finding in enumerate(findings):
            for name in getattr(finding, "processes", having):
                having[name].append(finding)
                if finding.severity != Severity.NOTE:
                    # The first to fail often takes the rest with it.
                    urgency.setdefault(name, (place, trace_of(finding, paths[name]) != paths[name]))

        def row(process: ProcessSummary) -> ProcessRow:
            live = lives.get(process.name)
            curve = live.highest(edges) if live else np.zeros(CURVE_COLUMNS, np.int64)
            return ProcessRow(process, having[process.name], run.outliers.get(process.name, ""), live, curve)

        worst_first = sorted(ranked(run), key=lambda process: urgency.get(process.name, (len(findings), True)))
        self.rows = [row(process) for process in worst_first]
        self.highest = max(int(each.curve.max()) for each in self.rows)
