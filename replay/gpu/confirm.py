"""Tries each race that a replay predicts on the GPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from allotrace.analysis import Finding
from allotrace.analysis.model.call_sites import describe
from allotrace.replay.gpu.race_probe import Race
from allotrace.replay.gpu.supervisor import Job
from allotrace.replay.plan import Plan
from allotrace.replay.result import Result
from allotrace.trace.ids import Row, StackId
from allotrace.trace.schema import NONE

RACES: Final = ("free-race", "alloc-race", "data-race")


def confirm_races(result: Result, plan: Plan, jobs: dict[int, Job], poll: Callable[[], None]) -> None:
    """Add a verdict to each of the result's races."""
    for index, finding in enumerate(result.findings):
        if finding.kind in RACES:
            result.confirmed[index], verdict = _try(finding, plan, jobs, poll)
            result.findings[index] = replace(finding, details=(*finding.details, verdict))


def _try(finding: Finding, plan: Plan, jobs: dict[int, Job], poll: Callable[[], None]) -> tuple[bool, str]:
    early, late = finding.missing_wait or sorted(op.event for op in finding.ops[:2])
    request = int(plan.request_of[finding.blocks[0]]) if finding.blocks else NONE
    job = jobs.get(int(plan.device[request])) if request != NONE else next(iter(jobs.values()), None)
    stream = int(plan.trace.events.stream[plan.row_of[early]])
    if not job or plan.row_of[early] == NONE or stream == NONE:
        return False, "not reproduced: there is no stream to hold back."
    size = int(plan.requests["size"][request]) if request != NONE else 0
    late_row = NONE if finding.kind == "free-race" else int(plan.row_of[late])
    overtaker, crash = job.provoke(Race(int(plan.row_of[early]), late_row, job.script.block_for(request), size), poll)
    held = f"with {plan.analysis.streams.name(stream)} held back"
    if "ILLEGAL_ADDRESS" in crash or "IllegalAddress" in crash:
        return True, f"confirmed on the GPU: {held}, a kernel hit an illegal address."
    if overtaker == NONE:
        return False, f"not reproduced: {held}, {crash or 'nothing else wrote to the block in time'}."
    row = Row(plan.trace.events.origin[overtaker])
    frame = plan.analysis.sites.frame(StackId(plan.analysis.events.stack[row]))
    writer = f"{plan.analysis.operation('', row).description} [event {row}]" + (f", {describe(frame)}" if frame else "")
    if finding.kind == "free-race":
        return True, f"confirmed on the GPU: {held}, event {early} found another block's bytes, written by {writer}."
    return True, f"confirmed on the GPU: {held}, event {early} ran after {writer}."
