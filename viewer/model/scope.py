"""The memory that the plots show: one device, or one pool on it. Built off the window's thread."""

from dataclasses import dataclass
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.model.accounting import HOST, Accounts
from allotrace.analysis.model.call_sites import OLDER_SITE
from allotrace.analysis.model.step_curve import Curve
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, PoolId, SiteId
from allotrace.trace.schema import NONE
from allotrace.viewer.model.address_space import AddressSpace
from allotrace.viewer.model.max_pyramid import MaxPyramid

NAMED_SITES: Final = 6
"""More colours than this could not be told apart."""
OTHER_SITES: Final = NAMED_SITES
SLAB: Final = NAMED_SITES + 1


@dataclass(frozen=True)
class Scope:
    device: int
    pool: PoolId | None = None


def scopes_of(analysis: Analysis, accounts: Accounts) -> dict[Scope, str]:
    meta, names = analysis.trace.meta, {}
    for device in [*(accounts.devices or [0]), HOST]:
        pools = accounts.pools(device)
        if device == HOST and not pools:
            continue
        card = meta.device(device).name
        place = "Pinned host memory" if device == HOST else f"Device {device}" + (f" ({card})" if card else "")
        names[Scope(device)] = place
        for pool in pools if len(pools) > 1 else ():
            twins = sum(meta.pools[other] == meta.pools[pool] for other in pools) > 1
            name = f"{meta.pools[pool]}{f' #{pool}' if twins else ''}" if pool else "outside pools"
            names[Scope(device, pool)] = f"{place}: {name}"
    return names


@dataclass(frozen=True)
class Band:
    """One call site's share of the live bytes."""

    name: str
    brief: str
    curve: Curve
    largest: BlockId  # a block


class ScopeMemory:
    def __init__(self, analysis: Analysis, accounts: Accounts, scope: Scope) -> None:
        self.scope = scope
        blocks = analysis.blocks
        self._alloc = blocks.alloc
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

        self.first_positions = (0.0, self.space.length)
        """Where the address map starts out: on the program's blocks, if they keep to a corner of a large pool."""
        if (used := ~blocks.is_slab[self.space.blocks]).any():
            low = float(self.space.position.min(where=used, initial=np.inf))
            high = float((self.space.position + blocks.size[self.space.blocks]).max(where=used, initial=0))
            if (high - low) * 8 < self.space.length:
                self.first_positions = (max(low - (high - low) / 8, 0), min(high + (high - low) / 8, self.space.length))

        self.colour: NDArray[np.uint8] = np.where(blocks.is_slab, np.uint8(SLAB), np.uint8(OTHER_SITES))
        """For each block of the trace, its band, OTHER_SITES or SLAB."""
        self.bands: list[Band] = []
        self.band_of_site: dict[int, int] = {}
        sites = accounts.sites_of(self.blocks)
        for band, site in enumerate(self._chief_sites(analysis, sites)):
            members = self.blocks[sites == site]
            self.colour[members] = self.band_of_site[site] = band
            largest = BlockId(members[blocks.size[members].argmax()])
            frame = analysis.trace.stacks.frames[site] if site >= 0 else None
            name = analysis.sites.name(site)
            brief = name.partition(" in " if frame.line else " (")[0].rpartition("::")[2] if frame else name
            self.bands.append(Band(name, brief, accounts.curve_of(members), largest))

        failed = analysis.failures.seen_on(scope.device)
        self.failures: Rows = failed if scope.pool is None else failed[analysis.events.pool[failed] == scope.pool]

    def allocated_in(self, start: int, stop: int) -> Rows:
        """The program's blocks that the rows from `start` up to `stop` allocated."""
        ids = self._alloc.searchsorted(np.array([start, stop], np.int32)).astype(np.int32)
        return self.blocks[slice(*self.blocks.searchsorted(ids))]

    def _chief_sites(self, analysis: Analysis, sites: Rows) -> list[SiteId]:
        """Those that hold most at the peak or over the whole run. The longest-lived comes first, to lie lowest."""
        if not len(sites):
            return []
        table, peak = analysis.blocks, self.peak_row
        size, alloc, free = table.size[self.blocks], table.alloc[self.blocks], table.free[self.blocks]
        slots = sites - OLDER_SITE
        free[free == NONE] = len(analysis.events)
        at_peak = np.bincount(slots, size * table.is_held_after(peak, self.blocks))
        area = np.bincount(slots, size.astype(np.float64) * (free - alloc))
        share = at_peak / max(at_peak.sum(), 1) + area / max(area.sum(), 1)
        chief = np.argsort(-share, kind="stable")[: min(NAMED_SITES, np.count_nonzero(share))]
        lifetime = area[chief] / np.bincount(slots, size)[chief]
        return [SiteId(slot + OLDER_SITE) for slot in chief[np.argsort(-lifetime, kind="stable")]]
