"""A trace in memory."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.compat import Self
from allotrace.trace.events import COLUMNS, Events, Rows
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, POINTER, SHAPE
from allotrace.trace.side_tables import SIDE_TABLES, Table
from allotrace.trace.stacks import Stack, Stacks


@dataclass
class Trace:
    meta: Meta
    events: Events
    pointers: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, POINTER))  # sorted by row
    shapes: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, SHAPE))  # sorted by row
    names: list[str] = field(default_factory=lambda: [""])
    labels: list[str] = field(default_factory=lambda: [""])
    stacks: Stacks = field(default_factory=Stacks.of)
    path: Path | None = None
    side_tables: dict[str, Table] = field(default_factory=dict)  # ask `table` for one, since empty ones may be absent
    texts: list[str] = field(default_factory=lambda: [""])  # of the side tables
    whole: "Trace | None" = None  # the trace that this is a part of, with the same rows
    numbers: NDArray[np.int64] | None = None  # if this holds only some events of a long trace: their numbers there

    def __len__(self) -> int:
        return len(self.events)

    def number(self, row: int | np.integer) -> int:
        """The event number by which reports name this row. NONE stays NONE."""
        return int(row if self.numbers is None or row == NONE else self.numbers[row])

    def numbers_of(self, rows: Rows) -> NDArray[np.int64]:
        if self.numbers is None or not len(self.numbers):
            return rows.astype(np.int64)
        return np.where(rows == NONE, NONE, self.numbers[rows])

    def rows_from(self, numbers: NDArray[Any]) -> NDArray[np.int32]:
        """The first row at or after each event number; the trace's length if there is none."""
        rows = np.minimum(numbers, len(self)) if self.numbers is None else np.searchsorted(self.numbers, numbers)
        return np.where(numbers == NONE, NONE, rows).astype(np.int32)

    def rows_until(self, numbers: NDArray[Any]) -> NDArray[np.int32]:
        """The last row at or before each event number; NONE if there is none."""
        return np.asarray(self.rows_from(np.maximum(numbers, NONE) + 1) - 1)

    def name(self, row: Row) -> str:
        return self.names[int(self.events.name[row])]

    def label(self, row: Row) -> str:
        return self.labels[int(self.events.label[row])]

    def stack(self, row: Row) -> Stack:
        return self.stacks[self.events.stack[row]]

    def pointers_of(self, row: Row) -> NDArray[np.void]:
        return self.pointers[span_of(self.pointers, row, row + 1)]

    def shape_of(self, row: Row) -> Any:
        """The row's SHAPE record, or None for a flat range."""
        found = self.shapes[span_of(self.shapes, row, row + 1)]
        return found[0] if len(found) else None

    def table(self, name: str) -> Table:
        """The side table that the file has in the column of this name."""
        tables = {"pointers": self.pointers, "shape": self.shapes, **self.side_tables}
        return tables[name] if name in tables else np.zeros(0, SIDE_TABLES[name])

    def with_events(self, events: Events, convert: Callable[[Table], Table]) -> Self:
        """The trace with other events. `convert` fits each side table to them."""
        pointers, shapes = convert(self.pointers), convert(self.shapes)
        others = {name: convert(table) for name, table in self.side_tables.items()}
        tables: dict[str, Any] = {"pointers": pointers, "shapes": shapes, "side_tables": others}
        return replace(self, events=events, **tables, path=None, whole=None, numbers=None)

    def take(self, rows: Rows) -> Self:
        """A trace of these rows, which must rise. Its blocks keep the ids they had here until it is written."""
        places = np.full(len(self), NONE, np.int32)
        places[rows] = np.arange(len(rows))
        taken = self.with_events(self.events[rows], lambda table: _renumbered(table, places))
        taken.numbers = None if self.numbers is None else self.numbers[rows]
        return taken


def join(pieces: Sequence[Trace]) -> Trace:
    """One trace of pieces that follow each other. It has the last one's metadata, texts and stacks."""
    starts, last = np.cumsum([0, *map(len, pieces)]).tolist(), pieces[-1]

    def table(name: str) -> Table:
        parts = [piece.table(name) for piece in pieces]
        # As bytes, since NumPy copies records field by field.
        joined = np.concatenate([np.ascontiguousarray(part).view(np.uint8) for part in parts]).view(parts[0].dtype)
        joined["row"] += np.repeat(np.array(starts[:-1], np.int32), [len(part) for part in parts])
        return joined

    events = Events(**{name: np.concatenate([getattr(piece.events, name) for piece in pieces]) for name in COLUMNS})
    others = {name: table(name) for name in SIDE_TABLES if any(name in piece.side_tables for piece in pieces)}
    numbers = [piece.numbers for piece in pieces if piece.numbers is not None]
    tables: dict[str, Any] = {"pointers": table("pointers"), "shapes": table("shape"), "side_tables": others}
    return replace(last, events=events, **tables, numbers=np.concatenate(numbers) if numbers else None)


TakePart = Callable[[Trace], Trace]
"""Gives the part of a trace that the user asked for. It must be picklable."""


def span_of(table: NDArray[np.void], start: int, stop: int) -> slice:
    """Where the records of rows `start` to `stop` lie in a table sorted by row."""
    # np.searchsorted would copy the whole strided column at every call.
    rows = table["row"]
    return slice(bisect_left(rows, start), bisect_left(rows, stop))


def _renumbered(table: NDArray[np.void], places: Rows) -> NDArray[np.void]:
    kept: NDArray[np.void] = table[places[table["row"]] != NONE]
    kept["row"] = places[kept["row"]]
    return kept
