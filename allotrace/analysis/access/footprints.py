"""The bytes that watched kernels really read and wrote."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.copy_ranges import STRIDES
from allotrace.analysis.access.interval_set import Spans, spans_of
from allotrace.analysis.access.kernel_arguments import Arguments
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.records import blocks_named_by
from allotrace.arrays import append
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.schema import NONE, Flag, Footprint, Op, Watch
from allotrace.trace.side_tables import Table
from allotrace.trace.trace import Trace


def _with_kernels(events: Events, table: Table) -> tuple[Table, NDArray[np.int32]]:
    """The records whose kernel's event is in the trace, and that event's row. A recording's times are unique."""
    rows = np.minimum(np.searchsorted(events.time, table["launch_time"]), table["row"]).astype(np.int32)
    is_there = (events.time[rows] == table["launch_time"]) & (events.op[rows] == Op.LAUNCH)
    is_there &= (rows == table["row"]) | (events.op[table["row"]] == Op.GRAPH_LAUNCH)
    return table[is_there], rows[is_there]


class Footprints:
    """Columns with an entry for each range, by row. There are none in a window, which may come before the records."""

    def __init__(self, trace: Trace, blocks: Blocks) -> None:
        self._events = events = trace.events
        wanted = slice(None if trace.meta.kernels and blocks.past.is_whole else 0)
        self.watches, self.watched_kernel = _with_kernels(events, trace.table("watches")[wanted])
        """A record for each time that a kernel was watched, and the row of that kernel."""
        table, kernel_row = _with_kernels(events, trace.table("footprints")[wanted])

        # A graph goes on using the blocks that it captured, whatever has become of them.
        places = np.zeros(len(table), [("row", "i4"), ("address", "u8"), ("index", "i8")])
        places["row"] = np.where(table["flags"] & np.uint16(Footprint.STRAY), table["row"], kernel_row)
        places["address"], places["index"] = table["block"], np.arange(len(table))
        block = np.full(len(table), NONE, np.int32)
        named, places = blocks_named_by(blocks, places)
        block[places["index"]] = named
        address, size = (
            append(column.view(np.uint64), np.uint64(0))[block] for column in (blocks.address, blocks.size)
        )
        is_inside = (table["start"] >= address) & (table["end"] - address <= size)
        is_kept = (table["start"] < table["end"]) & np.where(block == NONE, table["block"] == 0, is_inside)
        is_kept &= (table["pitch"] == 0) | (table["width"] > 0) & (table["width"] <= table["end"] - table["start"])
        keys, own_keys = pair_keys(self.watches["row"], self.watched_kernel), pair_keys(table["row"], kernel_row)
        is_kept &= np.isin(own_keys, keys)

        self.table: Table = table[is_kept]
        self.row: NDArray[np.int32] = self.table["row"].copy()
        """Where it ran: for a captured kernel, the launch of its graph."""
        self.kernel_row: NDArray[np.int32] = kernel_row[is_kept]
        self.block: NDArray[np.int32] = block[is_kept]
        """NONE for a stray outside every block."""
        self.offset: NDArray[np.int64] = (self.table["start"] - address[is_kept]).view(np.int64)
        self.end: NDArray[np.int64] = (self.table["end"] - address[is_kept]).view(np.int64)
        order = np.argsort(keys)
        self._watch_flags = self.watches["flags"][order[np.searchsorted(keys, own_keys[is_kept], sorter=order)]]
        self.is_vendor: Mask = events.has(Flag.VENDOR, self.kernel_row)
        self.is_range: Mask = (self.block != NONE) & ~self.has(Footprint.ONE_INSTRUCTION)
        """In a block, and not a second account of bytes that another entry has."""
        self.is_solid: Mask = self.has(Footprint.EXACT) & (self.table["pitch"] == 0)
        """Every byte from its start to its end was touched."""

    def __len__(self) -> int:
        return len(self.row)

    def has(self, flags: Footprint) -> Mask:
        """Any of them."""
        return np.asarray(self.table["flags"] & np.uint16(flags) != 0)

    def watch_has(self, flags: Watch) -> Mask:
        return np.asarray(self._watch_flags & np.uint8(flags) != 0)

    def of_launch(self, index: int) -> Rows:
        """The entries of the same launch of the same kernel."""
        some = np.arange(*np.searchsorted(self.row, [self.row[index], self.row[index] + 1]))
        return np.asarray(some[self.kernel_row[some] == self.kernel_row[index]])

    @cached_property
    def strides(self) -> NDArray[np.void]:
        """For each entry. Only those with a pitch have rows."""
        strides, table = np.zeros(len(self), STRIDES), self.table
        strides["width"], strides["pitch"], strides["depth"] = table["width"], table["pitch"], 1
        strides["height"] = (self.end - self.offset - table["width"]) // np.maximum(table["pitch"], 1) + 1
        return strides

    def spans(self, index: int) -> Spans | None:
        """From the block's start; None if there are too many rows to list."""
        return spans_of(
            self.offset[index], self.end[index], self.strides[index] if self.table["pitch"][index] else None
        )

    def describe(self, index: int) -> str:
        """`writes bytes 0 to 4,000`; outside every block, by address."""
        record, style = self.table[index], "#x" if self.block[index] == NONE else ","
        first, last = (int(record[name]) - int(record["block"]) for name in ("start", "end"))
        some = "" if record["flags"] & Footprint.EXACT else "some of "
        rows = f", {record['width']:,} of every {record['pitch']:,}" if record["pitch"] else ""
        return f"{self.verb(index)} {some}bytes {first:{style}} to {last:{style}}{rows}"

    def verb(self, index: int) -> str:
        flags = self.table["flags"][index]
        return "reads" if not flags & Footprint.WRITE else "updates" if flags & Footprint.ATOMIC else "writes"

    def at_event(self, row: int) -> Rows:
        """The entries of a kernel's launch or a graph's. For a captured kernel, those of its first watched launch."""
        some = np.flatnonzero((self.row == row) | (self.kernel_row == row))
        some = some[self.row[some] == self.row[some[:1]]] if len(some) else some
        return np.asarray(some[self.table["flags"][some] & np.uint16(Footprint.ONE_INSTRUCTION) == 0])

    def explains(self, arguments: Arguments) -> Mask:
        """For each argument, whether we saw all that its kernel does with the block.

        Tensor maps are not seen. So a block that seems untouched proves nothing, and nor do NVIDIA's kernels.
        """
        seen = self.is_range & ~self.is_vendor
        return np.isin(pair_keys(arguments.row, arguments.block), pair_keys(self.kernel_row[seen], self.block[seen]))

    @cached_property
    def is_seen_whole(self) -> Mask:
        """For each event, whether it is a launch that was watched to its end, with every place that it visited."""
        is_whole, rows = np.zeros(len(self._events), bool), self.watches["row"]
        is_whole[rows] = is_whole[self.watched_kernel] = True
        is_whole[rows[self.watches["flags"] & np.uint8(Watch.UNFINISHED | Watch.OVERFLOWED) != 0]] = False
        return is_whole
