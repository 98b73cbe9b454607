"""Checks a trace that is shown from its outline. There is no Qt here."""

from typing import Final, cast

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.long_trace import LongTrace
from allotrace.analysis.windows.opening import suits_windows
from allotrace.errors import UserError
from allotrace.multiprocess.merge_findings import findings_and_limits
from allotrace.replay.remedies import findings_with_remedies
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.arrow.trace_file import TraceFile
from allotrace.trace.spool import Spool
from allotrace.trace.trace import join

MOST_HELD_WHOLE: Final = 20_000_000
"""For a trace that cannot be checked a window at a time."""


def check_long(file: TraceFile | Spool, progress: Progress) -> tuple[list[Finding], list[str]]:
    """The findings and the limits, as `check` gives them."""
    if suits_windows(file.meta):
        analysis = LongTrace(cast(TraceFile, file), progress=progress).analyse(gather_findings)
    elif len(file) <= MOST_HELD_WHOLE:
        analysis = Analysis(join(list(file.pieces())))
    else:
        raise UserError("A trace of this kind is checked whole, which the window leaves to `allotrace check`.")
    return findings_and_limits(analysis, findings_with_remedies)
