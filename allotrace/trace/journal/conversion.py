"""Turns a journal's event slots into a piece of a trace."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.arrow.reader import check_ranges
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.journal.catalog import Catalog
from allotrace.trace.journal.piece import EVENT, Piece
from allotrace.trace.journal.records import SlotType
from allotrace.trace.journal.reorder import LateEvents
from allotrace.trace.journal.size_cap import Cut
from allotrace.trace.schema import POINTER, SHAPE, Memory, Op
from allotrace.trace.trace import Trace


def event_slots(piece: Piece, latest: int, cut: Cut | None) -> NDArray[Any]:
    """The events that belong in the trace. The others are emptied in `piece`. `latest` is the journal's last time."""
    piece.drop_moved(latest)
    slots = piece.records(SlotType.EVENT)
    if cut:
        is_left_out = cut.apply(slots)
        piece.types[np.flatnonzero(piece.types == SlotType.EVENT)[is_left_out]] = SlotType.EMPTY
        slots = slots[~is_left_out]
    slots["duration"] = np.maximum(slots["duration"], 0)
    return slots


def convert(
    piece: Piece, slots: NDArray[Any], late: LateEvents, after: int, now: int, catalog: Catalog, header: Any
) -> Trace:
    """With pointers and shapes as its only tables. It has the late events since `after`, and no time before `now`."""
    slots, moved = late.merge(slots, after)
    events = Events.of(len(slots), **{name: slots[name] for name in COLUMNS if name in (EVENT.names or ())})
    events.time = np.maximum.accumulate(np.maximum(events.time, now))
    catalog.number(events)
    words, rows = piece.attached(SlotType.POINTERS)
    filled = np.arange(words["words"].shape[1]) < words["count"][:, None]
    pointers = _table(POINTER, np.repeat(moved[rows], filled.sum(axis=1)), words["words"][filled])
    shapes, rows = piece.attached(SlotType.SHAPE)
    trace = replace(
        catalog.head(header), events=events, pointers=pointers, shapes=_table(SHAPE, moved[rows], shapes["shape"])
    )
    catalog.flag_noisy(trace)
    check(trace)
    return trace


def _table(dtype: np.dtype[np.void], rows: NDArray[Any], records: NDArray[Any]) -> NDArray[np.void]:
    table = np.zeros(len(rows), dtype)
    for name in dtype.names or ():
        table[name] = rows if name == "row" else records[name]
    return table if (rows[1:] >= rows[:-1]).all() else table[np.argsort(rows, kind="stable")]


def check(trace: Trace) -> None:
    check_ranges(trace)
    kinds = (trace.events.memory, trace.events.source_memory, trace.pointers["memory"])
    if trace.events.op.max(initial=0) >= len(Op) or any(kind.max(initial=0) >= len(Memory) for kind in kinds):
        raise ValueError("it holds an unknown operation or kind of memory")
