"""The allocators that served one device in a recording, as nearly as the trace tells."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.libraries import library_of_pool
from allotrace.analysis.model.step_curve import Curve
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_spec import lacks_slabs, spec_of
from allotrace.replay.requests import UNSEEN_POOL, Kind
from allotrace.replay.spec import Spec
from allotrace.trace.events import Rows
from allotrace.trace.ids import PoolId
from allotrace.trace.schema import NONE, Flag, Memory

MAX_LIVES: Final = 100
"""A pool that was made anew more often than this is replayed as one."""


@dataclass
class RecordedAllocator:
    """One pool from its making to its end, or the program's direct calls of one kind."""

    pool: PoolId
    requests: Rows  # the allocations that it was asked for, among the device's requests
    slabs: Rows  # blocks, oldest first
    spec: Spec = field(default_factory=lambda: Spec("cuda"))
    is_seen: bool = True  # the trace shows all that it reserved


class RecordedAllocators(list[RecordedAllocator]):
    def __init__(self, plan: Plan, device: int) -> None:
        self.plan, self.device, self.analysis = plan, device, plan.analysis
        chosen, self.requests = plan.on(device)
        self.rows: Rows = plan.trace.events.origin[self.requests["row"]]
        """For each request, its row in the recording; and below, the block that it makes or ends, or NONE."""
        block_of = np.full(len(plan.requests) + 1, NONE, np.int32)
        block_of[plan.request_of[:-1]] = np.arange(len(plan.request_of) - 1)
        self.blocks: Rows = block_of[chosen]
        undoing = np.flatnonzero(self.requests["partner"] != NONE)
        self.blocks[undoing] = self.blocks[self.requests["partner"][undoing]]

        self._find()
        self._hand_out_unused_slabs()
        self[:] = [life for allocator in self for life in self._lives(allocator)]
        for allocator in self:
            self._describe(allocator)
        self._stack_nested_pools()
        self.sort(key=lambda allocator: -float(self.requests["size"][allocator.requests].sum(dtype=float)))

    def request_at(self, rows: Rows | int) -> Rows:
        """The first request at or after each recorded row."""
        return np.searchsorted(self.rows, rows)

    def _find(self) -> None:
        events, accounts = self.analysis.events, self.analysis.accounts
        asked = np.flatnonzero(self.requests["kind"] == Kind.ALLOCATE)
        rows, made = self.rows[asked], self.blocks[asked]
        pools = np.where(made == NONE, events.pool[rows], np.append(accounts.pool, 0)[made]).astype(np.int64)
        # A limiting adaptor's refusal belongs to the resource under it, which served the latest request of RMM's.
        meta = self.analysis.trace.meta
        is_limiter = np.array([pool.kind == "limiting" for pool in meta.pools])[pools]
        of_rmm = np.flatnonzero(np.array([pool.library == "rmm" for pool in meta.pools])[pools] & ~is_limiter)
        if len(of_rmm):
            pools[is_limiter] = pools[of_rmm[np.maximum(np.searchsorted(of_rmm, np.flatnonzero(is_limiter)) - 1, 0)]]
        direct = np.where(events.has(Flag.ASYNC, rows), 2, events.memory[rows] == Memory.MANAGED)
        keys = 3 * pools + np.where(pools == 0, direct, 0)
        slabs = np.flatnonzero(self.plan.selection.old_slabs & (accounts.place == self.device))
        owners = accounts.owner[slabs]
        for key in np.union1d(keys, 3 * owners.astype(np.int64)).tolist():
            self.append(RecordedAllocator(PoolId(key // 3), asked[keys == key], slabs[3 * owners.astype(int) == key]))

    def _hand_out_unused_slabs(self) -> None:
        """RMM's constructors do not say which pool they make, so a first slab that held no block has no owner yet."""
        blocks, pools = self.analysis.blocks, self.analysis.trace.meta.pools
        within = self.analysis.events.within
        for idle in [
            each for each in self if not len(each.requests) and not blocks.table["has_children"][each.slabs].any()
        ]:
            if library_of_pool(pools[idle.pool]).is_cache:
                continue
            self[:] = [each for each in self if each is not idle]
            for slab in idle.slabs[:MAX_LIVES]:
                heirs = [
                    (self.rows[each.requests[0]], number)
                    for number, each in enumerate(self)
                    if len(each.requests)
                    and blocks.is_held_after(self.rows[each.requests[0]], slab)
                    and (
                        (pools[idle.pool].kind, pools[each.pool].kind) == ("fixed", "binning")
                        or (
                            pools[each.pool] == pools[idle.pool]
                            and (within[blocks.alloc[each.slabs]] == each.pool).all()
                        )
                    )
                ]
                if heirs:
                    heir = self[min(heirs)[1]]
                    heir.slabs = np.sort(np.append(slab, heir.slabs))
                else:
                    self.append(replace(idle, slabs=np.array([slab])))

    def _lives(self, allocator: RecordedAllocator) -> list[RecordedAllocator]:
        """A pool that is made after another has ended may get its id."""
        pool, alloc = self.analysis.trace.meta.pools[allocator.pool], self.analysis.blocks.alloc
        library = library_of_pool(pool)
        if library.is_cache or not library.subdivides(pool):
            return [allocator] if len(allocator.requests) or library.is_cache else []
        curve = self.reserved(allocator)
        ends = curve.rows[:-1][curve.bytes[:-1] == 0]
        if not 0 < len(ends) < MAX_LIVES:
            return [allocator]
        requests = np.split(allocator.requests, np.searchsorted(self.rows[allocator.requests], ends))
        slabs = np.split(allocator.slabs, np.searchsorted(alloc[allocator.slabs], ends))
        return [RecordedAllocator(allocator.pool, *parts) for parts in zip(requests, slabs, strict=True)]

    def reserved(self, allocator: RecordedAllocator) -> Curve:
        """Its slabs, and the blocks that have none."""
        blocks = self.analysis.blocks
        made = self.blocks_of(allocator)
        held = np.concatenate([allocator.slabs, made[blocks.parent[made] == NONE]])
        return Curve.of(blocks.alloc[held], blocks.reclaim[held], blocks.size[held])

    def blocks_of(self, allocator: RecordedAllocator) -> Rows:
        made = self.blocks[allocator.requests]
        return np.asarray(made[made != NONE])

    def _describe(self, allocator: RecordedAllocator) -> None:
        pool, made = allocator.pool, self.blocks_of(allocator)
        allocator.spec = spec_of(self.analysis, pool, made, allocator.slabs, self.rows[allocator.requests])
        allocator.is_seen = not lacks_slabs(self.analysis, pool, made) and allocator.spec.base != "async"

    def _stack_nested_pools(self) -> None:
        """A pool whose only customer is another pool becomes that one's upstream."""
        parent = self.analysis.blocks.parent
        for lender in [each for each in self if not len(each.requests)]:
            for borrower in self:
                if len(borrower.slabs) and np.isin(parent[borrower.slabs], lender.slabs).all():
                    borrower.spec, borrower.slabs = replace(borrower.spec, upstream=lender.spec), lender.slabs
                    self[:] = [each for each in self if each is not lender]
                    break

    @cached_property
    def owners(self) -> NDArray[np.int32]:
        """For each request, the allocator that it is for; see `simulate`."""
        owners = np.full(len(self.requests), NONE, np.int32)
        kinds, selection = self.requests["kind"], self.plan.selection
        held = np.flatnonzero((kinds == Kind.HOLD) & (self.blocks != NONE))
        trims = np.flatnonzero(kinds == Kind.TRIM)
        owner = self.analysis.accounts.owner
        owners[
            held[
                selection.of_unseen_pools[self.blocks[held]] | (owner[self.blocks[held]] != 0) | (not self.plan.devices)
            ]
        ] = UNSEEN_POOL
        for number, allocator in enumerate(self):
            owners[allocator.requests] = number
            if allocator.spec.library.is_cache:
                owners[held[owner[self.blocks[held]] == allocator.pool]] = number
                owners[trims[owner[self.analysis.blocks.target[self.rows[trims]]] == allocator.pool]] = number
        undoing = np.flatnonzero(self.requests["partner"] != NONE)
        owners[undoing] = owners[self.requests["partner"][undoing]]
        return owners
