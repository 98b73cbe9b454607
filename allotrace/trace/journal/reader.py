"""Reads the recorder's journal, whether its process ended well, died, or is still running."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.native.bridge import demangle
from allotrace.trace.arrow.reader import check_ranges
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.journal import symbolize
from allotrace.trace.journal.metadata import meta_from_notes
from allotrace.trace.journal.records import CHUNK_SLOTS, JOURNAL_VERSION, LAYOUTS, MAGIC, SLOT_BYTES, SlotType
from allotrace.trace.journal.reorder import LateEvents
from allotrace.trace.journal.side_records import SideRecords
from allotrace.trace.journal.size_cap import Cut, pause_size_cap
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, POINTER, SHAPE, Memory, Op, PointerFlag
from allotrace.trace.source_files import line_checksums
from allotrace.trace.stacks import Frame, Stack, Stacks
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

T = TypeVar("T")

PIECE_SLOTS = 24 * CHUNK_SLOTS
CHUNK_BYTES, PIECE_BYTES = CHUNK_SLOTS * SLOT_BYTES, PIECE_SLOTS * SLOT_BYTES
MAX_FRAMES = 512

_EVENT = LAYOUTS[SlotType.EVENT]
# Frames in these files are the recorder's, and are left out. The last three are their paths in earlier releases.
_OWN_SOURCE = (
    "/allotrace/hooks/",
    "/allotrace/recording/",
    "/allotrace/record/",
    "/allotrace/recording.py",
    "/allotrace/marks.py",
)


class Skipped(NamedTuple):
    """The first `length` bytes of a journal, and the slots that stand for them."""

    length: int
    slots: bytes


class Piece:
    """Some whole chunks of a journal."""

    def __init__(self, data: bytes) -> None:
        self.slots = np.frombuffer(data, f"V{SLOT_BYTES}", len(data) // SLOT_BYTES)
        self.types = np.frombuffer(data, np.uint8, len(self.slots) * SLOT_BYTES)[::SLOT_BYTES].copy()

    def records(self, kind: SlotType) -> NDArray[Any]:
        return np.asarray(self.slots[self.types == kind].view(LAYOUTS[kind]))

    def attached(self, kind: SlotType) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The records of this kind that belong to an event, and those events' rows in the piece."""
        records, is_event = self.records(kind), self.types == SlotType.EVENT
        owners = np.flatnonzero(self.types == kind) - records["back"]
        whole = (owners >= 0) & is_event[np.maximum(owners, 0)]  # a kill can come before the event is written
        return records[whole], (np.cumsum(is_event) - 1)[owners[whole]]

    def gather_texts(self, texts: dict[int, bytes], notes: dict[int, bytes]) -> None:
        for text in self.records(SlotType.TEXT):
            (notes if text["is_note"] else texts)[int(text["id"])] += text["text"][: text["length"]].tobytes()

    def drop_moved(self, latest: int) -> None:
        """A kill can leave both copies of an event that was being moved. The old one has a negative duration."""
        rows, duration = np.flatnonzero(self.types == SlotType.EVENT), self.slots.view(_EVENT)["duration"]
        self.types[rows[(duration[rows] < 0) & (duration[rows] >= -latest)]] = SlotType.EMPTY


def _header(path: Path, first: bytes) -> Any:
    if len(first) < SLOT_BYTES or not first.startswith(MAGIC):
        raise ValueError("it has no header")
    header = np.frombuffer(first, LAYOUTS[SlotType.HEADER], 1)[0]
    if header["version"] > JOURNAL_VERSION:
        raise TraceError(f"{path} was written by a later allotrace. Upgrade allotrace to open it.")
    return header


def _meta(notes: dict[int, bytes]) -> Meta:
    meta = meta_from_notes(note.decode(errors="replace").partition("\0")[::2] for note in notes.values())
    return Meta.from_json(meta.to_json())  # whatever the reader of a trace would refuse is refused now


def read_header(path: Path) -> Meta:
    """What a journal's start says of its process. Here, `complete` is whether its writer has stopped."""
    try:
        with path.open("rb") as file:
            header, notes = _header(path, first := file.read(CHUNK_BYTES)), defaultdict[int, bytes](bytes)
            if header["cap"]:
                first = first[: int(header["cut"]["kept"]) * SLOT_BYTES]
                first += os.pread(file.fileno(), CHUNK_BYTES, int(header["cut"]["chunk"]) * CHUNK_BYTES)
        Piece(first).gather_texts(defaultdict(bytes), notes)
        return replace(_meta(notes), complete=bool(header["sealed"]))
    except (OSError, ValueError, TraceError):
        return Meta(complete=False)


