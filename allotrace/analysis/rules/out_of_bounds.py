"""A copy, memset or prefetch leaves the size that was asked for."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import call_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import Flag, Memory, Op
from allotrace.units import format_bytes


def find(analysis: Analysis) -> Iterator[Finding]:
    ranges, blocks, events, ownership = analysis.ranges, analysis.blocks, analysis.events, analysis.ownership
    over = np.flatnonzero(ranges.is_live & (ranges.end > blocks.size[ranges.block]))
    left, rows = ranges.block[over], ranges.row[over]
    # Neighbouring mappings and registrations make one range, and a graph's pool holds more than its live blocks.
    is_part = events.has(Flag.VIRTUAL | Flag.EXTERNAL, blocks.alloc[left]) | (blocks.memory[left] == Memory.REGISTERED)
    is_part &= events.result[rows] == 0
    over = over[~(is_part | ownership.is_opaque[left] | ownership.in_graph_pool[left] | (events.within[rows] != 0))]
    for index, count in analysis.repeats(ranges.row[over], blocks.alloc[ranges.block[over]], key="out-of-bounds"):
        side = over[index]
        block, row = BlockId(ranges.block[side]), Row(ranges.row[side])
        call = call_name(analysis.trace, row)
        size, offset, end = int(blocks.size[block]), int(ranges.offset[side]), int(ranges.end[side])
        verb = "reaches" if events.op[row] == Op.PREFETCH else "reads" if ranges.is_source[side] else "writes"
        details = [f"It covers bytes {offset:,} to {end:,} of a block of {size:,}."]
        if blocks.pool[block] and not events.result[row]:
            details.append("CUDA let it through, because the bytes lie inside the pool's slab.")
        yield analysis.finding(
            "out-of-bounds",
            Severity.ERROR,
            f"{call} {verb} {format_bytes(end - size)} past the end of {analysis.describe_block(block)}",
            f"pass at most {max(size - offset, 0):,} bytes from this address, or allocate {end:,}",
            [("access", row)],
            block,
            count=count,
            details=tuple(details),
        )
