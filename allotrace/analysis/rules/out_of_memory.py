"""`out-of-memory`: a request that failed for good, and why."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np

from allotrace.analysis.advice.oom_advice import remedy
from allotrace.analysis.advice.role_advice import failure_details
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import call_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory.oom_diagnosis import Cause, OomDiagnosis
from allotrace.analysis.model.accounting import HOST, NO_MARK, Accounts, Group
from allotrace.analysis.model.call_sites import NO_STACK, OLDER
from allotrace.analysis.model.failed_allocations import Failure, FailureOutcome
from allotrace.analysis.model.libraries import pool_name
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes

AT_END: Final = True
MAX_EXPLAINED: Final = 32
"""Explaining a failure takes a pass over every block. Beyond this many, the earliest are only counted."""
LISTED: Final = 3

_SEVERITIES: Final = {
    FailureOutcome.FATAL: Severity.ERROR,
    FailureOutcome.SURVIVED: Severity.WARNING,
    FailureOutcome.RECOVERED: Severity.NOTE,
}
_OUTCOMES: Final = {
    FailureOutcome.SURVIVED: "The program went on without this memory.",
    FailureOutcome.RECOVERED: "The program recovered: it asked again, or made do with less.",
}


def find(analysis: Analysis) -> Iterator[Finding]:
    for group in failure_groups(analysis, analysis.failures.unrecovered):
        outcome = analysis.failures.outcome(group[-1].row)
        yield _finding(analysis, OomDiagnosis(analysis, group[-1]), outcome, len(group))


def failure_groups(analysis: Analysis, failures: list[Failure]) -> list[list[Failure]]:
    """The last of each group is explained."""
    events = analysis.events
    repeats: defaultdict[tuple[int, ...], list[Failure]] = defaultdict(list)
    for failure in failures:
        stack = int(events.stack[failure.row])
        size = int(events.size[failure.row]) if stack == NONE else 0
        repeats[stack, size, int(events.device[failure.row])].append(failure)
    groups = sorted(repeats.values(), key=lambda group: -group[-1].row)
    groups[MAX_EXPLAINED - 1 :] = filter(None, [[f for group in groups[: MAX_EXPLAINED - 2 : -1] for f in group]])
    return groups


def _finding(analysis: Analysis, diagnosis: OomDiagnosis, outcome: FailureOutcome, count: int) -> Finding:
    blocks, accounts = analysis.blocks, analysis.accounts
    details = [_state(diagnosis), *_pool_states(diagnosis)]
    suspects: list[tuple[str, BlockId]] = []

    if diagnosis.cause == Cause.IDLE_POOL and diagnosis.idle:
        slabs = diagnosis.slabs(diagnosis.idlest)
        suspects.append(("idle slab", BlockId(slabs[blocks.size[slabs].argmax()])))
    if diagnosis.cause == Cause.PENDING_FREES:
        waiting = diagnosis.pending_blocks
        suspects.append(("freed, not yet reusable", BlockId(waiting[blocks.size[waiting].argmax()])))
    if diagnosis.cause == Cause.FRAGMENTATION and diagnosis.requesting_pools & diagnosis.unused.keys():
        occupancy = diagnosis.occupancy(max(diagnosis.requesting_pools, key=lambda pool: diagnosis.unused.get(pool, 0)))
        pinned = np.zeros(len(blocks), np.int64)
        pinned[occupancy.pins] = occupancy.pinned
        pins = sorted(accounts.by_site(occupancy.pins), key=lambda group: -pinned[group.blocks].sum())[:LISTED]
        for group in pins:
            free = format_bytes(int(pinned[group.blocks].sum()))
            details.append(f"pinning {free} of free space: {_holding(group.bytes, len(group.blocks), group.name)}")
        suspects += [("pins free space", BlockId(group.blocks[pinned[group.blocks].argmax()])) for group in pins[:1]]

    holders = accounts.by_site(diagnosis.holders)[:LISTED]
    for group in holders:
        holding = _holding(group.bytes, len(group.blocks), group.name)
        details.append(f"held by the program: {holding}{_during(accounts, group)}")
    if not suspects and diagnosis.cause == Cause.CAPACITY and not diagnosis.is_outsized:
        suspects = [("biggest holder", group.largest) for group in holders if group.name not in (NO_STACK, OLDER)][:1]
    details += failure_details(analysis, diagnosis.row, diagnosis.device)
    details += filter(None, [_OUTCOMES.get(outcome), *_caveats(analysis, diagnosis)])

    severity = _SEVERITIES[outcome]
    if severity == Severity.ERROR and analysis.trace.meta.source == "rmm-log":
        severity = Severity.WARNING
    ops = [analysis.operation("request", diagnosis.row)]
    if (mark := int(accounts.marks.around(np.array([diagnosis.row]))[0])) != NONE:
        asked_in = f", during {accounts.marks.name(mark)[:100]}"
        ops[0] = replace(ops[0], description=ops[0].description + asked_in)
    ops += [analysis.operation(role, blocks.alloc[block]) for role, block in suspects]
    asked = (
        f"a request for {format_bytes(diagnosis.request)}"
        if diagnosis.request
        else call_name(analysis.trace, diagnosis.row)
    )
    asked += f" from {pool_name(diagnosis.pool(diagnosis.requesting_pool))}" if diagnosis.requesting_pool else ""
    return Finding(
        "out-of-memory",
        severity,
        f"{asked} failed: {_reason(diagnosis)}",
        remedy(diagnosis),
        tuple(ops),
        count,
        diagnosis.cause.value,
        tuple(details),
        tuple(block for _, block in suspects),
    )


def _holding(size: int, count: int, site: str) -> str:
    return f"{format_bytes(size)} in {count:,} block{'s' * (count != 1)}" + (
        f" from {site}" if site != NO_STACK else ""
    )


def _during(accounts: Accounts, group: Group) -> str:
    """The marked range, such as a Dask task, in which most of these bytes were allocated."""
    most = accounts.by_mark(group.blocks)[0]
    if most.name == NO_MARK or most.bytes * 2 <= group.bytes:
        return ""
    return f", {'' if most.bytes == group.bytes else 'mostly '}during {most.name[:100]}"


def _reason(diagnosis: OomDiagnosis) -> str:
    waste, live = format_bytes(diagnosis.waste.get(diagnosis.cause, 0)), format_bytes(diagnosis.counted_live)
    match diagnosis.cause:
        case Cause.FRAGMENTATION if not diagnosis.unseen_cache:
            return f"it holds {waste} unused, but in pieces that it can neither use for this nor give back"
        case Cause.FRAGMENTATION:
            return f"it has held {waste} more than now, so the free space is probably in pieces"
        case Cause.IDLE_POOL if diagnosis.unwatched_pools * 2 > diagnosis.waste[Cause.IDLE_POOL]:
            return (
                f"JAX or TensorFlow has set aside {format_bytes(diagnosis.unwatched_pools)}, whether it uses it or not"
            )
        case Cause.IDLE_POOL if (idle := diagnosis.idle.get(diagnosis.idlest, 0)) * 2 > diagnosis.waste[
            Cause.IDLE_POOL
        ]:
            return f"{format_bytes(idle)} lies unused in {pool_name(diagnosis.pool(diagnosis.idlest))}"
        case Cause.IDLE_POOL:
            return f"{waste} lies unused in pools that cannot serve it"
        case Cause.PENDING_FREES:
            return f"{waste} has been freed, but still waits for a stream"
        case Cause.OTHER_PROCESS:
            return f"{format_bytes(diagnosis.unexplained)} of the card is taken by something outside this trace"
    if diagnosis.exceeds_card:
        return "that is more than the whole card"
    limit = (
        f"the limit of {pool_name(diagnosis.pool(diagnosis.limiting_pool))}"
        if diagnosis.limiting_pool
        else "the memory available"
    )
    limit += f" ({format_bytes(diagnosis.limit)})" if diagnosis.limit else ""
    if diagnosis.weights.would_fit:
        lost = format_bytes(sum(diagnosis.waste.values()))
        return f"with the {live} already live, that comes so near {limit} that {lost} of waste leaves no room"
    if diagnosis.is_outsized:
        return f"only {live} is live, and the request itself is too large for {limit}"
    is_known = diagnosis.limit if diagnosis.limiting_pool else diagnosis.free
    return f"with the {live} already live, that {'exceeds' if is_known else 'probably exceeds'} {limit}"


def _state(diagnosis: OomDiagnosis) -> str:
    figures = [f"{format_bytes(diagnosis.live)} live"]
    known = {
        "reserved": diagnosis.reserved if diagnosis.reserved > diagnosis.live else 0,
        "freed but not yet reusable": diagnosis.waste[Cause.PENDING_FREES],
        "in contexts, modules and other processes": diagnosis.unexplained - diagnosis.driver_cache,
        "free": diagnosis.free,
        "in all": diagnosis.total,
    }
    figures += [f"{format_bytes(size)} {what}" for what, size in known.items() if size > 0]
    return f"{'pinned host memory' if diagnosis.device == HOST else f'device {diagnosis.device}'}: {', '.join(figures)}"


def _pool_states(diagnosis: OomDiagnosis) -> Iterator[str]:
    for pool, unused in sorted(diagnosis.unused.items(), key=lambda item: -item[1])[: 2 * LISTED]:
        reserved = format_bytes(diagnosis.slab_bytes(pool))
        name, lender = pool_name(diagnosis.pool(pool)), diagnosis.lender(pool)
        name += " (the upper one)" if lender and diagnosis.pool(lender) == diagnosis.pool(pool) else ""
        text = f"{name}: {reserved} reserved, {format_bytes(unused)} of it unused"
        if unused:
            text += f", largest free gap {format_bytes(diagnosis.occupancy(pool).largest_gap)}"
        if pool == diagnosis.requesting_pool and diagnosis.kept_for_graphs:
            text += f", {format_bytes(diagnosis.kept_for_graphs)} kept for CUDA graphs"
        if pool == diagnosis.limiting_pool:
            text += f"; it refused at its own limit{f' of {format_bytes(diagnosis.limit)}' if diagnosis.limit else ''}"
        yield text


def _caveats(analysis: Analysis, diagnosis: OomDiagnosis) -> Iterator[str]:
    meta = analysis.trace.meta
    if meta.source == "rmm-log":
        yield "A log shows neither the pool's slabs nor the exception, so the cause is judged from live bytes alone."
    elif diagnosis.cause == Cause.OTHER_PROCESS and not (meta.from_start and meta.ordered):
        yield "Memory that this process took unrecorded looks the same as another process's."
    elif diagnosis.cause == Cause.FRAGMENTATION and diagnosis.limiting_pool and not diagnosis.limit:
        needed = format_bytes(diagnosis.counted_live + diagnosis.request)
        if diagnosis.waste[Cause.FRAGMENTATION] < diagnosis.request:
            yield f"The limit is not in the trace. If it is under {needed}, raise it too."
