"""The figures of a replay."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.model.past import first_of_each
from allotrace.analysis.model.step_curve import Curve
from allotrace.replay.models.backend import count_calls
from allotrace.replay.recording import Served
from allotrace.replay.requests import Kind, peak_demand
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE


@dataclass
class Figures:
    """One device's, over the windows so far."""

    peak_reserved: int = 0
    peak_allocated: int = 0
    peak_held_inside: int = 0  # held blocks that count as an allocator's reserve
    peak_held_outside: int = 0
    allocations: int = 0
    driver_calls: int = 0
    syncs: int = 0
    seconds: float | None = None
    allocator_seconds: float | None = None

    def add(self, served: Served, last_row: int) -> None:
        """The requests after the plan's `last_row` were never made."""
        own, outcome = served.own, served.outcome
        self.peak_reserved = outcome.peak_reserved_bytes
        self.seconds, self.allocator_seconds = outcome.seconds, outcome.allocator_seconds
        self.allocations += int(np.count_nonzero(own.kinds[own.start :] == Kind.ALLOCATE))
        # The real allocators serve a trace in one window, and the models keep count from one to the next.
        self.driver_calls, self.syncs = count_calls(outcome.calls) if served.is_real else outcome.counts

        was_made = outcome.addresses != 0
        if len(was_made) and own.table["row"][-1] > last_row:
            was_made &= own.table["row"] <= last_row
        is_all_made = not ((own.kinds == Kind.ALLOCATE) & ~was_made).any()
        demand = own.peak_demand if is_all_made else peak_demand(own.table, Kind.ALLOCATE, was_made)
        self.peak_allocated = max(self.peak_allocated, demand)
        if not len(served.batch.held):
            return
        # The real allocators leave held memory out of their figure.
        is_outside = (served.layout.owners == NONE) | served.is_real
        self.peak_held_inside = max(self.peak_held_inside, peak_demand(own.table, Kind.HOLD, was_made & ~is_outside))
        self.peak_held_outside = max(self.peak_held_outside, peak_demand(own.table, Kind.HOLD, was_made & is_outside))


def _reach(replayed: Analysis, first_pool: int) -> tuple[Rows, Rows, NDArray[np.int64]]:
    """The new allocators' blocks that lie in slabs, where each ends in its own; and for each slab the furthest end."""
    blocks = replayed.blocks
    inside = np.flatnonzero((blocks.parent != NONE) & (blocks.pool >= first_pool))
    slabs, reach = blocks.parent[inside].astype(np.intp), np.zeros(len(blocks), np.int64)
    ends = (blocks.address[inside] - blocks.address[slabs]).view(np.int64) + blocks.size[inside]
    np.maximum.at(reach, slabs, ends)
    return inside, ends, reach


def keep_reach(window: Analysis, first_pool: int) -> None:
    inside, ends, reach = _reach(window, first_pool)
    furthest = inside[ends == reach[window.blocks.parent[inside]]]
    window.past.keep_blocks(first_of_each(furthest, window.blocks.parent[furthest]))


def reached_bytes(replayed: Analysis, device: int, first_pool: int) -> int:
    """The peak of the new allocators' slabs, each counted up to the end of the furthest block that it ever held."""
    blocks, reach = replayed.blocks, _reach(replayed, first_pool)[2]
    slabs = np.flatnonzero((reach > 0) & (replayed.accounts.place == device))
    return Curve.of(blocks.alloc[slabs], blocks.reclaim[slabs], reach[slabs]).peak
