"""Makes an Arrow file of batches that were packed before its metadata and dictionaries were known."""

import os
import struct
from collections.abc import Iterable
from itertools import pairwise
from typing import BinaryIO, Final, NamedTuple

import pyarrow as pa

from allotrace.trace.arrow.messages import MAGIC, STREAM_MAGIC, footer_with

END_OF_STREAM: Final = STREAM_MAGIC + bytes(4)

_LEAD: Final = MAGIC + bytes(2)


class Block(NamedTuple):
    """Where a message lies."""

    start: int
    header_bytes: int
    body_bytes: int

    @classmethod
    def of(cls, message: bytes, start: int) -> "Block":
        header_bytes = 8 + int.from_bytes(message[4:8], "little")
        return cls(start, header_bytes, len(message) - header_bytes)

    @property
    def end(self) -> int:
        return self.start + self.header_bytes + self.body_bytes


def messages_in(stream: bytes) -> list[bytes]:
    source, ends = pa.BufferReader(stream), [0]
    ends += (source.tell() for _ in pa.ipc.MessageReader.open_stream(source))
    return [stream[start:end] for start, end in pairwise(ends)]


def padded(message: bytes, padding: bytes) -> bytes:
    """With a multiple of 8 bytes more at the end of its header, which readers pass over."""
    end = Block.of(message, 0).header_bytes
    return STREAM_MAGIC + struct.pack("<i", end - 8 + len(padding)) + message[8:end] + padding + message[end:]


def write_at(file: int, data: bytes, offset: int, *, is_synced: bool = False) -> None:
    """With `is_synced`, it returns once these bytes are on the disk, without writing out the rest of the file."""
    view = memoryview(data)
    # Through another descriptor, as conda's Python has no flags for a single write.
    target = os.open(f"/proc/self/fd/{file}", os.O_WRONLY | os.O_DSYNC) if is_synced else os.dup(file)
    try:
        while view:
            count = os.pwrite(target, view, offset)
            view, offset = view[count:], offset + count
    finally:
        os.close(target)


class Head:
    """The parts of an Arrow file that has the trace's schema, its dictionaries and one empty batch."""

    def __init__(self, file: bytes) -> None:
        self._schema, *self._dictionaries, _ = messages_in(file[len(_LEAD) :])
        footer_end = len(file) - len(MAGIC) - 4
        self._footer = file[footer_end - int.from_bytes(file[footer_end:][:4], "little") : footer_end]

    def copy(self, batches: Iterable[bytes], file: BinaryIO) -> None:
        """Writes a new file."""
        at = file.write(_LEAD + self._schema + b"".join(self._dictionaries))
        blocks = []
        for message in batches:
            blocks.append(Block.of(message, at))
            at += file.write(message)
        file.write(END_OF_STREAM + self._index(len(_LEAD + self._schema), blocks))

    def surround(self, file: int, batches: list[Block], end: int, kept: int) -> None:
        """Writes the start of the file before the batches, and its index at `end`, past the end of their stream.

        The first `kept` bytes change last, and at once, so this can be done again after a kill.
        """
        room, dictionaries = batches[0].start - len(_LEAD), b"".join(self._dictionaries)
        if (spare := room - len(self._schema) - len(dictionaries)) >= 0:
            front = _LEAD + padded(self._schema, bytes(spare)) + dictionaries
            back = self._index(len(front) - len(dictionaries), batches)
        else:  # readers find both through the index, which only a file that is cut short lacks
            bare = pa.ipc.read_schema(pa.py_buffer(self._schema)).remove_metadata().serialize().to_pybytes()
            front = _LEAD + padded(bare, bytes(room - len(bare)))
            back = dictionaries + self._index(end, batches)
        os.ftruncate(file, end)
        write_at(file, back, end)
        write_at(file, front[kept:], kept)
        os.fsync(file)
        write_at(file, front[:kept], 0, is_synced=True)

    def _index(self, dictionaries_start: int, batches: list[Block]) -> bytes:
        blocks: list[Block] = []
        for message in self._dictionaries:
            blocks.append(Block.of(message, blocks[-1].end if blocks else dictionaries_start))
        footer = footer_with(self._footer, blocks, batches)
        return footer + struct.pack("<i", len(footer)) + MAGIC
