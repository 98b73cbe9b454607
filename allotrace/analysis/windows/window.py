"""Makes a window of the rows that were carried and of new events, and chooses what it carries to the next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.happens_before import Order
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.hindsight import Hindsight
from allotrace.analysis.model.past import Kept, Legacy, Past
from allotrace.analysis.windows import context
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace, join

ROUNDS: Final = 3
"""A row names a block, whose allocation or free may name another. A longer chain is cut, and changes no answer."""


class Carry(NamedTuple):
    """All that goes from one window to the next. Unless findings were gathered, it can be used again, and pickled."""

    trace: Trace
    legacy: Legacy

    @property
    def next_event(self) -> int:
        return self.trace.number(len(self.trace) - 1) + 1


def open_window(
    carry: Carry | None, pieces: Sequence[Trace], hindsight: Hindsight, event_count: int, *, is_last: bool
) -> Analysis:
    """`pieces` must have `numbers`. `event_count` is the whole trace's, or for one that still grows, that so far."""
    trace = join([carry.trace, *pieces] if carry else pieces)
    first_new, legacy = (len(carry.trace), carry.legacy) if carry else (0, None)
    past = Past(trace, first_new, is_last=is_last, legacy=legacy, hindsight=hindsight, event_count=event_count)
    return Analysis(trace, past)


def close_window(window: Analysis) -> Carry:
    """Call it once, after whatever gathers figures from the window."""
    blocks, past = window.blocks, window.past
    orders: dict[str, Order | None] = {}
    if window.has_order:
        orders = {"order": window.order, "promised order": window.promised_order}
    needs = {name: order.needs() for name, order in orders.items() if order}
    accesses = np.unique(np.concatenate([np.full(1, NONE, np.int32), *(each.accesses for each in needs.values())]))[1:]
    for each in needs.values():
        past.keep(each.rows, window.accesses["row"][accesses])
        past.keep_blocks(each.blocks, window.accesses["block"][accesses])

    past.keep(0, len(window.events) - 1)
    past.keep_blocks(np.flatnonzero(blocks.reclaim == NONE), blocks.extents["block"])
    closure = _Closure(window)
    records = context.keep_records(window, *closure.grow())
    rows = closure.grow()[0]
    context.keep_ranges(window, rows)
    context.keep_handles(window, rows)
    kept = Kept(*(np.flatnonzero(mask).astype(np.int32) for mask in closure.grow()))

    blocks.carry(kept)
    for name, order in orders.items():
        past.leave(name, order and order.carry(kept, accesses, needs[name].pairs))
    if orders:
        _carry_accesses(window, kept, accesses)
    trace = window.trace
    return Carry(replace(trace, side_tables=trace.side_tables | records).take(kept.rows), past.legacy(kept))


class _Closure:
    """The rows and blocks that were asked for, with those that they refer to."""

    def __init__(self, window: Analysis) -> None:
        self._blocks, self._past = window.blocks, window.past
        # One more entry takes NONE, and the end.
        self._rows, self._followed_rows = np.zeros((2, len(window.events) + 1), bool)
        self._chosen, self._followed_blocks = np.zeros((2, len(window.blocks) + 1), bool)

    def grow(self) -> tuple[Mask, Mask]:
        """Takes in what has been asked for since the last call."""
        blocks, rows, chosen = self._blocks, self._rows, self._chosen
        for mask, asked in ((rows, self._past.kept_rows), (chosen, self._past.kept_blocks)):
            while asked:
                mask[asked.pop()] = True
        for _ in range(ROUNDS):
            chosen[blocks.named_by(_not_followed(rows, self._followed_rows))] = True
            while len(some := _not_followed(chosen, self._followed_blocks)):
                chosen[blocks.parent[some]] = True
                rows[blocks.alloc[some]] = rows[blocks.free[some]] = rows[blocks.reclaim[some]] = True
        return rows[:-1].copy(), chosen[:-1].copy()


def _not_followed(wanted: Mask, followed: Mask) -> Rows:
    new = np.flatnonzero(wanted[:-1] > followed[:-1])
    followed[new] = True
    return new


def _carry_accesses(window: Analysis, kept: Kept, accesses: NDArray[np.int32]) -> None:
    table = window.accesses[accesses]
    table["row"], table["block"] = kept.new_rows(table["row"]), kept.new_blocks(table["block"])
    shaped = np.flatnonzero(table["stride"] != NONE)
    window.past.leave("strides", window.strides[table["stride"][shaped]])
    table["stride"][shaped] = np.arange(len(shaped))
    window.past.leave("accesses", table)
