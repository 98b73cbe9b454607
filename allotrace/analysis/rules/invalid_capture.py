"""A call that a stream capture forbids, or that invalidated one. The calls that fail after it are not reported."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from allotrace.analysis.advice import race_advice
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import call_name, result_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.captures import Capture, captures, unjoined_work
from allotrace.trace.ids import Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import CAPTURE_RESULTS, NONE, Op, Result

AT_END: Final = True
KIND: Final = "invalid-capture"
_FIXES: Final[dict[int, str]] = {
    Result.CAPTURE_MERGE: "let no stream wait for events of two captures at once",
    Result.CAPTURE_UNMATCHED: "end the capture on the stream that began it",
    Result.CAPTURE_ISOLATION: "make the wait before the capture begins, or record the event inside the capture",
    Result.CAPTURE_IMPLICIT: "issue the work on the capturing stream, and not on the default stream",
    Result.CAPTURED_EVENT: "an event that was recorded in a capture marks no real work: wait for it on a stream only",
    Result.CAPTURE_WRONG_THREAD: "end the capture on the thread that began it",
}
_DESTROYS: Final = (Op.GRAPH_DESTROY, Op.STREAM_DESTROY, Op.EVENT_DESTROY, Op.FREE)


def find(analysis: Analysis) -> Iterator[Finding]:
    events = analysis.events
    failed = np.flatnonzero(events.result[: analysis.first_fault] > 0)
    if not np.isin(events.result[failed], CAPTURE_RESULTS).any():
        return
    for capture in captures(events):
        inside = failed[np.searchsorted(failed, capture.begin, "right") : np.searchsorted(failed, capture.end, "right")]
        if len(inside) and (finding := _judge(analysis, capture, inside)):
            yield finding


def _judge(analysis: Analysis, capture: Capture, failed: np.ndarray) -> Finding | None:
    events = analysis.events
    results = events.result[failed]
    has_ended = capture.end < len(events)
    if has_ended and not events.result[capture.end]:
        return None  # it survived, so what failed was a question, or another capture's business

    victims = failed[results == Result.CAPTURE_INVALIDATED]
    victim = Row(victims[0]) if len(victims) else Row(NONE)
    before = failed[failed < victim] if len(victims) else failed
    refused = before[np.isin(events.result[before], CAPTURE_RESULTS)]
    if len(refused) and events.result[refused[0]] == Result.CAPTURE_UNJOINED:
        return _unjoined(analysis, capture)
    # Work that fails for a reason of its own breaks the capture of its stream too.
    own = before[(events.stream[before] == events.stream[capture.begin]) & (events.result[before] != Result.NOT_READY)]
    if len(refused) or (len(victims) and len(own)):
        return _broken_by(analysis, capture, Row(refused[0] if len(refused) else own[-1]), victim)
    if not len(victims) or events.stream[victim] != events.stream[capture.begin]:
        return None
    message = "a capture was invalidated by a call that is not in the trace"
    fix = "look between these two calls for one that asks about, waits for or allocates anything"
    return analysis.finding(KIND, Severity.ERROR, message, fix, [("fails", victim), ("capture begins", capture.begin)])


def _broken_by(analysis: Analysis, capture: Capture, row: Row, victim: Row) -> Finding:
    events = analysis.events
    call, result = call_name(analysis.trace, row), int(events.result[row])
    stream = analysis.streams.name(events.stream[capture.begin])
    is_elsewhere = events.thread[row] != events.thread[capture.begin]
    if result == Result.CAPTURE_UNSUPPORTED:
        message = f"{call}{' on another thread' if is_elsewhere else ''} is not allowed while {stream} is captured"
    else:
        message = f"{call} breaks the capture of {stream}: {result_name(result)}"
    ops = [("call", row), ("capture begins", capture.begin), ("fails later", victim)]
    return analysis.finding(KIND, Severity.ERROR, message, _fix(analysis, capture, row), ops)


def _fix(analysis: Analysis, capture: Capture, row: Row) -> str:
    events = analysis.events
    op, result = events.op[row], int(events.result[row])
    if result in _FIXES:
        return _FIXES[result]
    if result not in CAPTURE_RESULTS:
        return "mend what made this call fail"
    is_on_captured = events.stream[row] == events.stream[capture.begin] or op == Op.DEVICE_SYNC
    if events.thread[row] != events.thread[capture.begin] and not is_on_captured:
        return "pause that thread during the capture, or capture in the thread-local mode"
    if op in _DESTROYS:
        return (
            "keep the object alive until the capture ends. If the garbage collector destroyed it, call gc.collect() "
            "before the capture and gc.disable() during it"
        )
    if op == Op.ALLOC:
        return "allocate before the capture: running the work once beforehand fills the pools and the libraries' caches"
    if op in ops_with(Trait.HOST_WAIT):
        return "captured work does not run yet: move the wait, or the read of a value by the host, out of the capture"
    return "make this call before the capture begins, or after it ends"


def _unjoined(analysis: Analysis, capture: Capture) -> Finding:
    events = analysis.events
    work = unjoined_work(events, analysis.order.capture, capture)
    origin = analysis.streams.name(events.stream[capture.begin])
    side = "a stream" if work == NONE else analysis.streams.name(events.stream[work])
    wait = race_advice.wait(race_advice.dialect(analysis, capture.begin), "origin", "side")
    return analysis.finding(
        KIND,
        Severity.ERROR,
        f"{side} has captured work that is not joined to {origin} when the capture ends",
        f"after that work, make {origin} wait for {side}: {wait}",
        [("unjoined work", work), ("capture begins", capture.begin), ("capture ends", capture.end)],
    )
