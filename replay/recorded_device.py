"""One device of a recording, and the layouts that replay it: as it was, or under another allocator."""

from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from allotrace.arrays import append
from allotrace.replay import initial_state
from allotrace.replay.batch import Batch
from allotrace.replay.device_requests import DeviceRequests
from allotrace.replay.layout import Changes, Layout, changes, joined, with_max
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_allocator import RecordedAllocators
from allotrace.replay.requests import UNSEEN_POOL, ChangeKind, Kind
from allotrace.replay.room import RecordedRoom, Room
from allotrace.replay.spec import Spec
from allotrace.trace.events import Rows
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE


class RecordedDevice:
    """Where a method takes a `room`, None means the recorded one. Any other sets the recorded limits aside.

    A layout is for one `batch`, by default all the requests of a trace that is held whole. It has every change.
    """

    def __init__(self, plan: Plan, device: int) -> None:
        self._plan = plan
        self.allocators = RecordedAllocators(plan, device)
        self.requests = self.allocators.requests
        self.room = RecordedRoom(self.allocators)
        self.start = initial_state.first_seen_row(plan.analysis)
        self._default_stream = plan.default_streams[device]
        self._old_slabs = [initial_state.old_slabs(self.allocators, each, self.start) for each in self.allocators]

    @property
    def peak_demand(self) -> int:
        return self.allocators.survey.peak_demand

    @cached_property
    def batch(self) -> Batch:
        """Its requests as if they were all new. They are all that it has only if the trace is held whole."""
        own = copy(self.allocators.own)
        own.start = 0
        return Batcher(self).next(own)

    @cached_property
    def opener(self) -> int:
        """The window's request that fails if an allocator cannot be built."""
        return int(np.argmax(self.requests["kind"] == Kind.ALLOCATE))

    @cached_property
    def _seeds(self) -> list[Changes]:
        return [
            initial_state.seeds(self.allocators, number, slabs, self.start) if len(slabs) else joined()
            for number, slabs in enumerate(self._old_slabs)
        ]

    @property
    def starts_mid_run(self) -> bool:
        return any(map(len, self._old_slabs))

    def _card(self, room: Room | None) -> Changes:
        if room is None:
            return self.room.card
        return joined() if room.bytes is None else changes(ChangeKind.ROOM, size=room.bytes)

    def as_recorded(self, room: Room | None = None, batch: Batch | None = None) -> tuple[Layout, Room]:
        recorded, batch = self.allocators, batch or self.batch
        limits = self.room.limits if room is None else joined()
        is_option = (limits["kind"] == ChangeKind.MAX) & (limits["request"] == NONE)
        maximums = dict(limits[is_option][["allocator", "size"]].tolist())
        specs = []
        for number, allocator in enumerate(recorded):
            spec = _without_first_slab(allocator.spec) if len(self._old_slabs[number]) else allocator.spec
            specs.append(
                (with_max(spec, maximums[number]) if number in maximums else spec).sized(None, self.peak_demand)
            )
        parts = [self._card(room), limits[~is_option]]
        for number in sorted(range(len(recorded)), key=lambda number: recorded[number].slabs[:1].tolist()):
            parts.append(self._lives[number])
            if recorded[number].spec.base == "async":  # CUDA's own pool can then give pages up
                parts.append(changes(ChangeKind.SETTLE, batch.waits[0], number, stream=batch.waits[1]))
        owners, table = batch.owners.astype(np.int32), joined(*parts, *self._seeds)
        layout = Layout(specs, self._default_stream, owners, table, batch.slab_addresses, batch.block_addresses)
        return layout, room or self.room.under(self.room.main_limits)

    @cached_property
    def _lives(self) -> list[Changes]:
        return [self._life(number) for number in range(len(self.allocators))]

    def _life(self, number: int) -> Changes:
        """When a pool took its first slab and gave back its last."""
        recorded, allocator = self.allocators, self.allocators[number]
        blocks, survey, parts = recorded.analysis.blocks, recorded.survey, []
        if len(allocator.slabs) and allocator.spec.upstream and not allocator.spec.library.is_cache:
            if not len(self._old_slabs[number]):
                made = append(survey.placed(allocator.requests[:1]), survey.at(blocks.alloc[allocator.slabs[0]]))
                address = initial_state.first_slab_address(recorded, allocator)
                parts.append(changes(ChangeKind.BUILD, made.min(), number, address=address))
            if NONE not in (ends := blocks.free[allocator.slabs]):
                ended = append(survey.placed(allocator.requests[-1:]) + 1, survey.counts.through[ends.max()])
                parts.append(changes(ChangeKind.DESTROY, ended.max(), number))
        return joined(*parts)

    def under(
        self, spec: Spec, room: Room | None = None, is_seeded: bool = True, batch: Batch | None = None
    ) -> tuple[Layout, Room]:
        """With one allocator in the place of all."""
        limits = self.room.shared_limits if room is None and spec.base != "managed" else joined()
        used = room or self.room.under(limits, is_shared=True)
        sizes = [size for link in spec for key, size in link.options.items() if key == "initial"]
        if spec.limit or (used.is_limit and max(sizes, default=0) > (used.bytes or 0)):
            limits, used = joined(), room or self.room.on_card
        if spec.limit and spec.limit < (used.bytes or spec.limit + 1):
            used = Room(spec.limit, "the allocator's own limit", is_limit=True)
        card = (room or self.room.on_card).bytes
        if len(limits):
            spec, limits = _limited(spec, limits)
        spec = spec.sized(card, self.peak_demand)

        batch, is_used = batch or self.batch, self.allocators.device in self._plan.devices
        held = batch.held if is_used else np.arange(len(batch.requests))
        alike = [
            number for number, each in enumerate(self.allocators) if each.spec.name == spec.name and len(each.requests)
        ]
        # A private pool stays with its library's allocator.
        owners, holders = np.zeros(len(batch.requests), np.int32), batch.owners[held]
        owners[held] = np.where(np.isin(holders, alike), 0, np.where(holders == UNSEEN_POOL, UNSEEN_POOL, NONE))
        table = joined(self._card(room), limits if is_used else joined())
        layout = Layout([spec] if is_used else [], self._default_stream, owners, table)
        if is_seeded and is_used and self.is_like(spec):
            layout = replace(layout, slab_addresses=batch.slab_addresses, block_addresses=batch.block_addresses)
            layout = layout.adding(self._seeds[0]) if spec.library.is_cache else layout
        return layout, used

    def is_like(self, spec: Spec) -> bool:
        """Whether the recorded slabs are a fair start for this allocator too."""
        if len(self.allocators) != 1:
            return False
        recorded = self.allocators[0].spec
        return spec.name == recorded.name and all(
            spec.options.get(key, 0) == recorded.options.get(key, 0) for key in ("expandable", "segment")
        )


