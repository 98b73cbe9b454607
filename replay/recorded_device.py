"""One device of a recording, and the layouts that replay it: as it was, or under another allocator."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from allotrace.replay import initial_state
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
    """Where a method takes a `room`, None means the recorded one. Any other sets the recorded limits aside."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._plan = plan
        self.allocators = RecordedAllocators(plan, device)
        self.requests = self.allocators.requests
        self.room = RecordedRoom(self.allocators)
        self.start = initial_state.first_seen_row(self.allocators)
        self._default_stream = plan.default_streams[device]
        self._old_slabs = [initial_state.old_slabs(self.allocators, each, self.start) for each in self.allocators]

    @cached_property
    def peak_demand(self) -> int:
        return self._plan.peak_demand(self.allocators.device)

    @cached_property
    def _hints(self) -> tuple[np.ndarray, np.ndarray]:
        return initial_state.address_hints(self.allocators)

    @cached_property
    def _seeds(self) -> list[Changes]:
        return [
            initial_state.seeds(self.allocators, number, slabs, self.start) if len(slabs) else joined()
            for number, slabs in enumerate(self._old_slabs)
        ]

    @property
    def starts_mid_run(self) -> bool:
        return any(map(len, self._old_slabs))

    @cached_property
    def _waits(self) -> Rows:
        events = self._plan.analysis.events
        rows = events.where(*ops_with(Trait.HOST_WAIT))
        return np.asarray(rows[events.result[rows] == 0])

    def _card(self, room: Room | None) -> Changes:
        if room is None:
            return self.room.card
        return joined() if room.bytes is None else changes(ChangeKind.ROOM, size=room.bytes)

    def as_recorded(self, room: Room | None = None) -> tuple[Layout, Room]:
        recorded = self.allocators
        limits = self.room.limits if room is None else joined()
        is_option = (limits["kind"] == ChangeKind.MAX) & (limits["request"] == NONE)
        maximums = dict(limits[is_option][["allocator", "size"]].tolist())
        specs = []
        for number, allocator in enumerate(recorded):
            spec = _without_first_slab(allocator.spec) if len(self._old_slabs[number]) else allocator.spec
            specs.append(
                (with_max(spec, maximums[number]) if number in maximums else spec).sized(None, self.peak_demand)
            )
        oldest_first = sorted(range(len(recorded)), key=lambda number: recorded[number].slabs[:1].tolist())
        table = joined(self._card(room), limits[~is_option], *map(self._life, oldest_first), *self._seeds)
        layout = Layout(specs, self._default_stream, recorded.owners, table, *self._hints)
        return layout, room or self.room.under(self.room.main_limits)

    def _life(self, number: int) -> Changes:
        """When a pool took its first slab and gave back its last, and when CUDA's own could give pages up."""
        recorded, allocator = self.allocators, self.allocators[number]
        blocks, events, parts = recorded.analysis.blocks, recorded.analysis.events, []
        if len(allocator.slabs) and allocator.spec.upstream and not allocator.spec.library.is_cache:
            if not len(self._old_slabs[number]):
                made = np.append(allocator.requests[:1], recorded.request_at(blocks.alloc[allocator.slabs[0]])).min()
                parts.append(
                    changes(
                        ChangeKind.BUILD, made, number, address=initial_state.first_slab_address(recorded, allocator)
                    )
                )
            if NONE not in (ends := blocks.free[allocator.slabs]):
                ended = np.append(allocator.requests[-1:] + 1, recorded.request_at(ends.max() + 1)).max()
                parts.append(changes(ChangeKind.DESTROY, ended, number))
        if allocator.spec.base == "async":
            parts.append(
                changes(ChangeKind.SETTLE, recorded.request_at(self._waits), number, stream=events.stream[self._waits])
            )
        return joined(*parts)

    def under(self, spec: Spec, room: Room | None = None, is_seeded: bool = True) -> tuple[Layout, Room]:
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

        owners = self.allocators.owners
        is_used = self.allocators.device in self._plan.devices
        is_held = np.isin(self.requests["kind"], (Kind.HOLD, Kind.DROP)) | (not is_used)
        alike = [
            number for number, each in enumerate(self.allocators) if each.spec.name == spec.name and len(each.requests)
        ]
        # A private pool stays with its library's allocator.
        stays = np.where(np.isin(owners, alike), 0, np.where(owners == UNSEEN_POOL, UNSEEN_POOL, NONE))
        layout = Layout(
            [spec] if is_used else [],
            self._default_stream,
            np.where(is_held, stays, 0).astype(np.int32),
            joined(self._card(room), limits if is_used else joined()),
        )
        if is_seeded and is_used and self.is_like(spec):
            layout = replace(layout, slab_addresses=self._hints[0], block_addresses=self._hints[1])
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
