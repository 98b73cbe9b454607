"""Writes a trace as one compressed Arrow IPC file."""

import os
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.errors import UserError
from allotrace.trace.arrow.schema import (
    COUNT_COLUMN,
    FRAME,
    META_KEY,
    VERSION_KEY,
    WORDS,
    file_schema,
    record_fields,
    table_columns,
    words_of,
)
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.events import COLUMNS
from allotrace.trace.outline.outliner import Outliner
from allotrace.trace.outline.section import SECTION_KEY
from allotrace.trace.schema import FORMAT_VERSION, NONE
from allotrace.trace.side_tables import TEXT
from allotrace.trace.stacks import Stacks
from allotrace.trace.trace import Trace, span_of

BATCH_ROWS = 1 << 17
_THREADED_ROWS = 1 << 12
"""With fewer events, handing each of a batch's many buffers to a thread costs more than packing it."""


def write_trace(trace: Trace, path: str | os.PathLike[str]) -> None:
    """Replace `path` with the trace, or leave it as it was."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        write_pieces(trace, _pieces(trace), temporary)
        temporary.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {os.strerror(error.errno) if error.errno else error}") from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_pieces(head: Trace, pieces: Iterable[Trace], path: Path) -> None:
    """Write a trace too large to hold: `head` gives the metadata, texts and stacks, and `pieces` the events."""
    with path.open("wb") as file:
        _write(head, pieces, file)
        file.flush()
        os.fsync(file.fileno())


def dump_trace(trace: Trace, file: BinaryIO) -> None:
    """Write the trace to an open file, which may be a pipe."""
    _write(trace, _pieces(trace), file)


def _write(head: Trace, pieces: Iterable[Trace], file: BinaryIO) -> None:
    encoder = Encoder(head)
    is_short = 0 < len(head) < _THREADED_ROWS  # a head with no events does not tell how many will come
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 3), use_threads=not is_short)
    outliner = Outliner()
    with pa.ipc.new_file(file, encoder.schema, options=options) as writer:
        for piece, event_count in counted(pieces):
            writer.write_batch(encoder.batch(piece, event_count), outline_of(outliner, piece, event_count))


def outline_of(outliner: Outliner, piece: Trace, event_count: int | None) -> dict[bytes, bytes] | None:
    """The metadata of the piece's batch. `event_count` is given with the last piece. A single batch needs none."""
    section = None if event_count == len(piece) else outliner.add(piece, event_count is not None)
    return {SECTION_KEY: section.to_json()} if section else None


def counted(pieces: Iterable[Trace]) -> Iterator[tuple[Trace, int | None]]:
    """The pieces that are not empty. The last comes with the number of events in all."""
    filled, count = filter(len, pieces), 0
    following = next(filled, None)
    while (piece := following) is not None:
        following, count = next(filled, None), count + len(piece)
        yield piece, count if following is None else None


def to_table(trace: Trace) -> pa.Table:
    """The table that the trace's file holds."""
    encoder = Encoder(trace)
    return pa.Table.from_batches(starmap(encoder.batch, counted(_pieces(trace))), encoder.schema)


def _pieces(trace: Trace) -> Iterator[Trace]:
    def part(table: NDArray[np.void], start: int) -> NDArray[np.void]:
        records = table[span_of(table, start, start + BATCH_ROWS)].copy()
        records["row"] -= start
        return records

    for start in range(0, len(trace), BATCH_ROWS):
        yield trace.with_events(trace.events[start : start + BATCH_ROWS], partial(part, start=start))


def _strings(texts: Iterable[str]) -> pa.Array:
    return pa.array([text.encode(errors="replace") for text in texts], pa.string())