class Journal:
    """Reads the file twice: first for what the events refer to, and then for the events, a piece at a time."""

    def __init__(self, path: Path, skipped: Skipped | None = None) -> None:
        """A journal with a size cap is short, and is read whole whatever is `skipped`."""
        self.path = path
        # Kept open, because another process may convert and delete the journal between our two readings.
        self._file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._file)
        self._start, self._latest = skipped.length if skipped else 0, 0
        self._kept = Piece(skipped.slots) if skipped else None
        self._cut: Cut | None = None
        self._late = LateEvents()
        try:
            self.head = self._read_head()
        except (ValueError, LookupError, OverflowError) as error:
            raise TraceError(f"{path} is a corrupt journal: {error}") from error

    def _pieces(self) -> Iterator[Piece]:
        if self._kept:
            yield self._kept
        for start in range(self._start, self._length, PIECE_BYTES):
            yield Piece(os.pread(self._file, min(self._length - start, PIECE_BYTES), start))

    def _read_header(self) -> Any:
        header = _header(self.path, os.pread(self._file, SLOT_BYTES, 0))
        if header["cap"]:
            pause_size_cap(self._file)
            header = _header(self.path, os.pread(self._file, SLOT_BYTES, 0))
            self._start = int(header["cut"]["chunk"]) * CHUNK_BYTES
        self._length = os.fstat(self._file).st_size
        if header["cap"]:
            self._read_kept(int(header["cut"]["kept"]) * SLOT_BYTES)
        return header

    def _read_kept(self, length: int) -> None:
        """Kept events reuse each other's slots, so they are in no order. A kill may leave copies of later ones."""
        if not 0 < length <= self._start < self._length:
            raise ValueError("its cut lies outside it")
        kept = Piece(os.pread(self._file, length, 0))
        first_chunk = Piece(os.pread(self._file, CHUNK_BYTES, self._start))
        later, later_texts = first_chunk.records(SlotType.EVENT), first_chunk.records(SlotType.TEXT)
        is_copy = np.isin(kept.slots.view(LAYOUTS[SlotType.TEXT])["id"], later_texts["id"])
        is_copy &= kept.types == SlotType.TEXT
        later_records = set(first_chunk.slots[first_chunk.types == SlotType.SIDE_RECORD].tolist())
        side = np.flatnonzero(kept.types == SlotType.SIDE_RECORD)
        is_copy[side] = [record in later_records for record in kept.slots[side].tolist()]
        others = kept.slots[(kept.types != SlotType.EVENT) & ~is_copy]
        rows, events = np.flatnonzero(kept.types == SlotType.EVENT), kept.records(SlotType.EVENT)
        order = np.argsort(events["time"])
        order = order[~np.isin(events["time"][order], later["time"])]
        self._kept = Piece(others.tobytes() + kept.slots[rows[order]].tobytes())
        self._cut = Cut(events[order])

    def _read_head(self) -> Trace:
        header = self._read_header()
        texts: dict[int, bytes] = defaultdict(bytes)
        notes: dict[int, bytes] = defaultdict(bytes)
        frames, noisy, side, used = [], [], [], defaultdict[str, list[NDArray[Any]]](list)
        slots = end = 0
        for piece in self._pieces():
            piece.gather_texts(texts, notes)
            frames.append(piece.records(SlotType.FRAME))
            noisy.append(piece.records(SlotType.NOISY_SLOT))
            side.append(piece.records(SlotType.SIDE_RECORD))
            events = piece.records(SlotType.EVENT)
            self._late.gather(events)
            self._latest = int(events["time"].max(initial=self._latest))
            for column in ("name", "label", "stack"):
                used[column].append(np.unique(events[column]))
            if piece is self._kept:
                continue
            if self._cut:
                self._cut.gather(events)
            if len(filled := np.flatnonzero(piece.types)):
                end = slots + int(filled[-1]) + 1
            slots += len(piece.types)
        # A live writer goes on, and its later events may refer to texts that we have not read.
        self._length = self._start + end * SLOT_BYTES
        self._ids = {
            column: np.union1d(np.concatenate(parts), [NONE if column == "stack" else 0])
            for column, parts in used.items()
        }

        words = defaultdict(str, {key: text.decode(errors="replace") for key, text in texts.items()})
        meta = _meta(notes)
        meta.started = int(header["started"])
        meta.complete = bool(header["sealed"]) and not header["error"]
        if header["error"]:
            cause = os.strerror(int(header["error"]))
            meta.notices.append(f"the journal could not grow ({cause}), and {header['lost']:,} later events were lost.")
        if header["cap"] and header["before_cut"]:
            meta.from_start, meta.is_cut = False, True
            meta.notices.append(
                f"the size cap of {format_bytes(int(header['cap']))} dropped the first {header['before_cut']:,} "
                "events, but for the blocks, streams and ranges that they left. Findings and peaks cover the rest."
            )
        # The recorder defines a text or stack again in each generation of ids. In the trace, each is there once.
        names, name_indexes = _unique(words[key] for key in self._ids["name"].tolist())
        symbols, label_indexes = _unique(words[key] for key in self._ids["label"].tolist())
        wanted = self._ids["stack"][1:].tolist()
        unique_stacks, stack_indexes = _unique(_stacks(np.concatenate(frames), words, wanted, meta.notices))
        self._indexes = {"name": name_indexes, "label": label_indexes, "stack": np.append(NONE, stack_indexes)}
        labels, stacks = [demangle(symbol) for symbol in symbols], Stacks.of(unique_stacks)
        meta.source_checksums = line_checksums(stacks, meta.started)
        slot = np.concatenate(noisy)
        self._noisy = _slot_keys(np.array([symbols.get(words[key], NONE) for key in slot["label"].tolist()]), slot)
        self._side = SideRecords(np.concatenate(side), words, self._latest)
        return Trace(meta, Events.of(0), names=list(names), labels=labels, stacks=stacks, texts=self._side.texts)

    def pieces(self) -> Iterator[Trace]:
        now, merged_until, recorded_until = 0, -1, -1
        for piece in self._pieces():
            piece.drop_moved(self._latest)
            slots = piece.records(SlotType.EVENT)
            if self._cut:
                is_left_out = self._cut.apply(slots)
                piece.types[np.flatnonzero(piece.types == SlotType.EVENT)[is_left_out]] = SlotType.EMPTY
                slots = slots[~is_left_out]
            slots["duration"] = np.maximum(slots["duration"], 0)
            if not len(slots):
                continue
            after, merged_until = merged_until, max(merged_until, int(slots["time"].max()))
            slots, moved = self._late.merge(slots, after)
            if not len(slots):
                continue
            events = Events.of(len(slots), **{name: slots[name] for name in COLUMNS if name in (_EVENT.names or ())})
            for column, ids in self._ids.items():
                index = np.minimum(np.searchsorted(ids, slots[column]), len(ids) - 1)
                getattr(events, column)[:] = self._indexes[column][np.where(ids[index] == slots[column], index, 0)]
            pointers = self._pointers(piece, events, moved)
            events.time = np.maximum.accumulate(np.maximum(events.time, now))
            now = int(events.time[-1])
            records, rows = piece.attached(SlotType.SHAPE)
            trace = replace(
                self.head, events=events, pointers=pointers, shapes=_table(SHAPE, moved[rows], records["shape"])
            )
            trace.side_tables, recorded_until = self._side.of(events.time, recorded_until), now
            try:
                _check(trace)
            except ValueError as error:
                raise TraceError(f"{self.path} is a corrupt journal: {error}") from error
            yield trace

    def _pointers(self, piece: Piece, events: Events, moved: NDArray[np.intp]) -> NDArray[np.void]:
        records, rows = piece.attached(SlotType.POINTERS)
        filled = np.arange(records["words"].shape[1]) < records["count"][:, None]
        pointers = _table(POINTER, np.repeat(moved[rows], filled.sum(axis=1)), records["words"][filled])
        slots = _slot_keys(events.label[pointers["row"]], pointers)
        pointers["flags"][np.isin(slots, self._noisy)] |= np.uint8(PointerFlag.NOISY_SLOT)
        return pointers


