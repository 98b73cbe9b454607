"""A journal that is held open while its writer, its size cap and its compactor go on changing it."""

import os
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from allotrace.trace.arrow.assembly import write_at
from allotrace.trace.arrow.messages import MAGIC as ARROW_MAGIC
from allotrace.trace.journal.locks import is_locked
from allotrace.trace.journal.piece import header_of
from allotrace.trace.journal.reader import read_header
from allotrace.trace.journal.records import LAYOUTS, SLOT_BYTES, LockByte, SlotType


class OpenJournal:
    def __init__(self, path: Path, file: int | None = None) -> None:
        """It takes over `file`, which need not be at `path` now. Raises ValueError if that is no journal."""
        self.path = path
        self.file = os.open(path, os.O_RDONLY | os.O_NONBLOCK) if file is None else file
        weakref.finalize(self, os.close, self.file)
        self._started = (self.header() or {"started": 0})["started"]

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self.file, max(stop - start, 0), start)

    def length(self) -> int:
        return os.fstat(self.file).st_size

    def header(self) -> Any:
        """None once the file has been made into its trace."""
        first = self.read(0, SLOT_BYTES)
        while (again := self.read(0, SLOT_BYTES)) != first:  # a read is not atomic
            first = again
        return None if first.startswith(ARROW_MAGIC) else header_of(self.path, first)

    def write_header(self, field: str, value: int) -> None:
        """Returns once it is on the disk."""
        fields: Any = LAYOUTS[SlotType.HEADER].fields
        kind, offset = fields[field][:2]
        write_at(self.file, kind.type(value).tobytes(), offset, is_synced=True)

    def has_writer(self) -> bool:
        """Ask `replacement` afterwards: the writer leaves a file that it has put a copy in place of."""
        try:
            return is_locked(self.file, LockByte.WRITER)
        except OSError:  # this file system has no locks
            meta = read_header(self.path)
            is_dead = meta.host == os.uname().nodename and not Path(f"/proc/{meta.pid}").exists()
            return bool(meta.pid) and not meta.complete and not is_dead

    def has_compactor(self) -> bool:
        """For a journal whose writer has gone. On NFS, a lock on the whole file shows as one on each byte."""
        with suppress(OSError):
            return is_locked(self.file, LockByte.COMPACTOR) and not is_locked(self.file, LockByte.WRITER)
        return False

    def replacement(self, mode: int = os.O_RDONLY) -> "OpenJournal | None":
        """The copy that was put at the path after the program had removed this file, if there is one."""
        with suppress(OSError, ValueError):
            if not os.path.samestat(os.stat(self.path), os.fstat(self.file)):
                copy = OpenJournal(self.path, os.open(self.path, mode | os.O_NONBLOCK))
                return copy if copy._started == self._started else None
        return None
