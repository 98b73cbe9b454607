"""The allocators that served one device in a recording, as nearly as the trace tells."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.libraries import library_of_pool
from allotrace.analysis.model.step_curve import Curve
from allotrace.arrays import append
from allotrace.replay.device_requests import DeviceRequests, keys_of, pool_of
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_spec import lacks_slabs, spec_of
from allotrace.replay.requests import UNSEEN_POOL, Kind
from allotrace.replay.spec import Spec
from allotrace.replay.survey import DeviceSurvey
from allotrace.trace.events import Rows
from allotrace.trace.ids import PoolId
from allotrace.trace.schema import NONE

MAX_LIVES: Final = 100
"""A pool that was made anew more often than this is replayed as one."""


@dataclass
class RecordedAllocator:
    """One pool from its making to its end, or the program's direct calls of one kind."""

    key: int  # as in `Allocations`
    requests: Rows  # the allocations that it was asked for, among the device's requests
    slabs: Rows  # blocks, oldest first
    spec: Spec = field(default_factory=lambda: Spec("cuda"))
    is_seen: bool = True  # the trace shows all that it reserved
    since: int = 0  # the event from which requests with its key are for it

    @property
    def pool(self) -> PoolId:
        return pool_of(self.key)


class RecordedAllocators(list[RecordedAllocator]):
    """They are found in a whole trace, or in the last window of a long one."""

    def __init__(self, plan: Plan, device: int) -> None:
        self.plan, self.device, self.analysis = plan, device, plan.analysis
        self.survey = DeviceSurvey(plan, device)
        self.own = self.survey.own
        self.requests, self.rows, self.blocks = self.own.table, self.own.rows, self.own.blocks

        self._find()
        self._hand_out_unused_slabs()
        self[:] = [life for allocator in self for life in self._lives(allocator)]
        for allocator in self:
            self._describe(allocator)
        self._stack_nested_pools()
        self.sort(key=lambda allocator: -self.survey.bytes_asked(allocator.requests))

    def request_at(self, rows: Rows | int) -> Rows:
        """Of the window's requests, the first at or after each recorded row."""
        return np.searchsorted(self.rows, rows)

    def _find(self) -> None:
        asked, keys, _ = self.own.allocations
        slabs = np.flatnonzero(self.plan.selection.old_slabs & (self.analysis.accounts.place == self.device))
        owners = keys_of(self.plan.selection.owner[slabs])
        for key in np.flatnonzero(np.bincount(append(keys, owners))).tolist():
            self.append(RecordedAllocator(key, asked[keys == key], slabs[owners == key]))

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
                    heir.slabs = np.sort(append(slab, heir.slabs))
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
        starts = [0, *self.analysis.trace.numbers_of(ends).tolist()]
        lives = zip(requests, slabs, starts, strict=True)
        return [RecordedAllocator(allocator.key, asked, own, since=since) for asked, own, since in lives]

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
        return self.owners_of(self.own)

    def owners_of(self, own: DeviceRequests) -> NDArray[np.int32]:
        """For each request of any window, the allocator that it is for; see `Simulation.serve`."""
        owners = np.full(len(own.table) + 1, NONE, np.int32)
        kinds, owner = own.table["kind"], own.plan.selection.owner
        held = np.flatnonzero((kinds == Kind.HOLD) & (own.blocks != NONE))
        trims = np.flatnonzero(kinds == Kind.TRIM)
        holder, trimmed = owner[own.blocks[held]], owner[own.analysis.blocks.target[own.rows[trims]]]
        owners[held[own.plan.of_unseen_pools[own.blocks[held]] | (holder != 0) | (not self.plan.devices)]] = UNSEEN_POOL
        asked, keys, _ = own.allocations
        for number, allocator in sorted(enumerate(self), key=lambda pair: pair[1].since):
            if len(allocator.requests):
                some = asked[keys == allocator.key]
                owners[some[own.numbers[some] >= allocator.since] if allocator.since else some] = number
            if allocator.spec.library.is_cache:
                owners[held[holder == allocator.pool]] = owners[trims[trimmed == allocator.pool]] = number
        partners = own.table["partner"]
        return np.where(partners == NONE, owners[:-1], owners[partners])
