"""A file's bytes as a stream, unpacked on the way if they are gzipped."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, Self

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import Progress
from allotrace.units import MIB

MAX_EXPANSION: Final = 200
"""Logs and snapshots pack 5 to 50 times. gzip's own limit is about 1,000, which only a bomb comes near."""
FREE_EXPANSION: Final = 16 * MIB
HEAD_BYTES: Final = 4096


class InputStream(io.RawIOBase):
    """Read from `stream`. `head` shows how it starts."""

    def __init__(self, path: Path, file: io.BufferedReader, progress: Progress | None) -> None:
        self.path = path
        self.is_cut = False
        """The gzip stream ended early. What came before the cut is still read."""
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        self._progress = progress
        self._gzip = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else None
        self._unpacked = 0
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := self._next(HEAD_BYTES)):
            self.head += more
        self._unread = self.head
        self.stream = io.BufferedReader(self, MIB)

    @classmethod
    @contextmanager
    def open(cls, path: Path, progress: Progress | None = None) -> Iterator[Self]:
        with path.open("rb") as file:
            yield cls(path, file, progress)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._next(min(len(buffer), MIB))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        if self._progress and self._size:
            self._progress(min(self._file.tell() / self._size, 1))
        return len(data)

    def _next(self, count: int) -> bytes:
        if self._gzip is None:
            return self._file.read(count)
        try:
            data = self._gzip.read1(count)
        except EOFError:
            self.is_cut = True
            return b""
        except (gzip.BadGzipFile, zlib.error) as error:
            raise TraceError(f"{self.path} is a corrupt gzip file: {error}") from error
        self._unpacked += len(data)
        if self._unpacked > FREE_EXPANSION + MAX_EXPANSION * self._file.tell():
            raise TraceError(
                f"{self.path} unpacks to over {MAX_EXPANSION} times its size, which no real log or snapshot does. "
                "If you trust it, unpack it first."
            )
        return data