class Encoder:
    def __init__(self, head: Trace) -> None:
        self.schema = file_schema().with_metadata({VERSION_KEY: str(FORMAT_VERSION), META_KEY: head.meta.to_json()})
        texts = {**WORDS, "name": head.names, "label": head.labels}
        self._dictionaries = {name: _strings(words) for name, words in texts.items()}
        self._texts = _strings(head.texts)
        self._blocks = BlockNumbering()
        self._stacks = _StackEncoder(head.stacks)

    def batch(self, piece: Trace, event_count: int | None) -> pa.RecordBatch:
        events = piece.events[:]
        self._blocks.fill(events)
        events.stack, frames = self._stacks.encode(events.stack)
        arrays = {
            name: _array(getattr(events, name), self._dictionaries.get(name), self.schema.field(name).type)
            for name in COLUMNS
        }
        arrays |= {name: self._lists(name, piece.table(name), len(events)) for name in table_columns()}
        arrays[COUNT_COLUMN] = pa.concat_arrays([pa.nulls(len(events) - 1, "int64"), pa.array([event_count], "int64")])
        return pa.RecordBatch.from_pydict(arrays | {"frames": frames}, schema=self.schema)

    def extend(self, head: Trace) -> None:
        """Takes in the texts and stacks that have been added to the head's."""
        for name, texts in (("name", head.names), ("label", head.labels)):
            self._dictionaries[name] = _extended(self._dictionaries[name], texts)
        self._texts = _extended(self._texts, head.texts)
        self._stacks.extend(head.stacks)

    def _lists(self, column: str, table: NDArray[np.void], count: int) -> pa.Array:
        struct, arrays = self.schema.field(column).type.value_type, []
        for name, field in record_fields(table.dtype).items():
            dictionary = _strings(words_of(field)) if field.enum else self._texts if field == TEXT else None
            arrays.append(_array(table[name], dictionary, struct.field(name).type))
        records = pa.StructArray.from_arrays(arrays, fields=list(struct))
        return pa.ListArray.from_arrays(_offsets(np.bincount(table["row"], minlength=count)), records)


def _extended(strings: pa.Array, texts: list[str]) -> pa.Array:
    return pa.concat_arrays([strings, _strings(texts[len(strings) :])]) if len(texts) > len(strings) else strings


def _array(values: NDArray[Any], dictionary: pa.Array | None, kind: pa.DataType) -> pa.Array:
    if dictionary is None:
        return pa.array(np.ascontiguousarray(values))
    return pa.DictionaryArray.from_arrays(values.astype(f"i{kind.index_type.byte_width}"), dictionary)


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int32]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


class _StackEncoder:
    """Numbers stacks in order of first use, and spells each out on the row that first uses it."""

    def __init__(self, stacks: Stacks) -> None:
        self._ids = np.full(1, NONE, np.int32)  # the last entry serves NONE
        self._count = 0
        self._take(stacks)

    def extend(self, stacks: Stacks) -> None:
        if len(stacks) > len(self._stacks):
            self._take(stacks)

    def _take(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._ids = append(self._ids, np.full(len(stacks) + 1 - len(self._ids), NONE, np.int32))
        file, line, function, module = zip(*stacks.frames, strict=True) if stacks.frames else [()] * 4
        file, function, module = (_strings(texts).dictionary_encode() for texts in (file, function, module))
        self._frames = pa.StructArray.from_arrays([file, pa.array(line, pa.int32()), function, module], fields=FRAME)

    def encode(self, column: NDArray[np.int32]) -> tuple[NDArray[np.int32], pa.Array]:
        candidates = np.flatnonzero((self._ids[column] == NONE) & (column != NONE))
        rows = np.sort(candidates[np.unique(column[candidates], return_index=True)[1]])
        new = column[rows]
        self._ids[new] = np.arange(self._count, self._count + len(new))
        self._count += len(new)

        starts = self._stacks.offsets[new]
        lengths = np.zeros(len(column), np.int64)
        lengths[rows] = self._stacks.offsets[new + 1] - starts
        offsets = _offsets(lengths)
        members = self._stacks.members[np.arange(offsets[-1]) + np.repeat(starts - offsets[rows], lengths[rows])]
        absent = np.ones(len(column), bool)
        absent[rows] = False
        return self._ids[column], pa.ListArray.from_arrays(offsets, self._frames.take(members), mask=pa.array(absent))
