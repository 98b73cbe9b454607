"""A prefetch that CUDA refuses. RMM swallows the error, and it stays in the last-error slot for a later call."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import memory_name, result_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.rules._error_propagation import blamed
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import CAPTURE_RESULTS, NONE, Memory, Op, Result


def find(analysis: Analysis) -> Iterator[Finding]:
    events, blocks = analysis.events, analysis.blocks
    rows = events.where(Op.PREFETCH)
    rows = rows[(rows < analysis.first_fault) & (events.result[rows] > 0)]
    rows = rows[~np.isin(events.result[rows], (Result.INVALID_HANDLE, *CAPTURE_RESULTS))]  # these have their own rules
    for index, count in analysis.repeats(
        rows, by=(events.size[rows] == 0, events.memory[rows], events.result[rows]), key="invalid-prefetch"
    ):
        row = Row(rows[index])
        block = BlockId(blocks.target[row])
        if (
            block != NONE
            and blocks.is_live(block, row)
            and events.memory[row] == Memory.MANAGED
            and not events.within[row]
        ):
            end = int(events.address[row]) + int(events.size[row])
            if end > int(blocks.address[block]) + int(blocks.size[block]):
                continue  # out-of-bounds says it better
        message, fix = _explain(analysis, row)
        ops = [("prefetch", row), ("takes the blame", blamed(analysis, row))]
        yield analysis.finding("invalid-prefetch", Severity.ERROR, message, fix, ops, block, count=count)


def _explain(analysis: Analysis, row: Row) -> tuple[str, str]:
    events = analysis.events
    by_adaptor, memory = bool(events.within[row]), int(events.memory[row])
    who = "RMM's prefetch adaptor prefetches" if by_adaptor else "a prefetch is given"
    unseen = "; the call fails and nobody is told" if by_adaptor else ""
    if not events.size[row]:
        return (
            f"{who} an empty block{unseen}",
            "skip the allocation when its size is 0" if by_adaptor else "skip the prefetch when the size is 0",
        )
    if not events.address[row]:
        return f"{who} a null pointer{unseen}", "check that the allocation succeeded before prefetching it"
    if memory not in (Memory.MANAGED, Memory.UNKNOWN):
        fix = (
            "put the adaptor over ManagedMemoryResource, or leave it out"
            if by_adaptor
            else "allocate it with cudaMallocManaged, or drop the prefetch"
        )
        return f"{who} {memory_name(memory)} memory, which is not managed{unseen}", fix
    device = analysis.trace.meta.device(int(events.value[row]) if events.value[row] >= 0 else int(events.device[row]))
    if not device.concurrent_managed_access:
        return (
            f"device {device.index} does not support prefetching{unseen}",
            "prefetch only where cudaDevAttrConcurrentManagedAccess is 1",
        )
    return (
        f"a prefetch fails with {result_name(int(events.result[row]))}{unseen}",
        "check its range, its target device and its stream",
    )
