"""Puts a plan and the allocator's answers together into the trace of a replay. Both backends end here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.replay.layout import Layout
from allotrace.replay.plan import Anchors, Plan, blank, carried
from allotrace.replay.requests import CALL, CALL_COLUMNS, Kind, Outcome, Reason
from allotrace.replay.spec import Spec
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.chunks import pieces
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.trace import Trace

_REGION_BITS: Final = 50

_NAMES: Final = {
    Op.ALLOC: "cudaMalloc",
    Op.FREE: "cudaFree",
    Op.PREFETCH: "cudaMemPrefetchAsync",
    Op.STREAM_SYNC: "cudaStreamSynchronize",
    Op.STREAM_WAIT: "cudaStreamWaitEvent",
    Op.EVENT_CREATE: "cudaEventCreateWithFlags",
    Op.EVENT_RECORD: "cudaEventRecord",
    Op.DEVICE_SYNC: "cudaDeviceSynchronize",
}
ALLOCATOR_OPS: Final = tuple(_NAMES)
"""The allocator's calls that a replay keeps."""


def assemble(plan: Plan, layouts: dict[int, Layout], outcomes: dict[int, Outcome], last_row: Row, meta: Meta) -> Trace:
    """The replay up to the plan's `last_row`. Both dicts are by device. The allocators are added to `meta`'s pools."""
    return _Assembly(plan, layouts, outcomes).trace(last_row, meta)


