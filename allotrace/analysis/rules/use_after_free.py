"""Work is issued on a block that has been freed."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.kernel_signatures import Trust
from allotrace.analysis.access.new_owners import is_copy_of_new_owner, is_pointer_of_new_owner
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.keys import pair_keys
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Op

KIND = "use-after-free"
FIX = "keep the block, or the object that owns it, alive until its last use has been issued"


def find(analysis: Analysis) -> Iterator[Finding]:
    yield from _copies(analysis)
    yield from _launches(analysis)
    yield from _tables(analysis)
    yield from _graphs(analysis)
    yield from _unmapped(analysis)


def is_checked(analysis: Analysis, blocks: Rows) -> Mask:
    """Leaves out memory that a graph owns, and blocks whose free we only inferred."""
    table = analysis.blocks
    in_graph = analysis.ownership.in_graph_pool[blocks]
    in_graph |= (table.pool[blocks] == 0) & (analysis.order.capture[table.alloc[blocks]] != NONE)
    by_reset = analysis.events.op[table.free[blocks]] == Op.DEVICE_RESET
    return np.asarray((table.freed_by_call[blocks] | by_reset) & ~in_graph & ~analysis.ownership.is_opaque[blocks])


def _report(
    analysis: Analysis, key: str, rows: Rows, blocks: Rows, grades: NDArray[np.integer], via: Rows | None = None
) -> Iterator[Finding]:
    """`grades` are Trust values."""
    free = analysis.blocks.free[blocks]
    for index, count in analysis.repeats(rows, free, by=(grades,), key=(KIND, key)):
        severity = (Severity.NOTE, Severity.WARNING, Severity.ERROR)[grades[index]]
        what = analysis.describe_block(blocks[index])
        ops = [("use", rows[index]), ("free", free[index]), ("table", NONE if via is None else via[index])]
        message = (
            f"{what} is used after it was freed"
            if via is None
            else f"a kernel is given a table that points to {what}, which was freed"
        )
        if via is not None and severity == Severity.NOTE:
            message += ", unless an earlier kernel changed the table"
        yield analysis.finding(KIND, severity, message, FIX, ops, blocks[index], count=count)


def _copies(analysis: Analysis) -> Iterator[Finding]:
    ranges = analysis.ranges
    dead = np.flatnonzero(
        ~ranges.is_live & (ranges.row < analysis.first_fault) & (analysis.events.op[ranges.row] != Op.PREFETCH)
    )
    block, succeeded = ranges.block[dead], analysis.events.result[ranges.row[dead]] == 0
    is_lost = is_copy_of_new_owner(analysis.blocks, block, ranges.memory[dead], succeeded)
    dead = dead[is_checked(analysis, block) & ~is_lost]
    yield from _report(analysis, "copies", ranges.row[dead], ranges.block[dead], np.full(len(dead), Trust.SURE))


def _launches(analysis: Analysis) -> Iterator[Finding]:
    arguments, blocks = analysis.arguments, analysis.blocks
    dead = np.flatnonzero(~arguments.is_live & arguments.is_use)
    block, pointers = arguments.block[dead], analysis.trace.pointers[arguments.index[dead] if len(dead) else dead]
    is_start = arguments.offset[dead] == 0
    is_suspect = is_checked(analysis, block) & ~is_pointer_of_new_owner(blocks, block, pointers)
    is_suspect &= (arguments.trust[dead] == Trust.SURE) | is_start
    grades = np.where(is_start | arguments.is_operand[dead], arguments.trust[dead], Trust.LIKELY)
    # A struct's padding can hold a pointer from long ago.
    grades[(pointers["offset"] > 0) & ~arguments.is_operand[dead]] = Trust.DOUBTFUL
    is_suspect &= (grades > Trust.DOUBTFUL) | is_start
    yield from _report(analysis, "launches", arguments.row[dead][is_suspect], block[is_suspect], grades[is_suspect])


def _tables(analysis: Analysis) -> Iterator[Finding]:
    uploads = analysis.uploads
    dead = np.flatnonzero(~uploads.is_live)
    dead = dead[is_checked(analysis, uploads.block[dead])]
    grades = np.where(uploads.may_be_repointed[dead], Trust.DOUBTFUL, Trust.LIKELY)
    yield from _report(analysis, "tables", uploads.row[dead], uploads.block[dead], grades, uploads.upload[dead])


def _unmapped(analysis: Analysis) -> Iterator[Finding]:
    """A block is alive, but the program has unmapped its slab and not yet mapped it again."""
    blocks, ranges, arguments = analysis.blocks, analysis.ranges, analysis.arguments
    if not blocks.is_suspended.any():
        return
    words, sides = (
        arguments.is_use & arguments.is_live,
        ranges.is_live & (analysis.events.op[ranges.row] != Op.PREFETCH),
    )
    rows = np.concatenate([arguments.row[words], ranges.row[sides]])
    block = np.concatenate([arguments.block[words], ranges.block[sides]])
    is_sure = np.concatenate([arguments.trust[words] == Trust.SURE, np.ones(sides.sum(), bool)])
    unmap = blocks.unmapped_by(block, rows)
    late = np.flatnonzero((unmap != NONE) & (rows < analysis.first_fault) & (analysis.order.capture[rows] == NONE))
    for index, count in analysis.repeats(rows[late], unmap[late], by=(is_sure[late],), key=(KIND, "unmapped")):
        use = late[index]
        yield analysis.finding(
            KIND,
            Severity.ERROR if is_sure[use] else Severity.WARNING,
            f"{analysis.describe_block(block[use])} is used while its memory is unmapped",
            "map the pool's memory again before this use",
            [("use", rows[use]), ("unmap", unmap[use])],
            block[use],
            count=count,
        )


def _graphs(analysis: Analysis) -> Iterator[Finding]:
    """A graph keeps the addresses that it captured, so its blocks must be alive at every launch."""
    blocks, capture = analysis.blocks, analysis.order.capture
    launches = analysis.events.where(Op.GRAPH_LAUNCH)
    launches = launches[capture[launches] != NONE]
    if not len(launches):
        return
    uses = analysis.accesses[capture[analysis.accesses["row"]] != NONE]
    uses = uses[(blocks.free[uses["block"]] != NONE) & is_checked(analysis, uses["block"])]
    uses = uses[np.unique(pair_keys(capture[uses["row"]], uses["block"]), return_index=True)[1]]
    for use in uses:
        block, graph = int(use["block"]), capture[use["row"]]
        ours = launches[capture[launches] == graph]
        if len(late := ours[ours > blocks.free[block]]):
            yield from _graph_finding(analysis, use, late, graph)


def _graph_finding(analysis: Analysis, use: np.void, late: Rows, graph: int) -> Iterator[Finding]:
    blocks, capture, block = analysis.blocks, analysis.order.capture, BlockId(use["block"])
    start, end = blocks.address[block], blocks.address[block] + np.uint64(blocks.size[block])
    tenants = np.flatnonzero((blocks.address < end) & (blocks.address + blocks.size.view(np.uint64) > start))
    tenants = tenants[(tenants > block) & ~blocks.is_slab[tenants] & (capture[blocks.alloc[tenants]] != graph)]
    launch, tenant = Row(late[0]), Row(NONE)
    for candidate in tenants.tolist():
        during = late[(late > blocks.alloc[candidate]) & blocks.is_live(candidate, late)]
        if len(during):
            launch, tenant = Row(during[0]), Row(blocks.alloc[candidate])
            break
    analysis.past.keep(late[[0, -1]])
    key = KIND, *(analysis.trace.number(row) for row in (use["row"], blocks.alloc[block]))
    slab = blocks.parent[block]
    is_unmapped = blocks.pool[block] == 0 or (slab != NONE and not blocks.is_live(slab, int(late[-1])))
    if tenant != NONE or is_unmapped:
        severity = Severity.ERROR if use["trust"] == Trust.SURE else Severity.WARNING
    else:
        # A temporary of the capture lies idle in its pool, and is safe for as long as it stays there.
        severity = Severity.NOTE if capture[blocks.alloc[block]] == graph else Severity.WARNING
    yield analysis.finding(
        KIND,
        severity,
        f"a graph is launched after {analysis.describe_block(block)} that it captured was freed",
        "keep every block that the graph uses alive for as long as the graph, or capture into a pool of its own",
        [("launch", launch), ("free", blocks.free[block]), ("captured", use["row"]), ("next tenant", tenant)],
        block,
        count=analysis.past.tally(key, np.count_nonzero(late >= analysis.past.first_new)),
    )
