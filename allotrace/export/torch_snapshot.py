"""A PyTorch memory snapshot, which PyTorch's memory_viz draws: a history for each device, and the final segments."""

import pickle
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from typing import Any, BinaryIO, Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.arrays import append
from allotrace.export.prepare import stream_handles
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Flag, Op, Result
from allotrace.units import MIB

PROTOCOL: Final = 4
"""The latest that memory_viz's own unpickler reads."""
_SMALL_SEGMENT: Final = 2 * MIB
_ALIGNMENT: Final = 512
_POOL_ID: Final = re.compile(r"\(([0-9]{1,18}), ([0-9]{1,18})\)")
"""The label of an allocation in one of PyTorch's private pools."""
# One event can end several blocks and their segment, and then begin others. Its entries come in this order.
_ACTIONS: Final = ("free_requested", "free_completed", "segment_free", "segment_alloc", "alloc", "oom")
_FREE_REQUESTED, _FREE_COMPLETED, _SEGMENT_FREE, _SEGMENT_ALLOC, _ALLOC, _OOM = range(6)
_MAPPED: Final = {_SEGMENT_FREE: "segment_unmap", _SEGMENT_ALLOC: "segment_map"}

Record = dict[str, Any]


def write_snapshot(analysis: Analysis, file: BinaryIO) -> None:
    pickle.dump(_Snapshot(analysis).to_dict(), file, PROTOCOL)


