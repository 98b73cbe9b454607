"""How large an Arrow file is once unpacked, read from its index. pyarrow would unpack a bomb to find out.

The field numbers are those of File.fbs and Message.fbs in Arrow's format.
"""

import os
import struct
from pathlib import Path
from typing import Final

from allotrace.errors import TraceError
from allotrace.units import MIB

MAX_EXPANSION: Final = 1000
"""Recordings pack 10 to 40 times, and the most regular imported logs some hundreds."""
FREE_EXPANSION: Final = 128 * MIB
MAX_INDEX_BYTES: Final = 256 * MIB
BATCH_COST: Final = MIB
"""Even an empty batch takes as long to read as this many bytes."""

_DICTIONARY_BATCH: Final = 2


class _Table:
    """A FlatBuffers table. A wild offset raises struct.error."""

    def __init__(self, data: bytes, reference: int = 0) -> None:
        self._data = data
        self._at = reference + self._read("<I", reference)

    def _read(self, layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, self._data, at)[0])

    def field(self, number: int) -> int:
        """Where it lies, or 0 if it is absent."""
        fields, entry = self._at - self._read("<i", self._at), 4 + 2 * number
        offset = self._read("<H", fields + entry) if entry < self._read("<H", fields) else 0
        return offset and self._at + offset

    def byte(self, number: int) -> int:
        return self._read("B", at) if (at := self.field(number)) else 0

    def table(self, number: int) -> "_Table":
        if not (at := self.field(number)):
            raise ValueError("its index lacks a part")
        return _Table(self._data, at)

    def structs(self, number: int, layout: str) -> list[tuple[int, ...]]:
        if not (at := self.field(number)):
            return []
        start = at + self._read("<I", at) + 4
        end = start + self._read("<I", start - 4) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self._data[start:end]))


def check_unpacked_size(path: Path) -> None:
    """Raises TraceError for a file that is too large to unpack, and ValueError for one whose index is corrupt."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size

        def read(start: int, count: int) -> bytes:
            if start < 0 or not 0 <= count <= min(size - start, MAX_INDEX_BYTES):
                raise ValueError("its index points outside the file")
            return os.pread(file.fileno(), count, start)

        def unpacked_bytes(start: int, header_bytes: int, body_bytes: int) -> int:
            header = read(start, header_bytes)
            message = _Table(header[8 if header.startswith(b"\xff" * 4) else 4 :])
            batch = message.table(2).table(1) if message.byte(1) == _DICTIONARY_BATCH else message.table(2)
            total = header_bytes + max(body_bytes, 0)
            # A packed buffer starts with its unpacked length. Before version 5, other metadata said that it is packed.
            for offset, length in batch.structs(2, "<qq") if batch.field(3) or message.field(4) else ():
                total += max(struct.unpack("<q", read(start + header_bytes + offset, 8))[0], 0) if length else 0
            return total

        limit, total = FREE_EXPANSION + MAX_EXPANSION * size, 0
        try:
            footer_bytes = struct.unpack("<i", read(size - 10, 4))[0]
            footer = _Table(read(size - 10 - footer_bytes, footer_bytes))
            for block in footer.structs(2, "<qi4xq") + footer.structs(3, "<qi4xq"):
                if (total := total + max(unpacked_bytes(*block), BATCH_COST)) > limit:
                    raise TraceError(
                        f"{path} unpacks to over {MAX_EXPANSION:,} times its size, which no real trace does."
                    )
        except struct.error:
            raise ValueError("its index is damaged") from None
