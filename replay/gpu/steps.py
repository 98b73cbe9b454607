"""Turns a plan into steps that are safe to run.

A trace may come from anyone, and a buggy program's is full of bad calls. A step names no address, only an offset into
a block that is live at that moment, and no stream after its end. Calls that cannot be put that way are not run; they
are in the replay's trace all the same.
"""

from enum import IntEnum
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.native.layout import INDEX, ROW, STREAM_ID, record
from allotrace.replay.gpu.kernels import TOUCHED
from allotrace.replay.plan import Anchors, Plan
from allotrace.replay.requests import Kind
from allotrace.replay.spec import Spec
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Flag, Memory, Op


class Action(IntEnum):
    """The first five are the kinds of request."""

    ALLOCATE = 0
    RELEASE = 1
    TRIM = 2
    HOLD = 3
    DROP = 4
    CREATE_STREAM = 5
    DESTROY_STREAM = 6
    SYNC_STREAM = 7
    WAIT = 8
    RECORD = 9
    SYNC_EVENT = 10
    DESTROY_EVENT = 11
    SYNC_DEVICE = 12
    COPY = 13
    MEMSET = 14
    PREFETCH = 15
    LAUNCH = 16


STEP: Final = record(
    "Step",
    action=Action,
    row=ROW,  # in the plan
    stream=STREAM_ID,  # NONE for the default stream
    block=INDEX,  # the request that allocates it; NONE for memory that the child does not have
    offset="u8",
    size="u8",  # for a launch, how many of the script's touches are its own
    other=INDEX,  # a CUDA event, a copy's source block, or a launch's first touch
    other_offset="u8",
    option="?",  # a request may fail; a stream is non-blocking; a copy blocks; a prefetch is to the host
)
TOUCH: Final = record("Touch", block=INDEX, offset="u8")


_ACTIONS: Final = {
    Op.STREAM_SYNC: Action.SYNC_STREAM,
    # A query that succeeded told the program as much as a sync.
    Op.STREAM_QUERY: Action.SYNC_STREAM,
    Op.EVENT_QUERY: Action.SYNC_EVENT,
    Op.EVENT_SYNC: Action.SYNC_EVENT,
    Op.STREAM_WAIT: Action.WAIT,
    Op.EVENT_RECORD: Action.RECORD,
    Op.EVENT_DESTROY: Action.DESTROY_EVENT,
    Op.DEVICE_SYNC: Action.SYNC_DEVICE,
    Op.DEVICE_RESET: Action.SYNC_DEVICE,
    Op.COPY: Action.COPY,
    Op.MEMSET: Action.MEMSET,
    Op.PREFETCH: Action.PREFETCH,
    Op.LAUNCH: Action.LAUNCH,
    Op.GRAPH_LAUNCH: Action.LAUNCH,
}


