"""Puts a plan and the allocator's answers together into the trace of a replay. Both backends end here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.replay.plan import REGION_BITS, Anchors, blank, carried
from allotrace.replay.recording import Recording, Served, Step
from allotrace.replay.requests import CALL, CALL_COLUMNS, Kind, Reason
from allotrace.replay.spacing import Spacing
from allotrace.replay.spec import Spec
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.chunks import pieces
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.trace import Trace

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


class Assembler:
    """Is given a replay's windows in turn, and gives its trace in pieces. The allocators join `meta`'s pools."""

    def __init__(self, recording: Recording, meta: Meta) -> None:
        self._recording, self._meta = recording, meta
        self._numbering, self._spacing = BlockNumbering(), Spacing()
        self.ready, self.rest = self._spacing.ready, self._spacing.rest

    def add(self, step: Step, last_row: Row) -> None:
        """Up to the plan's `last_row`."""
        piece, covering = _Assembly(step, self._recording).trace(last_row, self._meta)
        self._numbering.fill(piece.events)
        self._spacing.add(piece, covering)


class _Assembly:
    def __init__(self, step: Step, recording: Recording) -> None:
        self._plan = plan = step.plan
        self._recording, self._is_moved = recording, plan.is_moved
        # The devices' allocators of one kind are one pool of the trace, as in a recording.
        kinds: dict[tuple[int, str], Spec] = {}
        for served in step.served.values():
            for number, spec in enumerate(served.layout.specs):
                kinds.setdefault((number, ":".join(link.name for link in spec)), spec)
        self._specs = list(kinds.values()) or [Spec("cuda")]
        is_managed = self._are(lambda spec: spec.base == "managed")
        self._memory = np.where(is_managed, Memory.MANAGED, Memory.DEVICE).astype(np.uint8)
        """For each allocator."""
        # One more entry stands for NONE.
        self._allocator = np.zeros(len(plan.requests) + 1, np.int16)
        self._addresses = np.zeros(len(plan.requests) + 1, np.uint64)
        self._limit_at_failure: dict[int, int] = {}
        self._free_at_failure: dict[int, int] = {}
        # New addresses must not be mistaken for those that stay as recorded.
        vacant = 1 + np.resize(np.argsort(plan.whole.taken_regions[1:], kind="stable"), len(step.served))
        calls = [{name: np.zeros(0, CALL[name]) for name in CALL.names or ()} | {"device": np.zeros(0, np.int16)}]
        for turn, served in enumerate(step.served.values()):
            keys = [(number, ":".join(link.name for link in spec)) for number, spec in enumerate(served.layout.specs)]
            numbers = np.array([*map(list(kinds).index, keys), 0], np.int16)
            calls.append(own := self._take(served, numbers, int(vacant[turn]) << REGION_BITS))
            # The devices' events take turns at the ids, since it is not known how many each will need.
            ids = own["cuda_event"]
            own["cuda_event"] = np.where(
                ids == NONE, ids, ids * len(step.served) + turn + plan.whole.last_cuda_event + 1
            )
        self._calls = (
            calls[1] if len(calls) == 2 else {name: np.concatenate([own[name] for own in calls]) for name in calls[0]}
        )

    def _take(self, served: Served, numbers: Rows, shift: int) -> dict[str, NDArray[Any]]:
        """Notes one device's answers, and gives its calls as columns. Their requests are the plan's."""
        chosen, (_, batch, layout, outcome, _) = served.own.chosen, served
        self._addresses[chosen] = _shifted(outcome.addresses, shift)
        if len(self._specs) > 1:
            self._allocator[chosen] = numbers[np.maximum(layout.owners, NONE)]
        for request, reason, free in outcome.failures.tolist():
            failed = batch.opener if request == NONE else request
            self._free_at_failure[int(chosen[failed])] = free
            if reason == Reason.POOL_LIMIT and layout.owners[failed] >= 0:
                limit = layout.limit_at(batch.first + failed - batch.start, layout.owners[failed])
                self._limit_at_failure[int(chosen[failed])] = limit or 0
        own = _columns(outcome.calls)
        own["request"], own["allocator"] = np.append(chosen, NONE).take(own["request"]), numbers.take(own["allocator"])
        own["address"] = _shifted(own["address"], shift)
        own["value"][own["op"] == Op.PREFETCH] = served.own.device
        return own | {"device": np.full(len(outcome.calls), served.own.device, np.int16)}

    def _are(self, fact: Callable[[Spec], bool]) -> Mask:
        return np.array([fact(spec) for spec in self._specs], bool)

    def trace(self, last_row: Row, meta: Meta) -> tuple[Trace, Rows]:
        """The window's new rows; and those of frees, each once for every call that the allocator made in it."""
        plan, requests, calls = self._plan, self._plan.requests, self._calls
        rows = np.flatnonzero(self._happened()[: last_row + 1])
        # The calls that build an allocator come before the program's, and have no request.
        asking_row = np.append(requests["row"], np.int32(0))[calls["request"]]
        if not (reached := asking_row <= last_row).all():
            calls, asking_row = {name: column[reached] for name, column in calls.items()}, asking_row[reached]
        builds = calls["request"] == NONE
        is_release = np.append(requests["kind"] == Kind.RELEASE, False)[calls["request"]]
        # A pool's allocation is logged after its own calls, and its free before them.
        is_outermost = self._are(lambda spec: spec.name == "prefetch")[calls["allocator"]]
        follows = np.where(calls["op"] == Op.PREFETCH, is_outermost, is_release)
        keys = 3 * asking_row.astype(np.int64) + 2 * follows - 1
        keys[builds] = 3 * plan.start - 2
        order = np.argsort(np.concatenate([3 * rows, keys]), kind="stable")
        places = np.empty(len(order), np.intp)
        places[order] = np.arange(len(order))
        places, inner = places[: len(rows)], places[len(rows) :]
        row_of = np.full(len(plan.trace), NONE, np.int32)
        row_of[rows] = places

        # Each call starts as a copy of the row that asked for it.
        copied = np.concatenate([rows, asking_row]).take(order)
        events = plan.trace.events[copied]
        self._move(plan.target, copied, events.address, events.memory)
        self._move(plan.source, copied, events.source, events.source_memory)
        if len(self._specs) > 1:
            self._name_pools(events, rows, places)
        self._answer(events, row_of)
        self._judge_hints(events, row_of)
        columns = {name: calls[name] for name in CALL_COLUMNS if name != "op"}
        blank(
            events,
            inner,
            calls["op"].astype(np.uint8, copy=False),
            name=self._names(calls),
            within=plan.pool + calls["allocator"],
            **columns,
        )
        # What is taken for an older block is as old as the block, and the waits that followed are not in the trace.
        taken = np.flatnonzero((calls["op"] == Op.ALLOC) & ~builds & (calls["flags"] & np.uint32(Flag.ASYNC) != 0))
        events.flags[inner[taken[plan.trace.events.has(Flag.IMPLICIT, asking_row[taken])]]] |= np.uint32(Flag.IMPLICIT)
        if plan.analysis.trace.numbers is not None:
            events.origin[:] = plan.analysis.trace.numbers[events.origin]
        events.device[inner] = calls["device"]
        self._begin(events, inner[builds])

        trace = plan.trace.with_events(events, lambda table: carried(table, row_of))
        trace.meta = replace(meta, pools=[*meta.pools, *(spec.pool for spec in self._specs)])
        trace.names, pointers = list(trace.names), trace.pointers
        kept = np.flatnonzero(row_of.take(plan.trace.pointers["row"]) != NONE)
        self._move(plan.pointee, kept, pointers["address"], pointers["memory"])
        covering = row_of[asking_row[is_release]]
        return trace, covering[covering != NONE]

    def _begin(self, events: Events, builds: Rows) -> None:
        """The default streams and the allocators are made first, for the sake of events that may come much later."""
        whole = self._plan.whole
        if not self._plan.analysis.past.is_first or not len(events):
            return
        events.origin[: whole.start] = [whole.streams.created.get(device, 0) for device in whole.default_streams]
        for index, device in self._recording.devices.items():
            rows, first = builds[events.device[builds] == index], device.requests["row"][device.opener]
            events.thread[rows], events.stack[rows] = whole.trace.events.thread[first], whole.trace.events.stack[first]
            events.origin[rows] = device.allocators.own.numbers[device.opener]

    def _name_pools(self, events: Events, rows: Rows, places: Rows) -> None:
        """The plan knows of one new pool. Give each allocator's events its own."""
        plan = self._plan
        is_new = events.pool[places] == plan.pool
        events.pool[places[is_new]] += self._allocator[plan.target.request[rows[is_new]]]
        events.within[events.within == plan.pool] += self._are(lambda spec: spec.library.follows_other_streams).argmax()

    def _happened(self) -> Mask:
        """False for the plan's rows that were carried, mark a request, undo a failed one, or suit another allocator."""
        requests = self._plan.requests
        happened = np.ones(len(self._plan.trace), bool)
        happened[self._plan.start if self._plan.analysis.past.is_first else 0 : self._plan.first_new] = False
        happened[requests["row"][requests["kind"] == Kind.TRIM]] = False
        if self._are(lambda spec: spec.library.frees_by_address).any():
            ends = self._plan.row_of[self._plan.rows_of(self._plan.whole.streams.untimely_ends)]
            happened[ends[ends != NONE]] = False
        for index in np.flatnonzero(requests["may_fail"] & (requests["row"] >= self._plan.first_new)).tolist():
            request = requests[index]
            if request["kind"] == Kind.RELEASE:
                happened[request["row"]] = self._addresses[request["partner"]] != 0
            elif request["kind"] == Kind.HOLD:
                happened[request["row"]] = index in self._free_at_failure
        return happened

    def _move(self, anchors: Anchors, rows: Rows, addresses: NDArray[np.uint64], memory: NDArray[np.uint8]) -> None:
        """`rows` gives the anchor of each of the `addresses`."""
        for part in pieces(len(rows)):
            requests = anchors.request.take(rows[part]).astype(np.intp)
            if (is_moved := self._is_moved.take(requests)).any():
                moved = self._addresses.take(requests) + anchors.offset.take(rows[part])
                np.putmask(addresses[part], is_moved, moved)
                np.putmask(memory[part], is_moved, self._of_requests(self._memory, requests))

    def _of_requests(self, facts: NDArray[Any], requests: Rows | slice) -> Any:
        """From a fact for each allocator, that for each of these requests; or the one that holds for all."""
        return facts[0] if (facts == facts[0]).all() else facts.take(self._allocator[requests])

    def _answer(self, events: Events, row_of: Rows) -> None:
        requests = self._plan.requests
        for request, free_bytes in self._free_at_failure.items():
            if (row := row_of[requests["row"][request]]) != NONE:
                events.result[row], events.address[row], events.value[row] = Result.OUT_OF_MEMORY, 0, free_bytes
                events.source[row] = self._limit_at_failure.get(request, 0)
        # A cache gives a block back to the stream that allocated it, whichever stream the program names.
        if (is_cached := self._of_requests(self._are(lambda spec: spec.library.is_cache), slice(-1))).any():
            rows = row_of.take(requests["row"].compress((requests["kind"] == Kind.RELEASE) & is_cached))
            events.stream[rows[rows != NONE]] = NONE

    def _judge_hints(self, events: Events, row_of: Rows) -> None:
        """The program's own prefetches and advice work on managed memory only."""
        recorded = self._plan.trace.events
        rows = recorded.where(Op.PREFETCH, Op.ADVISE)
        rows = rows[(row_of[rows] != NONE) & self._is_moved[self._plan.target.request[rows]]]
        places = row_of[rows]
        is_managed = self._memory[self._allocator[self._plan.target.request[rows]]] == Memory.MANAGED
        events.result[places[~is_managed & (recorded.result[rows] == Result.SUCCESS)]] = Result.INVALID_VALUE
        was_refused = (recorded.result[rows] == Result.INVALID_VALUE) & (recorded.memory[rows] == Memory.DEVICE)
        events.result[places[is_managed & was_refused & (recorded.size[rows] > 0)]] = Result.SUCCESS

    def _names(self, calls: dict[str, NDArray[Any]]) -> Rows:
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


def _columns(table: NDArray[np.void]) -> dict[str, NDArray[Any]]:
    """In pieces, so that the records are read from memory once, and not once for each field."""
    columns = {name: np.empty(len(table), table.dtype[name]) for name in table.dtype.names or ()}
    for part in pieces(len(table)):
        for name, column in columns.items():
            column[part] = table[name][part]
    return columns


def _shifted(addresses: NDArray[np.uint64], shift: int) -> NDArray[np.uint64]:
    return np.where(addresses == 0, addresses, addresses + np.uint64(shift))
