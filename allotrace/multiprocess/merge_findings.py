"""The findings of a whole run: one that many processes share appears once, and says who has it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, fields, replace
from statistics import median_low
from typing import Any, Final, NamedTuple

from allotrace.analysis.advice.oom_advice import SHARE_THE_CARD
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory.oom_diagnosis import Cause
from allotrace.multiprocess.process_summary import Finder, Occurrence, ProcessSummary, plain_findings
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.trace.discovery import list_names
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

UNUSUAL_COUNT: Final = 10
"""A process with a finding this many times as often as the others is pointed out."""


@dataclass(frozen=True)
class RunFinding(Finding):
    """Its operations and figures are those of `trace`, where it was worst and came first. `count` is the run's."""

    processes: tuple[str, ...] = ()
    trace: str = ""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"processes": list(self.processes), "trace": self.trace}


class ProcessOccurrence(NamedTuple):
    name: str
    trace: str
    occurrence: Occurrence


def findings_and_limits(trace: Trace | Analysis, find: Finder = plain_findings) -> tuple[list[Finding], list[str]]:
    """All that `check` needs of a run with one process."""
    analysis = Analysis.of(trace)
    return [analysis.numbered(finding) for finding in find(analysis)], analysis.limits


def run_findings(run: RunSummary) -> list[Finding]:
    """Most severe first, and then in the order that they happened: the first to fail often takes the rest with it."""
    seen = [
        ProcessOccurrence(digest.name, str(digest.path), _with_neighbours(occurrence, digest, run))
        for digest in run.summaries
        for occurrence in digest.occurrences
    ]
    if len(run.summaries) == 1 and not run.problems:
        return [each.occurrence.finding for each in seen]
    return merge(seen, [digest.name for digest in run.summaries], run)


def merge(seen: list[ProcessOccurrence], everyone: list[str], run: RunSummary | None = None) -> list[Finding]:
    def order(each: ProcessOccurrence) -> tuple[int, int]:
        return list(Severity).index(each.occurrence.finding.severity), each.occurrence.time

    groups: defaultdict[object, list[ProcessOccurrence]] = defaultdict(list)
    for each in sorted(seen, key=order):
        groups[each.occurrence.identity].append(each)
    return [_merged(group, everyone, run) for group in groups.values()]


def who(names: list[str], everyone: list[str]) -> str:
    """`in all 16 processes`, `only in worker 7, of 16 processes`, or `in 15 of 16 processes, all but worker 3`."""
    if len(names) == len(everyone):
        return f"in {names[0]}" if len(names) == 1 else f"in all {len(names):,} processes"
    if len(names) == 1:
        return f"only in {names[0]}, of {len(everyone):,} processes"
    having = set(names)
    spared = [name for name in everyone if name not in having]
    listed = f"all but {list_names(spared)}" if len(spared) * 3 < len(everyone) else list_names(names)
    return f"in {len(names):,} of {len(everyone):,} processes: {listed}"


def _merged(group: list[ProcessOccurrence], everyone: list[str], run: RunSummary | None) -> RunFinding:
    first, counts = group[0], Counter[str]()
    for each in group:
        counts[each.name] += each.occurrence.finding.count
    names = [name for name in everyone if name in counts]
    lines = [who(names, everyone) + (f"; shown for {first.name}, where it came first" if len(names) > 1 else "")]
    finding = first.occurrence.finding
    ranges = list(dict.fromkeys(each.occurrence.during[:100] for each in group if each.occurrence.during))
    if ranges and (len(ranges) > 1 or ranges[0] not in finding.ops[0].description):
        lines.append(f"during {', '.join(ranges[:3])}" + (f" and {len(ranges) - 3:,} more" if len(ranges) > 3 else ""))
    (busiest, most), *others = counts.most_common()
    if others and most >= UNUSUAL_COUNT * (usual := median_low(count for _, count in others)):
        lines.append(f"{busiest} stands out: it has this {most:,} times, and the others' median is {usual:,}")
    if run and finding.kind in ("out-of-memory", "leak") and finding.severity != Severity.NOTE:
        lines += _unusual_peaks(run, names)
    parts = {each.name: getattr(finding, each.name) for each in fields(Finding)}
    parts |= {"count": counts.total(), "details": (*lines, *finding.details)}
    return RunFinding(**parts, processes=tuple(names), trace=first.trace)


def _unusual_peaks(run: RunSummary, names: list[str]) -> list[str]:
    lines = []
    for digest in sorted(run.summaries, key=lambda digest: -digest.totals.peak_live_bytes):
        if digest.name in names and "peak" in run.outliers.get(digest.name, ""):
            peak, usual = format_bytes(digest.totals.peak_live_bytes), format_bytes(run.usual_peak(digest) or 0)
            lines.append(f"{digest.name} stands out: its peak is {peak} live, and the others' median is {usual}")
    return lines[:3]


def _with_neighbours(occurrence: Occurrence, digest: ProcessSummary, run: RunSummary) -> Occurrence:
    """One trace can only guess at what others held of its card. The run's traces tell."""
    if not (contention := occurrence.contention):
        return occurrence
    held = {
        other.name: size
        for other in run.summaries
        if other is not digest
        and (size := sum(use.resident.at(occurrence.time) for use in other.cards if use.device.uuid == contention.card))
        > 0
    }
    if not held:
        return occurrence
    finding, total = occurrence.finding, sum(held.values())
    largest = sorted(held, key=lambda name: -held[name])
    shares = ", ".join(f"{name} {format_bytes(held[name])}" for name in largest[:3])
    shares += f" and {len(held) - 3:,} more" if len(held) > 3 else ""
    finding = replace(finding, details=(*finding.details, f"held on this card by the run's other processes: {shares}"))
    waste = contention.weights.waste
    guessed, known = waste[Cause.OTHER_PROCESS], min(total, contention.unexplained or total)
    cause = replace(contention.weights, waste=waste | {Cause.OTHER_PROCESS: max(guessed, known)}).cause
    if cause != Cause.OTHER_PROCESS or (finding.cause == cause and known * 2 < guessed):
        return occurrence._replace(finding=finding)
    holders = largest[0] if len(held) == 1 else f"{len(held):,} other processes of this run"
    message = (
        f"{finding.message.partition(' failed: ')[0]} failed: {format_bytes(total)} of the card is held by {holders}"
    )
    finding = replace(finding, cause=cause.value, message=message, fix=SHARE_THE_CARD, ops=finding.ops[:1], blocks=())
    return occurrence._replace(finding=finding, sites=occurrence.sites[:1])
