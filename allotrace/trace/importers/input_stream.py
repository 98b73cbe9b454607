"""A file's bytes as a stream, unpacked on the way if they are gzipped."""

import gzip
import io
import json
import os
import zlib
from pathlib import Path
from typing import Any, Final

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import Progress
from allotrace.units import MIB, format_bytes

MAX_EXPANSION: Final = 200
"""Logs and snapshots pack 5 to 50 times. gzip's own limit is about 1,000, which only a bomb comes near."""
FREE_EXPANSION: Final = 16 * MIB
HEAD_BYTES: Final = 4096
GZIP_MAGIC: Final = b"\x1f\x8b"


class InputStream(io.RawIOBase):
    """Reports progress and limits how far gzip may expand. Read from `stream`; `head` is a copy of its first bytes."""

    def __init__(self, path: Path, file: io.BufferedReader, progress: Progress | None) -> None:
        self.path = path
        self.is_cut = False
        """The gzip stream ended early. What came before the cut is still read."""
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._progress = progress
        self._content = gzip.open(file) if file.peek(2).startswith(GZIP_MAGIC) else file  # noqa: SIM115
        self._delivered = 0
        self.stream = io.BufferedReader(self, MIB)
        self.head = self.stream.peek()[:HEAD_BYTES]
        self.encoding = json.detect_encoding(self.head)
        self.text_head = self.head.decode(self.encoding, "replace")

    def read_all(self, limit: int, what: str) -> bytes:
        """For a format that cannot be read in pieces. `what` names it in the refusal."""
        pieces: list[bytes] = []
        while max(self._size, self._delivered) <= limit and (piece := self.stream.read(MIB)):
            pieces.append(piece)
        if max(self._size, self._delivered) > limit:
            raise TraceError(f"{self.path} is larger than {format_bytes(limit)}, the limit for {what}.")
        return b"".join(pieces)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view, count = memoryview(buffer)[:MIB], 0
        try:
            # One read at a time: gzip's own loop would lose what it had unpacked when it met a cut.
            while count < len(view) and (more := self._content.readinto1(view[count:])):
                count += more
        except EOFError:
            self.is_cut = True
        except (gzip.BadGzipFile, zlib.error) as error:
            raise TraceError(f"{self.path} is a corrupt gzip file: {error}") from error
        self._delivered += count
        if self._delivered > FREE_EXPANSION + MAX_EXPANSION * self._file.tell():
            raise TraceError(
                f"{self.path} unpacks to over {MAX_EXPANSION} times its size, which no real log or snapshot does. "
                "If you trust it, unpack it first."
            )
        if self._progress and self._size:
            self._progress(min(self._file.tell() / self._size, 1))
        return count
