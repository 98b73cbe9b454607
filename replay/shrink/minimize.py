"""Cuts a trace down to the few events that still show a finding."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from allotrace.analysis import Analysis, Finding, Severity
from allotrace.errors import UserError
from allotrace.replay.plan import looked_up
from allotrace.replay.recorded_allocator import recorded_room, recorded_spec
from allotrace.replay.replayer import Replayer
from allotrace.replay.selection import of_blocks
from allotrace.replay.spec import MAX_BYTES, Spec
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace
from allotrace.units import MIB

SECONDS: Final = 60.0
"""After this long the search settles for what it has."""

_GRAPH_LAUNCHES: Final = 64  # enough for any cut that is worth keeping

_OF_LIFETIMES: Final = ("leak", "out-of-memory")
"""Findings that dropping a block's free could fake."""


@dataclass(frozen=True)
class Setting:
    """How findings are drawn from a trace: as it is, or by a replay on the model."""

    spec: Spec | None = None
    device_memory: int | None = None

    def judge(self, analysis: Analysis) -> tuple[Trace, list[Finding]]:
        if self.spec is None:
            return analysis.trace, analysis.findings
        result = Replayer(analysis, "model", device_memory=self.device_memory, oversubscribe=True).run(self.spec)
        return result.trace, result.findings


@dataclass(frozen=True)
class Shrunk:
    finding: Finding  # in the full trace
    rows: Rows  # the recorded events that are left
    trace: Trace  # those events; under a replay's setting, their replay
    small_finding: Finding  # in `trace`
    setting: Setting
    is_minimal: bool  # False when time ran out


def shrink(analysis: Analysis, setting: Setting, choose: Callable[[list[Finding]], Finding]) -> Shrunk:
    findings = setting.judge(analysis)[1]
    finding = choose(findings)
    if finding.kind == "out-of-memory" and setting.spec is None:
        # A failure stays in a trace whatever is cut from it. Only a replay shows that it would still happen.
        for squeezed in _squeezed(analysis, finding):
            again = squeezed.judge(analysis)[1]
            if same := [f for f in again if _identity(analysis, f) == _identity(analysis, finding)]:
                setting, finding, findings = squeezed, same[0], [*findings, *again]
                break
    cutter = _Cutter(analysis, setting, finding, findings)
    rows, is_minimal = cutter.minimise()
    small = cutter.cut(rows)
    shown = cutter.shown_by(rows)
    assert shown
    trace = setting.judge(Analysis(small))[0]
    trace.events.origin[:] = rows[trace.events.origin] if setting.spec else rows
    own = [f for f in Analysis(trace).findings if f.kind == finding.kind]
    small_finding = next((f for f in own if trace.events.origin[f.ops[0].event] == shown.ops[0].event), own[0])
    return Shrunk(finding, rows, trace, small_finding, setting, is_minimal)


