"""The parts of PyTorch's allocator: its default pool, and the private ones of CUDA graphs and of MemPool."""

from typing import NamedTuple

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.ids import PoolId
from allotrace.trace.schema import NONE, Flag


class PoolPart(NamedTuple):
    name: str
    is_private: bool
    live: Curve
    reserved: Curve


def pool_parts(analysis: Analysis, device: int, pool: PoolId) -> list[PoolPart]:
    """Empty if the pool has no private part. An allocation's label is its part's id; an older trace has only a flag."""
    accounts, blocks, events = analysis.accounts, analysis.blocks, analysis.events
    part = np.where(events.label[blocks.alloc], events.label[blocks.alloc], -1 * blocks.has(Flag.GRAPH_POOL))
    if not pool or not part.any():
        return []
    here = accounts.place == device
    own = np.flatnonzero(here & accounts.is_programs & (accounts.pool == pool))
    slabs = np.flatnonzero(here & blocks.is_slab & (accounts.owner == pool))
    inside = own[blocks.parent[own] != NONE]
    part[blocks.parent[inside]] = part[inside]
    parts = np.unique(np.concatenate([part[own], part[slabs]])).tolist()
    found = []
    for key in sorted(parts, key=bool) if any(parts) else ():
        name = (
            "default pool" if not key else "private pools" if key < 0 else f"private pool {analysis.trace.labels[key]}"
        )
        some = slabs[part[slabs] == key]
        reserved = Curve.of(blocks.alloc[some], blocks.reclaim[some], blocks.size[some])
        found.append(PoolPart(name, bool(key), accounts.curve_of(own[part[own] == key]), reserved))
    return found
