"""What a report on a whole run needs of one process. It is small enough to keep, and to send from another machine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding
from allotrace.analysis.memory.oom_diagnosis import Cause, CauseWeights, OomDiagnosis
from allotrace.analysis.memory.summary import Chart, MemorySummary, Totals
from allotrace.analysis.model.accounting import HOST, Group
from allotrace.analysis.model.roles import Role
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Device, Meta
from allotrace.trace.schema import NONE, Memory
from allotrace.trace.stacks import Frame, Stack
from allotrace.trace.trace import Trace

CHART_COLUMNS: Final = 880
_LATEST: Final = 1 << 62


@dataclass(frozen=True)
class Steps:
    """Bytes by the wall clock: `bytes[k]` holds from `times[k]`, in ns since the epoch. It starts and ends at zero."""

    times: NDArray[np.int64]
    bytes: NDArray[np.int64]

    @classmethod
    def of(cls, trace: Trace, curve: Curve) -> Self:
        time, meta = trace.events.time, trace.meta
        started = min(max(meta.started, 0), _LATEST - 1)
        # What a process still holds goes back when it ends.
        ended = min(max(meta.ended - started, int(time[-1]) + 1 if len(time) else 0), _LATEST)
        return cls(np.append(time[curve.rows], ended) + started, np.append(curve.bytes, 0))

    @classmethod
    def sum(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        times = np.concatenate([part.times for part in parts])
        order = np.argsort(times, kind="stable")
        return cls(times[order], np.cumsum(np.concatenate([np.diff(part.bytes, prepend=0) for part in parts])[order]))

    @property
    def peak(self) -> int:
        return int(self.bytes.max())

    def at(self, time: int) -> int:
        return int(self.bytes[np.searchsorted(self.times, min(time, 2 * _LATEST - 1), "right") - 1])

    def highest(self, edges: NDArray[np.int64]) -> NDArray[np.int64]:
        """The most from each edge up to the next, so that a chart loses no spike."""
        steps = Curve(np.arange(len(self.bytes), dtype=np.int32), self.bytes)
        return steps.envelope(np.searchsorted(self.times, edges))[1]


class Site(NamedTuple):
    name: str
    first_size: int
    source: str = ""


class CardUse(NamedTuple):
    device: Device
    live: Steps
    reserved: Steps
    resident: Steps  # reserved, less managed memory, which gives way to other processes
    live_at_exit: int
    roles: tuple[Steps, ...] = ()  # in the order of ROLES; only for a summary


class Holder(NamedTuple):
    name: str
    bytes: int
    blocks: int
    frame: Frame | None = None
    source: str = ""


class CardContention(NamedTuple):
    """A request that CUDA refused, so that other processes on the card may be to blame."""

    card: str  # its UUID
    weights: CauseWeights
    unexplained: int  # the most that others can have held; 0 when unknown


class Occurrence(NamedTuple):
    """A finding in one process."""

    finding: Finding
    sites: tuple[Stack, ...]  # of its first two operations, which are the bug
    time: int
    during: str  # the marked range of its first operation
    contention: CardContention | None

    @property
    def identity(self) -> object:
        """Equal for the same bug in any process."""
        return self.finding.kind, self.finding.cause, self.sites


@dataclass
class ProcessSummary:
    path: Path
    meta: Meta
    totals: Totals
    peak_reserved: int
    lacks_slabs: bool  # some pool's are not in the trace, so more was reserved than it shows
    cards: list[CardUse]
    holders: dict[str, list[Holder]]  # at the peak, by site, library and mark
    sites: dict[Frame, Site]  # all that allocated
    chart: Chart | None
    name: str = ""
    summary: dict[str, Any] = field(default_factory=dict)  # what `summary --json` prints
    occurrences: list[Occurrence] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)


Finder = Callable[[Analysis], list[Finding]]
"""Gives a trace's findings. Callers above `replay` pass its `findings_with_remedies`."""


def plain_findings(analysis: Analysis) -> list[Finding]:
    return analysis.findings


