"""A kernel faulted. CUDA reports that at some later call, so we list the work that was in flight."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.access.kernel_signatures import SMALL_STRUCT, is_pytorchs
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import kernel_name, result_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Memory, Op, PointerFlag
from allotrace.trace.trace import span_of

AT_END = True
SHOWN_LAUNCHES = 6
EXAMINED_LAUNCHES = 2000


def find(analysis: Analysis) -> Iterator[Finding]:
    events, fault = analysis.events, analysis.first_fault
    if fault == len(events):
        return
    rows = events.where(Op.LAUNCH, Op.GRAPH_LAUNCH)
    rows = rows[(rows <= fault) & ((events.result[rows] <= 0) | (rows == fault)) & (analysis.order.done[rows] == NONE)]
    rows = rows[(analysis.order.capture[rows] == NONE) | (events.op[rows] == Op.GRAPH_LAUNCH)]
    if analysis.has_footprints:
        rows = rows[~analysis.footprints.is_seen_whole[rows]]  # those were seen to end
    doubts = {row: list(_doubtful_pointers(analysis, row)) for row in rows[-EXAMINED_LAUNCHES:].tolist()}
    shown = sorted(sorted(doubts, key=lambda row: (not doubts[row], -row))[:SHOWN_LAUNCHES])
    details = [doubt for row in shown for doubt in doubts[row]]
    if len(rows) > len(shown):
        details.append(f"{len(rows) - len(shown):,} more launches were in flight.")
    yield analysis.finding(
        "device-fault",
        Severity.ERROR,
        f"a kernel faulted with {result_name(int(events.result[fault]))}, and every later call fails",
        "start with the doubtful pointers; if there are none, look for an index out of range in these kernels. "
        "With CUDA_LAUNCH_BLOCKING=1 only the guilty launch is in flight",
        [("reported by", fault), *(("in flight", row) for row in shown)],
        details=tuple(details),
    )


def _doubtful_pointers(analysis: Analysis, row: Row) -> Iterator[str]:
    trace, blocks = analysis.trace, analysis.blocks
    span = span_of(trace.pointers, row, row + 1)
    for pointer, block in zip(trace.pointers[span], blocks.pointee[span].tolist(), strict=True):
        if pointer["parameter_size"] > SMALL_STRUCT or pointer["flags"] & np.uint8(PointerFlag.NOISY_SLOT):
            continue
        if block != NONE and not blocks.is_live(block, row):
            doubt = f"into {analysis.describe_block(block)} that was freed at event {trace.number(blocks.free[block])}"
        elif block != NONE and blocks.is_slab[block]:
            doubt = "into a part of a pool that no block holds"
        elif is_pytorchs(trace.label(row)) and pointer["parameter_size"] > 8:
            continue  # PyTorch checks its operands' device, so this is what the stack left in a struct's padding
        elif pointer["memory"] in (Memory.PAGEABLE, Memory.UNMAPPED):
            doubt = "to ordinary host memory" if pointer["memory"] == Memory.PAGEABLE else "to no memory at all"
        else:
            continue
        kernel = kernel_name(trace.label(row))
        yield f"Argument {int(pointer['parameter']) + 1} of {kernel} (event {trace.number(row)}) points {doubt}."
