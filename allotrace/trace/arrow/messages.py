"""The headers of an Arrow file's messages, read without unpacking any data. pyarrow does not show them.

The field numbers are those of File.fbs and Message.fbs in Arrow's format.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import BinaryIO, Final, NamedTuple

from allotrace.units import MIB

MAGIC: Final = b"ARROW1"
STREAM_MAGIC: Final = b"\xff" * 4  # starts each message, and so a file in Arrow's stream format
MAX_HEADER_BYTES: Final = 256 * MIB

_ZSTD: Final = 1


class Kind(IntEnum):
    SCHEMA = 1
    DICTIONARY = 2
    BATCH = 3


class Message(NamedTuple):
    kind: int
    end: int  # its end in the file
    unpacked_bytes: int
    lengths: list[int]  # of its arrays, nested ones included
    rows: int
    is_zstd: bool


class _Table:
    """A FlatBuffers table, whose fields go by number. A wild offset raises struct.error or TypeError."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        from flatbuffers.table import Table  # here, because a traced program imports this module

        self._data, self._table = data, Table(data, Table(data, 0).Indirect(reference))

    def offset(self, field: int) -> int:
        """From the table's start; 0 if the field is absent."""
        return int(self._table.Offset(4 + 2 * field))

    def position(self, field: int) -> int:
        if not (offset := self.offset(field)):
            raise ValueError("its index lacks a part")
        return int(self._table.Pos + offset)

    def number(self, field: int, layout: str) -> int:
        offset = self.offset(field)
        return struct.unpack_from(layout, self._data, self._table.Pos + offset)[0] if offset else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.position(field))

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not (offset := self.offset(field)):
            return []
        start, count = self._table.Vector(offset), self._table.VectorLen(offset)
        return list(struct.iter_unpack(layout, self._data[start : start + count * struct.calcsize(layout)]))


class Messages:
    """Iterating raises ValueError where a header is damaged."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file.fileno()
        self.file_bytes = os.fstat(self._file).st_size
        self.is_stream = os.pread(self._file, len(MAGIC), 0) != MAGIC
        self.start = 0 if self.is_stream else 8
        """Where the first message lies."""
        last = os.pread(self._file, len(MAGIC), max(self.file_bytes - len(MAGIC), self.start))
        self.has_index = not self.is_stream and last == MAGIC
        """A stream has no index. In the file format it comes last, so a file that was cut short has lost it."""
        self.has_end = self.has_index
        """Whether the mark that follows the last message is there. Without an index, this is known after iterating."""

    def __iter__(self) -> Iterator[Message]:
        """Those that the index lists; or else, from the start, those that are whole."""
        try:
            yield from self._indexed() if self.has_index else self._in_sequence()
        except (struct.error, TypeError):
            raise ValueError("its index is damaged") from None

    def at(self, start: int, header_bytes: int, body_bytes: int) -> Message:
        try:
            return self._message(self._header(start, header_bytes), start, header_bytes, body_bytes)
        except (struct.error, TypeError):
            raise ValueError("its index is damaged") from None

    def _indexed(self) -> Iterator[Message]:
        (footer_bytes,) = struct.unpack("<i", self._read(self.file_bytes - 10, 4))
        footer = _Table(self._read(self.file_bytes - 10 - footer_bytes, footer_bytes))
        for start, header_bytes, body_bytes in footer.structs(2, "<qi4xq") + footer.structs(3, "<qi4xq"):
            yield self.at(start, header_bytes, body_bytes)

    def _in_sequence(self) -> Iterator[Message]:
        start = self.start
        while start + 8 <= self.file_bytes:
            magic, length = struct.unpack("<4sI", self._read(start, 8))
            if magic != STREAM_MAGIC or not length:
                self.has_end = magic == STREAM_MAGIC
                return
            if start + 8 + length > self.file_bytes:
                return
            header = self._header(start, 8 + length)
            if not 0 <= (body_bytes := header.number(3, "<q")) <= self.file_bytes - (start + 8 + length):
                return
            yield (message := self._message(header, start, 8 + length, body_bytes))
            start = message.end

    def _header(self, start: int, count: int) -> _Table:
        data = self._read(start, count)
        return _Table(data[8 if data.startswith(STREAM_MAGIC) else 4 :])

    def _message(self, header: _Table, start: int, header_bytes: int, body_bytes: int) -> Message:
        kind, body, total = header.number(1, "B"), start + header_bytes, header_bytes + max(body_bytes, 0)
        if kind == Kind.SCHEMA:
            return Message(kind, body + body_bytes, total, [], 0, False)
        batch = header.table(2).table(1) if kind == Kind.DICTIONARY else header.table(2)
        # A packed buffer starts with its unpacked length. Before version 5, other metadata said that it is packed.
        for offset, length in batch.structs(2, "<qq") if batch.offset(3) or header.offset(4) else ():
            total += max(struct.unpack("<q", self._read(body + offset, 8))[0], 0) if length else 0
        lengths = [length for length, _ in batch.structs(1, "<qq")]
        rows = batch.number(0, "<q") if kind == Kind.BATCH else 0
        is_zstd = bool(batch.offset(3)) and batch.table(3).number(0, "b") == _ZSTD
        return Message(kind, body + body_bytes, total, lengths, rows, is_zstd)

    def _read(self, start: int, count: int) -> bytes:
        if start < 0 or not 0 <= count <= min(self.file_bytes - start, MAX_HEADER_BYTES):
            raise ValueError("its index points outside the file")
        return os.pread(self._file, count, start)


def footer_with(footer: bytes, dictionaries: Sequence[tuple[int, ...]], batches: Sequence[tuple[int, ...]]) -> bytes:
    """The footer with another index. FlatBuffers' offsets lead forwards, so the new lists can simply follow it."""
    table, changed = _Table(footer), bytearray(footer)
    for field, blocks in ((2, dictionaries), (3, batches)):
        changed += bytes(-(len(changed) + 4) % 8)
        struct.pack_into("<I", changed, place := table.position(field), len(changed) - place)
        changed += struct.pack("<I", len(blocks)) + b"".join(struct.pack("<qi4xq", *block) for block in blocks)
    return bytes(changed)
