"""What each group of blocks held and allocated during a range."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.memory.groupings import group_blocks
from allotrace.analysis.model.accounting import Group
from allotrace.compat import Self
from allotrace.trace.ids import Row
from allotrace.viewer.model.scope import ScopeMemory


@dataclass(frozen=True)
class GroupTotals:
    """Columns with one entry for each group. What is live counts whenever it was allocated, as in the summary."""

    groups: list[Group]
    at_peak: NDArray[np.int64]
    at_end: NDArray[np.int64]
    allocations: NDArray[np.int64]  # this and the next are of the blocks allocated in the range
    allocated: NDArray[np.int64]

    @classmethod
    def of(cls, analysis: Analysis, holdings: ScopeMemory, start: int, stop: int) -> Self:
        table, peak = analysis.blocks, holdings.peak_between(start, stop)
        groups = group_blocks(analysis, holdings.held_during(start, stop), holdings.grouping)
        blocks = np.concatenate([holdings.blocks[:0], *(group.blocks for group in groups)])
        starts = np.cumsum([0, *(len(group.blocks) for group in groups)])[:-1]

        def total(values: NDArray[Any]) -> NDArray[np.int64]:
            return np.asarray(np.add.reduceat(values, starts, dtype=np.int64))

        sizes, is_new = table.size[blocks], table.alloc[blocks] >= start
        live = (total(sizes * table.is_held_after(Row(row), blocks)) for row in (peak, stop - 1))
        return cls(groups, next(live), next(live), total(is_new), total(sizes * is_new))
