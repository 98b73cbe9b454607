"""Cuts a trace down to the few events that still show a finding."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

import numpy as np

from allotrace.analysis import Analysis, Finding, Severity
from allotrace.errors import UserError
from allotrace.replay.allocators import MAX_BYTES
from allotrace.replay.replayer import Replayer
from allotrace.replay.room import Room
from allotrace.replay.shrink.slices import candidate_slices
from allotrace.replay.spec import Spec
from allotrace.replay.streams import looked_up
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.discovery import EXCERPT_SETTING
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row, StackId
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace
from allotrace.units import MIB

SECONDS: Final = 60.0
"""The search stops early enough for its result to be written by then."""

_ALWAYS_TRIED_EVENTS: Final = 1000  # a slice this small takes no time, however long the trace took to read
_FINISHING_TRIALS: Final = 4  # building the result analyses what is left about this often
_WRITING_SECONDS_PER_EVENT: Final = 1e-4
_SPARE_SECONDS: Final = 2.0  # for the interpreter to start and end

_MAX_GRAPH_LAUNCHES: Final = 64  # whose captures are kept; a cut with more is too large to be of use

_KINDS_THAT_KEEP_FREES: Final = ("leak", "out-of-memory")
"""Dropping a block's free could create one of these, so a block that is kept keeps its free."""


@dataclass(frozen=True)
class Setting:
    """Where findings come from: the trace as it is, or with a `spec`, its replay on the model."""

    spec: Spec | None = None
    device_memory: int | None = None  # what the allocator may take, as in the reproducer; by default the whole card

    def evaluate(self, analysis: Analysis) -> tuple[Trace, list[Finding]]:
        if self.spec is None:
            return analysis.trace, analysis.findings
        size = self.device_memory
        room = Room(size or max((device.total_bytes for device in analysis.trace.meta.devices), default=0) or None)
        result = Replayer(analysis, "model", device_memory=size, oversubscribe=True, room=room).run(self.spec)
        return result.trace, result.findings


@dataclass(frozen=True)
class Shrunk:
    finding: Finding  # in the full trace
    rows: Rows  # the recorded events that are left
    trace: Trace  # those events; under a replay's setting, their replay
    small_finding: Finding  # in `trace`
    setting: Setting
    is_minimal: bool  # False when time ran out

    @property
    def caveat(self) -> str:
        """Why a program with the same calls may not show the finding; empty if it should."""
        if not self.trace.meta.kernels or not len(self.trace.table("footprints")):
            return ""
        return "The finding rests on what a kernel touched. The program's kernels are stand-ins, so it may not show it."


def shrink(
    analysis: Analysis,
    setting: Setting,
    choose: Callable[[list[Finding]], Finding],
    progress: Progress | None = None,
    started: float | None = None,
) -> Shrunk:
    """`started` is when the time began to run, by `time.monotonic`. By default, now."""
    started = time.monotonic() if started is None else started
    setting = _in_same_room(analysis, setting)
    findings = setting.evaluate(analysis)[1]
    finding = choose(findings)
    if finding.kind == "out-of-memory" and setting.spec is None:
        # A failure stays in a trace whatever is cut from it. Only a replay shows that it would still happen.
        for smaller in _overflowing_settings(analysis, finding):
            again = smaller.evaluate(analysis)[1]
            if same := [f for f in again if _identity(analysis, f) == _identity(analysis, finding)]:
                setting, finding, findings = smaller, same[0], [*findings, *again]
                break
    minimizer = _Minimizer(analysis, setting, finding, findings, started, progress)
    rows, is_minimal = minimizer.minimize()
    small = minimizer.cut(rows)
    shown = minimizer.finding_in(rows)
    if shown is None:
        raise UserError("the finding does not survive any cut of this trace.")
    trace = setting.evaluate(Analysis(small))[0]
    trace.events.origin[:] = rows[trace.events.origin] if setting.spec else rows
    own = [f for f in Analysis(trace).findings if f.kind == finding.kind]
    small_finding = next((f for f in own if trace.events.origin[f.ops[0].event] == shown.ops[0].event), own[0])
    trace.meta = replace(trace.meta, settings={**trace.meta.settings, EXCERPT_SETTING: finding.kind})
    return Shrunk(finding, rows, trace, small_finding, setting, is_minimal)


