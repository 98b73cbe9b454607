"""The spec of a recorded pool, from its slabs and the trace's settings."""

import numpy as np

from allotrace.analysis import Analysis
from allotrace.arrays import append
from allotrace.replay.allocators import ALIGNMENT, MAX_BYTES
from allotrace.replay.libraries import BINDINGS
from allotrace.replay.libraries.base import PASSING_KINDS, RecordedPool
from allotrace.replay.spec import Spec, parse_spec
from allotrace.trace.events import Rows
from allotrace.trace.ids import PoolId
from allotrace.trace.schema import NONE, Flag, Memory, Op


def recorded_spec(analysis: Analysis, pool: PoolId) -> Spec:
    """The pool on all devices and over the whole trace, taken as one."""
    blocks, accounts = analysis.blocks, analysis.accounts
    made = np.flatnonzero(accounts.is_programs & blocks.on_device & (blocks.pool == pool))
    return spec_of(analysis, pool, made, np.flatnonzero(blocks.is_slab & (accounts.owner == pool)), blocks.alloc[made])


def lacks_slabs(analysis: Analysis, pool: PoolId, made: Rows) -> bool:
    """Whether the trace fails to show the slabs in which some of these blocks lie."""
    has_slabs = analysis.trace.meta.pools[pool].kind not in PASSING_KINDS
    return has_slabs and bool((analysis.blocks.parent[made] == NONE).any())


def spec_of(analysis: Analysis, pool: PoolId, made: Rows, slabs: Rows, requests: Rows) -> Spec:
    """`made` are the pool's blocks, and `requests` the rows that asked it for one, whether they got it or not."""
    events, blocks, meta = analysis.events, analysis.blocks, analysis.trace.meta
    if pool == len(meta.pools) - 1 and "replay.mr" in meta.settings:
        return parse_spec(meta.settings["replay.mr"])
    memory = blocks.memory[np.concatenate([made, slabs])] if len(made) + len(slabs) else events.memory[requests]
    is_async = events.has(Flag.ASYNC, blocks.alloc[slabs] if pool else requests).any()
    is_managed = len(memory) and (memory == Memory.MANAGED).all()
    sizes = [reach(analysis, made)] if lacks_slabs(analysis, pool, made) else blocks.size[slabs[:2]].tolist()
    makers = np.array([each.kind for each in meta.pools])[events.within[blocks.alloc[slabs]]]
    is_inherited = events.within[blocks.alloc[slabs]] != pool
    shown = RecordedPool(
        meta.pools[pool].kind,
        Spec("managed" if is_managed else "async" if is_async else "cuda"),
        [min(size, MAX_BYTES) for size in sizes],
        int(blocks.size[made[np.isin(blocks.parent[made], slabs[1:2])][:1]].sum()),
        int(blocks.size[made].max(initial=0)),
        blocks.size[slabs[is_inherited & (makers == "fixed")]].tolist(),
        makers[:1].tolist() == ["pool"],
        bool(events.has(Flag.VIRTUAL, blocks.alloc[slabs]).mean() > 0.5) if len(slabs) else None,
        meta.settings,
    )
    spec = BINDINGS.get(meta.pools[pool].library, BINDINGS["rmm"]).recorded(shown)
    prefetches = pool and not spec.allocator.upstreams and (events.within[events.where(Op.PREFETCH)] == pool).any()
    return Spec("prefetch", {}, spec) if prefetches else spec


def reach(analysis: Analysis, made: Rows) -> int:
    """The bytes that these blocks ever covered, which their pool must have had."""
    blocks = analysis.blocks
    order = made[np.argsort(blocks.address[made])]
    starts = (blocks.address[order] & np.uint64((1 << 62) - 1)).astype(np.int64)
    ends = np.maximum.accumulate(starts + -(-blocks.size[order] // ALIGNMENT) * ALIGNMENT)
    return max(int((ends - np.maximum(starts, append(0, ends[:-1]))).sum()), 0)
