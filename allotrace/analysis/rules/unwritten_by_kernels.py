"""A watched kernel reads bytes that nothing wrote, or a copy reads bytes that watched kernels left out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.interval_set import NO_SPANS, Spans, difference, union
from allotrace.analysis.access.library_buffers import is_librarys_own
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.call_sites import users_frames
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.rules import uninitialized_read
from allotrace.analysis.rules._witness import kernel_of, launch_ops, with_kernel_lines, witness
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Flag, Footprint, Memory, Watch
from allotrace.units import format_bytes

AT_END = True  # only a trace that is held whole has footprints
MAX_STEPS: Final = 1024  # accesses of one block that are followed
VECTOR: Final = 16  # a load of this many bytes may take in padding
_MOVES: Final = re.compile(r"copy|Copy|concatenate")

_STEP: Final = np.dtype(
    [("block", "i4"), ("row", "i4"), ("kernel_row", "i4"), ("writes", "?"), ("side", "i4"), ("footprint", "i4")]
)


def find(analysis: Analysis) -> Iterator[Finding]:
    if not analysis.has_footprints:
        return
    steps = _steps(analysis)
    reads = [
        read
        for group in np.split(steps, np.flatnonzero(np.diff(steps["block"])) + 1)
        if (read := _first(analysis, group))
    ]
    reads.sort(key=lambda read: int(read[0][-1]["row"]))
    rows = np.array([before[-1]["kernel_row"] for before, _ in reads], np.int32)
    allocs = analysis.blocks.alloc[np.array([before[-1]["block"] for before, _ in reads], np.int32)]
    widest = np.array([(gaps[:, 1] - gaps[:, 0]).max() >= VECTOR for _, gaps in reads], bool)
    for index, count in analysis.repeats(rows, allocs, by=(widest,)):
        before, gaps = reads[index]
        if before[-1]["side"] != NONE:
            yield replace(
                uninitialized_read.describe(analysis, int(before[-1]["side"]), gaps, is_sure=True), count=count
            )
        elif _is_programs_business(analysis, before):
            yield _describe(analysis, before, gaps, count)


def _steps(analysis: Analysis) -> NDArray[np.void]:
    """Each block's accesses in turn, for as long as every write to it was seen and none has filled it."""
    seen, ranges, blocks, events = analysis.footprints, analysis.ranges, analysis.blocks, analysis.events
    sides = np.flatnonzero(ranges.is_access & ranges.is_live & ~events.has(Flag.DISCARD, ranges.row))
    # A captured copy reads later. Before a kernel is given the block, its copies are another rule's.
    is_left_out = (analysis.order.capture[ranges.row[sides]] != NONE) | (
        ranges.row[sides] < analysis.first_writes.first_escape[ranges.block[sides]]
    )
    sides = sides[~(ranges.is_source[sides] & is_left_out)]
    # A read that spills into a block is out of bounds, and filling that block would not mend it.
    uses, spills = pair_keys(seen.kernel_row, seen.block), analysis.spills.stray
    is_spill = np.isin(uses, uses[spills[seen.has(Footprint.READ)[spills]]]) & ~seen.has(Footprint.WRITE)
    touched = np.flatnonzero(seen.is_range & ~is_spill)
    steps = np.zeros(len(sides) + len(touched), _STEP)
    steps["block"] = block = np.concatenate([ranges.block[sides], seen.block[touched]])
    steps["row"] = np.concatenate([ranges.row[sides], seen.row[touched]])
    steps["kernel_row"] = np.concatenate([ranges.row[sides], seen.kernel_row[touched]])
    steps["writes"] = np.concatenate([~ranges.is_source[sides], seen.has(Footprint.WRITE)[touched]])
    steps["side"] = np.concatenate([sides, np.full(len(touched), NONE)])
    steps["footprint"] = np.concatenate([np.full(len(sides), NONE), touched])
    spans = np.concatenate([ranges.end[sides] - ranges.offset[sides], seen.end[touched] - seen.offset[touched]])
    is_flat = np.concatenate([ranges.stride[sides] == NONE, seen.table["pitch"][touched] == 0])
    fills = steps["writes"] & is_flat & (spans >= blocks.size[block])

    order = np.lexsort((steps["writes"], steps["kernel_row"], steps["row"], block))
    steps, fills, block = steps[order], fills[order], block[order]
    first, filled = np.searchsorted(block, block), np.cumsum(fills)
    is_open = (filled == (filled - fills)[first]) & (np.arange(len(steps)) - first < MAX_STEPS)
    hidden = analysis.hidden_writes
    is_open &= (steps["row"] < hidden.first_escape[block]) & (steps["row"] < hidden.first_unseen[block])
    steps = steps[is_open & (blocks.memory[block] == Memory.DEVICE) & ~analysis.ownership.is_opaque[block]]
    return np.asarray(steps[np.isin(steps["block"], steps["block"][~steps["writes"]])])