def _squeezed(analysis: Analysis, finding: Finding) -> list[Setting]:
    """The recorded allocator on cards that the failed request overflows. The smallest need the fewest events."""
    row, accounts = finding.ops[0].event, analysis.accounts
    device, request = max(int(analysis.events.device[row]), 0), int(analysis.events.size[row])
    reserved = accounts.reserved(device)
    reached = int(reserved.bytes[reserved.rows <= row].max(initial=0))
    largest = min(reserved.at(row) + request - 1, recorded_room(analysis, device) or MAX_BYTES)
    needs = (reached, 2 * reached, accounts.live(device).at(row) + request)
    sizes = {min((need // MIB + 4) * MIB, largest) for need in needs} | {largest}
    return [Setting(recorded_spec(analysis), size) for size in sorted(sizes) if size > 0]


def _identity(analysis: Analysis, finding: Finding) -> object:
    if finding.kind == "leak":
        return finding.kind, analysis.sites.key(int(analysis.events.stack[finding.ops[0].event]))
    # Whether a failure is fatal depends on what follows it, which is the first thing to go.
    if finding.kind == "out-of-memory":
        return finding.kind, finding.cause, finding.ops[0].event
    return finding.kind, finding.cause, [op.event for op in finding.ops[:2]]


class _Cutter:
    def __init__(self, analysis: Analysis, setting: Setting, finding: Finding, findings: list[Finding]) -> None:
        self._analysis, self._setting, self._finding = analysis, setting, finding
        self._allowed = {f.kind for f in findings if f.severity != Severity.NOTE} | {finding.kind}
        self._deadline = time.monotonic() + SECONDS
        events = analysis.events
        self._graph_rows = events.where(Op.CAPTURE_BEGIN, Op.CAPTURE_END, Op.GRAPH_INSTANTIATE)
        self._makers = [
            (column, dict(zip(column[made].tolist(), made.tolist(), strict=True)))
            for column, made in (
                (events.stream, events.where(Op.STREAM_CREATE)),
                (events.cuda_event, events.where(Op.EVENT_CREATE)),
            )
        ]

    def minimise(self) -> tuple[Rows, bool]:
        """Delta debugging, from the smallest guess that shows the finding."""
        rows = next((guess for guess in self._guesses() if self.shown_by(self._completed(guess))), None)
        if rows is None:
            raise UserError("the finding does not survive any cut of this trace.")
        chunk = max(len(rows) // 2, 1)
        while True:
            before, start = len(rows), 0
            while start < len(rows):
                if time.monotonic() > self._deadline:
                    return self._completed(rows), False
                fewer = np.delete(rows, slice(start, start + chunk))
                if len(fewer) and self.shown_by(self._completed(fewer)):
                    rows = fewer
                else:
                    start += chunk
            if chunk == 1 and len(rows) == before:
                return self._completed(rows), True
            chunk = max(min(chunk, len(rows)) // 2, 1)

    def _guesses(self) -> list[Rows]:
        analysis, finding = self._analysis, self._finding
        blocks, events = analysis.blocks, analysis.events
        named = np.unique([op.event for op in finding.ops])
        concerned = np.zeros(len(blocks), bool)
        concerned[list(finding.blocks)] = True
        near = of_blocks(concerned, blocks.target) | of_blocks(concerned, blocks.source)
        near[analysis.trace.pointers["row"][of_blocks(concerned, blocks.pointee)]] = True
        near[named] = True
        return [named, np.flatnonzero(near), np.arange(named[-1] + 1), np.arange(len(events))]

    def _completed(self, rows: Rows) -> Rows:
        """With the events that made the blocks, streams and events that these use."""
        blocks = self._analysis.blocks
        used: Rows = np.concatenate([blocks.target[rows], blocks.source[rows], self._finding.blocks[:1]]).astype(
            np.intp
        )
        parts = [rows]
        while len(used := np.unique(used[used != NONE])):
            parts += [blocks.alloc[used]]
            if self._finding.kind in _OF_LIFETIMES:
                parts += [blocks.free[used], blocks.reclaim[used]]
            used = blocks.parent[used]
        rows = np.concatenate([*parts, self._captures_behind(rows)])
        last = self._finding.ops[0].event if self._finding.kind == "out-of-memory" else len(blocks.target)
        rows = rows[(rows != NONE) & (rows <= last)]
        rows = np.concatenate([rows, *(looked_up(makers, column[rows], NONE) for column, makers in self._makers)])
        return np.unique(rows[rows != NONE])

    def _captures_behind(self, rows: Rows) -> Rows:
        """For each graph launch among the rows: its instantiation, and both ends of the capture before that."""
        events = self._analysis.events
        found: list[int] = []

        def latest(op: Op, before: int, column: Rows, value: int) -> int:
            candidates = self._graph_rows[(self._graph_rows < before) & (events.op[self._graph_rows] == op)]
            found.append(int(candidates[column[candidates] == value].max(initial=NONE)))
            return found[-1]

        for launch in rows[events.op[rows] == Op.GRAPH_LAUNCH][:_GRAPH_LAUNCHES].tolist():
            made = latest(Op.GRAPH_INSTANTIATE, launch, events.graph, events.graph[launch])
            end = latest(Op.CAPTURE_END, made, events.graph, events.value[made])
            latest(Op.CAPTURE_BEGIN, end, events.stream, events.stream[end])
        return np.array(found, np.intp)

    def cut(self, rows: Rows) -> Trace:
        trace, blocks = self._analysis.trace, self._analysis.blocks
        small = trace.take(rows)
        pointee = blocks.pointee[np.isin(trace.pointers["row"], rows)]
        small.pointers = small.pointers[(pointee == NONE) | of_blocks(np.isin(blocks.alloc, rows), pointee)]
        return small

    def shown_by(self, rows: Rows) -> Finding | None:
        """The finding, if these rows draw it and no kind of alarm that the whole trace does not."""
        findings = self._setting.judge(Analysis(self.cut(rows)))[1]
        if any(f.severity != Severity.NOTE and f.kind not in self._allowed for f in findings):
            return None
        wanted = self._finding
        for found in findings:
            found = replace(found, ops=tuple(replace(op, event=int(rows[op.event])) for op in found.ops))
            is_as_grave = found.severity.is_at_least(wanted.severity)
            if is_as_grave and _identity(self._analysis, found) == _identity(self._analysis, wanted):
                return found
        return None
