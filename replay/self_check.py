"""Compares the replay of the recorded allocators with the recording, request by request."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from allotrace.analysis.model.past import NEVER
from allotrace.analysis.model.step_curve import Curve
from allotrace.replay.batch import Batch
from allotrace.replay.device_requests import DeviceRequests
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


class Comparison:
    """Is given one device's batches in turn. Events are named by number."""

    def __init__(self, device: RecordedDevice) -> None:
        self._recorded = recorded = device.allocators
        analysis, blocks = recorded.analysis, recorded.analysis.blocks
        self._is_seen = all(allocator.is_seen for allocator in recorded)
        self._start = analysis.trace.number(device.start) if device.start < len(analysis.events) else NEVER
        self._lasting = recorded.own.numbers[device.room.failures]
        threads = analysis.events.thread[recorded.rows]
        self._has_threads = bool((threads != threads[0]).any())
        slabs = np.concatenate([blocks.alloc[:0], *(allocator.slabs for allocator in recorded)])
        self._slabs, self._owners = self._numbers(recorded.own, slabs), np.unique(recorded.plan.selection.owner[slabs])
        self._known = self._numbers(recorded.own, np.flatnonzero(blocks.is_slab))
        self._grown = self._slabs[self._tenants(recorded.own, slabs) != NONE] if self._has_threads else self._slabs[:0]
        self._parted: tuple[Row, str] | None = None
        self._peak, self._peak_event = 0, Row(NONE)

    def add(self, own: DeviceRequests, batch: Batch, outcome: Outcome) -> None:
        requests, blocks = own.table, own.analysis.blocks
        is_asked = (requests["kind"] == Kind.ALLOCATE) | (requests["kind"] == Kind.HOLD)
        failed, indices = np.zeros(len(requests), bool), outcome.failures["request"]
        failed[np.where(indices == NONE, batch.opener, indices)] = True
        differs = failed != (requests["may_fail"] & is_asked)
        # A failure that the program got over may have had a cause that came and went.
        served = np.flatnonzero(differs & ~failed)
        differs[served] = np.isin(own.numbers[served], self._lasting)

        expected = np.zeros(len(requests), np.int64)
        if self._is_seen:
            made = own.blocks[is_asked & (own.blocks != NONE) & (batch.owners != NONE)]
            held = np.concatenate([made[blocks.parent[made] == NONE], self._slabs_in(own)])
            curve = Curve.of(blocks.alloc[held], blocks.reclaim[held], blocks.size[held])
            if curve.peak > self._peak:
                self._peak, self._peak_event = curve.peak, Row(own.analysis.trace.number(curve.peak_row))
            expected = (self._by_request(own, held) if self._has_threads else curve).sample(own.rows)
            is_comparable = (requests["kind"] == Kind.ALLOCATE) & (own.numbers >= self._start)
            differs |= is_comparable & (expected != outcome.reserved.view(np.int64))
        differs[: own.start] = False
        if differs.any() and not self._parted:
            index = int(differs.argmax())
            event, size = Row(own.numbers[index]), format_bytes(int(requests["size"][index]))
            if failed[index] != requests["may_fail"][index]:
                how = "fails, which the run got" if failed[index] else "is served, which the run was refused"
            else:
                bytes_ = format_bytes(int(outcome.reserved[index])), format_bytes(int(expected[index]))
                how = "leaves {} reserved, where the run had {}".format(*bytes_)
            self._parted = event, f"The replay parts from the recording at event {event}: a request for {size} {how}."

    def agreement(self, peak_reserved: int) -> Agreement:
        peak = self._peak if self._is_seen else None
        if self._parted:
            return Agreement(peak, *self._parted)
        if peak is None or peak == peak_reserved:
            return Agreement(peak)
        peaks = f"it peaks at {format_bytes(peak_reserved)}, and the run did at {format_bytes(peak)}"
        return Agreement(peak, self._peak_event, f"The replay parts from the recording: {peaks}.")

    @staticmethod
    def _numbers(own: DeviceRequests, blocks: Rows) -> Rows:
        return own.analysis.trace.numbers_of(own.analysis.blocks.alloc[blocks])

    def _slabs_in(self, own: DeviceRequests) -> Rows:
        """The allocators' own. The last window lacks most of those of a pool that passes each request on."""
        selection = own.plan.selection
        slabs = np.flatnonzero(selection.old_slabs & (own.analysis.accounts.place == own.device))
        numbers = self._numbers(own, slabs)
        is_passed_on = ~np.isin(numbers, self._known) & np.isin(selection.owner[slabs], self._owners)
        return np.asarray(slabs[np.isin(numbers, self._slabs) | is_passed_on])

    def _tenants(self, own: DeviceRequests, slabs: Rows) -> Rows:
        """For each slab that a request caused, that request's block; else NONE."""
        events, blocks = own.analysis.events, own.analysis.blocks
        parents, first = np.unique(blocks.parent, return_index=True)
        tenant = np.full(len(blocks) + 1, NONE)
        tenant[parents] = first
        tenant, starts = tenant[slabs], blocks.alloc[slabs]
        is_grown = (tenant != NONE) & (self._numbers(own, slabs) >= self._start) & ~events.has(Flag.VIRTUAL, starts)
        is_grown &= (events.within[starts] == blocks.pool[tenant]) & np.isin(blocks.alloc[tenant], own.rows)
        return np.where(is_grown, tenant, NONE)

    def _by_request(self, own: DeviceRequests, held: Rows) -> Curve:
        """Moves each slab to the request that caused it, since another thread's request may come in between."""
        blocks, tenant = own.analysis.blocks, self._tenants(own, held)
        is_due = (tenant != NONE) | ~np.isin(self._numbers(own, held), self._grown)  # and not in a later window
        held, tenant = held[is_due], tenant[is_due]
        passes_on = np.array([each.kind in PASSING_KINDS for each in own.analysis.trace.meta.pools])
        starts = blocks.alloc[np.where(tenant != NONE, tenant, held)]
        ends = blocks.reclaim[np.where((tenant != NONE) & passes_on[blocks.pool[tenant]], tenant, held)]
        return Curve.of(starts, ends, blocks.size[held])
