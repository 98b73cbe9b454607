"""What a trace says of the allocator and the card that it was recorded with."""

import numpy as np

from allotrace.analysis import Analysis
from allotrace.replay.allocators import ALIGNMENT, MAX_BYTES
from allotrace.replay.libraries import BINDINGS
from allotrace.replay.libraries.base import RecordedPool
from allotrace.replay.spec import Spec, parse_spec
from allotrace.trace.ids import PoolId, Row
from allotrace.trace.schema import Memory, Op, Result


def recorded_spec(analysis: Analysis, pool: PoolId | None = None) -> Spec:
    """A pool as nearly as its slabs tell; by default the one that served most of the program's bytes."""
    blocks, accounts = analysis.blocks, analysis.accounts
    pools = analysis.trace.meta.pools
    chosen = accounts.is_programs & blocks.on_device
    if pool is None:
        served = np.bincount(blocks.pool[chosen], blocks.size[chosen] + 1.0, len(pools))
        served[analysis.events.pool[(analysis.events.op == Op.ALLOC) & (analysis.events.result != 0)]] += 1
        served[0] = 0
        pool = PoolId(served.argmax())
    library, kind = pools[pool].library, pools[pool].kind
    mine = np.flatnonzero(chosen & (blocks.pool == pool))
    slabs = np.flatnonzero(blocks.is_slab & (accounts.owner == pool))
    base = Spec("managed" if len(mine) and (blocks.memory[mine] == Memory.MANAGED).all() else "cuda")
    first = min(int(blocks.size[slabs[0]]), MAX_BYTES) // ALIGNMENT * ALIGNMENT if len(slabs) else None

    settings = analysis.trace.meta.settings
    if pool == len(pools) - 1 and "replay.mr" in settings:
        return parse_spec(settings["replay.mr"])
    shown = RecordedPool(kind, base, first, int(blocks.size[mine].max(initial=0)), settings)
    spec = BINDINGS.get(library, BINDINGS["rmm"]).recorded(shown)
    prefetches = (analysis.events.within[analysis.events.where(Op.PREFETCH)] == pool).any()
    return Spec("prefetch", {}, spec) if pool and prefetches and not spec.allocator.upstreams else spec


def recorded_room(analysis: Analysis, device: int) -> int | None:
    """The bytes of that card which the program could have had; None if the trace does not describe it.

    CUDA's context and other processes hold the rest. How much is known only if a request failed.
    """
    total = analysis.trace.meta.device(device).total_bytes
    if total <= 0:
        return None
    events = analysis.events
    rows = events.where(Op.ALLOC)
    rows = rows[(events.result[rows] == Result.OUT_OF_MEMORY) & (events.value[rows] > 0)]
    rows = rows[np.maximum(events.device[rows], 0) == device]
    if not len(rows):
        return total
    accounts = analysis.accounts
    return min(total, int(events.value[rows[0]]) + accounts.reserved(device).at(Row(rows[0])))
