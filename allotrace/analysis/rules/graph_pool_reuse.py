"""A live block of a graph's pool is read after another graph has written over it.

The graphs of one pool take turns with its bytes: what one freed during its capture, it still writes at every launch.
"""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.rules import use_after_free
from allotrace.analysis.rules._witness import kernel_of, with_kernel_lines, witness
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE, Footprint, Op

AT_END = True  # only a trace that is held whole has footprints
FIX = (
    "make a buffer that must keep its contents before the first capture, or outside the pool; "
    "and use or copy a graph's output before another graph of its pool is launched"
)


def find(analysis: Analysis) -> Iterator[Finding]:
    if not analysis.has_footprints:
        return
    seen, blocks, ranges, in_pool = (
        analysis.footprints,
        analysis.blocks,
        analysis.ranges,
        analysis.ownership.in_graph_pool,
    )
    some = np.flatnonzero(seen.is_range & seen.is_solid)
    some = some[in_pool[seen.block[some]]]
    is_live, is_write = blocks.is_live(seen.block[some], seen.row[some]), seen.has(Footprint.WRITE)[some]
    clobbers, reads = some[~is_live & is_write], some[is_live & ~is_write]
    if not len(clobbers):
        return
    copies = np.flatnonzero(ranges.is_access & ranges.is_source & ranges.is_live & in_pool[ranges.block])
    copies = copies[(analysis.order.capture[ranges.row[copies]] == NONE) & (ranges.stride[copies] == NONE)]
    read_block = np.concatenate([seen.block[reads], ranges.block[copies]])
    read_row = np.concatenate([seen.row[reads], ranges.row[copies]])
    read_kernel = np.concatenate([seen.kernel_row[reads], ranges.row[copies]])
    read_start, read_end = (
        blocks.address[read_block] + np.concatenate([seen_at[reads], copied_at[copies]]).view(np.uint64)
        for seen_at, copied_at in ((seen.offset, ranges.offset), (seen.end, ranges.end))
    )
    starts, ends, capture = seen.table["start"][clobbers], seen.table["end"][clobbers], analysis.order.capture
    is_unexplained = ~seen.explains(analysis.arguments)
    for block in np.unique(read_block).tolist():
        start = blocks.address[block]
        is_over = (
            (starts < start + np.uint64(blocks.size[block]))
            & (ends > start)
            & (seen.row[clobbers] > blocks.alloc[block])
        )
        over = clobbers[is_over & (capture[seen.kernel_row[clobbers]] != capture[blocks.alloc[block]])]
        if not len(over):
            continue
        own = np.flatnonzero(read_block == block)
        last = np.searchsorted(seen.row[over], read_row[own]) - 1
        own, last = own[last >= 0], over[last[last >= 0]]
        is_lost = (seen.table["start"][last] < read_end[own]) & (read_start[own] < seen.table["end"][last])
        writes = _writes(analysis, block, is_unexplained)
        is_lost &= writes[np.searchsorted(writes, seen.row[last].astype(np.int64) << 32)] >= pair_keys(
            read_row[own], read_kernel[own]
        )
        if len(lost := np.flatnonzero(is_lost)):
            read = own[lost[0]]
            yield _describe(
                analysis, int(last[lost[0]]), BlockId(block), int(read_row[read]), int(read_kernel[read]), len(lost)
            )


def _writes(analysis: Analysis, block: int, is_unexplained: Mask) -> Rows:
    """All that may have written the block as its own, as sorted keys of row and kernel's row, and a sentinel."""
    seen, ranges, arguments, capture = analysis.footprints, analysis.ranges, analysis.arguments, analysis.order.capture
    own = np.flatnonzero((seen.block == block) & seen.has(Footprint.WRITE))
    copies = ranges.row[(ranges.block == block) & ranges.is_access & ~ranges.is_source]
    others = np.concatenate([copies, arguments.row[(arguments.block == block) & is_unexplained]])
    graphs = analysis.events.where(Op.GRAPH_LAUNCH)
    graphs = graphs[~seen.is_seen_whole[graphs] | np.isin(capture[graphs], capture[others])]
    rows = np.concatenate([others[capture[others] == NONE], graphs]).astype(np.int64)
    return np.sort(
        np.concatenate([pair_keys(seen.row[own], seen.kernel_row[own]), rows << 32, [np.iinfo(np.int64).max]])
    )


def _describe(analysis: Analysis, index: int, block: BlockId, read: int, read_kernel: int, count: int) -> Finding:
    seen, blocks = analysis.footprints, analysis.blocks
    freed = seen.block[index]
    message = (
        f"a graph's kernel {kernel_of(analysis, index)} writes a block that was freed during its capture, and so over "
        f"{analysis.describe_block(block)} that is then read"
    )
    ops = [
        ("graph launch", seen.row[index]),
        ("write", seen.kernel_row[index]),
        ("read", read),
        ("captured read", read_kernel),
    ]
    ops += [("free", blocks.free[freed])]
    details = (witness(analysis, index, block),)
    finding = analysis.finding(
        use_after_free.KIND, Severity.ERROR, message, FIX, ops, block, count=count, details=details
    )
    return with_kernel_lines(analysis, finding, index)
