"""Keeps the rows that describe what a window carries: records of tensors, marked ranges, and streams' names."""

from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.past import first_of_each, last_of_each
from allotrace.analysis.model.records import blocks_named_by
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.side_tables import Table

FORWARD_OPERATIONS: Final = 1 << 14
"""How many of the latest are kept, since backward may yet be charged to them."""
DESTROYED_HANDLES: Final = 1 << 13
"""How many of the latest streams, and as many events, are kept to find their use after they were destroyed."""


def keep_records(window: Analysis, rows: Mask, chosen: Mask) -> dict[str, Table]:
    """For the rows and blocks that are kept. Gives the tables of which only some records of a kept row are wanted."""
    trace, blocks, past = window.trace, window.blocks, window.past
    _ = window.spans
    past.keep(*(trace.table(name)["row"] for name in ("walks", "holders", "handle_names")))
    past.keep(window.tensors.sources_of(np.flatnonzero(rows), FORWARD_OPERATIONS))

    # What a slab is for shows in its first and last blocks.
    inside = np.flatnonzero(blocks.parent != NONE)
    private = inside[window.events.has(Flag.GRAPH_POOL, blocks.alloc[inside])]
    for pick, some in ((first_of_each, inside), (last_of_each, inside), (first_of_each, private)):
        some = pick(some, blocks.parent[some])
        past.keep_blocks(some[chosen[blocks.parent[some]]])

    modules = trace.table("modules")
    tables = {"modules": modules[np.sort(last_of_each(np.arange(len(modules)), modules["module"]))]}
    walks = trace.table("walks")["row"]
    for name in ("roles", "saved"):
        named, table = blocks_named_by(blocks, trace.table(name))
        past.keep_blocks(named[:1])  # to show that the recorder looked
        some = np.flatnonzero(chosen[named] | (named == named[:1]))
        # A walk finds the saves that came before it.
        kinds = (
            table["role"][some] * 2 + (table["module"][some] > 0)
            if name == "roles"
            else np.searchsorted(walks, table["row"][some])
        )
        tables[name] = table[np.sort(last_of_each(some, pair_keys(named[some], kinds)))]
    past.keep(*(table["row"] for table in tables.values()))
    return tables


def keep_ranges(window: Analysis, rows: Mask) -> None:
    """Those that are open or hold a kept row. A thread's first is kept to show that it marks its own."""
    is_mark = (window.events.op == Op.MARK_BEGIN) | (window.events.op == Op.MARK_END)
    inner = np.flatnonzero(rows & ~is_mark)
    for marks in (window.accounts.marks, window.accounts.operations):
        is_kept = marks.is_open | (np.searchsorted(inner, marks.end, "right") > np.searchsorted(inner, marks.begin))
        is_kept |= rows[marks.begin] | rows[marks.end]
        is_kept[first_of_each(np.arange(len(marks)), marks.thread)] = True
        window.past.keep(marks.begin[is_kept], marks.end[is_kept])


def keep_handles(window: Analysis, rows: Mask) -> None:
    events, past = window.events, window.past
    uncounted = past.before("uncounted handles", frozenset[int]())
    for ids, create, destroy in (
        (events.stream, Op.STREAM_CREATE, Op.STREAM_DESTROY),
        (events.cuda_event, Op.EVENT_CREATE, Op.EVENT_DESTROY),
    ):
        made, ended = (_succeeded(window, op) for op in (create, destroy))
        dropped = np.setdiff1d(ids[ended[:-DESTROYED_HANDLES]], ids[rows])
        is_dropped = np.isin(ids[made], dropped)
        uncounted |= frozenset(np.unique(events.stack[made[is_dropped]]).tolist())
        past.keep(made[~is_dropped], ended[~np.isin(ids[ended], dropped)])
        if create == Op.STREAM_CREATE:
            work = events.where(*ops_with(Trait.WORK))
            first = first_of_each(work, ids[work])
            past.keep(first[~np.isin(ids[first], dropped)])
    past.leave("uncounted handles", uncounted)


def _succeeded(window: Analysis, op: Op) -> Rows:
    rows = window.events.where(op)
    return np.compress(window.events.result[rows] == 0, rows)
