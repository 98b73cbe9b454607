"""The program without its allocator: the events that any replay repeats, and the requests among them."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.access.new_owners import is_copy_of_new_owner, is_pointer_of_new_owner
from allotrace.analysis.model.failed_allocations import FailureOutcome
from allotrace.arrays import append
from allotrace.replay.allocators import MAX_BYTES
from allotrace.replay.requests import REQUEST, Kind, peak_demand
from allotrace.replay.selection import Selection, of_blocks
from allotrace.replay.streams import PlanStreams, looked_up
from allotrace.trace.events import DEFAULTS, Events, Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag, Memory, Op, PointerFlag

REGION_BITS: Final = 50

CONTEXT = ("time", "thread", "device", "stack", "origin")
"""What an added row takes from the event that it belongs to."""

_RECORDED_ROOM = ("pool_limits", "device_memory", "segments")
"""Side tables that are true only of the recorded allocators."""


class _Place(IntEnum):
    """The order of the rows that one recorded event gives rise to."""

    SETTLE = 0
    LOST_FREE = 1
    ITSELF = 2
    SYNC = 3
    UNUSED_FREE = 4


@dataclass(frozen=True)
class Anchors:
    """Addresses as offsets into blocks, which are named by the request that allocates them. With NONE, from 0."""

    request: NDArray[np.int32]
    starts: NDArray[np.uint64]  # for each request and then NONE, where its block lay in the recording
    addresses: Callable[[], NDArray[np.uint64]]

    @cached_property
    def offset(self) -> NDArray[np.uint64]:
        return self.addresses() - self.starts.take(self.request)


def blank(events: Events, rows: Rows, op: Op | NDArray[np.uint8], **columns: Any) -> None:
    """Turn copies of an event into new events made at the same moment, by the same line."""
    rows = rows.astype(np.intp, copy=False)
    for name, default in DEFAULTS.items():
        if name not in CONTEXT:
            getattr(events, name)[rows] = op if name == "op" else columns.get(name, default)


class Plan:
    """`trace` is the program, with `origin` naming the recorded rows and `pool` the new allocator's id.

    `requests` are in its order. `target`, `copied` and `pointee` anchor its addresses, the sources of its `copies`, and
    its pointers.

    The plan of a window has its carried rows too. It takes what depends on later events from `whole`, the plan of the
    last window. Without one, it goes by the windows so far.
    """

    def __init__(self, analysis: Analysis, whole: "Plan | None" = None) -> None:
        self.analysis, self._whole = analysis, whole
        self.pool = len(analysis.trace.meta.pools)
        self.selection = Selection(analysis)
        self.streams = PlanStreams(analysis, self.selection)
        self.default_streams = self.whole.streams.defaults
        self._failures = analysis.failures
        self._names = {name: index for index, name in reversed(list(enumerate(analysis.trace.names)))}
        with ThreadPoolExecutor(1) as thread:
            grading = thread.submit(lambda: analysis.arguments)  # which only the last step needs
            self._lay_out()
            block = self._hand_over_blocks()
            self._list_requests()
        grading.result()
        self._anchor_addresses(block)

    @property
    def whole(self) -> "Plan":
        return self._whole or self

    def name(self, text: str) -> int:
        """The id of a function's name, which is added if the trace lacks it."""
        if text not in self._names:
            self._names[text] = len(self.trace.names)
            self.trace.names.append(text)
        return self._names[text]

    @cached_property
    def devices(self) -> list[int]:
        """Those with a request for the new allocator."""
        return [int(device) for device in np.flatnonzero(np.bincount(self.device[self.is_moved[:-1]]))]

    @cached_property
    def all_devices(self) -> list[int]:
        """With those that have only memory that stays."""
        return [int(device) for device in np.flatnonzero(np.bincount(self.device)) if device in self.default_streams]

    def on(self, device: int) -> tuple[Rows, NDArray[np.void]]:
        """One device's requests: their places in `requests`, and a table of their own."""
        chosen = np.flatnonzero(self.device == device).astype(np.int32)
        if len(chosen) == len(self.requests):
            return chosen, self.requests
        table = self.requests.take(chosen)
        table["partner"] = np.where(table["partner"] == NONE, NONE, np.searchsorted(chosen, table["partner"]))
        return chosen, table

    def peak_demand(self, device: int, kind: Kind = Kind.ALLOCATE, among: Mask | bool = True) -> int:
        """The most bytes that one device's requests of this kind hold at once."""
        return peak_demand(self.on(device)[1], kind, among)

    @cached_property
    def of_unseen_pools(self) -> Mask:
        """The slabs of pools that have no adaptor."""
        return self.selection.of_unseen_pools(self.whole.analysis.ownership.unseen_pools)

    @cached_property
    def last_cuda_event(self) -> int:
        return self.analysis.past.merged("last CUDA event", int(self.trace.events.cuda_event.max(initial=NONE)), max)

    @cached_property
    def is_moved(self) -> Mask:
        """For each request, and then for NONE, whether it gets its address from the new allocator."""
        return append(self.requests["kind"] == Kind.ALLOCATE, False)

    @cached_property
    def source(self) -> Anchors:
        """`copied`, for every row."""
        requests, events = np.full(len(self.trace), NONE, np.int32), self.trace.events
        requests[self.copies] = self.copied.request
        return Anchors(requests, self.starts, lambda: events.source)

    @cached_property
    def retried(self) -> Rows:
        """The requests that failed in the recording, and those that undo them."""
        return np.flatnonzero(self.requests["may_fail"])

    @cached_property
    def is_release(self) -> Mask:
        return np.asarray(self.requests["kind"] == Kind.RELEASE)

    @cached_property
    def taken_regions(self) -> Mask:
        """For each region of the address space, whether an address that stays as recorded lies in it."""
        taken = np.zeros(1 << 64 - REGION_BITS, bool)
        events = self.trace.events
        for requests, addresses in (
            (self.target.request, events.address),
            (self.copied.request, events.source[self.copies]),
            (np.broadcast_to(NONE, len(events)), events.source * (events.op != Op.COPY)),
            (self.pointee.request, self.trace.pointers["address"]),
        ):
            high = np.flatnonzero(addresses >= 1 << REGION_BITS)
            taken[addresses[high[~self.is_moved[requests[high]]]] >> np.uint64(REGION_BITS)] = True
        return self.analysis.past.merged("taken regions", taken, np.logical_or)

    def was_overcome(self, number: int) -> bool:
        """Whether the recorded program got over this event's failure, by asking again or making do with less."""
        row = Row(self.analysis.trace.rows_from(np.array([number]))[0])
        return row not in self._lasting_failures or self._failures.outcome(row) == FailureOutcome.RECOVERED

    @cached_property
    def ends_in_failure(self) -> bool:
        """Whether the recorded program died for want of memory, so that its later needs are unknown."""
        return (
            bool(self._lasting_failures) and self._failures.outcome(max(self._lasting_failures)) == FailureOutcome.FATAL
        )

    @cached_property
    def _lasting_failures(self) -> set[Row]:
        return {failure.row for failure in self._failures.unrecovered}

    def _lay_out(self) -> None:
        """Choose the rows, and add those that stand for what the old allocator did unasked."""
        original, blocks, selection = self.analysis.trace, self.analysis.blocks, self.selection
        events = original.events
        moved = np.flatnonzero(selection.moves)
        self._lost = moved[~blocks.freed_by_call[moved] & (blocks.free[moved] > blocks.alloc[moved])]
        direct = blocks.alloc[moved[blocks.pool[moved] == 0]]

        kept = selection.kept.copy()
        kept[selection.trims] = True
        # An allocator is built on the default stream before anything else happens.
        kept[self.rows_of(self.whole.streams.created.values())] = False

        parts = {
            _Place.SETTLE: np.unique(blocks.free[self._lost]),
            _Place.LOST_FREE: blocks.free[self._lost],
            _Place.ITSELF: np.flatnonzero(kept),
            _Place.SYNC: direct[~events.has(Flag.ASYNC, direct)],
            _Place.UNUSED_FREE: selection.failed_requests,
        }
        self.start = len(self.default_streams)
        """The row before which the allocator is built."""
        origin = np.concatenate(list(parts.values()))
        order = np.argsort(origin, kind="stable")
        rows = np.empty(len(order), np.int32)
        rows[order] = np.arange(self.start, self.start + len(order))
        placed = dict(zip(parts, np.split(rows, np.cumsum([len(p) for p in parts.values()])[:-1]), strict=True))
        self.row_of = np.full(len(events) + 1, NONE, np.int32)
        """For each recorded row, the plan's, or NONE."""
        self.row_of[parts[_Place.ITSELF]] = placed.pop(_Place.ITSELF)
        self._added = {place: some.copy() for place, some in placed.items()}  # a view would hold on to all the rows

        origin = np.concatenate([np.zeros(self.start, np.intp), origin[order]])
        self.trace = original.with_events(events[origin], lambda table: carried(table, self.row_of))
        self.trace.names = list(original.names)
        for name in _RECORDED_ROOM:
            self.trace.side_tables.pop(name, None)
        new = self.trace.events
        new.origin[:], new.block[:] = origin, NONE  # each replay numbers its own blocks
        first = np.arange(self.start)
        blank(new, first, Op.STREAM_CREATE, flags=Flag.LEGACY | Flag.IMPLICIT, stream=[*self.default_streams.values()])
        new.device[first], new.stack[first] = list(self.default_streams), NONE
        self.first_new = self.start + int(np.searchsorted(origin[self.start :], self.analysis.past.first_new))
        """The rows from `start` up to this one are the carried ones."""
        blank(new, self._added[_Place.SETTLE], Op.DEVICE_SYNC, name=self.name("cudaDeviceSynchronize"))
        # cudaMalloc's block was good on every stream when the call returned.
        syncs = self._added[_Place.SYNC]
        blank(new, syncs, Op.STREAM_SYNC, name=self.name("cudaStreamSynchronize"), stream=self._default_for(syncs))
        # A reset would take the new allocator's slabs from under it.
        resets = new.where(Op.DEVICE_RESET)
        last = original.number(blocks.alloc[moved].max(initial=NONE))
        self._last_allocation = self.analysis.past.merged("last allocation", last, max)
        resets = resets[original.numbers_of(origin[resets]) < self.whole._last_allocation]
        blank(new, resets, Op.DEVICE_SYNC, name=self.name("cudaDeviceSynchronize"))

    def rows_of(self, numbers: Iterable[int]) -> Rows:
        """The recorded rows of those of these events that the window has."""
        trace, wanted = self.analysis.trace, np.fromiter(numbers, np.int64)
        rows = trace.rows_until(wanted)
        return np.asarray(rows[trace.numbers_of(rows) == wanted])

    def _default_for(self, rows: Rows) -> Rows:
        return looked_up(self.default_streams, np.maximum(self.trace.events.device[rows], 0), NONE)

    def _hand_over_blocks(self) -> Rows:
        """Rewrite the allocations and frees as the new allocator's. Gives the recorded block at each row's address."""
        blocks, selection, events = self.analysis.blocks, self.selection, self.trace.events
        moved, failed = np.flatnonzero(selection.moves), self.row_of[selection.failed_requests]
        block = blocks.target.take(events.origin)
        block[: self.start] = block[self._added[_Place.SETTLE]] = block[self._added[_Place.SYNC]] = NONE
        block[self._added[_Place.UNUSED_FREE]] = NONE
        inner = np.flatnonzero((events.within != 0) & ~events.is_any(Op.ALLOC, Op.FREE))
        events.within[inner[selection.replaced[events.within[inner]]]] = self.pool

        allocs = np.concatenate([self.row_of[blocks.alloc[moved]], failed])
        events.device[allocs[: len(moved)]] = blocks.device[moved]
        is_direct = events.pool[allocs] == 0
        unnamed = allocs[(events.stream[allocs] == NONE) | (is_direct & ~events.has(Flag.ASYNC, allocs))]
        events.stream[unnamed] = self._default_for(unnamed)
        events.name[allocs[is_direct]] = self.name("allocate")
        events.result[failed] = events.value[failed] = events.address[failed] = 0

        lost, unused = self._added[_Place.LOST_FREE], self._added[_Place.UNUSED_FREE]
        blank(events, lost, Op.FREE, address=blocks.address[self._lost])
        blank(events, unused, Op.FREE, size=events.size[failed], stream=events.stream[failed])
        block[lost] = self._lost
        frees = events.where(Op.FREE, Op.RECLAIM)
        is_moved = of_blocks(selection.moves, block[frees])
        # A null or unknown pointer still goes to the new allocator.
        strays = frees[(block[frees] == NONE) & selection.replaced[events.pool[frees]]]
        frees = frees[is_moved]
        own = self.row_of[blocks.alloc[block[frees]]]
        # A pool's block that the program gave to cudaFree is a mistake under any allocator.
        is_mistake = (events.pool[frees] == 0) & (blocks.pool[block[frees]] != 0) & ~np.isin(frees, lost)
        frees, own = frees[~is_mistake], own[~is_mistake]
        by_address = selection.frees_by_address[events.pool[frees]]
        is_ordered = (by_address | events.has(Flag.ASYNC, frees)) & (events.stream[frees] != NONE)
        was_cuda_free = (events.pool[frees] == 0) & ~np.isin(frees, lost)
        implied = np.where(was_cuda_free, self._default_for(own), events.stream[own])
        events.stream[frees] = np.where(is_ordered, events.stream[frees], implied)
        events.size[frees] = np.where(by_address, events.size[frees], events.size[own])
        events.device[frees] = events.device[own]
        events.name[np.concatenate([frees[events.pool[frees] == 0], unused])] = self.name("deallocate")

        rows = np.concatenate([allocs, frees, unused, strays])
        events.pool[rows], events.within[rows], events.duration[rows] = self.pool, 0, 0
        events.flags[rows] &= np.uint32(Flag.DEFERRED | Flag.IMPLICIT)
        return block

    def _list_requests(self) -> None:
        blocks, selection, events = self.analysis.blocks, self.selection, self.trace.events
        release = self.row_of[blocks.reclaim]
        release[self._lost] = self._added[_Place.LOST_FREE]
        # CuPy and PyTorch answer an empty request themselves. Only RMM hands it to the resource.
        is_asked = (blocks.size > 0) | selection.frees_by_address[blocks.pool]
        moved, held = np.flatnonzero(selection.moves & is_asked), np.flatnonzero(selection.held)
        failed, elsewhere = self.row_of[selection.failed_requests], self.row_of[selection.failed_elsewhere]
        self.trims = trims = self.row_of[selection.trims]
        """The rows that only mark a request."""
        release[blocks.size == 0] = NONE
        groups = [
            (Kind.ALLOCATE, self.row_of[blocks.alloc[moved]], release[moved], False),
            (Kind.HOLD, self.row_of[blocks.alloc[held]], release[held], False),
            (Kind.ALLOCATE, failed, self._added[_Place.UNUSED_FREE], True),
            (Kind.HOLD, elsewhere, elsewhere, True),
            (Kind.TRIM, trims, np.full(len(trims), NONE), False),
        ]
        rows, kinds, may_fail, partners = [], [], [], []
        count = 0
        for kind, starts, ends, failed_before in groups:
            ended = np.flatnonzero(ends != NONE)
            rows += [starts, ends[ended]]
            kinds += [np.full(len(starts), kind, np.uint8), np.full(len(ended), kind + 1, np.uint8)]
            may_fail.append(np.full(len(starts) + len(ended), failed_before))
            partners += [np.full(len(starts), NONE), count + ended]
            count += len(starts) + len(ended)
        order = np.argsort(np.concatenate(rows), kind="stable")
        place = np.full(count + 1, NONE, np.int32)
        place[order] = np.arange(count)

        self.requests: NDArray[np.void] = np.zeros(count, REQUEST)
        self.requests["row"] = row = np.concatenate(rows)[order]
        self.requests["kind"] = np.concatenate(kinds)[order]
        self.requests["may_fail"] = np.concatenate(may_fail)[order]
        self.requests["partner"] = partner = place[np.concatenate(partners)[order]]
        asking_row = np.where(partner == NONE, row, row[partner])
        self.requests["size"] = np.minimum(events.size[asking_row], 2 * MAX_BYTES)
        stream = np.where(events.stream[row] == NONE, self._default_for(asking_row), events.stream[row])
        self.requests["stream"] = stream
        self.requests["handle"] = looked_up(self.streams.handles, stream, stream)
        self.device: NDArray[np.int16] = np.maximum(events.device[asking_row], 0)
        """For each request."""

        self.request_of = np.full(len(blocks) + 1, NONE, np.int32)
        """For each recorded block, the request that allocates or holds it, or NONE."""
        first = len(moved) + int((release[moved] != NONE).sum())
        self.request_of[moved], self.request_of[held] = place[: len(moved)], place[first : first + len(held)]

    def _anchor_addresses(self, block: Rows) -> None:
        blocks, events, pointers = self.analysis.blocks, self.trace.events, self.trace.pointers
        held = np.flatnonzero(self.request_of[:-1] != NONE)
        self.starts = np.zeros(len(self.requests) + 1, np.uint64)
        self.starts[self.request_of[held]] = blocks.address[held]

        def anchors(block: Rows, addresses: Callable[[], NDArray[np.uint64]]) -> Anchors:
            return Anchors(self.request_of.take(block), self.starts, addresses)

        # An address that a freed block has lost to a new owner stays, or it would become a use of that block.
        def side_of_copy(rows: Rows, block: Rows, is_freed: Mask, memory: NDArray[np.uint8]) -> Rows:
            freed = np.flatnonzero(is_freed)
            succeeded = events.result[rows[freed]] == 0
            block[freed[is_copy_of_new_owner(blocks, block[freed], memory[rows[freed]], succeeded)]] = NONE
            return block

        is_late = self._is_freed(block, events.origin) & (events.op != Op.RECLAIM)
        written = events.where(Op.COPY, Op.MEMSET)
        block[written] = side_of_copy(written, block[written], is_late[written], events.memory)
        self.target = anchors(block, lambda: events.address)
        tried = self.retried[self.requests["kind"][self.retried] <= Kind.RELEASE]
        partners = self.requests["partner"][tried]
        self.target.request[self.requests["row"][tried]] = np.where(partners == NONE, tried, partners)
        self.copies = copies = events.where(Op.COPY)
        sources = blocks.source_of(events.origin[copies])
        reads_freed = self._is_freed(sources, events.origin[copies])
        is_late[copies] |= reads_freed
        sources = side_of_copy(copies, sources, reads_freed, events.source_memory)
        self.copied = anchors(sources, lambda: events.source[copies])

        is_kept = self.row_of.take(self.analysis.trace.pointers["row"]) != NONE
        pointee = blocks.pointee[is_kept]
        freed = np.flatnonzero(self._is_freed(pointee, events.origin[pointers["row"]]))
        pointee[freed[is_pointer_of_new_owner(blocks, pointee[freed], pointers[freed])]] = NONE
        # Whether a word may be the end of the block before it depends on the layout, so the recording's verdict stays.
        arguments, verdicts = self.analysis.arguments, np.zeros(len(is_kept), np.uint8)
        verdicts[arguments.index] = np.where(arguments.is_use, PointerFlag.NOT_AN_END, PointerFlag.NOISY_SLOT)
        pointers["flags"] |= verdicts[is_kept]
        self.pointer_is_use: Mask = arguments.pointer_is_use[is_kept]
        stale = pointers["row"][freed]
        is_late[stale[self.pointer_is_use[freed] | (events.op[stale] != Op.LAUNCH)]] = True
        self.names_freed_block = bool(is_late.any())
        """Whether the program uses, uploads or frees the address of a block that it has freed."""
        self.pointee = anchors(pointee, lambda: pointers["address"])
        # The slab is gone, and what this pointed at was never a block.
        orphans: Mask = of_blocks(self.selection.old_slabs, pointee)
        pointers["flags"][orphans] |= np.uint8(PointerFlag.UNSEEN)
        pointers["memory"][orphans] = Memory.DEVICE

    def _is_freed(self, block: Rows, origins: Rows) -> Mask:
        """Whether each block had been freed by its row of the recording. False for NONE."""
        free = append(self.analysis.blocks.free, NONE)[block]
        return np.asarray((free != NONE) & (free < origins))


def carried(table: NDArray[np.void], row_of: Rows) -> NDArray[np.void]:
    """A side table with its rows renumbered, less the records whose row became NONE."""
    rows = row_of.take(table["row"])
    # Either way is several times faster than indexing, or copying field by field.
    if (is_kept := rows != NONE).all():
        kept: NDArray[np.void] = np.ascontiguousarray(table).view(np.uint8).copy().view(table.dtype)
    else:
        kept, rows = table.compress(is_kept), rows[is_kept]
    kept["row"] = rows
    return kept
