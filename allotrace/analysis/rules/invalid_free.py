"""A free that is double, of an unknown pointer, of the wrong size, or by the wrong deallocator."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import call_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.libraries import CUDA, library_of_pool, pools_where
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result

ALIGNMENT: Final = 256
_DEALLOCATORS: Final = {Memory.PINNED: "cudaFreeHost", Memory.REGISTERED: "cudaHostUnregister"}

Verdict = tuple[Severity, str, str]


def find(analysis: Analysis) -> Iterator[Finding]:
    events, blocks = analysis.events, analysis.blocks
    is_programs_free = events.is_any(Op.FREE) & (events.within == 0) & (events.address != 0)
    rows = np.flatnonzero(is_programs_free[: analysis.first_fault])
    suspects = rows[~_are_valid(analysis, rows) | (events.result.take(rows) > 0)]
    target = blocks.target[suspects]
    state = np.where(target == NONE, 0, 1 + (append(blocks.free, np.int32(0))[target] == suspects))
    for index, count in analysis.repeats(
        suspects, by=(state, events.result[suspects], events.pool[suspects]), key="invalid-free"
    ):
        free, named = Row(suspects[index]), BlockId(target[index])
        if verdict := _judge(analysis, free, named):
            is_twice = named != NONE and not blocks.is_live(named, free)
            ops = [("free", free), ("first free", blocks.free[named] if is_twice else NONE)]
            yield analysis.finding("invalid-free", *verdict, ops, named, count=count)
    yield from _host_frees(analysis)


def _are_valid(analysis: Analysis, rows: Rows) -> Mask:
    """Whether each free ends a block of its own pool, and gives the right size where that matters."""
    events, blocks = analysis.events, analysis.blocks
    if not len(blocks):
        return np.zeros(len(rows), bool)
    block, pool = blocks.target.take(rows).astype(np.intp), events.pool.take(rows)
    is_valid = (block != NONE) & (blocks.free.take(block) == rows) & (pool == blocks.pool.take(block))
    if (is_sized := pools_where(analysis.trace.meta, lambda library: library.frees_by_address).take(pool)).any():
        size = events.size.take(rows)
        is_valid &= ~is_sized | (size == blocks.size.take(block).view(np.uint64)) | (size == 0) & (pool == 0)
    return np.asarray(is_valid)


def _host_frees(analysis: Analysis) -> Iterator[Finding]:
    rows = analysis.events.where(Op.HOST_FREE)
    rows = rows[analysis.blocks.target[rows] != NONE]
    for index, count in analysis.repeats(rows, key="host frees"):
        block = BlockId(analysis.blocks.target[rows[index]])
        message = f"{analysis.describe_block(block)} is given to the C library's free(), or to delete"
        fix = f"free it with {_deallocator(analysis, block)}"
        yield analysis.finding(
            "invalid-free", Severity.ERROR, message, fix, [("free", rows[index])], block, count=count
        )


def _deallocator(analysis: Analysis, block: BlockId) -> str:
    pool = analysis.trace.meta.pools[analysis.blocks.pool[block]]
    if library_of_pool(pool) is not CUDA:
        return f"the {pool} that made it"
    return _DEALLOCATORS.get(Memory(analysis.blocks.memory[block]), "cudaFree")


def _judge(analysis: Analysis, row: Row, block: BlockId) -> Verdict | None:
    events, blocks = analysis.events, analysis.blocks
    if events.result[row] not in (Result.SUCCESS, Result.INVALID_VALUE, 17, 713, -1):
        return None  # it failed for a reason of its own, such as CUDA shutting down
    if events.has(Flag.VIRTUAL, row) and not events.result[row]:
        return None
    if block == NONE or (blocks.is_slab[block] and blocks.address[block] != events.address[row]):
        return _unknown(analysis, row)
    what = analysis.describe_block(block)
    if not blocks.is_live(block, row):
        return _repeated(analysis, row, block)
    if offset := int(events.address[row] - blocks.address[block]):
        return (
            Severity.ERROR,
            f"a free is given a pointer {offset:,} bytes into {what}",
            "pass the pointer that the allocation returned",
        )
    if events.pool[row] != blocks.pool[block] or events.result[row] > 0:
        return _wrong_deallocator(analysis, row, block)
    return _wrong_size(analysis, row, block)


def _unknown(analysis: Analysis, row: Row) -> Verdict | None:
    events, meta = analysis.events, analysis.trace.meta
    pool = meta.pools[events.pool[row]]
    # The block may be older than the trace, and then all is well.
    if events.result[row] > 0 or (library_of_pool(pool).frees_by_address and meta.from_start):
        severity = Severity.ERROR if events.result[row] > 0 else Severity.WARNING
        whose = "ordinary host memory" if events.memory[row] == Memory.PAGEABLE else "a pointer that it never gave out"
        return (
            severity,
            f"{call_name(analysis.trace, row)} is given {whose}",
            "free each block through the allocator that made it",
        )
    return None


def _repeated(analysis: Analysis, row: Row, block: BlockId) -> Verdict | None:
    events, blocks, meta = analysis.events, analysis.blocks, analysis.trace.meta
    failed = events.result[row] > 0
    by_address = library_of_pool(meta.pools[events.pool[row]]).frees_by_address
    # A pool returns its slab to the resource below it, and this block lay at the slab's start.
    is_slab = events.pool[row] != blocks.pool[block] and events.size[row] > blocks.size[block]
    if is_slab and not failed and blocks.parent[block] != NONE and blocks.is_live(blocks.parent[block], row):
        return None
    # If CUDA took it, the address had a new owner: a graph's allocation, or another mapping of a shared block.
    if not (
        failed
        or (
            by_address
            and blocks.freed_by_call[block]
            and (meta.from_start or blocks.address[block] == events.address[row])
        )
    ):
        return None
    if blocks.address[block] != events.address[row] or blocks.is_slab[block]:
        return _unknown(analysis, row)
    return (
        Severity.ERROR,
        f"{analysis.describe_block(block)} is freed twice",
        "free it once: give it a single owner, and clear other copies of the pointer",
    )


def _wrong_deallocator(analysis: Analysis, row: Row, block: BlockId) -> Verdict | None:
    events, blocks, pools = analysis.events, analysis.blocks, analysis.trace.meta.pools
    given_to, made_by = pools[events.pool[row]], pools[blocks.pool[block]]
    failed = events.result[row] > 0
    if not failed and blocks.is_slab[block] and not events.pool[row]:
        return None  # a pool returns its slab
    # Resources that only pass requests on to CUDA can stand in for each other, and for CUDA.
    is_harmless = not any(library_of_pool(pool).subdivides(pool) for pool in (given_to, made_by))
    if not failed and (is_harmless or (library_of_pool(given_to).frees_by_address and blocks.is_slab[block])):
        return None
    taker = call_name(analysis.trace, row) if library_of_pool(given_to) is CUDA else f"another allocator, {given_to}"
    return (
        Severity.ERROR,
        f"{analysis.describe_block(block)} is given to {taker}",
        f"free it with {_deallocator(analysis, block)}",
    )


def _wrong_size(analysis: Analysis, row: Row, block: BlockId) -> Verdict | None:
    given, size = int(analysis.events.size[row]), int(analysis.blocks.size[block])
    if given == size:
        return None
    pool = analysis.trace.meta.pools[analysis.blocks.pool[block]]
    severity = Severity.ERROR if library_of_pool(pool).subdivides(pool) else Severity.WARNING
    if -(-given // ALIGNMENT) == -(-size // ALIGNMENT):
        severity = Severity.NOTE  # the pool rounds both to the same size
    message = f"a block of {size:,} bytes is freed with a size of {given:,}"
    hint = (
        f", not the count of {size // given}-byte elements"
        if given and size % given == 0 and size // given <= 16
        else ""
    )
    return severity, message, f"pass the size in bytes that it was allocated with, {size:,}{hint}; a pool trusts it"
