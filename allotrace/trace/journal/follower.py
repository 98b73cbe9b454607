"""Follows a running program's journal, for live views."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from allotrace.errors import TraceError, system_reason
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.arrow.writer import BATCH_ROWS
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.journal.cursor import Cursor, Limit
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.piece import naming_damage
from allotrace.trace.journal.read_limits import final_limit, live_limit
from allotrace.trace.trace import Trace

OPEN_CALL_SECONDS: Final = 1.0
"""How long other threads' events are held back behind a call that has not returned."""

_RECORDS_SECONDS: Final = 0.005  # an event's side records follow it by microseconds


class Follower:
    """Gives a journal's events once each, in order. It takes no lock, so nothing ever waits for it.

    A piece is a `Trace` of about `rows` events at most, whose side tables count rows from its own start. Ids of blocks,
    names, labels, texts and stacks hold across pieces, and the tables behind them only grow. It differs from the
    finished trace only in what is learned late:

    - A call that stays open for `OPEN_CALL_SECONDS` while other threads go on is given as PENDING, and not corrected.
      If it is an allocation, or fails, it is given again when it returns. Such a wait orders nothing, so a race that
      follows it is in doubt.
    - A pointer is flagged as noisy only from the piece in which its slot proved so.
    - A record about an event that has been given, such as a holder, comes on the first row of the next piece.

    Raises TraceError for a file that cannot be read, or is no journal.
    """

    def __init__(self, path: Path, rows: int = BATCH_ROWS) -> None:
        """`path` is a journal, as `find_run` gives for a process that is running."""
        self.path = path
        self.has_ended = False
        """Whether the recording has ended, in any way, and its last event has been given."""
        with self._naming_the_cause():
            self._cursor = Cursor(OpenJournal(path), rows=rows)
        self._blocks, self._drops = BlockNumbering(), 0
        self._latest, self._latest_seen = -1, 0.0

    @property
    def drops(self) -> int:
        """How often the size cap has dropped events that had not been given. It rises just before the next piece.

        That piece starts afresh, as a trace that is cut does: its implicit rows are all the blocks, streams and ranges
        that had not ended, with their first times, and blocks are numbered from 0. Forget the state so far.
        """
        return self._drops

    @property
    def head(self) -> Trace:
        """The metadata and tables as they are now, with no events."""
        with self._naming_the_cause():
            return self._cursor.head()

    @property
    def late_facts(self) -> LateFacts:
        """The noisy slots that earlier pieces lack, and the ends of calls that stayed open past their compaction."""
        return self._cursor.late_facts()

    def poll(self) -> Iterator[Trace]:
        """The events that are new by now. No piece is empty. It may be left half way, and the next poll goes on."""
        with self._naming_the_cause():
            limit, is_last = self._limit()
            self._cursor.look_ahead(limit)
            while (piece := self._cursor.next(limit)) is not None:
                if len(piece):
                    if self._drops != self._cursor.drops:
                        self._blocks, self._drops = BlockNumbering(), self._cursor.drops
                    self._blocks.fill(piece.events)
                    yield piece
            self.has_ended = is_last

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            with naming_damage(self.path):
                yield
        except OSError as error:
            raise TraceError(f"cannot read {self.path}: {system_reason(error)}") from error

    def _limit(self) -> tuple[Limit, bool]:
        cursor = self._cursor
        has_writer = cursor.journal.has_writer()
        if not has_writer and (copy := cursor.journal.replacement()):
            if (header := copy.header()) and header["compacted"] < cursor.stored.length:
                if copy.has_writer():  # the compactor is still bringing its last batches over
                    return Limit(0, 0), False
            else:
                cursor.journal, has_writer = copy, copy.has_writer()
        if not has_writer:
            return final_limit(cursor), True
        limit, now = live_limit(cursor), time.monotonic()
        if limit.latest != self._latest:
            self._latest, self._latest_seen = limit.latest, now
            time.sleep(_RECORDS_SECONDS)
        open_since = limit.latest + int((now - self._latest_seen - OPEN_CALL_SECONDS) * 1e9)
        return limit._replace(ahead=max(live_limit(cursor).offset, limit.offset), open_since=open_since), False
