"""The ways to group a set of blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.accounting import NO_MARK, Group
from allotrace.analysis.model.call_sites import NO_STACK, frame_name, own_frames
from allotrace.analysis.model.names import Names, fold_layers
from allotrace.analysis.model.roles import Role
from allotrace.errors import UserError
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row, StackId
from allotrace.trace.schema import NONE

NOUNS: Final = {
    "role": "role",
    "module": "module",
    "site": "call site",
    "stack": "stack",
    "shape": "shape",
    "holder": "holder",
    "library": "library",
    "operation": "library operation",
    "mark": "marked range",
    "stream": "stream",
}
"""By the key of each grouping."""

UNNAMED: Final = {
    "module": "(outside any module)",
    "stack": NO_STACK,
    "shape": "(small, or no tensor)",
    "holder": "(not found)",
    "operation": "(outside any operation)",
    "mark": NO_MARK,
    "stream": "(no stream)",
}
"""The group of the blocks of which a grouping knows nothing."""


def check_grouping(key: str) -> str:
    if key not in NOUNS:
        raise UserError(f"blocks cannot be grouped by {key!r}. Choose from {', '.join(NOUNS)}.")
    return key


def group_blocks(analysis: Analysis, blocks: Rows, key: str, row: Row | None = None) -> list[Group]:
    """Largest first. Holders are those that were found nearest to `row`, or else the last."""
    accounts = analysis.accounts
    own: dict[str, Callable[[Rows], list[Group]]] = {
        "site": accounts.by_site,
        "library": accounts.by_library,
        "mark": accounts.by_mark,
    }
    if check_grouping(key) in own:
        return own[key](blocks)
    groups = accounts.by_name(blocks, _names(analysis, blocks, key, row))
    return [group if group.name else replace(group, name=UNNAMED[key]) for group in groups]


def _names(analysis: Analysis, blocks: Rows, key: str, row: Row | None) -> Names:
    """One for each of `blocks`."""
    accounts, holders = analysis.accounts, analysis.holders
    match key:
        case "role":
            return analysis.roles.names.take(blocks)
        case "module":
            # A library takes its workspace in whichever module first calls it, and keeps it for all.
            modules = analysis.tensors.module.take(blocks)
            is_shared = (analysis.roles.role[blocks] == Role.WORKSPACE) & (analysis.blocks.free[blocks] == NONE)
            return _folded(Names(np.where(is_shared, 0, modules.codes), modules.texts))
        case "shape":
            return analysis.tensors.shape.take(blocks)
        case "holder":
            return _folded((holders.path if row is None else holders.paths_at(row)).take(blocks))
        case "operation":
            return accounts.operations.names_at(analysis.blocks.alloc[blocks])
        case "stream":
            streams, which = np.unique(analysis.blocks.stream[blocks], return_inverse=True)
            return Names.of(which, (analysis.streams.name(stream) if stream >= 0 else "" for stream in streams))
    stacks, which = np.unique(accounts.stacks_of(blocks), return_inverse=True)
    return Names.of(which, (_stack_name(analysis, stack) for stack in stacks.tolist()))


def _folded(names: Names) -> Names:
    """A name keeps its numbers where no other differs from it in those alone."""
    present = [names.texts[code] for code in np.flatnonzero(np.bincount(names.codes)).tolist()]
    alike: dict[str, list[str]] = {}
    for name in present:
        alike.setdefault(fold_layers(name), []).append(name)
    folded = {name: pattern for pattern, some in alike.items() if len(some) > 1 for name in some}
    return names.renamed(lambda name: folded.get(name, name))


def _stack_name(analysis: Analysis, stack: StackId) -> str:
    frames = own_frames(analysis.trace.stacks[stack]) or tuple(filter(None, [analysis.sites.frame(stack)]))
    return " < ".join(map(frame_name, frames))
