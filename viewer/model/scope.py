"""The memory that the plots show: one device, or one pool on it. Built off the window's thread."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.memory.bands import MOST_BANDS, Band, bands_of
from allotrace.analysis.memory.max_pyramid import MaxPyramid
from allotrace.analysis.model.accounting import HOST, Accounts
from allotrace.trace.events import Rows
from allotrace.trace.ids import PoolId, Row
from allotrace.trace.metadata import Meta
from allotrace.viewer.model.address_space import AddressSpace

OTHERS: Final = MOST_BANDS
SLAB: Final = MOST_BANDS + 1


@dataclass(frozen=True)
class Scope:
    device: int
    pool: PoolId | None = None


def device_name(meta: Meta, device: int) -> str:
    card = meta.device(device).name
    return "Pinned host memory" if device == HOST else f"Device {device}" + (f" ({card})" if card else "")


def _recoloured(bands: list[Band], colours: Mapping[str, int]) -> list[Band]:
    """A group that had a colour keeps it, and its place in the stack."""
    taken = {colours[band.name] for band in bands if band.name in colours}
    free = (colour for colour in range(MOST_BANDS) if colour not in taken)
    bands = [replace(band, colour=colours[band.name] if band.name in colours else next(free)) for band in bands]
    return sorted(bands, key=lambda band: band.colour)


def scopes_of(analysis: Analysis, accounts: Accounts) -> dict[Scope, str]:
    meta, names = analysis.trace.meta, {}
    for device in [*(accounts.devices or [0]), HOST]:
        pools = accounts.pools(device)
        if device == HOST and not pools:
            continue
        names[Scope(device)] = place = device_name(meta, device)
        for pool in pools if len(pools) > 1 else ():
            twins = sum(meta.pools[other] == meta.pools[pool] for other in pools) > 1
            name = f"{meta.pools[pool]}{f' #{pool}' if twins else ''}" if pool else "outside pools"
            names[Scope(device, pool)] = f"{place}: {name}"
    return names


class ScopeMemory:
    def __init__(
        self,
        analysis: Analysis,
        accounts: Accounts,
        scope: Scope,
        grouping: str = "site",
        colours: Mapping[str, int] = {},
    ) -> None:
        """`colours` are those of the groups in the part that was shown before, by name."""
        self.scope, self.grouping = scope, grouping
        self._table = blocks = analysis.blocks
        self.live = MaxPyramid(accounts.live(scope.device, scope.pool))
        self.peak, self.peak_row = self.live.curve.peak, self.live.curve.peak_row
        self.reserved = MaxPyramid(accounts.reserved(scope.device, scope.pool))
        self.most_reserved = self.reserved.curve.peak
        self.knows_reserved = all(
            accounts.has_slabs(scope.device, pool)
            for pool in accounts.pools(scope.device)
            if pool and scope.pool in (None, pool)
        )
        self.capacity = analysis.trace.meta.device(scope.device).total_bytes

        here = accounts.place == scope.device
        if scope.pool is not None:
            here &= np.where(blocks.is_slab, accounts.owner, accounts.pool) == scope.pool
        self.space = AddressSpace(blocks, np.flatnonzero(here))
        self.blocks: Rows = np.flatnonzero(here & accounts.is_programs).astype(np.int32)

        self.bands = bands_of(analysis, self.blocks, grouping, self.peak_row)
        if colours and grouping != "role":
            self.bands = _recoloured(self.bands, colours)
        self.has_others = sum(band.bytes for band in self.bands) < blocks.size[self.blocks].sum()
        self.colour: NDArray[np.uint8] = np.where(blocks.is_slab, np.uint8(SLAB), np.uint8(OTHERS))
        """For each block of the trace, its band's colour, OTHERS or SLAB."""
        for band in self.bands:
            self.colour[band.blocks] = band.colour

        failed = analysis.failures.seen_on(scope.device)
        self.failures: Rows = failed if scope.pool is None else failed[analysis.events.pool[failed] == scope.pool]

    def peak_between(self, start: int, stop: int) -> Row:
        """The row that set the most that is live from `start` up to `stop`. It may lie before them, or be NONE."""
        return Row(self.live.highest(np.array([start, stop]))[0][0])

    def held_during(self, start: int, stop: int) -> Rows:
        """The program's blocks that were live as the row `start` began, or were allocated from there up to `stop`."""
        end = np.int32(self._table.alloc.searchsorted(np.int32(stop)))
        blocks = self.blocks[: self.blocks.searchsorted(end)]
        return blocks[self._table.is_live(blocks, start)]

    def live_at(self, row: Row) -> Rows:
        return self.held_during(row + 1, row + 1)
