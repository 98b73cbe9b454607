"""Keeps a running program's events in a temporary file, so that any of them can be read again."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Final, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.compat import Self
from allotrace.errors import TraceError, system_reason
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.metadata import Meta
from allotrace.trace.trace import Trace, join
from allotrace.units import GIB

LEAST_FREE: Final = GIB
"""The program's own journal may be on the same disk."""


class _Stored(NamedTuple):
    offset: int
    length: int
    unpacked: int
    events: int


@dataclass(frozen=True)
class Spool:
    """It reads as a `TraceFile` does. Each change makes a new one, so a reader on another thread sees none."""

    head: Trace
    late: LateFacts
    file: IO[bytes]
    stored: tuple[_Stored, ...] = ()
    tail: Trace | None = None  # the last batch, while it is still growing

    @classmethod
    def empty(cls, head: Trace) -> Self:
        return cls(head, LateFacts(), tempfile.TemporaryFile(prefix="allotrace-"))

    @property
    def path(self) -> Path:
        return self.head.path or Path()

    @property
    def meta(self) -> Meta:
        return self.head.meta

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(each.events for each in self.stored), *([len(self.tail)] if self.tail else [])])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def with_tail_stored(self) -> Self:
        assert self.tail
        plain = pickle.dumps((self.tail.events, self.tail.pointers, self.tail.shapes, self.tail.side_tables), 5)
        packed, folder = pa.compress(plain, "zstd", asbytes=True), tempfile.gettempdir()
        try:
            if shutil.disk_usage(folder).free < LEAST_FREE:
                raise TraceError(f"{folder} has too little room to keep more events. Set TMPDIR to another folder.")
            stored = _Stored(self.file.tell(), self.file.write(packed), len(plain), len(self.tail))
            self.file.flush()
        except OSError as error:
            raise TraceError(f"cannot keep the events in {folder}: {system_reason(error)}") from error
        return replace(self, stored=(*self.stored, stored), tail=None)

    def piece(self, index: int) -> Trace:
        if index < len(self.stored):
            offset, length, unpacked, _ = self.stored[index]
            # The file has no name, and holds only what this process wrote.
            plain = pa.decompress(os.pread(self.file.fileno(), length, offset), unpacked, "zstd")
            events, pointers, shapes, side_tables = pickle.loads(plain)
            piece = replace(self.head, events=events, pointers=pointers, shapes=shapes, side_tables=side_tables)
        else:
            assert self.tail
            piece = join([self.tail, self.head])
        piece.numbers = np.arange(*self.starts[index : index + 2])
        self.late.apply(piece)
        return piece

    def pieces(self, start: int = 0, stop: int | None = None) -> Iterator[Trace]:
        starts = self.starts
        stop = len(self) if stop is None else stop
        for index in np.flatnonzero((starts[1:] > start) & (starts[:-1] < stop) & (start < stop)).tolist():
            piece, first = self.piece(index), int(starts[index])
            is_whole = start <= first and first + len(piece) <= stop
            yield piece if is_whole else piece.take(np.arange(max(start - first, 0), min(stop - first, len(piece))))
