"""Puts a plan and the allocator's answers together into the trace of a replay. Both backends end here."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.replay.interleave import Interleaving, call_keys
from allotrace.replay.packing import column_of
from allotrace.replay.plan import CONTEXT, REGION_BITS, carried
from allotrace.replay.recording import Recording, Served, Step
from allotrace.replay.requests import CALL, CALL_COLUMNS, Kind, Reason
from allotrace.replay.spacing import Spacing
from allotrace.replay.spec import Spec
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.chunks import pieces
from allotrace.trace.events import COLUMNS, DEFAULTS, Events, Mask, Rows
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
_ANSWERS: Final = ("address", "memory", "source", "source_memory", "result", "value", "stream", "pool", "within")
"""The columns of the program's own events that depend on the allocator."""
_WORKED_ON: Final = ("request", "allocator", "op", "cuda_event", "memory", "flags")


class Assembler:
    """Is given a replay's windows in turn, and gives its trace in pieces. The allocators join `meta`'s pools."""

    def __init__(self, recording: Recording, meta: Meta) -> None:
        self._recording, self._meta = recording, meta
        self._numbering, self._spacing = BlockNumbering(), Spacing()
        self.ready, self.rest = self._spacing.ready, self._spacing.rest

    def add(self, step: Step, last_row: Row) -> None:
        """Up to the plan's `last_row`. It takes the calls out of the step, so as to let go of them early."""
        piece, covering = _Assembly(step, self._recording).trace(last_row, self._meta)
        self._numbering.fill(piece.events)
        self._spacing.add(piece, covering)


