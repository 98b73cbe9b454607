"""What PyTorch was doing when it made each block."""

import math
import re
from enum import IntFlag
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.names import Names
from allotrace.analysis.model.records import blocks_allocated_by, blocks_named_by
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE
from allotrace.trace.side_tables import Table
from allotrace.trace.trace import Trace, span_of

NAME_LOST: Final = "(a module whose name is not in the trace)"
"""It lived for one call, or a size cap dropped its name before a killed run could repeat it."""


class TensorFlag(IntFlag):
    IN_BACKWARD = 1
    IN_OPTIMIZER = 2
    GRAD_MODE = 4


def sizes_in(shape: str) -> list[int]:
    """Of a shape such as `float32[16, 512]`."""
    return [int(size) for size in re.findall(r"\b\d{1,18}\b", shape.partition("[")[2])]


def _elements_and_bytes(shape: str) -> tuple[int, int]:
    bits, count = re.match(r"[a-z]+(\d{1,3})", shape), min(math.prod(sizes_in(shape)), 1 << 48)
    return count, count * (int(bits[1]) if bits else 8) // 8


class Tensors:
    """Columns are indexed by block."""

    def __init__(self, trace: Trace, blocks: Blocks) -> None:
        self._trace, self._blocks = trace, blocks
        self._described, self._records = blocks_allocated_by(blocks, trace.table("tensors"))

    @cached_property
    def _charged(self) -> tuple[Rows, Rows]:
        """The blocks that backward made, and for each the block that its node's forward operation made."""
        later, earlier = self._charged_rows
        rows = append(self._blocks.alloc, NONE)
        blocks = [np.searchsorted(self._blocks.alloc, some) for some in (later, earlier)]
        succeeded = (rows[blocks[0]] == later) & (rows[blocks[1]] == earlier)
        return blocks[0][succeeded], blocks[1][succeeded]

    def forward_row(self, row: Row) -> Row:
        """For a request that backward made, that of its node's forward operation. Otherwise NONE."""
        later, earlier = self._charged_rows
        place = int(np.searchsorted(later, row))
        return Row(earlier[place]) if place < len(later) and later[place] == row else NONE

    def sources_of(self, rows: Rows, latest: int) -> Rows:
        """The rows that it takes to charge these rightly, and to charge later ones to the `latest` operations."""
        records, is_forward, is_first = self._operations
        if not len(records):
            return rows[:0]
        later, earlier = self._charged_rows
        made = records["row"][is_forward]
        firsts = made[is_first]
        own = append(firsts, NONE)[np.searchsorted(firsts, made[np.isin(made, rows)], "right") - 1]
        return np.concatenate([earlier[np.isin(later, rows)], own, firsts[-latest:]])

    @cached_property
    def _operations(self) -> tuple[Table, Mask, Mask]:
        """The records, those of forward, and of these the first of each operation."""
        records = self._trace.table("tensors")
        in_backward = records["flags"] & TensorFlag.IN_BACKWARD != 0
        # Backward runs a forward pass again where it was checkpointed, and those blocks have lines of their own.
        is_forward = ~in_backward | (records["flags"] & TensorFlag.GRAD_MODE != 0)
        # An operation's own blocks are the first with its number. Later ones may be those of any line without a node.
        return records, is_forward, np.diff(records["sequence"][is_forward], prepend=-1) != 0

    @cached_property
    def _charged_rows(self) -> tuple[Rows, Rows]:
        records, is_forward, is_first = self._operations
        rows = records["row"].astype(np.int64)
        made, numbers = rows[is_forward][is_first], records["sequence"][is_forward][is_first]
        wanted = ~is_forward & (records["node"] >= 0)
        later, nodes = rows[wanted], records["node"][wanted]
        # Threads number their nodes apart, so the latest one counts.
        ranks = np.unique(np.concatenate([numbers, nodes]), return_inverse=True)[1]
        keys = np.sort(append(pair_keys(ranks[: len(made)], made), -1))
        found = keys[np.searchsorted(keys, pair_keys(ranks[len(made) :], later)) - 1]
        is_found = found >> 32 == ranks[len(made) :]
        return later[is_found], found[is_found] & 0xFFFF_FFFF

    def origin(self, blocks: Rows) -> Rows:
        """The block whose line and module each is charged to: itself, unless backward made it."""
        later, earlier = self._charged
        if not len(later):
            return blocks
        place = np.minimum(np.searchsorted(later, blocks), len(later) - 1)
        return np.where(later[place] == blocks, earlier[place], blocks)

    @cached_property
    def module(self) -> Names:
        """A parameter, its gradient and its optimizer state belong to the module that has the parameter."""
        numbers = np.zeros(len(self._blocks), np.int32)
        numbers[self._described] = self._records["module"]
        later, earlier = self._charged
        numbers[later] = np.where(numbers[earlier], numbers[earlier], numbers[later])
        found, records = blocks_named_by(self._blocks, self._trace.table("roles"))
        numbers[found[records["module"] > 0]] = records["module"][records["module"] > 0]
        some = np.flatnonzero(numbers)
        used, which = np.unique(numbers[some], return_inverse=True)
        numbers[some] = which + 1
        return Names.of(numbers, ["", *(self._module_names.get(number, NAME_LOST) for number in used.tolist())])

    @cached_property
    def _module_names(self) -> dict[int, str]:
        table = self._trace.table("modules")
        return {number: self._trace.texts[name] for name, number in table[["name", "module"]].tolist()}

    @cached_property
    def shape(self) -> Names:
        """`float32[16, 512]`: as PyTorch made it, or as a walk found a CuPy array."""
        codes = np.zeros(len(self._blocks), np.int32)
        found, records = blocks_named_by(self._blocks, self._trace.table("holders"))
        codes[found] = records["shape"]
        codes[self._described] = self._records["shape"]
        return Names.of(codes, self._trace.texts)

    def element_counts(self) -> NDArray[np.int64]:
        """Of each block that PyTorch made for a tensor with no gaps. NONE for the others."""
        counts = np.full(len(self._blocks), NONE, np.int64)
        shapes, which = np.unique(self._records["shape"], return_inverse=True)
        parsed = [_elements_and_bytes(self._trace.texts[shape]) for shape in shapes.tolist()]
        count, size = np.array(parsed, np.int64).reshape(-1, 2)[which].T
        counts[self._described] = np.where(size == self._blocks.size[self._described], count, NONE)
        return counts

    def request(self, row: Row) -> tuple[str, str]:
        """The shape and the module of the allocation at this row, which may have failed. Either may be empty."""
        table = self._trace.table("tensors")
        own, forward = (table[span_of(table, each, each + 1)] for each in (row, self.forward_row(row)))
        number = next(filter(None, [*forward["module"].tolist(), *own["module"].tolist()]), 0)
        return self._trace.texts[own["shape"][0]] if len(own) else "", self._module_names.get(number, "")

    def rows_with(self, flag: TensorFlag) -> NDArray[np.int32]:
        table = self._trace.table("tensors")
        return np.asarray(table["row"][table["flags"] & flag != 0])
