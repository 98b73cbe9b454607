"""The program's streams, as an allocator in a replay meets them."""

from functools import cached_property

import numpy as np

from allotrace.analysis import Analysis
from allotrace.replay.selection import Selection
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Flag, Op


class PlanStreams:
    """In a window of a long trace, each answer is that for all windows so far. Events are named by number."""

    def __init__(self, analysis: Analysis, selection: Selection) -> None:
        self._analysis, self._selection = analysis, selection
        events, past, streams = analysis.events, analysis.past, analysis.streams.values()
        legacy = {s.device: (s.id, analysis.trace.number(s.created)) for s in streams if Flag.LEGACY in s.flags}
        legacy = past.merged("legacy streams", legacy, dict.__or__)
        self.created = {device: number for device, (_, number) in legacy.items()}
        """For each device, the event that made its default stream, if there is one."""
        self.last_id = past.merged("last stream", int(events.stream.max(initial=NONE)), max)

        asking = np.flatnonzero(np.bincount(np.maximum(events.device[events.where(Op.ALLOC)], 0))).tolist()
        devices = past.merged("devices that allocate", {*legacy, *asking}, set.union)
        spare = min(self.last_id + 1, np.iinfo(np.int32).max - max(devices, default=0))
        self.defaults = {
            device: legacy[device][0] if device in legacy else spare + device for device in sorted(devices)
        }
        self.handles = self._handles()
        """For each stream, the first of those that had its CUDA handle, one after the other."""

    def _handles(self) -> dict[int, int]:
        past, handles = self._analysis.past, dict[int, int]()
        known, vacant = past.before("handles", (handles, dict[tuple[int, int], int]()))
        vacant = dict(vacant)
        for stream in self._analysis.streams.values():
            key = (stream.device, stream.handle)
            handles[stream.id] = known[stream.id] if stream.id in known else vacant.pop(key, stream.id)
            if stream.handle and stream.destroyed >= past.first_new:
                vacant[key] = handles[stream.id]
        return past.leave("handles", (handles, vacant))[0]

    @cached_property
    def untimely_ends(self) -> set[int]:
        """The events that destroy a stream before a block of its own is freed, which CuPy allows.

        With an allocator that needs the stream, the block would have kept it alive.
        """
        analysis, blocks, found = self._analysis, self._analysis.blocks, set[int]()
        if destroyed := {s.id: s.destroyed for s in analysis.streams.values() if s.destroyed != NONE}:
            names_no_stream = self._selection.is_cache[blocks.pool] | ~blocks.freed_by_call
            implied = np.flatnonzero(self._selection.moves & names_no_stream)
            ends = looked_up(destroyed, blocks.stream[implied], len(analysis.events))
            found = set(analysis.trace.numbers_of(ends[blocks.reclaim[implied] > ends]).tolist())
        return analysis.past.merged("untimely stream ends", found, set.union)


def looked_up(table: dict[int, int], keys: Rows, default: int | Rows) -> Rows:
    """`table.get(key, default)` for each key."""
    if len(table) == 1:
        [(key, value)] = table.items()
        return np.where(keys == key, np.int64(value), default)
    known, values = np.array([*sorted(table.items()), (1 << 40, 0)], np.int64).T
    places = np.searchsorted(known, keys)
    return np.where(known[places] == keys, values[places], default)
