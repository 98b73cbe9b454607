"""Makes the trace of a journal that has been given a compactor."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Final

from allotrace.trace.arrow.assembly import Head
from allotrace.trace.arrow.growing import write_growing
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.journal import stored
from allotrace.trace.journal.cursor import Cursor, Limit
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.piece import naming_damage
from allotrace.trace.journal.read_limits import final_limit, present_limit
from allotrace.trace.journal.reader import read_header
from allotrace.trace.journal.records import SLOT_BYTES
from allotrace.trace.metadata import Meta
from allotrace.trace.trace import Trace
from allotrace.units import MIB

COPIED_BYTES: Final = 16 * MIB
"""Batches that take less than this are copied, which saves the room that is kept for the start of the file."""
PATIENCE_SECONDS: Final = 2.0
SLOW_BYTES_PER_SECOND: Final = 200 * MIB
"""About how fast a journal is converted without its compactor."""


def write_compacted(path: Path, partial: Path) -> Path:
    """For a journal whose writer has gone. Returns the file that is now its trace: `partial`, or the journal itself."""
    with naming_damage(path):
        journal = OpenJournal(path)
        if not journal.header():
            return path
        partial.touch()  # others wait for us while it is there
        if not (ending := _wait_for_ending(journal)):
            _convert(cursor := Cursor(journal), final_limit(cursor), partial, replace)
            return partial
        head, end = Head(ending.head), int(journal.header()["compacted"])
        if not ending.blocks or not all(stored.START <= block.start < block.end <= end for block in ending.blocks):
            raise ValueError("its batches lie outside it")
        if end < COPIED_BYTES or not os.access(path, os.W_OK):
            with partial.open("wb") as file:
                head.copy((stored.without_record(journal, block) for block in ending.blocks), file)
                file.flush()
                os.fsync(file.fileno())
            return partial
        with path.open("r+b") as same:
            head.surround(same.fileno(), ending.blocks, end, SLOT_BYTES)
        return path


def _wait_for_ending(journal: OpenJournal) -> stored.Ending | None:
    """A compactor that is stopped or starved gets as long as it would take to do without it."""
    deadline = time.monotonic() + PATIENCE_SECONDS + journal.length() / SLOW_BYTES_PER_SECOND
    while True:
        is_last_look = not journal.has_compactor() or time.monotonic() > deadline
        if (ending := stored.read_ending(journal)) or is_last_look:
            return ending
        time.sleep(0.01)


def write_without_compactor(
    path: Path, output: Path, start: int = 0, describe: Callable[[Meta], Meta] = replace
) -> None:
    """Converts what the journal holds now, and leaves it as it is. `start` is as for a `Cursor`."""
    with naming_damage(path):
        cursor = Cursor(journal := OpenJournal(path), start)
        _convert(cursor, present_limit(cursor) if journal.has_writer() else final_limit(cursor), output, describe)


def _convert(cursor: Cursor, limit: Limit, output: Path, describe: Callable[[Meta], Meta]) -> None:
    def pieces() -> Iterator[Trace]:
        while (piece := cursor.next(limit)) is not None:
            yield piece

    def ending() -> tuple[Trace, LateFacts]:
        head = cursor.head(afresh=True)
        return replace(head, meta=describe(head.meta)), cursor.late_facts()

    write_growing(pieces(), ending, output)


def compacted_meta(path: Path) -> Meta:
    """As far as the batches know it, or else the journal's start."""
    with naming_damage(path):
        cursor = Cursor(OpenJournal(path))
        return cursor.head().meta if cursor.stored.batches else read_header(path)
