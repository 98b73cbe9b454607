"""What a report on a whole run needs of one process. It is small enough to keep, and to send from another machine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding
from allotrace.analysis.memory.oom_diagnosis import Cause, CauseWeights, OomDiagnosis
from allotrace.analysis.memory.summary import Chart, MemorySummary, Totals
from allotrace.analysis.model.accounting import HOST, Group
from allotrace.analysis.model.past import first_of_each
from allotrace.analysis.model.roles import Role
from allotrace.analysis.model.step_curve import Curve
from allotrace.analysis.windows.gather import gather_findings, gather_summary
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Device, Meta
from allotrace.trace.schema import NONE, Memory
from allotrace.trace.stacks import Frame, Stack
from allotrace.trace.trace import Trace

CHART_COLUMNS: Final = 880
THINNED_STRETCHES: Final = 1 << 15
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
        return cls(append(time[curve.rows], ended) + started, append(curve.bytes, 0))

    @classmethod
    def sum(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        times = np.concatenate([part.times for part in parts])
        order = np.argsort(times, kind="stable")
        return cls(times[order], np.cumsum(np.concatenate([np.diff(part.bytes, prepend=0) for part in parts])[order]))

    def followed_by(self, later: "Steps") -> "Steps":
        return Steps(append(self.times[:-1], later.times), append(self.bytes[:-1], later.bytes))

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
    is_thinned: bool = False  # its cards' curves have only the highest and lowest steps of each stretch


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
    curves = _card_curves(analysis)
    cards = [_card_use(analysis, device, curves[device], summary) for device in accounts.devices]
    figures = overview.totals, accounts.reserved().peak, overview.lacks_slabs, cards, holders, _sites(analysis)
    chart = overview.chart(CHART_COLUMNS)
    digest = ProcessSummary(trace.path or Path(), trace.meta, *figures, chart, is_thinned=not analysis.past.is_whole)
    if summary:
        digest.summary = overview.to_json()
    if findings:
        digest.occurrences, digest.limits = occurrences_of(analysis, find(analysis)), analysis.limits
    return digest


def summarize_trace(
    trace: Trace | Analysis, *, summary: bool = False, findings: bool = False, find: Finder = plain_findings
) -> ProcessSummary:
    return summarize_process(Analysis.of(trace), summary=summary, findings=findings, find=find)


def gather_process(window: Analysis, *, findings: bool = False) -> None:
    """What `summarize_process` needs of each window of a long trace."""
    gather_summary(window, (CHART_COLUMNS,))
    if findings:
        gather_findings(window)
    own = np.flatnonzero(window.accounts.is_programs)
    window.past.keep_blocks(first_of_each(own, window.accounts.sites_of(own)))
    _card_curves(window)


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


def _card_curves(analysis: Analysis) -> dict[int, list[Steps]]:
    """For each device: live and reserved bytes, and the negative of the managed part of those."""
    trace, accounts, blocks, past = analysis.trace, analysis.accounts, analysis.blocks, analysis.past
    found = dict(past.before("card curves", dict[int, list[Steps]]()))
    for device in accounts.devices:
        managed = (blocks.memory == Memory.MANAGED) & (blocks.parent == NONE) & (accounts.place == device)
        curves = [accounts.live(device), accounts.reserved(device)]
        curves.append(Curve.of(blocks.alloc[managed], blocks.reclaim[managed], -blocks.size[managed]))
        if not past.is_whole:
            stretch = max(past.event_count // THINNED_STRETCHES, 1)
            curves = [curve.thinned(np.arange(past.first_new, len(trace) + stretch, stretch)) for curve in curves]
        steps = [Steps.of(trace, curve) for curve in curves]
        found[device] = list(map(Steps.followed_by, found[device], steps)) if device in found else steps
    return past.leave("card curves", found)


def _card_use(analysis: Analysis, device: int, steps: list[Steps], with_roles: bool) -> CardUse:
    trace, accounts, (live, reserved, managed) = analysis.trace, analysis.accounts, steps
    resident = Steps.sum([managed, reserved]) if len(managed.times) > 1 else reserved
    own = np.flatnonzero(accounts.is_programs & (accounts.place == device))
    curves = (accounts.curve_of(own[analysis.roles.role[own] == role]) for role in (Role if with_roles else ()))
    roles = tuple(Steps.of(trace, curve) for curve in curves)
    if not analysis.past.is_whole:  # roles are known at its own peak alone
        peak = int(trace.events.time[accounts.live(device).peak_row]) + trace.meta.started
        roles = tuple(Steps(live.times[[0, -1]], np.array([each.at(peak), 0])) for each in roles)
    return CardUse(trace.meta.device(device), live, reserved, resident, accounts.live(device).final, roles)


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
        found.append(Occurrence(analysis.numbered(finding), sites, time, during, contention))
    return found
