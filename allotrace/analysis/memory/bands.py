"""The layers of a stacked memory chart: the few groups of blocks that matter most, each with its curve."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.accounting import Group
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE

MOST_BANDS: Final = 6
"""More colours than this could not be told apart."""

GROUPINGS: Final = {"site": "call site"}
"""What blocks can be grouped by, and the noun for each."""


@dataclass(frozen=True)
class Band(Group):
    curve: Curve


def groupings_of(analysis: Analysis) -> list[str]:
    return list(GROUPINGS)


def groups_of(analysis: Analysis, blocks: Rows, grouping: str) -> list[Group]:
    """Largest first."""
    return analysis.accounts.by_site(blocks)


def chief_bands(analysis: Analysis, groups: list[Group], peak: Row) -> list[Band]:
    """The groups that hold most at the peak or over the whole run. The longest-lived comes first, to lie lowest."""
    if not groups:
        return []
    table, blocks = analysis.blocks, np.concatenate([group.blocks for group in groups])
    starts = np.cumsum([0, *(len(group.blocks) for group in groups[:-1])])
    size, free = table.size[blocks].astype(np.float64), table.free[blocks]
    free[free == NONE] = len(analysis.events)
    at_peak = np.add.reduceat(size * table.is_held_after(peak, blocks), starts)
    area = np.add.reduceat(size * (free - table.alloc[blocks]), starts)
    share = at_peak / max(at_peak.sum(), 1) + area / max(area.sum(), 1)
    chief = np.argsort(-share, kind="stable")[: min(MOST_BANDS, np.count_nonzero(share))]
    lifetime = area[chief] / np.add.reduceat(size, starts)[chief]
    chosen = (groups[k] for k in chief[np.argsort(-lifetime, kind="stable")])
    return [Band(g.name, g.bytes, g.blocks, g.largest, analysis.accounts.curve_of(g.blocks)) for g in chosen]
