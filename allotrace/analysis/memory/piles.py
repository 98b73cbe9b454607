"""Memory that piles up though nothing leaks it for good: garbage in cycles, and libraries' workspace."""

from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.transfers import Usage
from allotrace.analysis.model.frame_traits import workspaces
from allotrace.analysis.model.roles import Role
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE
from allotrace.units import MIB

LEAST_BLOCKS: Final = 8
LEAST_WORKSPACE: Final = 256 * MIB


class Garbage(NamedTuple):
    """One call site's blocks that only the cycle collector freed, or would have."""

    blocks: Rows
    waiting: int  # the most bytes that lay unused while the site allocated again
    waiting_blocks: int


class Workspace(NamedTuple):
    library: str
    blocks: Rows  # those that were alive when there was most of it
    bytes: int


def garbage(analysis: Analysis) -> Iterator[Garbage]:
    """A model that is dropped once is garbage too, but makes no pile: its blocks were in use until then."""
    holders, blocks = analysis.holders, analysis.blocks
    if not len(some := np.union1d(np.flatnonzero(holders.is_collected), holders.in_cycles)):
        return
    last_use = np.maximum(analysis.trace.rows_until(Usage(analysis).last_touch_number), blocks.alloc)
    for group in analysis.accounts.by_site(some[analysis.accounts.is_programs[some]]):
        own, rows = group.blocks, blocks.alloc[group.blocks]
        since = np.where(blocks.free[own] == NONE, last_use[own], np.minimum(last_use[own], blocks.free[own]))
        waiting, count = (
            int(Curve.of(since, blocks.free[own], sizes).sample(rows - 1).max())
            for sizes in (blocks.size[own], np.ones(len(own), np.int64))
        )
        if count:
            yield Garbage(own, waiting, count)


def workspace(analysis: Analysis) -> Iterator[Workspace]:
    """Where a library holds many large workspaces at once, as it does with one for each stream, thread or plan."""
    # Roles take long, and only a stack can show that a block is a workspace.
    if not analysis.trace.stacks.derived(workspaces).codes.any():
        return
    accounts, blocks, roles = analysis.accounts, analysis.blocks, analysis.roles
    some = np.flatnonzero((roles.role == Role.WORKSPACE) & accounts.is_new & (accounts.place == accounts.fullest))
    some = some[blocks.size[some] >= MIB]
    for group in accounts.by_name(some, roles.detail.take(some)):
        # These two take their buffers once, in a number that the job's size sets.
        if group.name not in ("NCCL", "DDP's buckets"):
            curve = accounts.curve_of(group.blocks)
            alive = group.blocks[blocks.is_held_after(curve.peak_row, group.blocks)]
            if len(alive) >= LEAST_BLOCKS and curve.peak >= LEAST_WORKSPACE:
                yield Workspace(group.name, alive, curve.peak)
