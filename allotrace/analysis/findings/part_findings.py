"""The findings of a part of a trace. The whole trace is the judge, so where the cut falls can raise no alarm."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.blocks import Blocks
from allotrace.arrays import append
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace


def confirmed(part: Trace, own: dict[object, Finding], whole: list[tuple[object, Finding]]) -> Iterator[Finding]:
    """The part's `own` findings that the `whole` trace has too, and the whole's whose later operation is in the part.

    The first are needed because the whole shows one occurrence of each bug, which may lie elsewhere. The second,
    because a bug may begin before the part, as with a block that was freed then. Both go by their identities.
    """
    for identity, finding in whole:
        here = own.get(identity)
        row = max((op.event for op in finding.ops[:2]), default=NONE)
        if finding.kind == "leak" and finding.severity == Severity.NOTE and part.meta.ends_early:
            continue  # it is about what was left at exit
        if part.meta.first_event <= row < len(part):
            yield _within(part, replace(finding, count=here.count if here else 1))
        elif here:
            yield here if finding.severity.is_at_least(here.severity) else replace(here, severity=finding.severity)


def in_part(part: Trace, whole: Trace, whole_blocks: Blocks, finding: Finding) -> Finding:
    """With the part's rows and blocks. A row after the part becomes its length, and a block that it lacks NONE."""

    def row(of_whole: int) -> Row:
        return Row(part.rows_from(whole.numbers_of(np.array([of_whole])))[0])

    made = whole.numbers_of(whole_blocks.alloc[np.array(finding.blocks, np.intp)])
    wait, ids = finding.missing_wait, append(part.events.block, NONE)[part.rows_from(made)]
    return replace(
        finding,
        ops=tuple(replace(op, event=row(op.event)) for op in finding.ops),
        blocks=tuple(map(BlockId, ids.tolist())),
        missing_wait=wait and (row(wait[0]), row(wait[1])),
    )


def _within(part: Trace, finding: Finding) -> Finding:
    """With nothing that lies after the part's end."""
    blocks = tuple(block for block in finding.blocks if block != NONE)
    wait = finding.missing_wait if max(finding.missing_wait or [0]) < len(part) else None
    ops = tuple(op for op in finding.ops if op.event < len(part))
    return replace(finding, ops=ops, blocks=blocks, missing_wait=wait)


def unconfirmed(meta: Meta, own: list[Finding]) -> Iterator[Finding]:
    """For a part that was saved or replayed, whose whole is not at hand: what later events could clear is a note."""
    doubted = ("leak",) if meta.source == "replay" else ("leak", "out-of-memory")
    for finding in own:
        if finding.kind in doubted and finding.severity != Severity.NOTE:
            details = (*finding.details, "This is a part of a trace. Check the whole to be sure.")
            finding = replace(finding, severity=Severity.NOTE, details=details)
        yield finding
