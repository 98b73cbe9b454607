"""`leak`: a call site whose live bytes keep growing, garbage in cycles, and workspace that piles up."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np

from allotrace.analysis.advice.role_advice import holder_details
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory import piles
from allotrace.analysis.memory.leaks import LEFT_AT_EXIT, LeakCandidate, LeakFinder
from allotrace.analysis.model.libraries import library_of_pool
from allotrace.terminal import plural
from allotrace.trace.events import Mask
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.units import KIB, MIB, format_bytes

AT_END: Final = True
LISTED: Final = 3
WORTH_A_NOTE: Final = 64 * KIB
MUCH_GARBAGE: Final = 32 * MIB


def find(analysis: Analysis) -> Iterator[Finding]:
    growth = LeakFinder(analysis)
    candidates = [_unless_results(analysis, candidate) for candidate in growth.candidates()]
    candidates = [candidate for candidate in candidates if not candidate.doubt or candidate.bytes >= WORTH_A_NOTE]
    # Where the cause of a pile is known, that is its one finding.
    is_explained = np.zeros(len(analysis.blocks), bool)
    for garbage in [pile for pile in piles.garbage(analysis) if pile.waiting >= MIB][:LISTED]:
        yield (finding := _garbage(analysis, garbage))
        is_explained[garbage.blocks] = finding.severity == Severity.WARNING
    for workspace in piles.workspace(analysis):
        is_growing = any(not each.doubt and each.blocks[-1] in workspace.blocks for each in candidates)
        was_missed = any(analysis.events.size[each.row] <= workspace.bytes for each in analysis.failures.unrecovered)
        yield _workspace(analysis, workspace, is_growing or was_missed)
        is_explained[workspace.blocks] = True
    candidates = [candidate for candidate in candidates if not is_explained[candidate.blocks].all()]
    for alike in (
        [candidate for candidate in candidates if not candidate.doubt],
        [candidate for candidate in candidates if candidate.doubt],
    ):
        # One kept tensor can hold a whole graph, and so make every line of a model grow.
        yield from (_growing(analysis, growth, candidate) for candidate in alike[: LISTED - 1])
        if rest := alike[LISTED - 1 :]:
            yield _with_others(analysis, _growing(analysis, growth, rest[0]), rest[1:])

    meta, blocks = analysis.trace.meta, analysis.blocks
    # A worker that goes on running holds its tasks' results, as it should.
    if meta.complete and meta.source == "recording" and (meta.from_start or not meta.worker):
        left = analysis.accounts.is_new & (blocks.free == NONE)
        for candidate in candidates:
            left[candidate.blocks] = False
        if blocks.size[left].sum() >= WORTH_A_NOTE:
            yield _left_at_exit(analysis, left)


def _unless_results(analysis: Analysis, candidate: LeakCandidate) -> LeakCandidate:
    if candidate.doubt or not analysis.trace.meta.worker:
        return candidate
    tasks = np.unique(analysis.accounts.marks.task_around(analysis.blocks.alloc[candidate.blocks]))
    if np.count_nonzero(tasks != NONE) < 2:
        return candidate
    return replace(
        candidate, doubt="They come from different Dask tasks, and may be results that the worker is told to keep."
    )


def _growing(analysis: Analysis, growth: LeakFinder, candidate: LeakCandidate) -> Finding:
    blocks, events = analysis.blocks, analysis.events
    first, last, count = BlockId(candidate.blocks[0]), BlockId(candidate.blocks[-1]), len(candidate.blocks)
    where = "of one size" if events.stack[blocks.alloc[last]] == NONE else "from one call site"
    memory = "" if blocks.on_device[last] else " of pinned memory"
    since = analysis.trace.number(blocks.alloc[first])
    details = [f"{format_bytes(candidate.bytes // count)} more each time, since event {since}"]
    details += holder_details(analysis, candidate.blocks, Row(blocks.alloc[last]))
    if len(details) == 1 and blocks.free[last] != NONE and len(analysis.trace.table("walks")):
        details.append("To learn who holds them, call allotrace.record_holders() before they are freed.")
    if growth.ran_out:
        details.append("The run ended out of memory.")
    return Finding(
        "leak",
        Severity.NOTE if candidate.doubt else Severity.WARNING,
        f"{count:,} blocks {where} piled up to {format_bytes(candidate.bytes)}{memory}"
        + (", and were not used again" if analysis.trace.meta.ordered else ""),
        library_of_pool(analysis.trace.meta.pools[int(blocks.pool[last])]).leak_fix,
        (analysis.operation("latest allocation", blocks.alloc[last]),),
        details=tuple(filter(None, [*details, candidate.doubt])),
        blocks=(last, first),
    )


def _garbage(analysis: Analysis, garbage: piles.Garbage) -> Finding:
    last, peak = BlockId(garbage.blocks[-1]), analysis.accounts.live().peak
    row, count = Row(analysis.blocks.alloc[last]), len(garbage.blocks)
    cycles = [holding for holding in analysis.holders.of(garbage.blocks, row) if holding.cycle][:LISTED]
    is_long = garbage.waiting_blocks >= piles.LEAST_BLOCKS and garbage.waiting >= MUCH_GARBAGE
    is_serious = count >= piles.LEAST_BLOCKS and (is_long or 4 * garbage.waiting >= peak)
    fix = "Break the cycle, with a weak reference or by clearing one of its links when the object's work is done."
    if any(".grad_fn" in holding.cycle for holding in cycles):
        fix = "Break the cycle: keep a function's output with ctx.save_for_backward, not as an attribute of ctx."
    return Finding(
        "leak",
        Severity.WARNING if is_serious else Severity.NOTE,
        f"{plural(count, 'block')} from one call site could be freed only by Python's cycle collector, and up to "
        f"{format_bytes(garbage.waiting)} lay unused at once",
        fix,
        (analysis.operation("latest allocation", row),),
        details=tuple(f"held by {holding}" for holding in cycles)
        or ("No walk caught the cycle before it was collected.",),
        blocks=(last, BlockId(garbage.blocks[0])),
    )


def _workspace(analysis: Analysis, workspace: piles.Workspace, is_serious: bool) -> Finding:
    events, rows, last = analysis.events, analysis.blocks.alloc[workspace.blocks], BlockId(workspace.blocks[-1])
    streams, threads = (len(np.setdiff1d(column[rows], [NONE])) for column in (events.stream, events.thread))
    fix = "Reuse its handles and plans, and destroy each when its work is done."
    if max(streams, threads) > 1:
        owners = "streams" if streams >= threads else "threads"
        fix = f"It keeps a workspace for each stream and thread that calls it. Reuse a few {owners}."
    return Finding(
        "leak",
        Severity.WARNING if is_serious else Severity.NOTE,
        f"{workspace.library}'s workspace piled up to {format_bytes(workspace.bytes)}, in {len(rows):,} blocks",
        fix,
        (analysis.operation("latest allocation", rows[-1]),),
        details=(
            f"They were made by {plural(threads, 'thread')}"
            + (f", for {plural(streams, 'stream')}." if streams else "."),
        ),
        blocks=(last, BlockId(workspace.blocks[0])),
    )


def _with_others(analysis: Analysis, finding: Finding, others: list[LeakCandidate]) -> Finding:
    ops = [
        analysis.operation(
            f"also grew, to {format_bytes(candidate.bytes)}", analysis.blocks.alloc[candidate.blocks[-1]]
        )
        for candidate in others[:LISTED]
    ]
    rest = others[LISTED:]
    more = (
        [f"At least {len(rest)} more grew, to {format_bytes(sum(candidate.bytes for candidate in rest))}."]
        if rest
        else []
    )
    return replace(finding, ops=(*finding.ops, *ops), details=(*finding.details, *more))


def _left_at_exit(analysis: Analysis, left: Mask) -> Finding:
    blocks = np.flatnonzero(left)
    groups = analysis.accounts.by_site(blocks)
    size = format_bytes(sum(group.bytes for group in groups))
    largest = groups[0].largest
    return Finding(
        "leak",
        Severity.NOTE,
        f"{size} in {plural(len(blocks), 'block')}{_unlike_summary(analysis, left)} {LEFT_AT_EXIT}",
        "None is needed, unless later work needs the room.",
        (analysis.operation("biggest holder", analysis.blocks.alloc[largest]),),
        details=(
            *(f"{format_bytes(group.bytes)} from {group.name}" for group in groups[:LISTED] if groups[1:]),
            *holder_details(analysis, blocks, Row(len(analysis.events) - 1)),
        ),
        blocks=(largest,),
    )


def _unlike_summary(analysis: Analysis, left: Mask) -> str:
    """What sets these blocks apart from the summary's figure, which is all device memory live at the end."""
    blocks, accounts = analysis.blocks, analysis.accounts
    pinned = int(blocks.size[left & ~blocks.on_device].sum())
    share = "all" if pinned == blocks.size[left].sum() else f"{format_bytes(pinned)} of it"
    is_omitted = accounts.is_programs & blocks.on_device & (blocks.free == NONE) & (blocks.size > 0) & ~left
    omitted = {"piled up": is_omitted & accounts.is_new, "are older than the trace": is_omitted & ~accounts.is_new}
    reasons = " or ".join(reason for reason, mask in omitted.items() if mask.any())
    return (f" ({share} pinned)" if pinned else "") + (f", besides those that {reasons}," if reasons else "")
