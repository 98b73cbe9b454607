"""`leak`: a call site whose live bytes keep growing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory.leaks import LeakCandidate, LeakFinder
from allotrace.analysis.model.libraries import library_of_pool
from allotrace.trace.events import Mask
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE
from allotrace.units import KIB, format_bytes

LISTED: Final = 3
WORTH_A_NOTE: Final = 64 * KIB


def find(analysis: Analysis) -> Iterator[Finding]:
    growth = LeakFinder(analysis)
    candidates = [_unless_results(analysis, candidate) for candidate in growth.candidates()]
    candidates = [candidate for candidate in candidates if not candidate.doubt or candidate.bytes >= WORTH_A_NOTE]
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
    details = [f"{format_bytes(candidate.bytes // count)} more each time, since event {blocks.alloc[first]}"]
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
        f"{size} in {len(blocks):,} block{'s' * (len(blocks) > 1)} was still live at exit",
        "None is needed, unless later work needs the room.",
        (analysis.operation("biggest holder", analysis.blocks.alloc[largest]),),
        details=tuple(f"{format_bytes(group.bytes)} from {group.name}" for group in groups[:LISTED] if groups[1:]),
        blocks=(largest,),
    )