def summarize_process(
    analysis: Analysis, *, summary: bool = False, findings: bool = False, find: Finder = plain_findings
) -> ProcessSummary:
    trace, accounts, overview = analysis.trace, analysis.accounts, MemorySummary(analysis)

    def holder(group: Group, key: str) -> Holder:
        frame = accounts.frame_of(group.largest) if key == "site" else None
        return Holder(group.name, group.bytes, len(group.blocks), frame, analysis.sources.line(frame) if frame else "")

    holders = {key: [holder(group, key) for group in groups] for key, groups in overview.at_peak.items()}
    cards = [_card_use(analysis, device, summary) for device in accounts.devices]
    figures = overview.totals, accounts.reserved().peak, overview.lacks_slabs, cards, holders, _sites(analysis)
    chart = overview.chart(CHART_COLUMNS)
    digest = ProcessSummary(trace.path or Path(), trace.meta, *figures, chart)
    if summary:
        digest.summary = overview.to_json()
    if findings:
        digest.occurrences, digest.limits = occurrences_of(analysis, find(analysis)), analysis.limits
    return digest


def summarize_trace(
    trace: Trace, *, summary: bool = False, findings: bool = False, find: Finder = plain_findings
) -> ProcessSummary:
    return summarize_process(Analysis(trace), summary=summary, findings=findings, find=find)


def _sites(analysis: Analysis) -> dict[Frame, Site]:
    accounts, blocks = analysis.accounts, np.flatnonzero(analysis.accounts.is_programs)
    sites, first = np.unique(accounts.sites_of(blocks), True)
    frames = analysis.trace.stacks.frames
    sizes = zip(sites.tolist(), analysis.blocks.size[blocks[first]].tolist(), strict=True)
    return {
        frames[site]: Site(accounts.site_name(site), size, analysis.sources.line(frames[site]))
        for site, size in sizes
        if site >= 0
    }


def _card_use(analysis: Analysis, device: int, with_roles: bool) -> CardUse:
    trace, accounts, blocks = analysis.trace, analysis.accounts, analysis.blocks
    live = accounts.live(device)
    resident = reserved = Steps.of(trace, accounts.reserved(device))
    if (managed := (blocks.memory == Memory.MANAGED) & (blocks.parent == NONE) & (accounts.place == device)).any():
        curve = Steps.of(trace, Curve.of(blocks.alloc[managed], blocks.reclaim[managed], -blocks.size[managed]))
        resident = Steps.sum([curve, reserved])
    own = np.flatnonzero(accounts.is_programs & (accounts.place == device))
    curves = (accounts.curve_of(own[analysis.roles.role[own] == role]) for role in (Role if with_roles else ()))
    roles = tuple(Steps.of(trace, curve) for curve in curves)
    return CardUse(trace.meta.device(device), Steps.of(trace, live), reserved, resident, live.final, roles)


def occurrences_of(analysis: Analysis, findings: list[Finding]) -> list[Occurrence]:
    events, meta, marks = analysis.events, analysis.trace.meta, analysis.accounts.marks
    oom_rows = {finding.ops[0].event for finding in findings if finding.kind == "out-of-memory" and finding.ops}
    contentions = {}
    for failure in analysis.failures.unrecovered if oom_rows else ():
        if failure.row in oom_rows and (diagnosis := OomDiagnosis(analysis, failure)).device != HOST:
            uuid = meta.device(diagnosis.device).uuid
            if uuid and Cause.OTHER_PROCESS in diagnosis.waste and not (diagnosis.exceeds_card or diagnosis.is_managed):
                contentions[failure.row] = CardContention(uuid, diagnosis.weights, diagnosis.unexplained)
    found = []
    for finding in findings:
        rows = np.array([op.event for op in finding.ops[:2]], np.int64)
        sites = tuple(analysis.sites.key(stack) for stack in events.stack[rows].tolist())
        time = meta.started + int(events.time[rows].max(initial=0) if finding.kind != "leak" else events.time[-1])
        during = "".join(marks.name(mark) for mark in marks.around(rows[:1]).tolist() if mark != NONE)
        contention = contentions.get(Row(rows[0])) if finding.kind == "out-of-memory" and len(rows) else None
        found.append(Occurrence(finding, sites, time, during, contention))
    return found
