"""Reads a trace's file a batch at a time and in any order, so that a long trace need never be held whole."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.arrow.arrow_file import ArrowFile, open_arrow
from allotrace.trace.arrow.columns import TableReader, stacks_of, texts_of, values_of
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.arrow.reader import check_ranges, has_other_types, meta_of, naming_the_cause
from allotrace.trace.arrow.schema import COUNT_COLUMN, FORMAT_1_COLUMNS, WORDS, file_schema, table_columns
from allotrace.trace.events import COLUMNS, DEFAULTS, Events
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace, join


class TraceFile:
    """A file as allotrace wrote it. `open_trace_file` makes one."""

    def __init__(self, path: Path, file: ArrowFile, meta: Meta) -> None:
        self.path, self.meta, self._file = path, meta, file
        self.starts: NDArray[np.int64] = np.cumsum([0, *file.batch_rows], dtype=np.int64)
        """The number of each batch's first event, and then the number of events."""
        self._get_batch, self._lock = file.columns([*COLUMNS, *table_columns()]), Lock()
        self._tables = {
            name: TableReader(dtype) for name, dtype in table_columns().items() if name in file.schema.names
        }
        self._texts, self._head = {"": 0}, Trace(meta, Events.of(0), path=path)
        self._has_head, self._late = False, LateFacts.of(file.schema.metadata)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def batch_count(self) -> int:
        return len(self.starts) - 1

    @property
    def head(self) -> Trace:
        """The metadata, names and stacks, with no events. The first call reads one column of the whole file."""
        with naming_the_cause(self.path), self._lock:
            if not self._has_head:
                first = self._file.columns(["name", "label"])(0)
                first.validate(full=True)
                self._head.names, self._head.labels = texts_of(first["name"]), texts_of(first["label"])
                get_batch, spelled = self._file.columns(["frames"]), []
                for frames in (get_batch(index)["frames"] for index in range(self.batch_count)):
                    if frames.null_count < len(frames):
                        frames.validate(full=True)
                        spelled.append(frames.drop_null())
                self._head.stacks, self._has_head = stacks_of(spelled, self._head.meta.packages), True
        return self._head

    def batch_of(self, number: int) -> int:
        """The batch that holds this event."""
        return int(np.searchsorted(self.starts[1:-1], number, "right"))

    def columns(self, names: list[str], batches: Iterable[int] | None = None) -> Iterator[list[NDArray[np.generic]]]:
        """Some columns of each batch: far quicker than whole pieces. They are not checked, and lack late facts."""
        with naming_the_cause(self.path):
            get_batch = self._file.columns(names)
            for batch in map(get_batch, range(self.batch_count) if batches is None else batches):
                batch.validate()
                yield [
                    values_of(name, batch[name], WORDS.get(name)).astype(COLUMNS[name], copy=False) for name in names
                ]

    def batch_metadata(self) -> Iterator[dict[bytes, bytes]]:
        with naming_the_cause(self.path):
            yield from self._file.batch_metadata()

    def piece(self, index: int) -> Trace:
        """One batch. Its columns are read-only, and its `numbers` are those of the whole."""
        head = self.head
        with naming_the_cause(self.path), self._lock:
            batch = self._get_batch(index)
            batch.validate()
            columns = {
                name: values_of(name, batch[name], WORDS.get(name)).astype(dtype, copy=False)
                if name in batch.schema.names
                else np.full(len(batch), DEFAULTS[name], dtype)
                for name, dtype in COLUMNS.items()
            }
            tables = {name: reader.read(batch[name], 0, self._texts) for name, reader in self._tables.items()}
            head.texts += list(self._texts)[len(head.texts) :] if len(self._texts) > len(head.texts) else []
            piece = replace(head, events=Events(**columns), pointers=tables.pop("pointers"), shapes=tables.pop("shape"))
            piece.side_tables = {name: table for name, table in tables.items() if len(table)}
            piece.numbers = np.arange(self.starts[index], self.starts[index + 1])
            self._late.apply(piece)
            check_ranges(piece)
        return piece

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[Trace]:
        """The events from number `start` up to `stop`. The next piece is unpacked while the caller works on one."""
        stop = len(self) if stop is None else min(stop, len(self))
        indices, time = range(self.batch_of(start), self.batch_of(stop - 1) + 1) if start < stop else range(0), 0
        with ThreadPoolExecutor(1) as thread:
            coming = [thread.submit(self.piece, index) for index in indices[:1]]
            for index in indices:
                piece, first = coming.pop().result(), int(self.starts[index])
                coming += [thread.submit(self.piece, index + 1)] if index + 1 in indices else []
                if len(piece) and piece.events.time[0] < time:
                    with naming_the_cause(self.path):
                        raise ValueError("its events are not in the order of time")
                time = piece.events.time.max(initial=time)
                if first < start or first + len(piece) > stop:
                    piece = piece.take(np.arange(max(start - first, 0), min(stop - first, len(piece))))
                yield piece

    def read(self, start: int, stop: int) -> Trace:
        """Just these events, with nothing of what came before them."""
        return join([replace(self.head, numbers=np.zeros(0, np.int64)), *self.pieces(start, stop)])

    def _is_unaltered(self) -> bool:
        if any(texts_of(column)[:1] != [""] for column in self._file.columns(["name", "label"])(0).columns):
            return False
        if COUNT_COLUMN in self._file.schema.names:
            return bool(self._file.columns([COUNT_COLUMN])(self.batch_count - 1)[0][-1:].to_pylist() == [len(self)])
        # An older file has no count. Its blocks are numbered in order, so a gap shows that it was filtered.
        count = 0
        for op, block in self.columns(["op", "block"]):
            made = block[(op == Op.ALLOC) & (block != NONE)]
            if (made != np.arange(count, count := count + len(made))).any():
                return False
        return True


@contextmanager
def open_trace_file(path: Path, more_than: int = 0) -> Iterator[TraceFile | None]:
    """None for a file with too few events, or one that was cut short or saved by another program.

    `read_trace` says what such a file has lost.
    """
    with ExitStack() as stack:
        with naming_the_cause(path):  # not around the caller's own work, whose errors are not the file's
            found = _as_trace_file(path, stack.enter_context(open_arrow(path)), more_than)
        yield found


def _as_trace_file(path: Path, file: ArrowFile, more_than: int) -> TraceFile | None:
    meta, names = meta_of(file.schema, path), file.schema.names
    if meta is None or not file.has_index or has_other_types(file.schema) or not set(FORMAT_1_COLUMNS) <= set(names):
        return None
    file.batches([field for field in file_schema() if field.name in names], False)
    if not file.is_zstd or sum(file.batch_rows) <= max(more_than, 0) or meta.is_altered:
        return None
    found = TraceFile(path, file, meta)
    return found if found._is_unaltered() else None