class _Calls(NamedTuple):
    """Those that a replay reaches."""

    keys: NDArray[np.int64]
    columns: dict[str, Any]
    builds: Rows  # those that build an allocator
    frees: Rows  # for each that was made in a free, the plan's row of that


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
        calls = []
        for turn, served in enumerate(step.served.values()):
            keys = [(number, ":".join(link.name for link in spec)) for number, spec in enumerate(served.layout.specs)]
            numbers = np.array([*map(list(kinds).index, keys), 0], np.int16)
            calls.append(own := self._take(served, numbers, int(vacant[turn]) << REGION_BITS))
            # The devices' events take turns at the ids, since it is not known how many each will need.
            ids = own["cuda_event"]
            own["cuda_event"] = np.where(
                ids == NONE, ids, ids * len(step.served) + turn + plan.whole.last_cuda_event + 1
            )
        self._calls = _joined(calls)

    def _take(self, served: Served, numbers: Rows, shift: int) -> dict[str, NDArray[Any]]:
        """Notes one device's answers, and gives its calls as columns. Their requests are the plan's."""
        chosen, (_, batch, layout, outcome, _) = served.own.chosen, served
        is_alone = len(chosen) == len(self._plan.requests)
        self._addresses[slice(-1) if is_alone else chosen] = _shifted(outcome.addresses, shift)
        if len(self._specs) > 1:
            self._allocator[chosen] = numbers[np.maximum(layout.owners, NONE)]
        for request, reason, free in outcome.failures.tolist():
            failed = batch.opener if request == NONE else request
            self._free_at_failure[int(chosen[failed])] = free
            if reason == Reason.POOL_LIMIT and layout.owners[failed] >= 0:
                limit = layout.limit_at(batch.first + failed - batch.start, layout.owners[failed])
                self._limit_at_failure[int(chosen[failed])] = limit or 0
        own, outcome.calls = _columns(outcome.calls), np.zeros(0, CALL)
        if not is_alone:
            own["request"] = append(chosen, NONE).take(own["request"])
        own["allocator"], own["address"] = numbers.take(own["allocator"]), _shifted(own["address"], shift)
        if (is_hint := own["op"] == Op.PREFETCH).any():
            own["value"] = np.where(is_hint, served.own.device, own["value"])
        return own | {"device": np.full(len(own["op"]), served.own.device, np.int16)}

    def _are(self, fact: Callable[[Spec], bool]) -> Mask:
        return np.array([fact(spec) for spec in self._specs], bool)

    def _placed_calls(self, last_row: Row) -> _Calls:
        plan, calls, self._calls = self._plan, self._calls, {}
        # The calls that build an allocator have no request. They follow the making of the default streams.
        asking_row = append(plan.requests["row"], np.int32(plan.start - 1)).take(calls["request"])
        if not (reached := asking_row <= last_row).all():
            calls, asking_row = {name: column[reached] for name, column in calls.items()}, asking_row[reached]
        builds = calls["request"] == NONE
        is_release = append(plan.is_release, False).take(calls["request"])
        # A pool's allocation is logged after its own calls, and its free before them.
        follows, hints = is_release.copy(), np.flatnonzero(calls["op"] == Op.PREFETCH)
        follows[hints] = self._are(lambda spec: spec.name == "prefetch")[calls["allocator"][hints]]
        # What is taken for an older block is as old as the block, and the waits that followed are not in the trace.
        taken = np.flatnonzero((calls["op"] == Op.ALLOC) & ~builds & (calls["flags"] & np.uint32(Flag.ASYNC) != 0))
        if len(taken):
            calls["flags"][taken] |= column_of(plan.trace.events, "flags")[asking_row[taken]] & np.uint32(Flag.IMPLICIT)

        columns: dict[str, Any] = {name: default for name, default in DEFAULTS.items() if name not in CONTEXT}
        columns |= {name: calls[name] for name in (*CALL_COLUMNS, "device")}
        columns |= {"name": self._names(calls), "within": plan.pool + calls["allocator"]}
        keys = call_keys(asking_row, follows | builds)
        return _Calls(keys, columns, np.flatnonzero(builds), asking_row.compress(is_release))

    def trace(self, last_row: Row, meta: Meta) -> tuple[Trace, Rows]:
        """The window's new rows; and those of frees, each once for every call that the allocator made in it."""
        plan, calls, happened = self._plan, self._placed_calls(last_row), self._happened()
        happened[last_row + 1 :] = False
        # In rounds, so that the plan is never unpacked whole beside the replay, and the calls' records go early.
        order = Interleaving(happened, calls.keys)
        merged = order.merge(self._answered(), calls.columns)
        for name in merged:
            del calls.columns[name]
        for names in (COLUMNS.keys() - {*merged, "block", "time", "duration"}, ("time", "duration")):
            merged |= order.merge({name: column_of(plan.trace.events, name) for name in names}, calls.columns)
        events = Events(**merged, block=np.broadcast_to(np.int32(NONE), len(merged["time"])))  # to be numbered
        row_of = order.row_of
        if plan.analysis.trace.numbers is not None:
            events.origin[:] = plan.analysis.trace.numbers[events.origin]
        self._begin(events, order.calls[calls.builds])

        trace = plan.trace.with_events(events, lambda table: carried(table, row_of))
        trace.meta = replace(meta, pools=[*meta.pools, *(spec.pool for spec in self._specs)])
        trace.names, pointers, pointees = list(trace.names), trace.pointers, plan.pointee.request
        if len(pointers) < len(pointees):
            pointees = pointees[happened.take(plan.trace.pointers["row"])]
        self._move(pointees, pointers["address"], pointers["memory"])
        covering = row_of.take(calls.frees)
        return trace, covering[covering != NONE]

    def _answered(self) -> dict[str, NDArray[Any]]:
        """The plan's columns that depend on the allocators, and those that lie beside them in the calls' records."""
        plan, names = self._plan, {*_ANSWERS, *CALL_COLUMNS}
        columns = {name: column_of(plan.trace.events, name, name in _ANSWERS) for name in names}
        events = replace(Events.of(0), **columns)
        self._judge_hints(events)
        self._move(plan.target.request, events.address, events.memory)
        sources, memory = events.source[plan.copies], events.source_memory[plan.copies]
        self._move(plan.copied.request, sources, memory)
        events.source[plan.copies], events.source_memory[plan.copies] = sources, memory
        if len(self._specs) > 1:
            self._name_pools(events)
        self._answer(events)
        return columns

    def _begin(self, events: Events, builds: Rows) -> None:
        """The default streams and the allocators are made first, for the sake of events that may come much later."""
        whole = self._plan.whole
        if not self._plan.analysis.past.is_first or not len(events):
            return
        events.origin[: whole.start] = [whole.streams.created.get(device, 0) for device in whole.default_streams]
        for index, device in self._recording.devices.items():
            rows, first = builds[events.device[builds] == index], device.requests["row"][device.opener]
            for name in ("thread", "stack"):
                getattr(events, name)[rows] = column_of(whole.trace.events, name)[first]
            events.origin[rows] = whole.analysis.trace.number(device.allocators.rows[device.opener])

    def _name_pools(self, events: Events) -> None:
        """The plan knows of one new pool. Give each allocator's events its own."""
        plan = self._plan
        is_new = events.pool == plan.pool
        events.pool[is_new] += self._allocator[plan.target.request[is_new]]
        events.within[events.within == plan.pool] += self._are(lambda spec: spec.library.follows_other_streams).argmax()

    def _happened(self) -> Mask:
        """False for the plan's rows that were carried, mark a request, undo a failed one, or suit another allocator."""
        requests = self._plan.requests
        happened = np.ones(len(self._plan.trace), bool)
        happened[self._plan.start if self._plan.analysis.past.is_first else 0 : self._plan.first_new] = False
        happened[self._plan.trims] = False
        if self._are(lambda spec: spec.library.frees_by_address).any():
            ends = self._plan.row_of[self._plan.rows_of(self._plan.whole.streams.untimely_ends)]
            happened[ends[ends != NONE]] = False
        retried = self._plan.retried
        for index in retried[requests["row"][retried] >= self._plan.first_new].tolist():
            request = requests[index]
            if request["kind"] == Kind.RELEASE:
                happened[request["row"]] = self._addresses[request["partner"]] != 0
            elif request["kind"] == Kind.HOLD:
                happened[request["row"]] = index in self._free_at_failure
        return happened

    @cached_property
    def _moves(self) -> NDArray[np.uint64]:
        """For each request and then NONE, how far its block is from where it was recorded."""
        return (self._addresses - self._plan.starts) * self._is_moved

    def _move(self, requests: Rows, addresses: NDArray[np.uint64], memory: NDArray[np.uint8]) -> None:
        """`requests` anchor the `addresses`."""
        for part in pieces(len(addresses)):
            some = requests[part].astype(np.intp)
            addresses[part] += self._moves.take(some)
            # A sum is quicker than a masked assignment.
            memory[part] += (self._of_requests(self._memory, some) - memory[part]) * self._is_moved.take(some)

    def _of_requests(self, facts: NDArray[Any], requests: Rows | slice) -> Any:
        """From a fact for each allocator, that for each of these requests; or the one that holds for all."""
        return facts[0] if (facts == facts[0]).all() else facts.take(self._allocator[requests])

    def _answer(self, events: Events) -> None:
        rows = self._plan.requests["row"]
        for request, free_bytes in self._free_at_failure.items():
            row = rows[request]
            events.result[row], events.address[row], events.value[row] = Result.OUT_OF_MEMORY, 0, free_bytes
            events.source[row] = self._limit_at_failure.get(request, 0)
        # A cache gives a block back to the stream that allocated it, whichever stream the program names.
        if (is_cached := self._of_requests(self._are(lambda spec: spec.library.is_cache), slice(-1))).any():
            events.stream[rows.compress(self._plan.is_release & is_cached)] = NONE

    def _judge_hints(self, events: Events) -> None:
        """The program's own prefetches and advice work on managed memory only. `events` are still as recorded."""
        rows = events.where(Op.PREFETCH, Op.ADVISE)
        rows = rows[self._is_moved[self._plan.target.request[rows]]]
        is_managed = self._memory[self._allocator[self._plan.target.request[rows]]] == Memory.MANAGED
        was_refused = (events.result[rows] == Result.INVALID_VALUE) & (events.memory[rows] == Memory.DEVICE)
        events.result[rows[~is_managed & (events.result[rows] == Result.SUCCESS)]] = Result.INVALID_VALUE
        events.result[rows[is_managed & was_refused & (events.size[rows] > 0)]] = Result.SUCCESS

    def _names(self, calls: dict[str, NDArray[Any]]) -> Rows:
        name = self._plan.name
        by_op = np.zeros(256, np.int32)
        by_op[list(_NAMES)] = [name(text) for text in _NAMES.values()]
        names: Rows = by_op.take(calls["op"])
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
    """Those that are worked on are copied out, in pieces, so that the records are read from memory only once."""
    copied = {name: np.empty(len(table), CALL[name]) for name in _WORKED_ON}
    for part in pieces(len(table)):
        for name, column in copied.items():
            column[part] = table[name][part]
    return {name: table[name] for name in CALL.names or ()} | copied


def _joined(calls: list[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    if len(calls) == 1:
        return calls[0]
    none = _columns(np.zeros(0, CALL)) | {"device": np.zeros(0, np.int16)}
    return {name: np.concatenate([own[name] for own in (none, *calls)]) for name in none}


def _shifted(addresses: NDArray[np.uint64], shift: int) -> NDArray[np.uint64]:
    shifted = addresses + np.uint64(shift)
    np.putmask(shifted, shifted == shift, 0)
    return shifted