class Batcher:
    """Makes the batches of one device, from one window after another."""

    def __init__(self, device: RecordedDevice) -> None:
        self._recorded = recorded = device.allocators
        self._opener = int(recorded.survey.placed(np.array([device.opener]))[0])
        self._first = 0
        self._makers, self._their_numbers = np.zeros(0, np.intp), np.zeros(0, np.int64)  # of the last batch's blocks
        self._waited_for = np.zeros(0, np.int32)  # the streams, since the last request

    def next(self, own: DeviceRequests) -> Batch:
        table, start, first = own.table, own.start, self._first
        self._first = stop = first + len(table) - start
        kinds, carried = table["kind"].copy(), np.full(start, NONE, np.int32)
        makers = np.flatnonzero((kinds == Kind.ALLOCATE) | (kinds == Kind.HOLD))
        old = makers[makers < start]
        carried[old] = self._makers[np.searchsorted(self._their_numbers, own.numbers[old])]
        self._makers, self._their_numbers = makers, own.numbers[makers]
        owners, retried = self._recorded.owners_of(own), np.flatnonzero(table["may_fail"])
        return Batch(
            table,
            carried,
            first,
            first < stop == self._recorded.survey.count,
            self._opener - first + start if first <= self._opener < stop else NONE,
            owners.astype(np.int16),
            np.flatnonzero(kinds >= Kind.HOLD),
            dict(zip(retried.tolist(), own.numbers[retried].tolist(), strict=True)),
            *initial_state.address_hints(self._recorded, own, owners),
            self._waits(own, first),
        )

    def _waits(self, own: DeviceRequests, first: int) -> tuple[Rows, Rows]:
        events = own.analysis.events
        rows = events.where(*ops_with(Trait.HOST_WAIT))
        rows = rows[(events.result[rows] == 0) & (rows >= own.analysis.past.first_new)]
        before = append(np.zeros(len(self._waited_for), np.intp), np.searchsorted(own.rows[own.start :], rows))
        streams = append(self._waited_for, events.stream[rows])
        self._waited_for = np.unique(streams[first + before == self._first])
        return first + before, streams


def _without_first_slab(spec: Spec) -> Spec:
    if "initial" in spec.allocator.options and spec.upstream:
        return replace(spec, options={"initial": 0})
    return replace(spec, upstream=spec.upstream and _without_first_slab(spec.upstream))


def _limited(spec: Spec, limits: Changes) -> tuple[Spec, Changes]:
    """A limit on reserved bytes becomes the allocator's own where it takes one, and else one on what CUDA gives it."""
    limits = limits.copy()
    is_reserved = limits["kind"] != ChangeKind.LIVE_LIMIT
    first = limits["size"][is_reserved & (limits["request"] == NONE)]
    if not any(link.allocator.has_max for link in spec):
        limits["kind"][is_reserved] = ChangeKind.UPSTREAM_LIMIT
        return (_with_arena(spec, int(first.min())) if len(first) else spec), limits
    limits["kind"][is_reserved] = ChangeKind.MAX
    later = limits[~is_reserved | (limits["request"] != NONE)]
    return (with_max(spec, int(first.min())) if len(first) else spec), later


def _with_arena(spec: Spec, size: int) -> Spec:
    if spec.name == "arena":
        return spec.having(size=min(max(size // 256 * 256, 1 << 20), 1 << 40))
    return replace(spec, upstream=spec.upstream and _with_arena(spec.upstream, size))
