"""Replaces a live journal's settled slots with compressed batches; stored.py gives the layout.

A kill may come at any step. A batch is written where no slot is needed any more, and is on the disk before the header
counts it. Only then are its slots given back to the file system.
"""

import ctypes
import fcntl
import os
import time
from typing import Final

from allotrace.trace.arrow.assembly import Block, write_at
from allotrace.trace.arrow.growing import GrowingEncoder
from allotrace.trace.arrow.writer import BATCH_ROWS
from allotrace.trace.journal import stored
from allotrace.trace.journal.cursor import Cursor, Limit
from allotrace.trace.journal.locks import byte_lock
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.piece import CHUNK_BYTES
from allotrace.trace.journal.read_limits import final_limit
from allotrace.trace.journal.records import LockByte
from allotrace.trace.trace import Trace

POLL_SECONDS: Final = 0.05

_PUNCH_HOLE: Final = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


class Compactor:
    """It may raise at any point. That leaves a journal which is whole, and is converted the slow way."""

    def __init__(self, journal: OpenJournal, rows: int = BATCH_ROWS) -> None:
        """The journal must be open for writing, and have no batch yet."""
        _claim(journal)
        self._cursor = Cursor(journal, rows=rows)
        self._encoder: GrowingEncoder | None = None
        self._lasting, self._count = b"", 0
        self._recorded = {"names": 0, "labels": 0, "texts": 0, "stacks": 0}
        self._punched = stored.GAP_END

    def run(self) -> None:
        """Returns when the recording has ended."""
        # Once the writer has gone, whoever recovers the journal may have looked for us already.
        if not self._has_writer():
            return
        while self._has_writer():
            if not self.step():
                time.sleep(POLL_SECONDS)
        self.finish()

    def step(self) -> bool:
        """Compacts one batch, if a whole one has settled."""
        self._cursor.refresh()
        settled = int(self._cursor.header["settled"])
        if (piece := self._next(Limit(settled, settled, whole_batches=True))) is None:
            return False
        if len(piece):
            self._store(piece, is_last=False)
        return True

    def finish(self) -> None:
        """For a journal whose writer has gone: compacts the rest, and stores what the trace needs besides."""
        cursor, limit, has_last = self._cursor, final_limit(self._cursor), False
        # A journal with no name has been converted without us, or is lost.
        while not has_last and os.fstat(cursor.journal.file).st_nlink and (piece := self._next(limit)) is not None:
            if len(piece):
                self._store(piece, has_last := not cursor.has_events(limit))
        if not (has_last and self._encoder):
            return
        while self._next(limit) is not None:  # notes may follow the last event
            pass
        cursor.refresh()
        head = self._encoder.head(cursor.head(afresh=True).meta, cursor.late_facts())
        blocks = [batch.block for batch in cursor.stored.batches]
        self._append(stored.ending_bytes(stored.Ending(head, blocks)))

    def _next(self, limit: Limit) -> Trace | None:
        if (piece := self._cursor.next(limit)) is not None:
            self._lasting += self._cursor.lasting
        return piece

    def _store(self, piece: Trace, is_last: bool) -> None:
        cursor, self._count = self._cursor, self._count + len(piece)
        self._encoder = self._encoder or GrowingEncoder(piece)
        message = self._encoder.message(piece, self._count if is_last else None)
        ids = {table: getattr(cursor.catalog, table).ids[count:] for table, count in self._recorded.items()}
        schema = b"" if cursor.stored.batches else self._encoder.schema.serialize().to_pybytes()
        slots = cursor.header.tobytes() + self._lasting
        record = stored.Record(cursor.offset, Block.of(message, 0).body_bytes, slots, ids, schema)
        self._append(stored.with_record(message, record))
        self._lasting = b""
        self._recorded = {table: count + len(ids[table]) for table, count in self._recorded.items()}
        self._punch()

    def _append(self, data: bytes) -> None:
        journal, batches = self._cursor.journal, self._cursor.stored
        start = batches.length or stored.START
        if start + len(data) > max(batches.end, stored.GAP_END):
            raise ValueError("the batch would overwrite slots that are still needed")
        # Syncing the whole file would write out the latest slots too, and the program would fault on each page anew.
        write_at(journal.file, data, start, is_synced=True)
        journal.write_header("compacted", start + len(data))
        self._cursor.refresh()

    def _punch(self) -> None:
        """A chunk at a time, since the program's next chunk waits for the file while we hold it."""
        batches, fallocate = self._cursor.stored, ctypes.CDLL(None, use_errno=True).fallocate
        first = max(self._punched, -(-batches.length // CHUNK_BYTES) * CHUNK_BYTES)
        for start in range(first, batches.end - CHUNK_BYTES + 1, CHUNK_BYTES):
            if fallocate(self._cursor.journal.file, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(CHUNK_BYTES)):
                raise OSError(ctypes.get_errno(), "cannot punch a hole")
            self._punched = start + CHUNK_BYTES

    def _has_writer(self) -> bool:
        """Moves on to the copy that was put in the journal's place, if the program had removed it."""
        journal, batches = self._cursor.journal, self._cursor.stored
        if journal.has_writer():
            return True
        if not (copy := journal.replacement(os.O_RDWR)):
            return False
        _claim(copy)
        self._cursor.journal = copy
        if (length := int(copy.header()["compacted"])) < batches.length:
            # The copy still needs the slots that these replace, so each must count before the next is written.
            for batch in (batch for batch in batches.batches if batch.block.start >= length):
                write_at(copy.file, journal.read(batch.block.start, batch.block.end), batch.block.start, is_synced=True)
                copy.write_header("compacted", batch.block.end)
        self._punched = stored.GAP_END
        return copy.has_writer()


def _claim(journal: OpenJournal) -> None:
    fcntl.fcntl(journal.file, fcntl.F_OFD_SETLK, byte_lock(fcntl.F_WRLCK, LockByte.COMPACTOR))