class Script:
    """One device's requests among the calls of all, which run on one card."""

    def __init__(self, plan: Plan, device: int, spec: Spec) -> None:
        self._plan = plan
        self._chosen, self.requests = plan.on(device)
        self._local = np.full(len(plan.requests) + 1, NONE, np.int32)
        self._local[self._chosen] = np.arange(len(self._chosen))
        self._ends = np.full(len(self._chosen) + 1, len(plan.trace), np.int32)
        undoing = self.requests[self.requests["partner"] != NONE]
        self._ends[undoing["partner"]] = undoing["row"]
        self._sizes = append(self.requests["size"], np.uint64(0))

        work = np.concatenate([self._request_steps(), self._call_steps()])
        allocates = work["action"] == Action.ALLOCATE
        if spec.library.knows_streams_by_handle:
            # The driver would recycle the handles differently this time.
            work["stream"][allocates] = self.requests["handle"][work["block"][allocates]]
        if spec.library.is_cache:
            work["stream"][work["action"] == Action.RELEASE] = NONE  # their frees name no stream
        work["stream"][np.isin(work["stream"], list(plan.default_streams.values()))] = NONE
        steps = np.concatenate([self._stream_steps(work, Action.CREATE_STREAM), work])
        ends = self._stream_steps(work, Action.DESTROY_STREAM)
        if spec.library.is_cache:
            # These remember a stream for ever, and PyTorch may sync any that it has seen.
            ends = ends[~np.isin(ends["stream"], work["stream"][allocates])]
        steps = np.concatenate([steps, ends])
        self.steps: NDArray[np.void] = steps[np.argsort(steps["row"], kind="stable")]

    def block_for(self, request: int) -> int:
        """How steps name the block of one of the plan's requests."""
        return int(self._local[request])

    def _request_steps(self) -> NDArray[np.void]:
        requests = self.requests
        steps = np.zeros(len(requests), STEP)
        for name, field in (("action", "kind"), ("row", "row"), ("stream", "stream"), ("size", "size")):
            steps[name] = requests[field]
        steps["option"] = requests["may_fail"]
        steps["other"] = np.arange(len(requests))
        steps["block"] = np.where(
            np.isin(requests["kind"], (Kind.RELEASE, Kind.DROP)), requests["partner"], steps["other"]
        )
        return steps

    def _call_steps(self) -> NDArray[np.void]:
        plan, events = self._plan, self._plan.trace.events
        rows = events.where(*_ACTIONS)
        rows = rows[events.result[rows] == 0]
        actions = np.zeros(256, np.uint8)
        actions[list(_ACTIONS)] = list(_ACTIONS.values())
        steps = np.zeros(len(rows), STEP)
        steps["row"], steps["stream"], steps["other"] = rows, events.stream[rows], events.cuda_event[rows]
        action = actions[events.op[rows]]
        # Calls that concern a whole context.
        action[(action == Action.RECORD) & (events.stream[rows] == NONE)] = Action.SYNC_DEVICE
        action[(action == Action.WAIT) & (events.stream[rows] == NONE)] = Action.SYNC_EVENT
        steps["action"] = action

        steps["block"], steps["offset"], room = self._inside(plan.target, rows, rows)
        source, steps["other_offset"], source_room = self._inside(plan.source, rows, rows)
        copies = action == Action.COPY
        steps["other"][copies] = source[copies]
        steps["size"] = np.minimum(events.size[rows], np.minimum(room, source_room))

        to, start = events.memory[rows], events.source_memory[rows]
        on_device = (Memory.DEVICE, Memory.ARRAY)
        stays_on_device = np.isin(to, on_device) & np.isin(start, on_device)
        blocks_host = (~events.has(Flag.ASYNC, rows) & ~stays_on_device) | (to == Memory.PAGEABLE)
        steps["option"] = np.where(copies, blocks_host, events.value[rows] < 0)

        self._list_touches(steps, np.flatnonzero(action == Action.LAUNCH))
        return steps

    def _list_touches(self, steps: NDArray[np.void], launches: Rows) -> None:
        pointers = self._plan.trace.pointers
        trusted = np.flatnonzero(self._plan.pointer_is_use)
        rows = pointers["row"][trusted]
        block, offset, _ = self._inside(self._plan.pointee, trusted, rows)
        live = block != NONE
        self.touches: NDArray[np.void] = np.zeros(int(live.sum()), TOUCH)
        self.touches["block"], self.touches["offset"] = block[live], offset[live]
        first, end = (np.searchsorted(rows[live], steps["row"][launches] + after) for after in (0, 1))
        steps["other"][launches], steps["size"][launches] = first, np.minimum(end - first, TOUCHED)

    def _inside(
        self, anchors: Anchors, chosen: Rows, rows: Rows
    ) -> tuple[Rows, NDArray[np.uint64], NDArray[np.uint64]]:
        """The block, the offset and the bytes left from there, for addresses inside a live block."""
        block, offset = self._local[anchors.request[chosen]], anchors.offset[chosen]
        is_good = (offset < self._sizes[block]) & (rows < self._ends[block])
        room = np.where(is_good, self._sizes[block] - offset, np.uint64(1 << 62))
        return np.where(is_good, block, NONE), np.where(is_good, offset, np.uint64(0)), room

    def _stream_steps(self, work: NDArray[np.void], action: Action) -> NDArray[np.void]:
        """A stream is made just before its first use, and ends where it did or else after its last."""
        work = work[work["stream"] != NONE]
        ids, which = np.unique(work["stream"], return_inverse=True)
        streams = [self._plan.analysis.streams[number] for number in ids.tolist()]
        steps = np.zeros(len(ids), STEP)
        steps["action"], steps["stream"], steps["block"] = action, ids, NONE
        steps["option"] = [Flag.NON_BLOCKING in stream.flags for stream in streams]
        if action == Action.CREATE_STREAM:
            rows = np.full(len(ids), len(self._plan.trace), np.int32)
            np.minimum.at(rows, which, work["row"])
            steps["row"] = rows
            return steps
        rows = self._plan.row_of[[stream.destroyed for stream in streams]]
        is_destroyed = rows != NONE
        np.maximum.at(rows, which, work["row"])
        steps["row"] = rows
        return np.asarray(steps[is_destroyed])
