"""A call failed, and the program went on."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import call_name, result_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.rules._error_propagation import blamed, collector, later_rows
from allotrace.trace.ids import Row, StackId
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import CAPTURE_RESULTS, NONE, Op, Result

# A program that goes on after one of these fails computes something else than it meant to.
_ESSENTIAL: Final = ops_with(Trait.WORK | Trait.ORDERS)
# Not ready, CUDA shutting down, peer access already on, memory already registered.
_ROUTINE: Final = (Result.NOT_READY, 4, 704, 712)
# These only hand the result back. Every other library checks it, and raises or recovers.
_THIN_BINDINGS: Final = ("", "cuda", "ctypes", "_ctypes", "cffi", "_cffi_backend")


def find(analysis: Analysis) -> Iterator[Finding]:
    events = analysis.events
    rows = np.flatnonzero(events.result[: analysis.first_fault] > 0)
    rows = rows[~np.isin(events.result[rows], _ROUTINE) & (events.pool[rows] == 0) & (events.within[rows] == 0)]
    # Other rules say more about these.
    rows = rows[~np.isin(events.op[rows], (Op.PREFETCH, Op.FREE)) & (events.result[rows] != Result.INVALID_HANDLE)]
    rows = rows[~np.isin(events.result[rows], CAPTURE_RESULTS)]
    for index, count in analysis.repeats(rows, by=(events.result[rows],), key="ignored-error"):
        if finding := _judge(analysis, Row(rows[index]), count):
            yield finding


def _judge(analysis: Analysis, row: Row, count: int) -> Finding | None:
    events = analysis.events
    failure = f"{call_name(analysis.trace, row)} failed with {result_name(int(events.result[row]))}"
    fix = "check this call's result, and mend what made it fail"
    if (victim := blamed(analysis, row)) != NONE:
        message = f"{failure}, and the error surfaced only after a later call that had succeeded"
        ops = [("failed call", row), ("takes the blame", victim), ("error collected", collector(analysis, row))]
        fix += "; if the failure is expected, clear it at once with cudaGetLastError()"
        return analysis.finding("ignored-error", Severity.ERROR, message, fix, ops, count=count)

    later = later_rows(analysis, row)
    later = later[(events.result[later] == 0) & np.isin(events.op[later], _ESSENTIAL)]
    analysis.past.keep(later[:1])
    if events.op[row] not in _ESSENTIAL or not len(later) or not _is_users_to_check(analysis, row):
        return None
    # Trying the same thing again at once is how a program that did check looks for what works.
    following = Row(later[0])
    is_retry = events.op[following] == events.op[row] == Op.LAUNCH and events.label[following] == events.label[row]
    severity = Severity.NOTE if is_retry else Severity.WARNING
    ops = [("failed call", row), ("next call", following)]
    return analysis.finding("ignored-error", severity, f"{failure}, and the program went on", fix, ops, count=count)


def _is_users_to_check(analysis: Analysis, row: Row) -> bool:
    stack = analysis.trace.stack(row)
    library = analysis.sites.library(StackId(analysis.events.stack[row]))
    # A program built without debug information has no frame that is known to be the user's.
    is_own_binary = all(frame.module for frame in stack) and not any(
        ".so" in frame.module and "/libc.so" not in frame.module and "/libcudart" not in frame.module for frame in stack
    )
    return library in _THIN_BINDINGS or is_own_binary
