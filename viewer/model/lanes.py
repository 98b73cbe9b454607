"""Sorts events by stream and by thread, so that any stretch of any one can be found at once."""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.arrays import append
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.ops import OPS, Family, Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Op, Result

_CHUNK: Final = 1 << 17
_PAGING: Final = ops_with(Trait.LATE)
_NO_THREAD: Final = -1  # owns the paging events, which the driver makes by itself


_FAMILIES: Final = np.array([OPS[op][0] for op in Op], np.uint8)
_ON_MEMORY: Final = np.isin(list(Op), ops_with(Trait.ADDRESS))


def kinds_of(events: Events, rows: Rows | slice) -> NDArray[np.uint8]:
    kinds = np.take(_FAMILIES, events.op[rows])
    result = events.result[rows]
    kinds[(result > 0) & (result != Result.NOT_READY)] = Family.FAILED
    return kinds


def on_memory(events: Events, rows: Rows | int | slice) -> Mask:
    """Whether `address` and `size` mean bytes. A launch has its threads there, and a new stream its handle."""
    return np.asarray(_ON_MEMORY[events.op[rows]])


@dataclass(frozen=True)
class Lane:
    name: str
    rows: dict[Family, Rows]  # rising; only the kinds that occur

    def latest(self, kind: Family, edges: Rows) -> Rows:
        """For the rows from each edge up to the next: one of this kind; failing that, the last before them, or NONE."""
        rows = self.rows[kind]
        start, stop = rows.searchsorted(edges[[0, -1]]).tolist()
        rows = rows[max(start - 1, 0) : max(stop, 1)]
        found = np.full(len(edges) - 1, NONE, np.int32)
        if len(rows) > 64 * len(edges):
            # A sample stays in the processor's cache, and settles most intervals.
            found = _last_before(rows[:: len(rows) // (8 * len(edges))].copy(), edges[1:])
        unsure = np.flatnonzero(found < edges[:-1])
        found[unsure] = _last_before(rows, edges[1:][unsure])
        return found

    def neighbour(self, row: Row, step: int) -> Row:
        """The lane's next event after `row`, or with a step of -1 its last before. NONE at the end."""
        places = [
            (rows, int(rows.searchsorted(np.int32(row + (step > 0)))) - (step < 0)) for rows in self.rows.values()
        ]
        found = [Row(rows[place]) for rows, place in places if 0 <= place < len(rows)]
        return min(found, key=lambda other: abs(other - row), default=NONE)


class Lanes(list[Lane]):
    """The streams that were given work, then the host's threads. An event on a stream is in its thread's lane too."""

    def __init__(self, analysis: Analysis) -> None:
        self._events = events = analysis.events
        streams = _split(events, events.stream)
        streams.pop(NONE, None)
        busy = [number for number, rows in streams.items() if rows.keys() != {Family.OTHER}]
        busy.sort(key=lambda number: (Flag.LEGACY not in analysis.streams[number].flags, number))
        self._threads = events.thread
        if analysis.trace.meta.deep:
            self._threads = np.where(np.isin(events.op, _PAGING), np.int32(_NO_THREAD), events.thread)
        threads = _split(events, self._threads)
        self.idle_streams = len(streams) - len(busy)
        self.streams = {number: lane for lane, number in enumerate(busy)}
        self.threads = {number: lane for lane, number in enumerate(sorted(threads), len(busy))}
        self.extend(Lane(analysis.streams.name(number).removeprefix("the "), streams[number]) for number in busy)
        names = {_NO_THREAD: "managed memory", 0: "host"}
        self.extend(Lane(names.get(number, f"thread {number}"), threads[number]) for number in self.threads)
        self.kinds = sorted({kind for lane in self for kind in lane.rows})

    def of(self, row: Row) -> int:
        """The lane of an event's stream; failing that, of its thread."""
        return self.streams.get(int(self._events.stream[row]), self.threads[int(self._threads[row])])


def _last_before(rows: Rows, edges: Rows) -> NDArray[np.int32]:
    places = rows.searchsorted(edges)
    return np.where(places > 0, rows[places - 1], NONE).astype(np.int32, copy=False)


def _split(events: Events, owners: NDArray[np.int32]) -> dict[int, dict[Family, Rows]]:
    """The rows of each owner and kind. Chunks that fit in the cache sort several times faster than the whole."""
    pieces: dict[int, list[Rows]] = {}
    for start in range(0, len(events), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        lowest, highest = int(owners[chunk].min()), int(owners[chunk].max())
        key_type = np.min_scalar_type((highest - lowest + 1) * len(Family))
        keys = (owners[chunk].astype(np.int64) - lowest).astype(key_type) * len(Family) + kinds_of(events, chunk)
        order = np.argsort(keys, kind="stable")
        keys = np.take(keys, order)
        cuts = np.flatnonzero(keys[1:] != keys[:-1]) + 1
        rows = order.astype(np.int32) + np.int32(start)
        for key, piece in zip(keys[append(0, cuts)].tolist(), np.split(rows, cuts), strict=True):
            pieces.setdefault(key + lowest * len(Family), []).append(piece)
    found: dict[int, dict[Family, Rows]] = {}
    for key in sorted(pieces):
        owner, kind = divmod(key, len(Family))
        found.setdefault(owner, {})[Family(kind)] = np.concatenate(pieces.pop(key))
    return found
