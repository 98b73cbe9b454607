"""What a journal's events refer to: its texts, stacks and notes, as a trace's tables.

The recorder defines a text or stack again in each generation of ids. In the tables each is there once, and keeps its
index as they grow.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Final, Generic, TypeVar

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.native.bridge import demangle
from allotrace.packages import installed_package
from allotrace.trace.arrow.late_facts import NoisySlot, flag_noisy, slot_key
from allotrace.trace.events import Events
from allotrace.trace.journal import symbolize
from allotrace.trace.journal.metadata import add_header, meta_from_notes
from allotrace.trace.journal.piece import Piece
from allotrace.trace.journal.records import SlotType
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.source_files import line_checksums
from allotrace.trace.stacks import Frame, Stack, Stacks, in_package, packages_of
from allotrace.trace.trace import Trace

T = TypeVar("T", bound=Hashable)

MAX_FRAMES: Final = 512

# Frames in these files are the recorder's, and are left out. The last three are their paths in earlier releases.
_OWN_SOURCE: Final = (
    "/allotrace/hooks/",
    "/allotrace/recording/",
    "/allotrace/record/",
    "/allotrace/recording.py",
    "/allotrace/marks.py",
)


class Numbering(Generic[T]):
    """Numbers the distinct values behind a journal's ids, in the order of first use."""

    def __init__(self, values_of: Callable[[list[int]], Iterable[T]]) -> None:
        self.values: list[T] = []
        self.ids: list[int] = []
        """For each value, one of the journal's ids of it."""
        self.index_of: dict[T, int] = {}
        self._values_of, self._by_id = values_of, dict[int, int]({NONE: NONE})
        self._is_frozen = False

    def freeze(self) -> None:
        """From now on a new id gives NONE. A live writer may change an open call between two readings."""
        self._is_frozen = True

    def indexes(self, ids: NDArray[Any]) -> NDArray[np.int32]:
        coded = pc.dictionary_encode(np.ascontiguousarray(ids))
        distinct = coded.dictionary.to_pylist()
        new = [] if self._is_frozen else [key for key in distinct if key not in self._by_id]
        for key, value in zip(new, self._values_of(new), strict=True):
            self._by_id[key] = self.index_of.setdefault(value, len(self.values))
            if self._by_id[key] == len(self.values):
                self.values.append(value)
                self.ids.append(key)
        indexes = np.array([self._by_id.get(key, NONE) for key in distinct], np.int32)
        return np.asarray(indexes.take(coded.indices.to_numpy()))