def _first(analysis: Analysis, steps: NDArray[np.void]) -> tuple[NDArray[np.void], Spans] | None:
    """A block's steps as far as the first launch or copy that read unwritten bytes, and those bytes."""
    seen, ranges, written, gaps, last = analysis.footprints, analysis.ranges, NO_SPANS, NO_SPANS, 0
    for place, (block, row, kernel_row, writes, side, index) in enumerate(steps.tolist()):
        if len(gaps) and (writes or (row, kernel_row) != steps[["row", "kernel_row"]][last].item()):
            break
        spans = seen.spans(index) if side == NONE else ranges.spans(side)
        if spans is None:
            break
        if writes:
            written = union(written, spans)
        elif len(missing := difference(spans := np.minimum(spans, analysis.blocks.size[block]), written)):
            if side == NONE and not seen.table["flags"][index] & Footprint.EXACT:
                missing = _surely_read(spans, missing, bool(seen.table["flags"][index] & Footprint.ROUGH))
            if len(missing):
                gaps, last = union(gaps, missing), place
    return (steps[: last + 1], gaps) if len(gaps) else None


def _surely_read(spans: Spans, missing: Spans, is_rough: bool) -> Spans:
    """The kernel read only some of `spans`: their first and last byte, unless they are rough."""
    if np.array_equal(spans, missing):
        return missing
    return NO_SPANS if is_rough else missing[(missing[:, 0] == spans[0, 0]) | (missing[:, 1] == spans[-1, 1])]


def _is_programs_business(analysis: Analysis, steps: NDArray[np.void]) -> bool:
    """A library knows which bytes of its own buffers matter."""
    trace, seen = analysis.trace, analysis.footprints
    allocation = trace.stack(analysis.blocks.alloc[steps[0]["block"]])
    if seen.watch_has(Watch.OWN)[steps["footprint"][steps["footprint"] != NONE]].any():
        # Triton gets a launch's scratch memory by calling back into the program.
        asked, launched = users_frames(allocation), users_frames(trace.stack(Row(steps[0]["kernel_row"])))
        return not (is_librarys_own(allocation, ()) or (launched and asked[1:] == launched))
    return not any(is_librarys_own(allocation, trace.stack(Row(row))) for row in steps["kernel_row"][[0, -1]])


def _describe(analysis: Analysis, steps: NDArray[np.void], gaps: Spans, count: int) -> Finding:
    seen, index, block = analysis.footprints, int(steps[-1]["footprint"]), BlockId(steps[-1]["block"])
    kernel, record, lengths = kernel_of(analysis, index), seen.table[index], gaps[:, 1] - gaps[:, 0]
    amount = format_bytes(int(lengths.sum())) if record["flags"] & Footprint.EXACT else "bytes"
    message = f"kernel {kernel} reads {amount} of {analysis.describe_block(block)} that nothing has written"
    writers = steps["kernel_row"][steps["writes"]]
    is_own = seen.watch_has(Watch.OWN)[index]
    # Moving unset bytes about is what growing or cloning a buffer does, and does no harm yet.
    is_harmless = not is_own and bool(_MOVES.search(analysis.trace.label(seen.kernel_row[index])))
    is_harmless |= lengths.max() < VECTOR and len(writers) > 0 and (not is_own or record["size"] > lengths.max())
    offset = int(record["address"]) - int(analysis.blocks.address[block])
    details = [uninitialized_read.listed(gaps)]
    if ((gaps[:, 0] < offset + int(record["size"])) & (offset < gaps[:, 1])).any():
        details.append(witness(analysis, index, block))
    finding = analysis.finding(
        uninitialized_read.KIND,
        Severity.NOTE if is_harmless or seen.is_vendor[index] else Severity.WARNING,
        message,
        "make the block with zeros, or have the code that fills it write every byte that is read",
        [*launch_ops(analysis, index, "read"), ("last write", writers[-1] if len(writers) else NONE)],
        block,
        count=count,
        details=tuple(details),
    )
    return with_kernel_lines(analysis, finding, index)
