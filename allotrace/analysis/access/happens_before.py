"""Happens-before: which uses of a block nothing orders, and when the host knew that work had finished."""

import ctypes
import weakref
from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.past import Kept, places_in
from allotrace.native.bridge import check_status, engine, return_freed_memory, run_pass, view_of
from allotrace.native.layout import BLOCK_ID, INDEX, ROW, record
from allotrace.trace.events import Events, Mask, Rows, columns_of
from allotrace.trace.schema import NONE


class Hazard(IntEnum):
    DATA = 0  # two accesses overlap, and one writes
    FREE = 1  # `first` is not ordered before the release at `second_row`
    ALLOC = 2  # `second` is not ordered after the stream-ordered allocation at `first_row`
    REUSE = 3  # `second` (or, in a pinned pool, the allocation itself) is not ordered after an earlier tenant's `first`


class Standing(IntEnum):
    """Of a pair in a window of a long trace."""

    DUE = 0  # to be counted now
    OPEN = 1  # later events may change its verdict
    COUNTED = 2  # by an earlier window. It is kept to stand for its repeats


PAIR: Final = record(
    "Pair",
    hazard=Hazard,
    block=BLOCK_ID,
    first=INDEX,  # an access, or NONE
    second=INDEX,
    first_row=ROW,  # where it ran: for captured work, the launch of its graph
    second_row=ROW,
    order_unknown="?",  # a wait that we could not pair may order the two
    exposed="?",  # FREE: the block's stream allocated from its pool again while the use was still unordered
    before_allocation="?",  # REUSE: the pool did order `first` before the new block's allocation
    standing=Standing,
)
ORDER_WINDOW: Final = record("OrderWindow", first_new=ROW, is_last="?", has_several_devices="?")


class _Pass:
    """The native state: clocks, and each block's unfinished uses."""

    def __init__(self, promised_only: bool) -> None:
        library = engine()
        library.allotrace_order_new.restype = ctypes.c_void_p
        self._as_parameter_ = ctypes.c_void_p(library.allotrace_order_new(ctypes.c_bool(promised_only)))
        weakref.finalize(self, library.allotrace_order_delete, self._as_parameter_)


class CarriedOrder(NamedTuple):
    state: _Pass
    pairs: NDArray[np.void]
    is_done: Mask
    capture: NDArray[np.int32]


class Needs(NamedTuple):
    """What the next window's pass will refer to. Each may have repeats and NONE."""

    rows: Rows
    blocks: Rows
    accesses: Rows
    pairs: Rows


class Order:
    """With `promised_only`, the waits that CUDA makes in practice and does not promise are left out."""

    def __init__(
        self,
        events: Events,
        blocks: Blocks,
        accesses: NDArray[np.void],
        strides: NDArray[np.void],
        promised_only: bool = False,
        carried: CarriedOrder | None = None,
    ) -> None:
        self._past = past = blocks.past
        carried = carried or CarriedOrder(_Pass(promised_only), np.zeros(0, PAIR), np.zeros(0, bool), np.zeros(0, "i4"))
        has_several_devices = past.is_ever("several devices", events.device.max(initial=0) > 0)
        window = np.array([(past.first_new, past.is_last, has_several_devices)], ORDER_WINDOW)
        tables = blocks.table, blocks.handovers, blocks.extents, blocks.target, accesses, strides, carried.pairs, window
        inputs = [carried.state, columns_of(events), view_of(past.numbers), *map(view_of, tables)]
        if len(accesses) > 1 << 20:
            return_freed_memory()
        done, capture, pairs, weak_waits, *needs = run_pass("order", inputs, ["i4", "i4", PAIR, "i8", *["i4"] * 4])
        done[: len(carried.is_done)][carried.is_done] = past.first_new - 1
        capture[: len(carried.capture)] = carried.capture[: len(capture)]
        self._state, self._needs = None if past.is_last else carried.state, Needs(*needs)

        self.done: NDArray[np.int32] = done
        """For each launch, copy, memset and prefetch, the row by which the host knew it had finished, or NONE."""
        self.capture: NDArray[np.int32] = capture if len(capture) else np.broadcast_to(np.int32(NONE), len(events))
        """For captured work, the capture that holds it; for a graph launch, the capture that it runs. Else NONE."""
        self.pairs: NDArray[np.void] = pairs
        self.has_weak_waits = bool(weak_waits[0])

        # While a use is unfinished, its block may yet get a tenant.
        is_open = self._is_about_a_free & np.isin(pairs["first_row"], self._needs.rows)
        is_open[self._needs.pairs] = True
        standing = np.where(is_open, Standing.OPEN, Standing.DUE)
        pairs["standing"] = np.where(pairs["standing"] == Standing.COUNTED, Standing.COUNTED, standing)

    @property
    def _is_about_a_free(self) -> Mask:
        return np.isin(self.pairs["hazard"], (Hazard.FREE, Hazard.REUSE))

    def needs(self) -> Needs:
        """Of the pass itself, of the open pairs, and of those that the rules kept."""
        pairs, shown = self.pairs, np.array(self._past.kept_pairs, np.int64).reshape(-1, 2)
        keys = pair_keys(pairs["first_row"], pairs["second_row"])
        is_kept = np.isin(keys, pair_keys(shown[:, 0], shown[:, 1])) | (pairs["standing"] == Standing.OPEN)
        is_kept |= self._is_about_a_free & np.isin(pairs["first_row"], shown[:, 0])
        is_kept[self._needs.pairs] = True
        kept = pairs[is_kept]
        return Needs(
            np.concatenate([self._needs.rows, kept["first_row"], kept["second_row"]]),
            np.concatenate([self._needs.blocks, kept["block"]]),
            np.concatenate([self._needs.accesses, kept["first"], kept["second"]]),
            np.flatnonzero(is_kept).astype(np.int32),
        )

    def carry(self, kept: Kept, accesses: NDArray[np.int32], pairs: Rows) -> CarriedOrder:
        """`accesses` and `pairs` are the indices that are kept. Call it once, as it moves the native state on."""
        assert self._state is not None
        views = map(view_of, (kept.rows, kept.blocks, accesses, pairs))
        check_status("order", engine().allotrace_order_move(self._state, *views))
        table = self.pairs[pairs]
        table["block"] = kept.new_blocks(table["block"])
        for name in ("first", "second"):
            table[name], table[f"{name}_row"] = places_in(accesses, table[name]), kept.new_rows(table[f"{name}_row"])
        table["standing"][table["standing"] == Standing.DUE] = Standing.COUNTED
        return CarriedOrder(self._state, table, self.done[kept.rows] != NONE, self.capture[kept.rows])

    def of(self, hazard: Hazard) -> NDArray[np.void]:
        found: NDArray[np.void] = self.pairs[self.pairs["hazard"] == hazard]
        return found
