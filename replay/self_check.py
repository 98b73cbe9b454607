"""Compares the replay of the recorded allocators with the recording, request by request."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from allotrace.analysis.model.step_curve import Curve
from allotrace.replay.libraries.base import PASSING_KINDS
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.requests import Kind, Outcome
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag
from allotrace.units import format_bytes


@dataclass(frozen=True)
class Agreement:
    recorded_bytes: int | None  # the recorded peak reserve; None where the trace does not show it
    parts_at: Row | None = None  # the first recorded event at which the replay differs
    parting: str = ""

    @property
    def sentence(self) -> str:
        if self.parting:
            return self.parting
        if self.recorded_bytes is None:
            return (
                "Each request ends as recorded. The trace does not show all that was reserved, so that is an estimate."
            )
        return "The replay agrees with the recording: each request ends as it did, with the same bytes reserved."

    def to_json(self) -> dict[str, Any]:
        return {
            "agrees": self.parts_at is None,
            "parts_at_event": self.parts_at,
            "recorded_peak_reserved_bytes": self.recorded_bytes,
        }


def compare(device: RecordedDevice, outcome: Outcome) -> Agreement:
    recorded, requests = device.allocators, device.requests
    blocks = recorded.analysis.blocks
    is_asked = np.isin(requests["kind"], (Kind.ALLOCATE, Kind.HOLD))
    failed = np.zeros(len(requests), bool)
    failed[np.maximum(outcome.failures["request"], 0)] = True
    differs = failed != (requests["may_fail"] & is_asked)
    # A failure that the program got over may have had a cause that came and went.
    differs[np.setdiff1d(np.flatnonzero(differs & ~failed), device.room.failures)] = False

    peak, expected = None, np.zeros(len(requests), np.int64)
    if all(allocator.is_seen for allocator in recorded):
        made = recorded.blocks[is_asked & (recorded.blocks != NONE) & (recorded.owners != NONE)]
        held = np.concatenate([made[blocks.parent[made] == NONE], *(allocator.slabs for allocator in recorded)])
        curve = Curve.of(blocks.alloc[held], blocks.reclaim[held], blocks.size[held])
        peak, expected = curve.peak, _by_request(device, held).sample(recorded.rows)
        is_comparable = (requests["kind"] == Kind.ALLOCATE) & (recorded.rows >= device.start)
        differs |= is_comparable & (expected != outcome.reserved.view(np.int64))
    if differs.any():
        index = int(differs.argmax())
        row, size = Row(recorded.rows[index]), format_bytes(int(requests["size"][index]))
        if failed[index] != requests["may_fail"][index]:
            how = "fails, which the run got" if failed[index] else "is served, which the run was refused"
        else:
            bytes_ = format_bytes(int(outcome.reserved[index])), format_bytes(int(expected[index]))
            how = "leaves {} reserved, where the run had {}".format(*bytes_)
        return Agreement(peak, row, f"The replay parts from the recording at event {row}: a request for {size} {how}.")
    if peak is not None and peak != outcome.peak_reserved_bytes:
        row, sizes = curve.peak_row, (format_bytes(outcome.peak_reserved_bytes), format_bytes(peak))
        return Agreement(
            peak, row, "The replay parts from the recording: it peaks at {}, and the run did at {}.".format(*sizes)
        )
    return Agreement(peak)


def _by_request(device: RecordedDevice, held: Rows) -> Curve:
    """Moves each slab to the request that caused it, since another thread's request may come in between."""
    analysis = device.allocators.analysis
    blocks, meta = analysis.blocks, analysis.trace.meta
    starts, ends = blocks.alloc[held], blocks.reclaim[held]
    if len(np.unique(analysis.events.thread[device.allocators.rows])) == 1:
        return Curve.of(starts, ends, blocks.size[held])
    slabs, first = np.unique(blocks.parent, return_index=True)
    tenant = np.full(len(blocks) + 1, NONE)
    tenant[slabs] = first
    tenant = tenant[held]
    pool, alloc = blocks.pool[tenant], blocks.alloc[tenant]
    is_grown = (tenant != NONE) & (starts >= device.start) & (analysis.events.within[starts] == pool)
    is_grown &= ~analysis.events.has(Flag.VIRTUAL, starts) & np.isin(alloc, device.allocators.rows)
    is_passed_on = is_grown & np.array([each.kind in PASSING_KINDS for each in meta.pools])[pool]
    starts, ends = np.where(is_grown, alloc, starts), np.where(is_passed_on, blocks.reclaim[tenant], ends)
    return Curve.of(starts, ends, blocks.size[held])