class _Snapshot:
    """Blocks are the program's, of every library. Segments are what was taken from CUDA: a pool's slabs, and one for
    each block that lies in none."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._trace, self._events = analysis, analysis.trace, analysis.events
        self._blocks = blocks = analysis.blocks
        self._handles = stream_handles(analysis)
        self._frames = cache(self._frames_of)
        self._frame = cache(lambda frame: {"filename": frame.file, "line": frame.line, "name": frame.function})
        is_real = (blocks.size > 0) & (blocks.address > 0)
        self._is_block = is_real & analysis.accounts.is_programs
        self._is_segment = is_real & (blocks.parent == NONE) & ~self._events.has(Flag.EXTERNAL, blocks.alloc)
        self._is_mapped = blocks.is_slab & self._events.has(Flag.VIRTUAL, blocks.alloc)
        self._history_start = int(append(self._events.has(Flag.IMPLICIT), False).argmin())
        """What is older has no entry of its own, as in a snapshot whose history began late."""

        self._pool_ids = {
            label: (int(match[1]), int(match[2]))
            for label, text in enumerate(self._trace.labels)
            if (match := _POOL_ID.fullmatch(text))
        }
        self._first_tenant = np.arange(len(blocks))
        """A segment takes its stream and its private pool from its first block."""
        tenants = np.flatnonzero(blocks.parent != NONE)[::-1]
        self._first_tenant[blocks.parent[tenants]] = tenants

    def to_dict(self) -> Record:
        accounts, failures, meta = self._analysis.accounts, self._analysis.failures, self._trace.meta
        last = max([0, *accounts.devices, *failures.device_of(failures.seen).tolist()])
        settings = {name: text for name, text in meta.settings.items() if name.startswith("PYTORCH_")}
        return {
            "segments": [segment for device in accounts.devices for segment in self._final_segments(device)],
            "device_traces": [list(self._history(device)) for device in range(last + 1)],
            "allocator_settings": settings,
            "external_annotations": list(self._annotations()),
        }

    def _history(self, device: int) -> Iterator[Record]:
        events, blocks, here = self._events, self._blocks, self._analysis.accounts.place == device
        ours, segments = np.flatnonzero(self._is_block & here), np.flatnonzero(self._is_segment & here)
        failed = self._analysis.failures.seen_on(device)
        failed = failed[events.result[failed] == Result.OUT_OF_MEMORY]
        kinds: list[tuple[int, Rows, Rows]] = [
            (_ALLOC, blocks.alloc[ours], ours),
            (_FREE_REQUESTED, blocks.free[ours], ours),
            (_FREE_COMPLETED, blocks.reclaim[ours], ours),
            (_SEGMENT_ALLOC, blocks.alloc[segments], segments),
            (_SEGMENT_FREE, blocks.reclaim[segments], segments),
            (_OOM, failed, np.full(len(failed), NONE)),
        ]
        actions = np.concatenate([np.full(len(rows), action) for action, rows, _ in kinds])
        rows, concerned = (np.concatenate([kind[column] for kind in kinds]) for column in (1, 2))
        # A free's two entries stay side by side.
        order = np.lexsort((actions, concerned, np.maximum(actions, _FREE_COMPLETED), rows))
        order = order[rows[order] >= self._history_start]
        for action, row, block in zip(*(column[order].tolist() for column in (actions, rows, concerned)), strict=True):
            yield self._failure(row) if action == _OOM else self._entry(action, row, block)

    def _entry(self, action: int, row: int, block: int) -> Record:
        blocks = self._blocks
        # memory_viz has only the free's stack to show for an older block.
        stack_row = int(blocks.alloc[block]) if blocks.alloc[block] < self._history_start else row
        return {
            "action": _MAPPED[action] if self._is_mapped[block] else _ACTIONS[action],
            "addr": int(blocks.address[block]),
            "size": int(blocks.size[block]),
            "stream": self._stream(block),
            "time_us": self._time(row),
            "pool_id": self._pool_id(block),
            "frames": self._frames(int(self._events.stack[stack_row])),
        }

    def _failure(self, row: int) -> Record:
        events = self._events
        return {
            "action": "oom",
            "device_free": max(int(events.value[row]), 0),
            "size": min(int(events.size[row]), (1 << 63) - 1),
            "stream": self._handles.get(int(events.stream[row]), 0),
            "time_us": self._time(row),
            "frames": self._frames(int(events.stack[row])),
        }

    def _final_segments(self, device: int) -> list[Record]:
        blocks, is_held = self._blocks, (self._analysis.accounts.place == device) & (self._blocks.reclaim == NONE)
        segments: list[Record] = []
        for block in self._by_address(np.flatnonzero(self._is_segment & is_held)):
            segment = self._segment(device, block)
            # PyTorch lists the adjoining ranges of an expandable segment as one, and blocks run across them.
            if segments and _continues(segments[-1], segment):
                segments[-1]["total_size"] += segment["total_size"]
            else:
                segments.append(segment)
        starts = [segment["address"] for segment in segments]
        tenants: list[list[int]] = [[] for _ in segments]
        for block in self._by_address(np.flatnonzero(self._is_block & is_held)):
            if index := bisect_right(starts, int(blocks.address[block])):
                tenants[index - 1].append(block)
        return [self._filled(segment, own) for segment, own in zip(segments, tenants, strict=True)]

    def _segment(self, device: int, block: int) -> Record:
        size = int(self._blocks.size[block])
        return {
            "device": device,
            "address": int(self._blocks.address[block]),
            "total_size": size,
            "stream": self._stream(block),
            "segment_type": "small" if size <= _SMALL_SEGMENT else "large",
            "segment_pool_id": self._pool_id(block),
            "is_expandable": bool(self._is_mapped[block]),
            "frames": self._frames(int(self._events.stack[self._blocks.alloc[block]])),
        }

    def _filled(self, segment: Record, tenants: list[int]) -> Record:
        """The segment with its blocks, which must cover it exactly, the gaps included."""
        blocks, at, end = self._blocks, segment["address"], segment["address"] + segment["total_size"]
        starts = [min(address, end) for address in blocks.address[tenants].tolist()]
        listed: list[Record] = []
        for block, start, following in zip(tenants, starts, [*starts[1:], end], strict=False):
            if asked := min(int(blocks.size[block]), following - start):
                state = "active_allocated" if blocks.free[block] == NONE else "active_pending_free"
                size = min(asked + -asked % _ALIGNMENT, following - start)
                frames = self._frames(int(self._events.stack[blocks.alloc[block]]))
                listed += [_block(at, start - at), _block(start, size, asked, state, frames)]
                at = start + size
        listed = [each for each in (*listed, _block(at, end - at)) if each["size"]]
        return segment | {
            "allocated_size": sum(each["size"] for each in listed if each["state"] == "active_allocated"),
            "active_size": sum(each["size"] for each in listed if each["state"] != "inactive"),
            "requested_size": sum(each["requested_size"] for each in listed),
            "blocks": listed,
        }

    def _annotations(self) -> Iterator[Record]:
        events = self._events
        for row in events.where(Op.MARK_BEGIN, Op.MARK_END).tolist():
            stage = "START" if events.op[row] == Op.MARK_BEGIN else "END"
            yield {"name": self._trace.label(row), "stage": stage, "device": 0, "time_us": self._time(row)}

    def _by_address(self, blocks: Rows) -> list[int]:
        return list(blocks[np.argsort(self._blocks.address[blocks], kind="stable")].tolist())

    def _stream(self, block: int) -> int:
        return self._handles.get(int(self._blocks.stream[self._first_tenant[block]]), 0)

    def _pool_id(self, block: int) -> tuple[int, int]:
        for row in self._blocks.alloc[[block, self._first_tenant[block]]].tolist():
            if (label := int(self._events.label[row])) in self._pool_ids:
                return self._pool_ids[label]
            if self._events.flags[row] & Flag.GRAPH_POOL.value:
                return 1, 0  # a released trace does not say which graph's pool it is
        return 0, 0

    def _time(self, row: int) -> int:
        return (self._trace.meta.started + int(self._events.time[row])) // 1000

    def _frames_of(self, stack: int) -> list[Record]:
        return [self._frame(frame) for frame in self._trace.stacks[stack]]


def _continues(earlier: Record, later: Record) -> bool:
    adjoins = earlier["address"] + earlier["total_size"] == later["address"]
    return bool(adjoins and earlier["is_expandable"] and later["is_expandable"])


def _block(
    address: int, size: int, asked: int = 0, state: str = "inactive", frames: list[Record] | None = None
) -> Record:
    return {"address": address, "size": size, "requested_size": asked, "state": state, "frames": frames or []}
