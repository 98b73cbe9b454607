"""Makes a trace one event at a time, for importers, replays and tests."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.events import COLUMNS, DEFAULTS, Events
from allotrace.trace.metadata import Meta, Pool
from allotrace.trace.schema import POINTER, SHAPE, Op
from allotrace.trace.side_tables import SIDE_TABLES, Table, defaults
from allotrace.trace.stacks import Frame, Stack, Stacks
from allotrace.trace.trace import Trace

T = TypeVar("T")


def _intern(table: dict[T, int], value: T) -> int:
    return table.setdefault(value, len(table))


class TraceBuilder:
    def __init__(self, meta: Meta | None = None) -> None:
        self.meta = meta or Meta()
        self._count = 0
        self._now = -1
        # Most events leave most columns at their defaults, so each column lists only the rows that set it.
        self._columns = {name: (array("i"), array(dtype.char)) for name, dtype in COLUMNS.items()}
        self._pointers: list[tuple[int, ...]] = []
        self._shapes: list[tuple[int, ...]] = []
        self._records: defaultdict[str, list[Table]] = defaultdict(list)
        self._texts = {"": 0}
        self._names = {"": 0}
        self._labels = {"": 0}
        self._stacks: dict[Stack, int] = {}

    def __len__(self) -> int:
        return self._count

    def stack(self, frames: Iterable[Frame]) -> int:
        """The id of this stack, for the `stack` column."""
        return _intern(self._stacks, tuple(frames))

    def pool(self, library: str, kind: str) -> int:
        """A new pool's id, for the `pool` and `within` columns."""
        self.meta.pools.append(Pool(library, kind))
        return len(self.meta.pools) - 1

    def add(
        self,
        op: Op,
        name: str = "",
        *,
        label: str = "",
        time: int | None = None,
        pointers: Iterable[Sequence[int]] = (),
        shape: Sequence[int] | None = None,
        **columns: int,
    ) -> int:
        """Append an event and return its row.

        `pointers` and `shape` hold the fields of POINTER and SHAPE that follow `row`. Time never runs backwards:
        an event with no time, or an earlier one, comes 1 ns after the last.
        """
        row = self._count
        self._count += 1
        self._now = max(self._now + 1, time or 0)
        self.set(row, op=op, name=_intern(self._names, name), time=self._now, **columns)
        if label:
            self.set(row, label=_intern(self._labels, label))
        self._pointers.extend((row, *pointer) for pointer in pointers)
        if shape is not None:
            self._shapes.append((row, *shape))
        return row

    def set(self, row: int, **columns: int) -> None:
        for name, value in columns.items():
            rows, values = self._columns[name]
            values.append(value)
            rows.append(row)

    def add_record(self, table: str, row: int, **fields: int | str) -> None:
        """Give an event a record in a side table."""
        record = defaults(SIDE_TABLES[table], 1)
        for name, value in {"row": row, **fields}.items():
            record[name] = _intern(self._texts, value) if isinstance(value, str) else value
        self._records[table].append(record)

    @contextmanager
    def call(self, op: Op, name: str = "", **fields: Any) -> Iterator[int]:
        """An event that returns only after those added inside the block, as a pool's free follows its own calls."""
        row = self.add(op, name, **fields)
        began = self._now
        try:
            yield row
        finally:
            self.set(row, duration=self._now + 1 - began)

    def build(self) -> Trace:
        columns = {}
        for name, (rows, values) in self._columns.items():
            columns[name] = np.full(self._count, DEFAULTS[name], COLUMNS[name])
            columns[name][np.array(rows, np.intp)] = values
        events = Events(**columns)
        BlockNumbering().fill(events)
        pointers, shapes = np.array(self._pointers, POINTER), np.array(self._shapes, SHAPE)
        trace = Trace(
            self.meta, events, pointers, shapes, list(self._names), list(self._labels), Stacks.of(self._stacks)
        )
        trace.texts = list(self._texts)
        for name, records in self._records.items():
            table = np.concatenate(records)
            trace.side_tables[name] = table[np.argsort(table["row"], kind="stable")]
        return trace