def _unique(values: Iterable[T]) -> tuple[dict[T, int], NDArray[np.int32]]:
    """The distinct values, numbered in order, and the number of each value."""
    numbers: dict[T, int] = {}
    return numbers, np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)


def _slot_keys(labels: NDArray[Any], words: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(labels.astype(np.int64) << 32 | words["parameter"].astype(np.int64) << 16 | words["offset"])


def _table(dtype: np.dtype[np.void], rows: NDArray[Any], records: NDArray[Any]) -> NDArray[np.void]:
    table = np.zeros(len(rows), dtype)
    for name in dtype.names or ():
        table[name] = rows if name == "row" else records[name]
    return table[np.argsort(rows, kind="stable")]


def _check(trace: Trace) -> None:
    check_ranges(trace)
    kinds = (trace.events.memory, trace.events.source_memory, trace.pointers["memory"])
    if trace.events.op.max() >= len(Op) or any(kind.max(initial=0) >= len(Memory) for kind in kinds):
        raise ValueError("it holds an unknown operation or kind of memory")


def _stacks(records: NDArray[Any], words: dict[int, str], wanted: list[int], notices: list[str]) -> Iterator[Stack]:
    nodes = sorted(records[["id", "parent", "is_native", "file", "function", "line"]].tolist())
    needed = set(wanted)
    for key, parent, *_ in reversed(nodes):  # a frame's id is greater than its parent's
        if key in needed:
            needed.add(parent)
    nodes = [node for node in nodes if node[0] in needed]
    offsets = defaultdict(set)
    for _, _, is_native, file, _, offset in nodes:
        if is_native:
            offsets[words[file]].add(offset)
    resolved = symbolize.resolve(offsets, notices)

    stacks: dict[int, Stack] = {}
    for key, parent, is_native, file, function, line in nodes:
        own = resolved[words[file]][line] if is_native else [Frame(words[file], line & 0x7FFF_FFFF, words[function])]
        if not is_native and any(part in words[file] for part in _OWN_SOURCE):
            own = []
        stacks[key] = (*own, *stacks.get(parent, ()))[:MAX_FRAMES]
    return (symbolize.without_launch_stubs(stacks.get(key, ())) for key in wanted)
