"""The allocators of one device in one replay, and the room that they have."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.replay.allocators import ALIGNMENT
from allotrace.replay.models.backend import UNSET, simulate
from allotrace.replay.requests import CHANGE, ChangeKind, Outcome
from allotrace.replay.spec import Spec
from allotrace.trace.schema import NONE

Changes = NDArray[np.void]

LIMITS: Final = (ChangeKind.MAX, ChangeKind.UPSTREAM_LIMIT, ChangeKind.LIVE_LIMIT)
"""In the order of their fields in the trace."""
SEEDS: Final = (ChangeKind.SLAB, ChangeKind.IDLE_SLAB, ChangeKind.PLACE)


def changes(kind: ChangeKind, request: Any = NONE, allocator: int = 0, **fields: Any) -> Changes:
    """One change for each of `request`. NONE is before the allocators are built."""
    table = np.zeros(np.size(request), CHANGE)
    for name, value in {"kind": kind, "request": request, "allocator": allocator, **fields}.items():
        table[name] = value
    return table


def joined(*parts: Changes) -> Changes:
    """Changes before one request keep the order in which they are given."""
    table = np.concatenate([np.zeros(0, CHANGE), *parts])
    return table[np.argsort(table["request"], kind="stable")]


def with_max(spec: Spec, limit: int) -> Spec:
    """The chain with this limit given to its first allocator that takes one, if any does."""
    if not spec.allocator.has_max:
        return replace(spec, upstream=spec.upstream and with_max(spec.upstream, limit))
    limit = max(limit // ALIGNMENT * ALIGNMENT if spec.allocator.aligns_sizes else limit, ALIGNMENT)
    initial, old = spec.options.get("initial"), spec.options.get("max")
    # A pool that is all one slab stays so.
    return spec.having(
        max=limit, **({} if initial is None else {"initial": limit if initial == old else min(initial, limit)})
    )


@dataclass(frozen=True)
class Layout:
    """Arrays have an entry for each of the device's requests, or none; see `Simulation.serve`."""

    specs: Sequence[Spec]  # sized, and with the limit that each starts with
    default_stream: int
    owners: NDArray[np.int32]
    changes: Changes
    slab_addresses: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    block_addresses: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))

    def simulate(self, requests: NDArray[np.void], with_calls: bool = True) -> Outcome:
        """`requests` are the device's, or the first so many of them."""
        is_whole = len(requests) == len(self.owners)
        due = self.changes[self.changes["request"] < len(requests) + is_whole]
        hints = self.slab_addresses, self.block_addresses
        return simulate(requests, self.specs, None, self.default_stream, with_calls, *hints, (), self.owners, due)

    @property
    def card_bytes(self) -> int | None:
        """The least that the card has for the program."""
        return min(self.changes["size"][self.changes["kind"] == ChangeKind.ROOM].tolist(), default=None)

    def adding(self, *more: Changes) -> "Layout":
        return replace(self, changes=joined(self.changes, *more))

    def without(self, kinds: Sequence[ChangeKind], allocator: int | None = None) -> "Layout":
        is_dropped = np.isin(self.changes["kind"], kinds)
        if allocator is not None:
            is_dropped &= self.changes["allocator"] == allocator
        return replace(self, changes=self.changes[~is_dropped])

    def widened(self, more: int, among: int | None = None) -> "Layout":
        """With this many bytes more of room and in each limit; or only in the limits of the allocator `among`."""
        table = self.changes.copy()
        is_moved = np.isin(table["kind"], (ChangeKind.ROOM, *LIMITS)) & (table["size"] != UNSET)
        if among is not None:
            is_moved &= (table["kind"] != ChangeKind.ROOM) & (table["allocator"] == among)
        table["size"][is_moved] = np.maximum(table["size"][is_moved].astype(np.int64) + more, 0)
        specs = [_widened(spec, more) if among in (None, number) else spec for number, spec in enumerate(self.specs)]
        return replace(self, specs=specs, changes=table)

    def unbounded(self) -> "Layout":
        """With no end to the card, and no limit but an arena's size."""
        return replace(self.without([ChangeKind.ROOM, *LIMITS]), specs=list(map(_unlimited, self.specs)))

    def limit_at(self, request: int, allocator: int) -> int | None:
        """The lowest of the allocator's limits when it serves this request."""
        table = self.changes[np.isin(self.changes["kind"], LIMITS)]
        table = table[(table["request"] <= request) & (table["allocator"] == allocator)]
        limits: dict[int, int] = {
            ChangeKind.MAX: self.specs[allocator].limit or UNSET,
            **dict(table[["kind", "size"]].tolist()),
        }
        return None if min(limits.values()) == UNSET else min(limits.values())


def _unlimited(spec: Spec) -> Spec:
    options = {key: value for key, value in spec.options.items() if key != "max" or not spec.allocator.has_max}
    return Spec(spec.name, options, spec.upstream and _unlimited(spec.upstream))


def _widened(spec: Spec, more: int) -> Spec:
    if spec.name == "arena":
        return spec.having(size=max((spec.options["size"] + more) // ALIGNMENT * ALIGNMENT, 1 << 20))
    if spec.allocator.has_max and "max" in spec.options:
        return with_max(spec, spec.options["max"] + more)
    return replace(spec, upstream=spec.upstream and _widened(spec.upstream, more))
