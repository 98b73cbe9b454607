"""Checks a trace that is shown from its outline. There is no Qt here."""

from typing import Final, cast

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.long_trace import WINDOW_EVENTS, LongTrace
from allotrace.analysis.windows.opening import suits_windows
from allotrace.errors import UserError
from allotrace.live.live_analysis import LiveAnalysis
from allotrace.multiprocess.merge_findings import findings_and_limits
from allotrace.replay.remedies import findings_with_remedies
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.arrow.trace_file import TraceFile
from allotrace.trace.spool import Spool
from allotrace.trace.trace import join

MOST_HELD_WHOLE: Final = 20_000_000
"""For a trace that cannot be checked a window at a time."""

Found = tuple[list[Finding], list[str]]
"""The findings, and the limits of the check."""


def check_long(file: TraceFile | Spool, progress: Progress) -> Found:
    """As `check` does."""
    if suits_windows(file.meta):
        analysis = LongTrace(cast(TraceFile, file), progress=progress).analyse(gather_findings)
    elif len(file) <= MOST_HELD_WHOLE:
        analysis = Analysis(join(list(file.pieces())))
    else:
        raise UserError("A trace of this kind is checked whole, which the window leaves to `allotrace check`.")
    return findings_and_limits(analysis, findings_with_remedies)


class LiveCheck:
    """Checks a running program as `top` does: each call costs only the events that are new."""

    def __init__(self) -> None:
        self._analysis, self._limits = LiveAnalysis(), list[str]()

    def advance(self, file: Spool, progress: Progress) -> Found:
        if not suits_windows(file.meta):
            return check_long(file, progress)
        while (done := self._analysis.event_count) < len(file):
            progress(done / len(file))
            self._analysis.add(list(file.pieces(done, done + WINDOW_EVENTS)), self._look, file.late, is_last=False)
        return self._analysis.findings, self._limits

    def _look(self, window: Analysis) -> None:
        self._limits = window.unchecked_pools
