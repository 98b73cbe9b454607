"""Replays the remedies for each out-of-memory finding in the room that the run had, and words the best as its fix."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

import numpy as np

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.advice.oom_advice import hold_less
from allotrace.analysis.analysis import Source
from allotrace.analysis.findings.finding import Remedy
from allotrace.analysis.memory.oom_diagnosis import OomDiagnosis
from allotrace.analysis.memory.trend import Gain, still_growing
from allotrace.analysis.model.call_sites import NO_STACK
from allotrace.analysis.model.failed_allocations import Failure
from allotrace.replay.layout import SEEDS
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.remedy_list import Trial, remedies_to_try
from allotrace.replay.requests import Kind
from allotrace.replay.trial_run import TrialRun
from allotrace.units import format_bytes

MAX_FINDINGS: Final = 3
"""The most severe so many get remedies."""
RECENT_EVENTS: Final = 1 << 18
REQUEST_BUDGET: Final = 12_000_000
"""How many requests the models may serve for one trace, which takes a few seconds."""


def findings_with_remedies(analysis: Analysis) -> list[Finding]:
    """The findings that `check`, the reports, the API and the viewer show."""
    return with_remedies(analysis, analysis.findings)


def with_remedies(analysis: Analysis, findings: Iterable[Finding], plan: Plan | None = None) -> list[Finding]:
    findings = list(findings)
    chosen = [index for index, finding in enumerate(findings) if finding.kind == "out-of-memory"][:MAX_FINDINGS]
    failures = {int(failure.row): failure for failure in analysis.failures.unrecovered} if chosen else {}
    for index in chosen:
        failure, recent = failures.get(findings[index].ops[0].event), analysis
        if failure and analysis.source:
            recent, failure = _recent_past(analysis, analysis.source, failure)
        if failure:
            plan = plan if plan and plan.analysis is recent else Plan(recent)
            findings[index] = _tried(
                findings[index], OomDiagnosis(recent, failure), plan, REQUEST_BUDGET // len(chosen)
            )
    return findings


def _recent_past(analysis: Analysis, source: Source, failure: Failure) -> tuple[Analysis, Failure | None]:
    """A long trace is replayed from its state some way before the failure, as one cut by a size cap is."""
    number = analysis.trace.number(failure.row)
    part = Analysis(source.part(max(number - RECENT_EVENTS, 0), number + RECENT_EVENTS // 8))
    return part, next((each for each in part.failures.unrecovered if part.trace.number(each.row) == number), None)


def _tried(finding: Finding, diagnosis: OomDiagnosis, plan: Plan, budget: int) -> Finding:
    if diagnosis.device not in plan.devices or diagnosis.is_managed or diagnosis.exceeds_card:
        return finding
    device = RecordedDevice(plan, diagnosis.device)
    is_asked = np.isin(device.requests["kind"], (Kind.ALLOCATE, Kind.HOLD))
    if not len(found := np.flatnonzero((device.allocators.rows == diagnosis.row) & is_asked)):
        return finding
    request = int(found[0])
    run, layout, room = TrialRun(device, request, budget), device.as_recorded()[0], device.room.at_failure(request)
    if run.first_failure(layout) != run.last:
        return replace(
            finding, details=(*finding.details, "No remedy was tried, as a replay does not repeat this failure.")
        )

    trials = []
    for trial in remedies_to_try(device, diagnosis, layout, run):
        trials.append((trial, run.first_failure(trial.layout) is None))
        if run.budget <= 0:
            break
    trials.sort(key=lambda pair: not pair[1])
    remedies = [
        _sized(trial, fits, run, len(trials) - done, device.starts_mid_run) for done, (trial, fits) in enumerate(trials)
    ]
    # Of several values for one setting, only the best is worth reading.
    best: dict[str, tuple[Trial, Remedy]] = {}
    for (trial, _), remedy in zip(trials, remedies, strict=True):
        if trial.setting not in best or _margin(remedy) > _margin(best[trial.setting][1]):
            best[trial.setting] = trial, remedy
    remedies = [remedy for _, remedy in best.values()]

    later = (
        "the trace ends at this failure, so later requests are unknown"
        if plan.ends_in_failure
        else "later requests were not tried"
    )
    details = [f"remedies were replayed in a room of {room}, which is {room.source}; {later}"]
    details += [f"{_verdict(remedy)}: {remedy.change}" for remedy in remedies]
    gains = still_growing(plan.analysis, diagnosis.row, diagnosis.device, RECENT_EVENTS)
    if sum(gain.bytes for gain in gains) * 100 > diagnosis.live:
        details.insert(0, _growth(gains))
    else:
        gains = []
    if remedies and remedies[0].fits:
        fix = f"{_advice(remedies[0], gains)}. In a replay that {_verdict(remedies[0])}."
    else:
        short = min(
            [*(remedy.shortfall_bytes for remedy in remedies), run.shortfall(layout, 1)],
            key=lambda size: size or 1 << 62,
        )
        need = f"The run needs {format_bytes(short)} more room, or to hold that much less. " if short else ""
        fix = f"{'No setting that was tried is enough. ' if remedies else ''}{need}"
        fix += hold_less(diagnosis) if finding.cause == "fragmentation" else finding.fix
    return replace(finding, fix=fix, details=(*finding.details, *details), remedies=tuple(remedies))


def _advice(remedy: Remedy, gains: list[Gain]) -> str:
    """A replay stops at the failure, so it cannot show that growth would use up what the remedy spares."""
    if remedy.headroom_bytes is None or sum(gain.bytes for gain in gains) <= remedy.headroom_bytes:
        return f"{remedy.change[0].upper()}{remedy.change[1:]}"
    what = "Hold less, as memory" if gains[0].site == NO_STACK else f"Keep less from {gains[0].site}, which"
    return f"{what} was still growing. Unless it was about to stop, this only delays the failure: {remedy.change}"


def _growth(gains: list[Gain]) -> str:
    (site, _, (first, last)), total = gains[0], format_bytes(sum(gain.bytes for gain in gains))
    where = "" if site == NO_STACK else f", {'most of all ' * (len(gains) > 1)}from {site}"
    return f"still growing: {total} more between events {first} and {last}{where}"


def _sized(trial: Trial, fits: bool, run: TrialRun, sharers: int, starts_mid_run: bool) -> Remedy:
    is_repacked = starts_mid_run and not np.isin(trial.layout.changes["kind"], SEEDS).any()
    is_estimate = is_repacked or any(spec.base == "async" for spec in trial.layout.specs)
    if fits:
        return Remedy(trial.change, True, run.headroom(trial.layout, sharers), None, is_estimate)
    return Remedy(trial.change, False, None, run.shortfall(trial.layout, sharers), is_estimate)


def _margin(remedy: Remedy) -> int:
    return (remedy.headroom_bytes or 0) if remedy.fits else -(remedy.shortfall_bytes or 1 << 62)


def _verdict(remedy: Remedy) -> str:
    about = "about " if remedy.is_estimate else ""
    if not remedy.fits:
        return (
            f"falls {about}{format_bytes(remedy.shortfall_bytes)} short" if remedy.shortfall_bytes else "does not fit"
        )
    if remedy.headroom_bytes is None:
        return "fits"
    return f"fits, with {about}{format_bytes(remedy.headroom_bytes)} to spare" if remedy.headroom_bytes else "just fits"
