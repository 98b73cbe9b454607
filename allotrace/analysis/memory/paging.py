"""The page faults and migrations of managed memory that a deep recording holds, by block and by call site."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.trace.ids import BlockId, SiteId
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Op
from allotrace.units import format_bytes

NO_BLOCK = "(no known block)"


class Moved(NamedTuple):
    name: str
    faults: int
    bytes_to_device: int
    bytes_to_host: int


@dataclass(frozen=True)
class Paging:
    total: Moved
    by_site: list[Moved]  # the most bytes moved first
    by_block: list[Moved]

    @classmethod
    def of(cls, analysis: Analysis, most: int) -> Self | None:
        """None when the trace has no such event. Each list has up to `most` entries."""
        events, blocks, accounts = analysis.events, analysis.blocks, analysis.accounts
        if not len(rows := events.where(*ops_with(Trait.LATE))):
            return None
        is_fault, values, sizes = events.op[rows] == Op.PAGE_FAULT, events.value[rows], events.size[rows].astype(float)
        figures = [is_fault * values, (~is_fault & (values >= 0)) * sizes, (~is_fault & (values < 0)) * sizes]
        owners = blocks.target[rows]
        sites = append(analysis.sites.site[blocks.stack], NONE - 1)[owners]

        def block_name(block: BlockId) -> str:
            if block == NONE:
                return NO_BLOCK
            site = accounts.site_name(SiteId(analysis.sites.site[events.stack[blocks.alloc[block]]]))
            return f"block {block}, {format_bytes(int(blocks.size[block]))} from {site}"

        by_site = [
            Moved(NO_BLOCK if key < NONE else accounts.site_name(SiteId(key)), *sums)
            for key, sums in _sums(sites, figures, most)
        ]
        by_block = [Moved(block_name(BlockId(key)), *sums) for key, sums in _sums(owners, figures, most)]
        return cls(Moved("in all", *(int(column.sum()) for column in figures)), by_site, by_block)

    def to_json(self) -> dict[str, Any]:
        total = {key: value for key, value in self.total._asdict().items() if key != "name"}
        return total | {key: [each._asdict() for each in getattr(self, key)] for key in ("by_site", "by_block")}


def _sums(keys: NDArray[Any], figures: list[NDArray[Any]], most: int) -> list[tuple[int, list[int]]]:
    keys, which = np.unique(keys, return_inverse=True)
    sums = [np.bincount(which, column) for column in figures]
    order = np.lexsort((-sums[0], -sums[1] - sums[2]))[:most]
    return [(int(keys[place]), [int(column[place]) for column in sums]) for place in order]
