"""Where a device's memory was when a request failed, and which of those places is to blame."""

from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.fragmentation import Occupancy
from allotrace.analysis.memory.room import CONTEXT_BYTES, SLAB_ROUNDING, limits_at
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.failed_allocations import Failure
from allotrace.analysis.model.libraries import library_of_pool
from allotrace.compat import StrEnum
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import PoolId, StackId
from allotrace.trace.metadata import Pool
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.units import MIB

UNSIZED_REQUEST: Final = 256 * MIB
"""What a launch or a module load that ran out of memory is taken to have needed."""
LEAST_SHARE: Final = 50
"""Waste below one part in this many of what the program needed is not the cause: curing it would only put it off."""
OUTSIZED: Final = 4
"""A request this many times all that is live is itself to blame."""

_UNWATCHED_LIBRARIES: Final = ("jax", "jaxlib", "jax_plugins", "tensorflow")


class Cause(StrEnum):
    CAPACITY = "capacity"
    FRAGMENTATION = "fragmentation"
    IDLE_POOL = "idle-pool"
    PENDING_FREES = "pending-frees"
    OTHER_PROCESS = "other-process"


@dataclass(frozen=True)
class CauseWeights:
    """Weighs the causes of a shortage against each other."""

    waste: dict[Cause, int]
    shortfall: int  # the request, less what the allocator could still have taken
    needed: int  # the program's own live bytes, and the request

    @property
    def would_fit(self) -> bool:
        """With no waste at all."""
        return sum(self.waste.values()) >= self.shortfall

    @property
    def cause(self) -> Cause:
        worst = max(self.waste, key=lambda cause: self.waste[cause])
        return worst if self.would_fit and self.waste[worst] * LEAST_SHARE >= self.needed else Cause.CAPACITY


