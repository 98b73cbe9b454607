"""A block is released, or given to its next tenant, while a use on another stream may still be running."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.happens_before import Hazard
from allotrace.analysis.access.kernel_signatures import Trust
from allotrace.analysis.advice import race_advice
from allotrace.analysis.advice.variables import tensor_variable
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.call_sites import users_frames
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.libraries import CUDA, library_named, library_of_pool
from allotrace.analysis.rules._witness import with_witness
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Flag

KIND = "free-race"


def find(analysis: Analysis) -> Iterator[Finding]:
    in_graph_pool, accesses = analysis.ownership.in_graph_pool, analysis.accesses
    frees, reuses = analysis.order.of(Hazard.FREE), analysis.order.of(Hazard.REUSE)
    frees = frees[~in_graph_pool[frees["block"]]]
    reuses = reuses[~in_graph_pool[reuses["block"]] & ~reuses["before_allocation"]]
    reuses = reuses[~in_graph_pool[accesses["block"][reuses["first"]]]]
    free_keys, reuse_keys = (pair_keys(pairs["first"], pairs["first_row"]) for pairs in (frees, reuses))
    keys, first = np.unique(reuse_keys, return_index=True)
    tenants = np.full(len(frees), NONE)
    is_reused = np.isin(free_keys, keys)
    tenants[is_reused] = reuses["second_row"][first[np.searchsorted(keys, free_keys[is_reused])]]
    yield from _early_frees(analysis, frees, tenants)
    yield from _early_handovers(analysis, reuses[~np.isin(reuse_keys, free_keys)])


def _early_frees(analysis: Analysis, pairs: NDArray[np.void], tenants: NDArray[np.int64]) -> Iterator[Finding]:
    blocks, events, uses = analysis.blocks, analysis.events, analysis.accesses[pairs["first"]]
    is_reused = tenants != NONE
    by = (is_reused, pairs["exposed"], pairs["order_unknown"], uses["trust"])
    for index, count in analysis.repeats(
        pairs["first_row"], blocks.free[pairs["block"]], by=by, key="early frees", pairs=pairs
    ):
        pair = pairs[index]
        block, use, free = BlockId(pair["block"]), Row(pair["first_row"]), Row(blocks.free[pair["block"]])
        library = library_of_pool(analysis.trace.meta.pools[blocks.pool[block]])
        details = []
        severity = Severity.ERROR if uses["trust"][index] == Trust.SURE else Severity.WARNING
        if not is_reused[index] and (library is not CUDA or events.has(Flag.VIRTUAL, free)):
            severity = Severity.WARNING
            details = ["Nothing touched those bytes in time in this run; another order of allocations would."]
        # A cache reuses a block only when its own stream next allocates, so waiting before then is enough.
        if not is_reused[index] and library.is_cache and not pair["exposed"]:
            if not any(users_frames(analysis.trace.stack(row)) for row in (use, free)):
                continue  # a library's own business
            severity, details = Severity.NOTE, ["Its stream allocated nothing before the use was over, so it was safe."]
        user = analysis.streams.name(events.stream[use])
        finding = analysis.finding(
            KIND,
            Severity.NOTE if pair["order_unknown"] else severity,
            f"{analysis.describe_block(block)} is freed while {user} may still be using it",
            _fix(analysis, block, use, free),
            [("use", use), ("free", free), ("next tenant", tenants[index]), ("captured", uses["row"][index])],
            block,
            count=count,
            details=tuple(details),
            missing_wait=(use, free),
        )
        yield with_witness(analysis, finding, pair["first"])


def _fix(analysis: Analysis, block: BlockId, use: Row, free: Row) -> str:
    events, library = analysis.events, library_named(analysis.library_of(block))
    dialect = race_advice.dialect(analysis, use, free)
    user = analysis.streams.name(events.stream[use])
    stream = events.stream[free] if events.stream[free] != NONE or library is CUDA else analysis.blocks.stream[block]
    if stream == NONE and not library.follows_other_streams:
        return f"this free does not wait for the device: call {dialect.sync_code} on {user} first"
    owner = free if events.stream[free] != NONE else Row(analysis.blocks.alloc[block])
    side = race_advice.stream_code(analysis, dialect, use, "")
    code = race_advice.wait_between(analysis, dialect, (owner, "owner"), (use, "side"))
    wait = f"before the free, make {analysis.streams.name(stream)} wait for {user}: {code}"
    tensor, where = tensor_variable(analysis, block) or "tensor", "" if side else f", where `side` is {user}"
    return library.early_free_fix.format(wait=wait, code=code, tensor=tensor, side=side or "side", where=where)


def _early_handovers(analysis: Analysis, pairs: NDArray[np.void]) -> Iterator[Finding]:
    """The free was in order, or its pool promises nothing: what matters is when the block was given out again."""
    blocks, events, uses = analysis.blocks, analysis.events, analysis.accesses[pairs["first"]]
    for index, count in analysis.repeats(
        pairs["first_row"],
        blocks.free[uses["block"]],
        by=(pairs["order_unknown"], uses["trust"]),
        key="early handovers",
        pairs=pairs,
    ):
        pair, block, use = pairs[index], BlockId(uses["block"][index]), Row(pairs["first_row"][index])
        tenant, user = Row(blocks.alloc[pair["block"]]), analysis.streams[int(events.stream[use])]
        severity = Severity.ERROR if uses["trust"][index] == Trust.SURE else Severity.WARNING
        if pair["second"] == NONE:
            code = race_advice.dialect(analysis, use, tenant).sync_code
            fix = f"keep the buffer until {user} is done with it: {code}"
        elif user.destroyed != NONE and user.destroyed < tenant:
            # CUDA may give out a stream's handle again only once its work is done; it does not say.
            severity, fix = (
                Severity.NOTE,
                f"the pool took a new stream for the destroyed {user}: synchronize a stream before destroying it",
            )
        else:
            fix = f"the pool made no wait, which is its bug; until it is mended, synchronize {user} before the free"
        finding = analysis.finding(
            KIND,
            Severity.NOTE if pair["order_unknown"] else severity,
            f"{analysis.describe_block(block)} is given out again while {user} may still be using it",
            fix,
            [("use", use), ("free", blocks.free[block]), ("reallocation", tenant), ("next tenant", pair["second_row"])],
            block,
            count=count,
            missing_wait=(use, int(pair["second_row"])),
        )
        yield with_witness(analysis, finding, pair["first"])