class _Assembly:
    def __init__(self, plan: Plan, layouts: dict[int, Layout], outcomes: dict[int, Outcome]) -> None:
        self._plan = plan
        # The devices' allocators of one kind are one pool of the trace, as in a recording.
        kinds: dict[tuple[int, str], Spec] = {}
        for layout in layouts.values():
            for number, spec in enumerate(layout.specs):
                kinds.setdefault((number, ":".join(link.name for link in spec)), spec)
        self._specs = list(kinds.values()) or [Spec("cuda")]
        # One more entry stands for NONE.
        self._allocator = np.zeros(len(plan.requests) + 1, np.int16)
        self._addresses = np.zeros(len(plan.requests) + 1, np.uint64)
        self._limit_at_failure: dict[int, int] = {}
        self._is_moved = np.append(plan.requests["kind"] == Kind.ALLOCATE, False)
        self._free_at_failure: dict[int, int] = {}
        calls, builders, devices = [np.zeros(0, CALL)], [np.zeros(0, bool)], [np.zeros(0, np.int16)]
        next_event = int(plan.trace.events.cuda_event.max(initial=NONE)) + 1
        for (device, outcome), shift in zip(outcomes.items(), self._vacant_regions(len(outcomes)), strict=True):
            chosen, table = plan.on(device)
            first = int(np.argmax(table["kind"] == Kind.ALLOCATE))
            self._addresses[chosen] = _shifted(outcome.addresses, shift)
            layout = layouts[device]
            keys = [(number, ":".join(link.name for link in spec)) for number, spec in enumerate(layout.specs)]
            numbers = np.array([*map(list(kinds).index, keys), 0], np.int16)
            self._allocator[chosen] = numbers[np.maximum(layout.owners, NONE)]
            for request, reason, free in outcome.failures.tolist():
                failed = first if request == NONE else request
                self._free_at_failure[int(chosen[failed])] = free
                if reason == Reason.POOL_LIMIT and layout.owners[failed] >= 0:
                    self._limit_at_failure[int(chosen[failed])] = layout.limit_at(failed, layout.owners[failed]) or 0
            own = outcome.calls.view(np.uint8).copy().view(CALL)
            builders.append(own["request"] == NONE)
            own["request"] = chosen[np.where(builders[-1], first, own["request"])]
            own["allocator"] = numbers[own["allocator"]]
            own["address"] = _shifted(own["address"], shift)
            own["cuda_event"][own["cuda_event"] != NONE] += next_event
            own["value"][own["op"] == Op.PREFETCH] = device
            next_event = max(next_event, int(own["cuda_event"].max(initial=NONE)) + 1)
            calls.append(own)
            devices.append(np.full(len(own), device, np.int16))
        self._calls = np.concatenate([own.view(np.uint8) for own in calls]).view(CALL)  # records would copy slowly
        self._builds, self._devices = np.concatenate(builders), np.concatenate(devices)
        self._memory = np.where(self._are(lambda spec: spec.base == "managed"), Memory.MANAGED, Memory.DEVICE).astype(
            np.uint8
        )
        """For each allocator."""

    def _are(self, fact: Callable[[Spec], bool]) -> Mask:
        return np.array([fact(spec) for spec in self._specs], bool)

    def _vacant_regions(self, count: int) -> list[int]:
        """Where new addresses cannot be mistaken for those that stay as recorded."""
        plan = self._plan
        events = plan.trace.events
        taken = np.zeros(1 << 64 - _REGION_BITS, bool)
        for anchors, addresses in (
            (plan.target, events.address),
            (plan.source, events.source),
            (plan.pointee, plan.trace.pointers["address"]),
        ):
            high = np.flatnonzero(addresses >= 1 << _REGION_BITS)
            taken[addresses[high[~self._is_moved[anchors.request[high]]]] >> np.uint64(_REGION_BITS)] = True
        return [int(region) << _REGION_BITS for region in 1 + np.resize(np.argsort(taken[1:], kind="stable"), count)]

    def trace(self, last_row: Row, meta: Meta) -> Trace:
        plan, requests = self._plan, self._plan.requests
        rows = np.flatnonzero(self._happened()[: last_row + 1])
        asked = requests.take(self._calls["request"])
        reached = (asked["row"] <= last_row) | self._builds
        calls, asked, builds = self._calls.compress(reached), asked.compress(reached), self._builds[reached]
        # A pool's allocation is logged after its own calls, and its free before them.
        side = np.where((asked["kind"] == Kind.RELEASE) | (calls["op"] == Op.PREFETCH), 1, -1)
        side[(calls["op"] == Op.PREFETCH) & self._are(lambda spec: spec.name != "prefetch")[calls["allocator"]]] = -1
        keys = np.where(builds, 3 * plan.start - 2, 3 * asked["row"].astype(np.int64) + side)
        order = np.argsort(np.concatenate([3 * rows, keys]), kind="stable")
        places = np.empty(len(order), np.intp)
        places[order] = np.arange(len(order))
        places, inner = places[: len(rows)], places[len(rows) :]
        row_of = np.full(len(plan.trace), NONE, np.int32)
        row_of[rows] = places

        events = plan.trace.events[np.concatenate([rows, asked["row"]])[order]]
        self._move(plan.target, rows, places, events.address, events.memory)
        self._move(plan.source, rows, places, events.source, events.source_memory)
        if len(self._specs) > 1:
            self._name_pools(events, rows, places)
        self._answer(events, row_of)
        self._judge_hints(events, rows, places)
        columns = {name: calls[name] for name in CALL_COLUMNS if name != "op"}
        blank(events, inner, calls["op"], name=self._names(calls), within=plan.pool + calls["allocator"], **columns)
        events.device[inner] = self._devices[reached]
        # What is taken for an older block is as old as the block, and the waits that followed are not in the trace.
        is_older = (calls["op"] == Op.ALLOC) & ~builds & plan.trace.events.has(Flag.IMPLICIT, asked["row"])
        events.flags[inner[is_older & events.has(Flag.ASYNC, inner)]] |= np.uint32(Flag.IMPLICIT)
        events.time[inner[builds]] = events.time[0] if len(events) else 0
        covering = row_of[asked["row"][asked["kind"] == Kind.RELEASE]]
        _space_out(events, covering[covering != NONE])
        BlockNumbering().fill(events)

        trace = plan.trace.with_events(events, lambda table: carried(table, row_of))
        trace.meta = replace(meta, pools=[*meta.pools, *(spec.pool for spec in self._specs)])
        trace.names, pointers = list(trace.names), trace.pointers
        kept = np.flatnonzero(row_of[plan.trace.pointers["row"]] != NONE)
        self._move(plan.pointee, kept, np.arange(len(kept)), pointers["address"], pointers["memory"])
        return trace

    def _name_pools(self, events: Events, rows: Rows, places: Rows) -> None:
        """The plan knows of one new pool. Give each allocator's events its own."""
        plan = self._plan
        is_new = events.pool[places] == plan.pool
        events.pool[places[is_new]] += self._allocator[plan.target.request[rows[is_new]]]
        events.within[events.within == plan.pool] += self._are(lambda spec: spec.library.follows_other_streams).argmax()

    def _happened(self) -> Mask:
        """False for the plan's rows that only mark a request, undo one which failed, or suit another allocator."""
        requests = self._plan.requests
        happened = np.ones(len(self._plan.trace), bool)
        happened[requests["row"][requests["kind"] == Kind.TRIM]] = False
        if self._are(lambda spec: spec.library.frees_by_address).any():
            happened[self._plan.untimely_stream_ends()] = False
        for index in np.flatnonzero(requests["may_fail"]).tolist():
            request = requests[index]
            if request["kind"] == Kind.RELEASE:
                happened[request["row"]] = self._addresses[request["partner"]] != 0
            elif request["kind"] == Kind.HOLD:
                happened[request["row"]] = index in self._free_at_failure
        return happened

    def _move(
        self, anchors: Anchors, rows: Rows, places: Rows, addresses: NDArray[np.uint64], memory: NDArray[np.uint8]
    ) -> None:
        for part in pieces(len(rows)):
            requests = anchors.request[rows[part]].astype(np.intp)
            moved = np.flatnonzero(self._is_moved[requests])
            at = places[part][moved]
            addresses[at] = self._addresses[requests[moved]] + anchors.offset[rows[part][moved]]
            memory[at] = self._memory[self._allocator[requests[moved]]]

    def _answer(self, events: Events, row_of: Rows) -> None:
        requests = self._plan.requests
        for request, free_bytes in self._free_at_failure.items():
            if (row := row_of[requests["row"][request]]) != NONE:
                events.result[row], events.address[row], events.value[row] = Result.OUT_OF_MEMORY, 0, free_bytes
                events.source[row] = self._limit_at_failure.get(request, 0)
        # A cache gives a block back to the stream that allocated it, whichever stream the program names.
        is_cached = self._are(lambda spec: spec.library.is_cache)[self._allocator[:-1]]
        rows = row_of[requests["row"][(requests["kind"] == Kind.RELEASE) & is_cached]]
        events.stream[rows[rows != NONE]] = NONE

    def _judge_hints(self, events: Events, rows: Rows, places: Rows) -> None:
        """The program's own prefetches and advice work on managed memory only."""
        recorded = self._plan.trace.events
        hints = np.flatnonzero(np.isin(recorded.op[rows], (Op.PREFETCH, Op.ADVISE)))
        hints = hints[self._is_moved[self._plan.target.request[rows[hints]]]]
        rows, places = rows[hints], places[hints]
        is_managed = self._memory[self._allocator[self._plan.target.request[rows]]] == Memory.MANAGED
        events.result[places[~is_managed & (recorded.result[rows] == Result.SUCCESS)]] = Result.INVALID_VALUE
        was_refused = (recorded.result[rows] == Result.INVALID_VALUE) & (recorded.memory[rows] == Memory.DEVICE)
        events.result[places[is_managed & was_refused & (recorded.size[rows] > 0)]] = Result.SUCCESS

    def _names(self, calls: NDArray[np.void]) -> Rows:
        name = self._plan.name
        by_op = np.zeros(256, np.int32)
        by_op[list(_NAMES)] = [name(text) for text in _NAMES.values()]
        names: Rows = by_op[calls["op"]]
        allocs, frees = calls["op"] == Op.ALLOC, calls["op"] == Op.FREE
        names[allocs & (calls["memory"] == Memory.MANAGED)] = name("cudaMallocManaged")
        for flag, alloc, free in (
            (Flag.ASYNC, "cudaMallocFromPoolAsync", "cudaFreeAsync"),
            (Flag.VIRTUAL, "cuMemMap", "cuMemUnmap"),
        ):
            has_flag = calls["flags"] & np.uint32(flag) != 0
            names[allocs & has_flag], names[frees & has_flag] = name(alloc), name(free)
        return names


def _shifted(addresses: NDArray[np.uint64], shift: int) -> NDArray[np.uint64]:
    return np.where(addresses == 0, addresses, addresses + np.uint64(shift))


def _space_out(events: Events, covering: Rows) -> None:
    """Give every row a nanosecond of its own, and keep which calls had returned when each other began.

    A row lasts over one more of the rows after it for each time it is listed in `covering`.
    """
    rows = np.arange(len(events))
    # Most calls return before the next begins, and need no search.
    long = np.flatnonzero((events.time + events.duration)[:-1] > events.time[1:])
    events.duration[long] += np.searchsorted(events.time, events.time[long] + events.duration[long]) - long - 1
    events.duration += 1 + np.bincount(covering, minlength=len(events))
    events.time += rows