class OomDiagnosis:
    """All figures are bytes, at the moment of the failure."""

    def __init__(self, analysis: Analysis, failure: Failure) -> None:
        self._analysis = analysis
        self._accounts = accounts = analysis.accounts
        events, blocks, meta = analysis.events, analysis.blocks, analysis.trace.meta
        self.row = row = failure.row
        rows = np.array([*failure.attempts, row])
        self.request = int(events.size[row]) if events.op[row] in (Op.ALLOC, Op.VIRTUAL) else 0
        self.requesting_pool = PoolId(events.pool[row] or events.within[row])
        """The pool that the program asked; 0 for CUDA."""
        self.device = int(analysis.failures.device_of(rows[-1:])[0])
        on_host = self.device == HOST
        self.is_managed = bool((events.memory[rows] == Memory.MANAGED).any())

        self.total = 0 if on_host else meta.device(self.device).total_bytes
        """The card's size, and below it the card's free bytes and the pool's limit: each 0 when unknown."""
        sized = rows[np.isin(events.op[rows], (Op.ALLOC, Op.VIRTUAL))]
        self.free = 0 if on_host else next((int(free) for free in events.value[sized[::-1]] if free > 0), 0)
        self.limiting_pool = PoolId(events.pool[rows[0]] if events.pool[rows].all() else 0)
        """The pool that refused at a limit of its own; 0 when CUDA refused, or may have."""
        self._card_had_room = self.free >= (self.request or UNSIZED_REQUEST) + SLAB_ROUNDING
        # A pool that lies on another is refused at that one's limit.
        refusal = rows[events.pool[rows] == self.limiting_pool][-1] if self.limiting_pool else row
        limits = limits_at(analysis, refusal) or {}
        if not meta.ordered and not self._card_had_room and not limits:
            self.limiting_pool = PoolId(0)
        self.limit = min(limits.values(), default=int(events.source[rows[0]])) if self.limiting_pool else 0
        self.requesting_pools = {PoolId(pool) for pool in (*events.pool[rows], self.requesting_pool) if pool}

        self._held = accounts.held_at(row, self.device)
        self.holders: Rows = np.flatnonzero(self._held & accounts.is_programs)
        self.live = self._bytes(self.holders)
        self.reserved = accounts.reserved(self.device).at(row)
        given_up = (accounts.place == self.device) & (blocks.free != NONE) & (blocks.free <= row)
        self._deferred: Mask = given_up & ((blocks.reclaim == NONE) | (blocks.reclaim > row))

    def _bytes(self, blocks: Rows | Mask) -> int:
        return int(self._analysis.blocks.size[blocks].sum())

    @property
    def exceeds_card(self) -> bool:
        return 0 < self.total < self.request and not self.is_managed

    @cached_property
    def counted_live(self) -> int:
        """The live bytes that the request competed with: under a pool's limit, those that came from that pool."""
        if not self.limiting_pool:
            return self.live
        accounts, pools = self._accounts, list(self.requesting_pools)
        if not self.slab_bytes(self.limiting_pool):  # it may be an adaptor, over any of its library's pools
            library, known = self.pool(self.limiting_pool).library, self._analysis.trace.meta.pools
            pools += [PoolId(index) for index, pool in enumerate(known) if pool.library == library]
        lent = self._held & self._analysis.blocks.is_slab & np.isin(accounts.pool, pools)
        return self._bytes(self.holders[np.isin(accounts.pool[self.holders], [*pools, *accounts.owner[lent]])])

    @property
    def is_outsized(self) -> bool:
        return self.cause == Cause.CAPACITY and self.request >= max(OUTSIZED * self.counted_live, 1)

    def pool(self, pool: PoolId) -> Pool:
        return self._analysis.trace.meta.pools[pool]

    def slabs(self, pool: PoolId) -> Rows:
        return np.flatnonzero(self._held & self._analysis.blocks.is_slab & (self._accounts.owner == pool))

    def slab_bytes(self, pool: PoolId) -> int:
        return self._bytes(self.slabs(pool))

    def lender(self, pool: PoolId) -> PoolId:
        """The pool from which this one has its slabs; 0 for CUDA."""
        return PoolId(self._accounts.pool[self.slabs(pool)].max(initial=0))

    def _tenants(self, pool: PoolId) -> Rows:
        return np.flatnonzero((self._held | self._deferred) & (self._accounts.pool == pool))

    @cached_property
    def unused(self) -> dict[PoolId, int]:
        """For each pool with slabs here, the bytes of them that no block takes."""
        owners = np.unique(self._accounts.owner[self._held & self._analysis.blocks.is_slab]).tolist()
        return {pool: PoolId(self.occupancy(pool).gaps.sum()) for pool in owners if pool}

    def occupancy(self, pool: PoolId) -> Occupancy:
        alignment = library_of_pool(self.pool(pool)).alignment
        return Occupancy.of(self._analysis, self.slabs(pool), self._tenants(pool), alignment)

    @cached_property
    def unseen_cache(self) -> int:
        """Where the trace shows none of the asker's slabs, as in an RMM log: how much more it has held before."""
        if (
            not self.requesting_pool
            or self.pool(self.requesting_pool).kind in ("cuda", "managed")
            or self._accounts.has_slabs(self.device, self.requesting_pool)
        ):
            return 0
        if self._accounts.reported_reserve(self.device) is not None:
            return max(self.reserved - self.live, 0)
        curve = self._accounts.live(self.device, self.requesting_pool)
        return int(curve.bytes[curve.rows < self.row].max(initial=0)) - curve.at(self.row)

    @cached_property
    def kept_for_graphs(self) -> int:
        """The part of the asker's unused bytes that only CUDA graphs may use."""
        blocks = self._analysis.blocks
        private = blocks.has(Flag.GRAPH_POOL) & (blocks.alloc < self.row)
        slabs = self.slabs(self.requesting_pool)
        slabs = slabs[private[slabs] | np.isin(slabs, blocks.parent[private])]
        return int(Occupancy.of(self._analysis, slabs, self._tenants(self.requesting_pool), 512).gaps.sum())

    @cached_property
    def idle(self) -> dict[PoolId, int]:
        """The unused bytes of other pools, where the request could have had them."""
        blocks = self._analysis.blocks

        def competes(slabs: Rows) -> bool:
            if self.limiting_pool:
                return bool((self._accounts.pool[slabs] == self.limiting_pool).any())
            # Managed pages give way by themselves.
            return not self._card_had_room and bool((blocks.memory[slabs] != Memory.MANAGED).any())

        others = {pool: unused for pool, unused in self.unused.items() if unused and pool not in self.requesting_pools}
        return {pool: unused for pool, unused in others.items() if competes(self.slabs(pool))}

    @property
    def idlest(self) -> PoolId:
        """The other pool with the most unused bytes; 0 if there is none."""
        return max(self.idle, key=lambda pool: self.idle[pool], default=PoolId(0))

    @cached_property
    def unwatched_pools(self) -> int:
        """The slabs of JAX or TensorFlow, which take most of a card at the start, when someone else is asking."""
        analysis = self._analysis
        if (
            self.limiting_pool
            or analysis.sites.library(StackId(analysis.events.stack[self.row])) in _UNWATCHED_LIBRARIES
        ):
            return 0
        large = self.holders[analysis.blocks.size[self.holders] > (self.total or self.live) // 4]
        return sum(group.bytes for group in self._accounts.by_library(large) if group.name in _UNWATCHED_LIBRARIES)

    @cached_property
    def unexplained(self) -> int:
        """Bytes of the card that were neither free nor in a block of this trace."""
        return max(self.total - self.free - self.reserved, 0) if self.total and self.free else 0

    @cached_property
    def _stream_ordered(self) -> Mask:
        blocks = self._analysis.blocks
        ours = (blocks.pool == 0) & (self._accounts.place == self.device) & (blocks.alloc < self.row)
        return np.asarray(ours & blocks.has(Flag.ASYNC))

    @cached_property
    def driver_cache(self) -> int:
        """What CUDA's own stream-ordered pool may still hold of blocks that were freed."""
        curve = self._accounts.curve_of(np.flatnonzero(self._stream_ordered))
        freed = curve.peak - curve.at(self.row)
        return min(freed, self.unexplained) if self.total and self.free else freed

    @cached_property
    def _unsynced(self) -> Rows:
        """Blocks given to cudaFreeAsync on a stream that the host has not waited for since."""
        events, blocks = self._analysis.events, self._analysis.blocks
        freed = np.flatnonzero(self._stream_ordered & ~self._held & (blocks.free != NONE))
        freed = freed[events.has(Flag.ASYNC, blocks.free[freed])]
        syncs = events.where(*ops_with(Trait.HOST_WAIT))
        syncs = syncs[(syncs < self.row) & (events.result[syncs] == 0)]
        # An event's sync has no stream, and is taken to cover them all.
        latest = dict(zip(events.stream[syncs].tolist(), syncs.tolist(), strict=True))
        freed = freed[blocks.free[freed] > latest.get(NONE, NONE)]
        synced = [latest.get(stream, NONE) for stream in events.stream[blocks.free[freed]].tolist()]
        return np.asarray(freed[blocks.free[freed] > np.array(synced, np.int64)])

    @cached_property
    def pending_blocks(self) -> Rows:
        """Blocks that the program has given up, and that cannot be reused yet."""
        return np.concatenate([np.flatnonzero(self._deferred), self._unsynced if self.driver_cache else []]).astype(int)

    @cached_property
    def pending_in_driver(self) -> int:
        return min(self._bytes(self._unsynced), self.driver_cache)

    @cached_property
    def waste(self) -> dict[Cause, int]:
        """The bytes that each cause kept from the request."""
        own = sum(self.unused.get(pool, 0) for pool in self.requesting_pools) + self.unseen_cache
        waste = {
            Cause.PENDING_FREES: self._bytes(self._deferred),
            Cause.FRAGMENTATION: own - self.kept_for_graphs,
            Cause.IDLE_POOL: sum(self.idle.values()) + self.kept_for_graphs + self.unwatched_pools,
        }
        if not self.limiting_pool:
            waste[Cause.PENDING_FREES] += self.pending_in_driver
            waste[Cause.IDLE_POOL] += self.driver_cache - self.pending_in_driver
        if not self.limiting_pool and not self._card_had_room:
            ours = self.driver_cache + self.unseen_cache + CONTEXT_BYTES
            waste[Cause.OTHER_PROCESS] = max(self.unexplained - ours, 0)
        return waste

    @cached_property
    def headroom(self) -> int:
        """How much more the allocator could have taken from below. Where the trace does not say, an estimate."""
        if not self.limiting_pool:
            known = self.free or not self.total
            return self.free if known else max(self.total - self.reserved - self.driver_cache, 0)
        slabs = self.slabs(self.limiting_pool)
        if self.limit:
            return max(self.limit - (self._bytes(slabs) or self.counted_live + self.unseen_cache), 0)
        if not library_of_pool(self.pool(self.limiting_pool)).grows_by_halves and len(slabs):
            # It was somewhere between nothing and the request, and the pool was allowed the most that it ever held.
            most = self._accounts.reserved(self.device, self.limiting_pool).peak - self._bytes(slabs)
            return min(max(self.request // 2, most), self.request - 1)
        # A capped RMM pool grows by half its headroom, unless the request itself is larger.
        blocks = self._analysis.blocks
        first_tenants = np.flatnonzero(blocks.parent == slabs[-1])[:1] if len(slabs) > 1 else slabs[:0]
        grew_by_half = len(first_tenants) and self._bytes(slabs[-1:]) > self._bytes(first_tenants) + 256
        return self._bytes(slabs[-1:]) if grew_by_half else 0

    @cached_property
    def weights(self) -> CauseWeights:
        request = self.request or UNSIZED_REQUEST
        return CauseWeights(self.waste, request - self.headroom, self.counted_live - self.unwatched_pools + request)

    @cached_property
    def cause(self) -> Cause:
        return Cause.CAPACITY if self.exceeds_card else self.weights.cause
