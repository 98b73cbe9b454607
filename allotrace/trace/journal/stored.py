"""The batches that a compactor stores in the journal itself, where the slots that it has converted used to be:

    first chunk | batches | hole | the latest slots

So a journal stays one file, whoever moves or copies it, and at the end it becomes the trace with no copying. A batch is
an Arrow message. Its dictionaries are not known until the end, so the padding of its header holds a `Record` of what
its indexes stand for. A batch counts once the header's `compacted` has moved past it.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.trace.arrow.assembly import END_OF_STREAM, Block, padded
from allotrace.trace.arrow.messages import Messages
from allotrace.trace.arrow.reader import has_other_types
from allotrace.trace.arrow.schema import record_fields, table_columns
from allotrace.trace.arrow.size_limit import FREE_EXPANSION, MAX_EXPANSION, SizeLimit
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.piece import CHUNK_BYTES, Piece, header_of
from allotrace.trace.journal.records import GAP_CHUNKS
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, POINTER, SHAPE
from allotrace.trace.side_tables import Table, defaults, text_fields
from allotrace.trace.trace import Trace

T = TypeVar("T")

START: Final = CHUNK_BYTES
GAP_END: Final = START + GAP_CHUNKS * CHUNK_BYTES

_SIZES: Final = struct.Struct("<QQ")  # follows a packed value: its bytes, and those that it unpacks to


@dataclass
class Record:
    end: int  # the offset of the first slot that is not in this batch or an earlier one
    body_bytes: int
    slots: bytes  # the journal's header, and `Piece.lasting` of the batch's slots
    ids: dict[str, list[int]]  # for names, labels, texts and stacks: the journal's ids of this batch's new entries
    schema: bytes = b""  # of the batches, in the first record


@dataclass
class Ending:
    """Follows the last batch, once every event is in one."""

    head: bytes  # an Arrow file with the trace's metadata and dictionaries, and no events
    blocks: list[Block]


class Batch(NamedTuple):
    block: Block
    start: int  # the journal's slots that it stands for
    end: int


def _pack(value: Record | Ending) -> bytes:
    import msgspec  # here, because a traced program imports this module

    packed: bytes = pa.compress(plain := msgspec.msgpack.encode(value), "zstd", asbytes=True)
    return bytes(-len(packed) % 8) + packed + _SIZES.pack(len(packed), len(plain))


def _unpack(journal: OpenJournal, start: int, end: int, kind: type[T]) -> T:
    """The value that ends at `end`."""
    import msgspec

    size, plain_size = _SIZES.unpack(_read(journal, end - _SIZES.size, end))
    end -= _SIZES.size
    if size > end - start or plain_size > FREE_EXPANSION + MAX_EXPANSION * size:
        raise ValueError("a batch's record has the wrong size")
    try:
        plain = pa.decompress(_read(journal, end - size, end), plain_size, "zstd")
        return msgspec.msgpack.decode(plain, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"a batch's record cannot be read: {error}") from None


def _read(journal: OpenJournal, start: int, end: int) -> bytes:
    if not START <= start <= end <= journal.length():
        raise ValueError("its batches lie outside it")
    return journal.read(start, end)


def with_record(message: bytes, record: Record) -> bytes:
    return padded(message, _pack(record))


def without_record(journal: OpenJournal, block: Block) -> bytes:
    message = _read(journal, block.start, block.end)
    size: int = _SIZES.unpack_from(message, block.header_bytes - _SIZES.size)[0]
    end = block.header_bytes - _SIZES.size - size - -size % 8
    return message[:4] + (end - 8).to_bytes(4, "little") + message[8:end] + message[block.header_bytes :]


def ending_bytes(ending: Ending) -> bytes:
    return END_OF_STREAM + _pack(ending) + END_OF_STREAM


def read_ending(journal: OpenJournal) -> Ending | None:
    """None unless the compactor finished its work, and the file is still a journal."""
    if not (header := journal.header()) or not (end := int(header["compacted"])):
        return None
    if _read(journal, end - len(END_OF_STREAM), end) != END_OF_STREAM:
        return None
    return _unpack(journal, START, end - len(END_OF_STREAM), Ending)


class StoredBatches:
    """The batches that have been seen so far. They never change."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.length = 0
        """The header's `compacted`, as far as it has been followed."""
        self.is_finished = False
        """Whether they hold every event."""
        self.header: Any = None
        """The journal's, when the last batch was stored."""
        self._schema: pa.Schema = None
        self._ids: defaultdict[str, list[int]] = defaultdict(list)

    @property
    def end(self) -> int:
        """The slots before this offset may have been overwritten."""
        return self.batches[-1].end if self.batches else 0

    def catch_up(self, journal: OpenJournal, header: Any) -> Iterator[Piece]:
        """Yields each new batch's lasting slots."""
        until = int(header["compacted"]) if header else journal.length()
        while not self.is_finished and self.length < until:
            start = self.length or START
            if (prefix := _read(journal, start, start + 8)) == END_OF_STREAM:
                self.is_finished = True
                break
            header_bytes = 8 + int.from_bytes(prefix[4:], "little")
            record = _unpack(journal, start, start + header_bytes, Record)
            if record.end <= self.end or record.body_bytes < 0:
                raise ValueError("its batches are out of order")
            if not self.batches:
                self._schema = _without_dictionaries(record.schema)
            for table, ids in record.ids.items():
                self._ids[table] += ids
            self.batches.append(Batch(Block(start, header_bytes, record.body_bytes), self.end, record.end))
            self.length, self.header = start + header_bytes + record.body_bytes, header_of(journal.path, record.slots)
            yield Piece(record.slots)
        if not (header or self.header):
            raise ValueError("it has no header")

    def decode(self, journal: OpenJournal, block: Block) -> Trace:
        """A batch's events and side tables, with the journal's own ids of texts and stacks."""
        data = _read(journal, block.start, block.end)
        with open(journal.file, "rb", closefd=False) as file:
            SizeLimit(journal.path, len(data)).charge_message(Messages(file).at(*block))
        batch = pa.ipc.read_record_batch(pa.py_buffer(data), self._schema)
        batch.validate(full=True)
        present = set(batch.schema.names) - {"block"}
        events = Events.of(len(batch), **{name: batch[name].to_numpy() for name in COLUMNS if name in present})
        events.name, events.label = self._ids_of("names", events.name), self._ids_of("labels", events.label)
        events.stack = self._ids_of("stacks", events.stack)
        tables = {name: self._table(batch[name], kind) for name, kind in table_columns().items() if name in present}
        pointers, shapes = tables.pop("pointers", np.zeros(0, POINTER)), tables.pop("shape", np.zeros(0, SHAPE))
        return Trace(Meta(), events, pointers, shapes, side_tables={name: t for name, t in tables.items() if len(t)})

    def _ids_of(self, table: str, indexes: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.array([*self._ids[table], NONE], np.int32).take(indexes) if len(indexes) else indexes

    def _table(self, lists: pa.ListArray, dtype: np.dtype[np.void]) -> Table:
        table = defaults(dtype, len(flat := lists.flatten()))
        if len(table):
            table["row"] = np.repeat(np.arange(len(lists)), lists.value_lengths().to_numpy())
            for name in record_fields(dtype).keys() & {field.name for field in flat.type}:
                table[name] = flat.field(name).to_numpy(zero_copy_only=False)
                if name in text_fields(dtype):
                    table[name] = self._ids_of("texts", table[name])
        return table


def _without_dictionaries(stored: bytes) -> pa.Schema:
    """A batch holds only a dictionary's indexes, so it can be read as plain numbers."""

    def plain(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_list(kind):
            return pa.list_(plain(kind.value_type))
        if pa.types.is_struct(kind):
            return pa.struct([(field.name, plain(field.type)) for field in kind])
        return kind.index_type if pa.types.is_dictionary(kind) else kind

    if has_other_types(schema := pa.ipc.read_schema(pa.py_buffer(stored))):
        raise ValueError("its batches' columns have the wrong types")
    return pa.schema([(field.name, plain(field.type)) for field in schema])
