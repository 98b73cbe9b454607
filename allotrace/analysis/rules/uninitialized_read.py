"""A copy reads device bytes that nothing wrote."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from allotrace.analysis.access.interval_set import NO_SPANS, Spans, difference, padding_of, union
from allotrace.analysis.access.library_buffers import is_librarys_own
from allotrace.analysis.access.observed_writes import subjects_of
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity, fold_repeats
from allotrace.analysis.model.opaque_blocks import VENDORS
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.units import format_bytes

KIND = "uninitialized-read"
MAX_STEPS = 4096  # copies of one block that are followed
SHOWN_GAPS = 4
SHORTEST_ROW = 64  # with less between them, gaps are the padding of structs
ELEMENT_SIZES = (2, 4, 8)


def find(analysis: Analysis) -> Iterator[Finding]:
    if not analysis.trace.meta.ordered:
        return
    poisoned = dict(_poisoned(analysis)) if analysis.trace.meta.deep else {}
    for side, gaps in poisoned.items():
        row = Row(analysis.ranges.row[side])
        by_library = any(VENDORS.search(frame.module) for frame in analysis.trace.stack(row))
        if not by_library:
            yield describe(analysis, side, gaps, is_sure=True)
    ranges, past, trace = analysis.ranges, analysis.past, analysis.trace
    followed, shown, found = _followed(analysis), past.shown(KIND), []
    for side, gaps in _unwritten(analysis, followed):
        is_new = ranges.row[side] >= past.first_new
        if side not in poisoned and (is_new or trace.number(ranges.row[side]) in shown):
            may_be_written = analysis.first_writes.has_unseen_writes(ranges.block[[side]], ranges.row[[side]])[0]
            found.append(replace(describe(analysis, side, gaps, is_sure=not may_be_written), count=int(is_new)))

    def identity(finding: Finding) -> Hashable:
        return analysis.identity(finding), finding.severity

    for finding in fold_repeats(found, identity):
        past.show(KIND, trace.number(row := finding.ops[0].event))
        earlier = followed[(ranges.block[followed] == finding.blocks[0]) & (ranges.row[followed] <= row)]
        past.keep(ranges.row[earlier], analysis.first_writes.first_unseen[finding.blocks[0]])
        yield replace(finding, count=past.tally(identity(finding), finding.count))


def _poisoned(analysis: Analysis) -> Iterator[tuple[int, Spans]]:
    """What a deep recording found still holding its poison when a copy read it."""
    events, ranges, blocks = analysis.events, analysis.ranges, analysis.blocks
    notes, copies = subjects_of(events, Op.UNWRITTEN, Op.COPY)
    order = np.argsort(copies, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(copies[order])) + 1) if len(order) else ():
        # A copy's source comes first among its sides.
        side = int(np.searchsorted(ranges.row, copies[group[0]]))
        if side == len(ranges.row) or ranges.row[side] != copies[group[0]] or not ranges.is_source[side]:
            continue
        if ranges.is_live[side] and not analysis.ownership.is_opaque[block := ranges.block[side]]:
            starts = (events.address[notes[group]] - blocks.address[block]).view(np.int64)
            yield side, union(np.column_stack([starts, starts + events.size[notes[group]].view(np.int64)]))


def _followed(analysis: Analysis) -> Rows:
    """The sides of copies, by block. A kernel may write any byte, so a block is followed until its address gets out."""
    ranges, blocks = analysis.ranges, analysis.blocks
    is_followed = ranges.is_access & ranges.is_live & (ranges.row < analysis.first_writes.first_escape[ranges.block])
    is_followed &= (blocks.memory[ranges.block] == Memory.DEVICE) & ~analysis.ownership.is_opaque[ranges.block]
    sides = np.flatnonzero(is_followed & ~analysis.events.has(Flag.DISCARD, ranges.row))
    # Most blocks are filled whole before anything reads them.
    fills = sides[~ranges.is_source[sides] & (ranges.offset[sides] == 0) & (ranges.stride[sides] == NONE)]
    fills = fills[ranges.end[fills] >= blocks.size[ranges.block[fills]]]
    filled = np.full(len(blocks), len(analysis.events), np.int32)
    np.minimum.at(filled, ranges.block[fills], ranges.row[fills])
    filled = analysis.past.earliest_row("filled", filled)
    sides = sides[ranges.row[sides] < filled[ranges.block[sides]]]
    sides = sides[np.argsort(ranges.block[sides], kind="stable")]
    block = ranges.block[sides]
    sides = sides[np.arange(len(sides)) - np.searchsorted(block, block) < MAX_STEPS]
    is_open = (blocks.free == NONE) & (np.minimum(filled, analysis.first_writes.first_escape) == len(analysis.events))
    analysis.past.keep(ranges.row[sides[is_open[ranges.block[sides]]]])
    return sides


def _unwritten(analysis: Analysis, sides: Rows) -> Iterator[tuple[int, Spans]]:
    ranges, blocks, capture = analysis.ranges, analysis.blocks, analysis.order.capture
    sides = sides[np.isin(ranges.block[sides], ranges.block[sides[ranges.is_source[sides]]])]
    for group in np.split(sides, np.flatnonzero(np.diff(ranges.block[sides])) + 1):
        written = NO_SPANS
        for side in group.tolist():
            spans, size = ranges.spans(side), int(blocks.size[ranges.block[side]])
            if spans is None:
                break
            if not ranges.is_source[side]:
                written = union(written, spans)
            # A captured copy reads later, by when anything may have filled the block.
            elif capture[ranges.row[side]] == NONE and len(gaps := difference(np.minimum(spans, size), written)):
                yield side, gaps


def describe(analysis: Analysis, side: int, gaps: Spans, is_sure: bool) -> Finding:
    ranges, events = analysis.ranges, analysis.events
    row, block, start = int(ranges.row[side]), BlockId(ranges.block[side]), int(ranges.offset[side])
    end = min(int(ranges.end[side]), int(analysis.blocks.size[block]))
    what, missing = analysis.describe_block(block), format_bytes(int((gaps[:, 1] - gaps[:, 0]).sum()))
    # Moving unset bytes about on the device is what growing or cloning a buffer does, and does no harm yet.
    is_download = events.memory[row] != Memory.DEVICE and events.source_memory[row] == Memory.DEVICE
    ops = [("read", row)]
    if is_download and (memset := _short_memset(analysis, side, gaps)) != NONE:
        size, filled = int(analysis.blocks.size[block]), int(events.size[memset])
        is_bug, ops = True, [*ops, ("memset", memset)]
        message = f"a copy reads all of {what}, of which a memset filled only the first {format_bytes(filled)}"
        fix = f"a memset counts bytes: pass {size:,}, not the count of {size // filled}-byte elements"
    elif ranges.stride[side] == NONE and (padding := padding_of(gaps, start, end)):
        is_bug = padding.width >= SHORTEST_ROW
        message = f"a flat copy reads {missing} of padding between the rows of {what}"
        fix = f"use cudaMemcpy2D, with a width of {padding.width:,} bytes and a source pitch of {padding.pitch:,}"
    elif len(gaps) == 1 and gaps[0, 0] > start and gaps[0, 1] > end - 4:
        is_bug = False
        message = f"a copy reads the last {missing} of {what}, which nothing has written"
        fix = f"if only the filled part is wanted, copy {int(gaps[0, 0]) - start:,} bytes"
    else:
        is_bug = is_download and len(gaps) == 1 and gaps[0, 0] < start + 4 and gaps[0, 1] > end - 4
        message = f"a copy reads {missing} of {what} that nothing has written"
        fix = "fill the block before the copy, or check that the copy names the block that was filled"
    stacks = analysis.trace.stack(analysis.blocks.alloc[block]), analysis.trace.stack(Row(row))
    severity = Severity.WARNING if is_bug and is_sure and not is_librarys_own(*stacks) else Severity.NOTE
    return analysis.finding(KIND, severity, message, fix, ops, block, details=(listed(gaps),))


def listed(gaps: Spans) -> str:
    shown = ", ".join(f"{first:,} to {last:,}" for first, last in gaps[:SHOWN_GAPS].tolist())
    more = f", and {len(gaps) - SHOWN_GAPS:,} more gaps" if len(gaps) > SHOWN_GAPS else ""
    return f"Unwritten bytes: {shown}{more}."


def _short_memset(analysis: Analysis, side: int, gaps: Spans) -> int:
    """The memset that took a count of elements for bytes, in a block that this copy reads whole; or NONE."""
    ranges, events = analysis.ranges, analysis.events
    block = ranges.block[side]
    size, filled = int(analysis.blocks.size[block]), int(gaps[0, 0])
    is_whole = ranges.offset[side] == 0 and ranges.end[side] >= size and ranges.stride[side] == NONE
    if not (is_whole and gaps[-1, 1] > size - 4 and len(gaps) == 1 and size in (filled * n for n in ELEMENT_SIZES)):
        return NONE
    first = int(np.searchsorted(ranges.row, analysis.blocks.alloc[block]))
    writes = np.flatnonzero((ranges.block[first:side] == block) & ~ranges.is_source[first:side]) + first
    writes = writes[(ranges.offset[writes] == 0) & (ranges.end[writes] == filled) & ranges.is_access[writes]]
    memsets = ranges.row[writes][events.op[ranges.row[writes]] == Op.MEMSET]
    return int(memsets[-1]) if len(memsets) else NONE
