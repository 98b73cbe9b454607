"""A trace in memory."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Events, Rows
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import POINTER, SHAPE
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

    def __len__(self) -> int:
        return len(self.events)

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
        return replace(self, events=events, **tables, path=None, whole=None)

    def take(self, rows: Rows) -> Self:
        """A trace of these rows, which must rise. Its blocks keep the ids they had here until it is written."""
        return self.with_events(self.events[rows], lambda table: _renumbered(table, rows))


TakePart = Callable[[Trace], Trace]
"""Gives the part of a trace that the user asked for. It must be picklable."""


def span_of(table: NDArray[np.void], start: int, stop: int) -> slice:
    """Where the records of rows `start` to `stop` lie in a table sorted by row."""
    # np.searchsorted would copy the whole strided column at every call.
    rows = table["row"]
    return slice(bisect_left(rows, start), bisect_left(rows, stop))


def _renumbered(table: NDArray[np.void], rows: Rows) -> NDArray[np.void]:
    kept: NDArray[np.void] = table[np.isin(table["row"], rows)]
    kept["row"] = np.searchsorted(rows, kept["row"])
    return kept