def _in_same_room(analysis: Analysis, setting: Setting) -> Setting:
    """If `replay` would run out of memory, the setting with that room spelled out, as no cut of the trace shows it."""
    if setting.spec is None or setting.spec.limit:
        return setting
    result = Replayer(analysis, "model", device_memory=setting.device_memory, oversubscribe=True).run(setting.spec)
    if result.ok or not result.room.bytes:
        return setting
    return replace(setting, device_memory=result.room.bytes + (result.peak_other_bytes if result.room.is_limit else 0))


def _overflowing_settings(analysis: Analysis, finding: Finding) -> list[Setting]:
    """The recorded allocator on cards that the failed request overflows. The smallest need the fewest events."""
    row, accounts = finding.ops[0].event, analysis.accounts
    device, request = max(int(analysis.events.device[row]), 0), int(analysis.events.size[row])
    reserved = accounts.reserved(device)
    reached = int(reserved.bytes[reserved.rows <= row].max(initial=0))
    recorded = Replayer(analysis, "model").devices.get(device)
    if not recorded or not recorded.allocators:
        return []
    spec = recorded.allocators[recorded.room.main].spec
    if spec.allocator.upstreams and spec.upstream:
        spec = replace(spec, upstream=Spec(spec.base))
    largest = min(reserved.at(row) + request - 1, recorded.room.on_card.bytes or MAX_BYTES)
    needs = (reached, 2 * reached, accounts.live(device).at(row) + request)
    sizes = {min((need // MIB + 4) * MIB, largest) for need in needs} | {largest}
    return [Setting(spec, size) for size in sorted(sizes) if size > 0]


def _identity(analysis: Analysis, finding: Finding) -> object:
    """Equal for a finding in the whole trace and the same finding in a cut of it."""
    if finding.kind == "leak":
        return finding.kind, analysis.sites.key(StackId(analysis.events.stack[finding.ops[0].event]))
    # Whether a failure is fatal depends on what follows it, which is the first thing to go.
    if finding.kind == "out-of-memory":
        return finding.kind, finding.cause, finding.ops[0].event
    return finding.kind, finding.cause, [op.event for op in finding.ops[:2]]


class _Minimizer:
    def __init__(
        self,
        analysis: Analysis,
        setting: Setting,
        finding: Finding,
        findings: list[Finding],
        started: float,
        progress: Progress | None,
    ) -> None:
        self._analysis, self._setting, self._finding = analysis, setting, finding
        self._allowed = {f.kind for f in findings if f.severity != Severity.NOTE} | {finding.kind}
        self._started, self._progress = started, progress or (lambda _: None)
        self._trials: dict[bytes, Finding | None] = {}
        self._largest_trial = 1, 0.0  # its events and seconds
        self._pointer_rows = np.ascontiguousarray(analysis.trace.pointers["row"])
        events = analysis.events
        self._graph_rows = events.where(Op.CAPTURE_BEGIN, Op.CAPTURE_END, Op.GRAPH_INSTANTIATE)
        self._creators = [
            (column, dict(zip(column[made].tolist(), made.tolist(), strict=True)))
            for column, made in (
                (events.stream, events.where(Op.STREAM_CREATE)),
                (events.cuda_event, events.where(Op.EVENT_CREATE)),
            )
        ]

    def minimize(self) -> tuple[Rows, bool]:
        """Delta debugging, from the smallest slice that shows the finding. Returns whether it ended in time."""
        rows = self._first_slice()
        chunk = max(len(rows) // 2, 1)
        while True:
            before, start = len(rows), 0
            while start < len(rows):
                if not self._has_time_for(len(rows)):
                    return self._with_creators(rows), False
                self._report(len(rows))
                fewer = np.delete(rows, slice(start, start + chunk))
                if len(fewer) and self.finding_in(self._with_creators(fewer)):
                    rows = fewer
                else:
                    start += chunk
            if chunk == 1 and len(rows) == before:
                return self._with_creators(rows), True
            chunk = max(min(chunk, len(rows)) // 2, 1)

    def _first_slice(self) -> Rows:
        is_late = False
        for rows in candidate_slices(self._analysis, self._finding):
            self._report(len(self._analysis.events))
            if len(rows) > _ALWAYS_TRIED_EVENTS and not self._has_time_for(len(rows)):
                is_late = True
            elif self.finding_in(self._with_creators(rows)):
                return rows
        if is_late:
            raise UserError(f"no cut that shows the finding was found in {SECONDS:.0f} seconds. Record a shorter run.")
        raise UserError("the finding does not survive any cut of this trace.")

    def _has_time_for(self, count: int) -> bool:
        """For one more trial of this many events, and then to make the result of them."""
        events, seconds = self._largest_trial
        needed = (1 + _FINISHING_TRIALS) * seconds * count / events + count * _WRITING_SECONDS_PER_EVENT
        return time.monotonic() + needed + _SPARE_SECONDS < self._started + SECONDS

    def _report(self, left: int) -> None:
        """The share of the time that is spent or, if more, of the halvings that would leave one event."""
        halved = 1 - math.log(left) / math.log(len(self._analysis.events) + 1)
        self._progress(min(max(halved, (time.monotonic() - self._started) / SECONDS), 0.99))

    def _with_creators(self, rows: Rows) -> Rows:
        """With the events that made the blocks, streams and events that these use."""
        blocks = self._analysis.blocks
        used: Rows = np.concatenate([blocks.target[rows], blocks.source[rows], self._finding.blocks[:1]]).astype(
            np.intp
        )
        parts = [rows]
        while len(used := np.unique(used[used != NONE])):
            parts += [blocks.alloc[used]]
            if self._finding.kind in _KINDS_THAT_KEEP_FREES:
                parts += [blocks.free[used], blocks.reclaim[used]]
            used = blocks.parent[used]
        rows = np.concatenate([*parts, self._capture_events(rows)])
        last = self._finding.ops[0].event if self._finding.kind == "out-of-memory" else len(blocks.target)
        rows = rows[(rows != NONE) & (rows <= last)]
        rows = np.concatenate([rows, *(looked_up(creators, column[rows], NONE) for column, creators in self._creators)])
        return np.unique(rows[rows != NONE])

    def _capture_events(self, rows: Rows) -> Rows:
        """For each graph launch among the rows: its instantiation, and both ends of the capture before that."""
        events = self._analysis.events
        found: list[int] = []

        def latest(op: Op, before: int, column: Rows, value: int) -> int:
            candidates = self._graph_rows[(self._graph_rows < before) & (events.op[self._graph_rows] == op)]
            found.append(int(candidates[column[candidates] == value].max(initial=NONE)))
            return found[-1]

        for launch in rows[events.op[rows] == Op.GRAPH_LAUNCH][:_MAX_GRAPH_LAUNCHES].tolist():
            made = latest(Op.GRAPH_INSTANTIATE, launch, events.graph, events.graph[launch])
            end = latest(Op.CAPTURE_END, made, events.graph, events.value[made])
            latest(Op.CAPTURE_BEGIN, end, events.stream, events.stream[end])
        return np.array(found, np.intp)

    def cut(self, rows: Rows) -> Trace:
        """These events, without their pointers into blocks that are left out. The cost is by the rows kept."""
        trace, blocks = self._analysis.trace, self._analysis.blocks
        keys = rows.astype(self._pointer_rows.dtype)
        starts = np.searchsorted(self._pointer_rows, keys)
        counts = np.searchsorted(self._pointer_rows, keys, "right") - starts
        pointers = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        pointee = blocks.pointee[pointers]
        is_kept = pointee == NONE
        is_kept[~is_kept] = np.isin(blocks.alloc[pointee[~is_kept]], rows)
        return replace(trace, pointers=trace.pointers[pointers[is_kept]]).take(rows)

    def finding_in(self, rows: Rows) -> Finding | None:
        """The finding, if these rows show it and raise no kind of alarm that the whole trace does not."""
        # Cuts often come to the same rows once the creators are put back.
        if (key := hashlib.sha256(rows.tobytes()).digest()) not in self._trials:
            began = time.monotonic()
            self._trials[key] = self._run_trial(rows)
            if len(rows) >= self._largest_trial[0]:
                self._largest_trial = len(rows), time.monotonic() - began
        return self._trials[key]

    def _run_trial(self, rows: Rows) -> Finding | None:
        findings = self._setting.evaluate(Analysis(self.cut(rows)))[1]
        if any(f.severity != Severity.NOTE and f.kind not in self._allowed for f in findings):
            return None
        wanted = self._finding
        for found in findings:
            found = replace(found, ops=tuple(replace(op, event=Row(rows[op.event])) for op in found.ops))
            is_as_severe = found.severity.is_at_least(wanted.severity)
            if is_as_severe and _identity(self._analysis, found) == _identity(self._analysis, wanted):
                return found
        return None
