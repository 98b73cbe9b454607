"""The layers of a stacked memory chart: the few groups of blocks that matter most, each with its curve."""

from dataclasses import dataclass
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.groupings import NOUNS, group_blocks
from allotrace.analysis.model.accounting import Group
from allotrace.analysis.model.roles import ROLES, Role
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE

MOST_BANDS: Final = 6
"""More colours than this could not be told apart."""

GROUPINGS: Final = {key: NOUNS[key] for key in ("role", "module", "site", "stream")}
"""What a chart can be coloured by, and the noun for each."""

ROLES_UPWARDS: Final = (
    Role.WORKSPACE,
    Role.PARAMETERS,
    Role.OPTIMIZER,
    Role.GRADIENTS,
    Role.ACTIVATIONS,
    Role.TEMPORARIES,
)
"""The steadiest lie lowest."""


@dataclass(frozen=True)
class Band(Group):
    curve: Curve
    colour: int  # below MOST_BANDS


def groupings_of(analysis: Analysis) -> list[str]:
    """Those that tell this trace's blocks apart. The first is the one to start with."""
    blocks = np.flatnonzero(analysis.accounts.is_programs)
    streams = analysis.blocks.stream[blocks]
    is_telling = {
        "role": analysis.roles.say_much(blocks),
        "site": True,
        "module": len(analysis.tensors.module.texts) > 1,
        "stream": bool((streams != streams[:1]).any()),
    }
    return [key for key in is_telling if is_telling[key]]


def bands_of(analysis: Analysis, blocks: Rows, key: str, peak: Row) -> list[Band]:
    """Lowest first. They may leave some of the blocks out. A role has the same colour in every trace."""
    groups = group_blocks(analysis, blocks, key)
    if key == "role":
        by_name = {group.name: group for group in groups}
        chosen = {int(role): by_name[ROLES[role]] for role in ROLES_UPWARDS if ROLES[role] in by_name}
    else:
        chosen = dict(enumerate(_chief_groups(analysis, groups, peak)))
    return [
        Band(group.name, group.bytes, group.blocks, group.largest, analysis.accounts.curve_of(group.blocks), colour)
        for colour, group in chosen.items()
    ]


def _chief_groups(analysis: Analysis, groups: list[Group], peak: Row) -> list[Group]:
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
    return [groups[k] for k in chief[np.argsort(-lifetime, kind="stable")]]