class Catalog:
    """Show it slots with `absorb` before asking about the ids that they define. It may see a slot twice."""

    def __init__(self) -> None:
        self._words: dict[int, str] = {}
        self._notes: dict[int, str] = {}
        self._nodes: dict[int, tuple[int, bool, int, int, int]] = {}
        self._chains: dict[int, Stack] = {}
        self._native: defaultdict[str, dict[int, list[Frame]]] = defaultdict(dict)
        self._notices: list[str] = []
        self._noisy: dict[tuple[str, int, int], int] = {}  # with the time of the last event that lacks its flag
        self._time = -1
        self.names, self.labels, self.texts = (Numbering(lambda ids: map(self.word, ids)) for _ in range(3))
        for numbering in (self.names, self.labels, self.texts):
            numbering.indexes(np.zeros(1, np.int32))
        self.stacks = Numbering(self._stacks_of)
        self._demangled: list[str] = []
        self._table, self._frame_indexes = Stacks.of(), dict[Frame, int]()
        self._members, self._offsets = array("i"), array("q", [0])
        self._meta: tuple[Hashable, Meta] | None = None

    def word(self, key: int) -> str:
        return self._words.get(key, "")

    def absorb(self, piece: Piece) -> None:
        texts: defaultdict[tuple[bool, int], bytes] = defaultdict(bytes)
        slots = piece.records(SlotType.TEXT)
        for (is_note, key, length), text in zip(
            slots[["is_note", "id", "length"]].tolist(), slots["text"], strict=True
        ):
            texts[is_note, key] += text[:length].tobytes()
        for (is_note, key), text in texts.items():
            (self._notes if is_note else self._words)[key] = text.decode(errors="replace")
        frames = piece.records(SlotType.FRAME)
        nodes = frames[["parent", "is_native", "file", "function", "line"]].tolist()
        self._nodes.update(zip(frames["id"].tolist(), nodes, strict=True))
        for label, parameter, offset in piece.records(SlotType.NOISY_SLOT)[["label", "parameter", "offset"]].tolist():
            was_used = self.word(label) in self.labels.index_of
            self._noisy.setdefault((self.word(label), parameter, offset), self._time if was_used else -1)

    def noted(self) -> Meta:
        """What the notes alone say."""
        return meta_from_notes(self._notes[key].partition("\0")[::2] for key in sorted(self._notes))

    def head(self, header: Any, afresh: bool = False) -> Trace:
        """A trace with the tables and metadata so far, and no events. Its lists grow in place.

        `afresh` looks at the source files again, which may have been saved since the last stack was new.
        """
        self._demangled += map(demangle, self.labels.values[len(self._demangled) :])
        stacks = self._stack_table()
        state = [header[name] for name in ("sealed", "error", "lost", "before_cut")]
        version = (*state, len(self._notes), len(self._notices), len(stacks.frames))
        if afresh or not self._meta or self._meta[0] != version:
            add_header(meta := self.noted(), header)
            meta.notices += dict.fromkeys(self._notices)
            meta.source_checksums = line_checksums(stacks, meta.started)
            meta.packages = packages_of(stacks.frames)
            self._meta = version, meta
        tables: dict[str, Any] = {"names": self.names.values, "labels": self._demangled, "texts": self.texts.values}
        return Trace(self._meta[1], Events.of(0), stacks=stacks, **tables)

    def number(self, events: Events) -> None:
        """Replaces the journal's ids with indexes into the tables."""
        events.name = np.maximum(self.names.indexes(events.name), 0)
        events.label = np.maximum(self.labels.indexes(events.label), 0)
        events.stack = self.stacks.indexes(events.stack)

    def flag_noisy(self, trace: Trace) -> None:
        """Flags the pointers in the slots that are known to be noisy by now."""
        index_of = self.labels.index_of
        flag_noisy(trace, [slot_key(index_of[label], *place) for label, *place in self._noisy if label in index_of])
        self._time = int(trace.events.time.max(initial=self._time))

    def late_noisy_slots(self) -> list[NoisySlot]:
        """Those that proved noisy after launches of their kernel had been given to `flag_noisy`."""
        return [
            NoisySlot(demangle(label), parameter, offset, until)
            for (label, parameter, offset), until in self._noisy.items()
            if until >= 0
        ]

    def _stack_table(self) -> Stacks:
        if new := self.stacks.values[len(self._table) :]:
            indexes = self._frame_indexes
            for stack in new:
                self._members.extend(indexes.setdefault(frame, len(indexes)) for frame in stack)
                self._offsets.append(len(self._members))
            self._table = Stacks(list(indexes), np.array(self._members, np.int32), np.array(self._offsets, np.int64))
        return self._table

    def _stacks_of(self, wanted: list[int]) -> list[Stack]:
        needed = set()
        for key in wanted:
            while key in self._nodes and key not in self._chains and key not in needed:
                needed.add(key)
                key = self._nodes[key][0]
        offsets = defaultdict(set)
        for _, is_native, file, _, offset in map(self._nodes.__getitem__, needed):
            if is_native and offset not in self._native[self.word(file)]:
                offsets[self.word(file)].add(offset)
        for binary, frames in symbolize.resolve(offsets, self._notices).items():
            self._native[binary] |= frames
        for key in sorted(needed):  # a frame's id is greater than its parent's
            parent, is_native, file, function, line = self._nodes[key]
            if is_native:
                own = self._native[self.word(file)][line]
            elif any(part in self.word(file) for part in _OWN_SOURCE):
                own = []
            else:
                own = [Frame(self.word(file), line & 0x7FFF_FFFF, self.word(function))]
            own = [in_package(frame, installed_package(frame.home)) for frame in own]
            self._chains[key] = (*own, *self._chains.get(parent, ()))[:MAX_FRAMES]
        return [symbolize.without_launch_stubs(self._chains.get(key, ())) for key in wanted]
