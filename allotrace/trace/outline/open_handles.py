"""What later events rest on besides blocks: streams, CUDA events, marked ranges, and the records that name things."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.trace.events import Mask
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.outline.section import Numbers
from allotrace.trace.schema import Op
from allotrace.trace.trace import Trace

_PAIRS: Final = (
    (Op.STREAM_CREATE, Op.STREAM_DESTROY, "stream"),
    (Op.EVENT_CREATE, Op.EVENT_DESTROY, "cuda_event"),
    (Op.MARK_BEGIN, Op.MARK_END, "value"),
)
FIRST_STREAMS: Final = 4096
"""So many makings and endings of streams are kept for good, since a stream's name counts the earlier ones."""
_SUBJECTS: Final = {
    "modules": "module",
    "handle_names": "handle",
    "reported_reserves": "device",
    "roles": "address",
    "saved": "address",
    "holders": "address",
}
"""The side tables whose records are not about their own event, each with the field that says what they are about."""


class _Keyed:
    """Events in order, each with a key."""

    def __init__(self) -> None:
        self.numbers, self.keys = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, numbers: NDArray[Any], keys: NDArray[Any]) -> None:
        self.numbers, self.keys = append(self.numbers, numbers), append(self.keys, keys.astype(np.int64))

    def keep(self, which: NDArray[Any]) -> None:
        self.numbers, self.keys = self.numbers[which], self.keys[which]


class OpenHandles:
    def __init__(self) -> None:
        self._open = {begin: _Keyed() for begin, _, _ in _PAIRS}
        self._records = {name: _Keyed() for name in _SUBJECTS}
        self._first_uses, self._first_streams = _Keyed(), _Keyed()

    def add(self, piece: Trace, first: int) -> None:
        """`first` is the number of the piece's first event."""
        events = piece.events
        for begin, end, column in _PAIRS:
            rows, held = events.where(begin, end), self._open[begin]
            if len(rows := rows[events.result[rows] == 0]):
                opens = append(np.ones(len(held.keys), bool), events.op[rows] == begin)
                held.add(rows + first, getattr(events, column)[rows])
                held.keep(_is_open(held.keys, opens))

        if room := FIRST_STREAMS - len(self._first_streams.keys):
            rows = events.where(Op.STREAM_CREATE, Op.STREAM_DESTROY)[:room]
            self._first_streams.add(rows + first, events.stream[rows])
        streams = append(self._open[Op.STREAM_CREATE].keys, self._first_streams.keys)
        if len(unused := np.setdiff1d(streams, self._first_uses.keys)):
            work = events.where(*ops_with(Trait.WORK))
            work = work[np.isin(events.stream[work], unused)]
            used, places = np.unique(events.stream[work], return_index=True)
            self._first_uses.add(work[places] + first, used)
        self._first_uses.keep(np.isin(self._first_uses.keys, streams))

        for name, subject in _SUBJECTS.items():
            if len(table := piece.table(name)):
                self._records[name].add(table["row"].astype(np.int64) + first, table[subject])

    def state(self) -> Numbers:
        streams = np.union1d(self._open[Op.STREAM_CREATE].numbers, self._first_streams.numbers)
        return np.concatenate([streams, self._open[Op.EVENT_CREATE].numbers, self._open[Op.MARK_BEGIN].numbers])

    def cited(self, live_starts: NDArray[np.uint64]) -> Numbers:
        """Of the records on one subject the last counts, and those on a block end with it."""
        for name, held in self._records.items():
            if len(held.keys) and _SUBJECTS[name] == "address":
                held.keep(np.isin(held.keys, live_starts.view(np.int64)))
            held.keep(len(held.keys) - 1 - np.unique(held.keys[::-1], return_index=True)[1])
        return np.unique(np.concatenate([held.numbers for held in (self._first_uses, *self._records.values())]))


def _is_open(keys: NDArray[np.int64], opens: Mask) -> Mask:
    """Which beginnings have no end. An end closes the latest open one with its key."""
    order = np.argsort(keys, kind="stable")
    is_new_key = append(False, keys[order][1:] != keys[order][:-1])
    # Each key starts far above the one before, so that its ends cannot close that one's beginnings.
    depth = np.cumsum(np.where(opens[order], 1, -1) + is_new_key * (2 * len(keys)))
    found = np.zeros(len(keys), bool)
    found[order] = opens[order] & (np.minimum.accumulate(depth[::-1])[::-1] == depth)
    return found
