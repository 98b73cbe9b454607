"""Who held how much memory, and when.

Live bytes are those the program asked for and has not given up. Reserved bytes are those taken from CUDA: the pools'
slabs, and blocks outside any pool. Every byte counts once, however pools nest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.call_sites import OLDER_SITE, Sites
from allotrace.analysis.model.marks import Marks
from allotrace.analysis.model.names import Names
from allotrace.analysis.model.step_curve import Curve
from allotrace.analysis.model.tensors import Tensors
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import BlockId, PoolId, Row, SiteId
from allotrace.trace.schema import NONE, Flag
from allotrace.trace.stacks import Frame
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

HOST: Final = -1
"""In place of a device: the host's page-locked memory."""

NO_MARK: Final = "(outside any range)"
NO_LIBRARY: Final = "(direct CUDA calls)"


@dataclass(frozen=True)
class Group:
    """Blocks that share a call site, a library or a marked range."""

    name: str
    bytes: int
    blocks: Rows
    largest: BlockId  # the block that stands for the group


class Accounts:
    """Where a method takes a device, None means the fullest one."""

    def __init__(self, trace: Trace, blocks: Blocks, sites: Sites) -> None:
        self._trace, self._events, self._blocks, self._sites = trace, trace.events, blocks, sites
        self._curves: dict[tuple[str, int, int | None], Curve] = {}
        self._pools: dict[int, list[PoolId]] = {}

        self.place: NDArray[np.int16] = np.where(blocks.on_device, np.maximum(blocks.device, 0), np.int16(HOST))
        """For each block, its device or HOST."""
        self._ours = ~blocks.has(Flag.EXTERNAL)
        self.is_programs: Mask = self._ours & ~blocks.is_slab
        """The blocks that count as live: no slabs, and nothing mapped from another process."""

    @cached_property
    def is_new(self) -> Mask:
        """The program's blocks, less those that are older than the trace."""
        return self.is_programs & ~self._blocks.has(Flag.IMPLICIT)

    @cached_property
    def marks(self) -> Marks:
        return Marks(self._trace)

    @cached_property
    def operations(self) -> Marks:
        """The ranges of named NVTX domains, such as cuDF's and cuML's."""
        return Marks(self._trace, of_libraries=True)

    @cached_property
    def tensors(self) -> Tensors:
        return Tensors(self._trace, self._blocks)

    @cached_property
    def owner(self) -> NDArray[np.int16]:
        """For each slab, the pool that cuts it up; 0 for other blocks."""
        blocks = self._blocks
        owner: NDArray[np.int16] = self._events.within[blocks.alloc]
        inside = np.flatnonzero(blocks.parent != NONE)
        owner[blocks.parent[inside]] = blocks.pool[inside]
        return owner

    @cached_property
    def pool(self) -> NDArray[np.int16]:
        """For each block, the pool whose account it is on. A pool that two adaptors watched has one account."""
        blocks = self._blocks
        return np.where(blocks.parent != NONE, self.owner[blocks.parent], blocks.pool)

    @cached_property
    def devices(self) -> list[int]:
        """The devices that have blocks. HOST is not among them."""
        counts = np.bincount(self.place[self._ours] - HOST)
        return [int(place) + HOST for place in np.flatnonzero(counts) if place]

    @cached_property
    def fullest(self) -> int:
        """The device with the highest peak of live bytes."""
        if len(self.devices) == 1:
            return self.devices[0]
        return max(self.devices, key=lambda device: (self.live(device).peak, self.reserved(device).peak), default=0)

    @cached_property
    def fullest_at_end(self) -> int:
        return max(self.devices, key=lambda device: (self.live(device).final, device == self.fullest), default=0)

    def pools(self, device: int | None = None) -> list[PoolId]:
        """The pools with memory on a device. Pool 0 stands for the blocks that the program took from CUDA itself."""
        device = self.fullest if device is None else device
        if device not in self._pools:
            here = self._on(device)
            accounts = np.concatenate([self.owner[here & self._blocks.is_slab], self.pool[here & self.is_programs]])
            self._pools[device] = list(map(PoolId, np.flatnonzero(np.bincount(accounts))))
        return self._pools[device]

    def live(self, device: int | None = None, pool: PoolId | None = None) -> Curve:
        if pool is not None and self.pools(device) == [pool]:
            pool = None  # the same curve, which at ten million events is worth not holding twice
        return self._curve("live", device, pool, self._blocks.free, lambda: self._live(pool))

    def reserved(self, device: int | None = None, pool: PoolId | None = None) -> Curve:
        """A pool's block whose slab the trace lacks counts at its own size, so this may be a lower bound."""
        if (reported := self.reported_reserve(device)) is not None and pool != 0:
            return reported
        return self._curve("reserved", device, pool, self._blocks.reclaim, lambda: self._reserved(pool))

    def reported_reserve(self, device: int | None) -> Curve | None:
        """What PyTorch's allocator said that it had reserved, if the trace is a profile, which shows no slabs."""
        meta, table = self._trace.meta, self._trace.table("reported_reserves")
        table = table[table["device"] == (self.fullest if device is None else device)]
        if meta.source != "torch-profile" or not len(table):  # a replay keeps the table, and has its own slabs
            return None
        table = table[max(np.searchsorted(table["row"], meta.first_event) - 1, 0) :]
        return Curve(table["row"].copy(), table["bytes"].copy())

    def lent(self, device: int | None, pool: PoolId) -> Curve:
        """The part of a pool's reserve that other pools hold as their slabs."""
        blocks = self._blocks
        return self._curve("lent", device, pool, blocks.free, lambda: blocks.is_slab & (self.pool == pool) & bool(pool))

    def has_slabs(self, device: int | None, pool: PoolId) -> bool:
        """Whether the trace shows what the pool took from below. An RMM log does not."""
        return bool((self._on(device) & self._blocks.is_slab & (self.owner == pool)).any())

    def curve_of(self, blocks: Rows) -> Curve:
        """The live bytes of any set of blocks."""
        return Curve.of(self._blocks.alloc[blocks], self._blocks.free[blocks], self._blocks.size[blocks])

    def held_at(self, row: Row, device: int | None = None) -> Mask:
        """The blocks, slabs included, that had been allocated and not freed just after this row."""
        return np.asarray(self._on(device) & self._blocks.is_held_after(row))

    def live_at(self, row: Row, device: int | None = None, pool: PoolId | None = None) -> Rows:
        """The blocks that make up `live(device, pool).at(row)`."""
        return np.flatnonzero(self.held_at(row, device) & self._live(pool))

    def stacks_of(self, blocks: Rows) -> NDArray[np.int32]:
        """The stack that each block is charged to: its allocation's, or for one of backward, the forward line's."""
        return np.asarray(self._events.stack[self._blocks.alloc[self.tensors.origin(blocks)]])

    def frame_of(self, block: BlockId) -> Frame | None:
        """The block's call site."""
        return self._sites.frame(self.stacks_of(np.array([block]))[0])

    def sites_of(self, blocks: Rows) -> NDArray[np.int32]:
        """The call site that each block is charged to, as `Sites.name` takes it."""
        rows = self._blocks.alloc[blocks]
        sites: NDArray[np.int32] = self._sites.site[self.stacks_of(blocks)]
        unknown = np.flatnonzero(sites == NONE)
        sites[unknown[self._events.has(Flag.IMPLICIT, rows[unknown])]] = OLDER_SITE
        return sites

    def by_site(self, blocks: Rows) -> list[Group]:
        """Largest first, as are the other groupings."""
        groups = self._group(blocks, self.sites_of(blocks))
        return [self._named(self.site_name(SiteId(site)), some) for site, some in groups]

    def site_name(self, site: SiteId) -> str:
        return self._sites.name(site)

    def by_name(self, blocks: Rows, names: Names) -> list[Group]:
        """`names` has one for each of the blocks."""
        return [self._named(names.texts[code], some) for code, some in self._group(blocks, names.codes)]

    def by_size(self, blocks: Rows) -> list[Group]:
        groups = self._group(blocks, self._blocks.size[blocks])
        return [self._named(f"of {format_bytes(size)}", some) for size, some in groups]

    def by_library(self, blocks: Rows) -> list[Group]:
        """By the library that the user's code called; failing that, by the one whose pool served the block."""
        stacks = self._events.stack[self._blocks.alloc[blocks]].astype(np.int64)
        pairs, which = np.unique(stacks << 16 | self._blocks.pool[blocks], return_inverse=True)
        names: dict[str, int] = {}
        codes = []
        for pair in pairs.tolist():
            pool = pair & 0xFFFF
            name = self._sites.library(pair >> 16) or (self._trace.meta.pools[pool].library if pool else "")
            codes.append(names.setdefault(name or NO_LIBRARY, len(names)))
        texts = list(names)
        return [self._named(texts[code], some) for code, some in self._group(blocks, np.array(codes, np.int32)[which])]

    def by_mark(self, blocks: Rows) -> list[Group]:
        """By the name of the innermost range that was open when each block was allocated."""
        labels = append(self.marks.label, NONE)[self.marks.around(self._blocks.alloc[blocks])]
        texts = self._trace.labels
        return [self._named(NO_MARK if key == NONE else texts[key], some) for key, some in self._group(blocks, labels)]

    def _on(self, device: int | None) -> Mask:
        return np.asarray(self._ours & (self.place == (self.fullest if device is None else device)))

    def _live(self, pool: PoolId | None) -> Mask:
        return self.is_programs if pool is None else self.is_programs & (self.pool == pool)

    def _reserved(self, pool: PoolId | None) -> Mask:
        blocks = self._blocks
        outermost: Mask = blocks.parent == NONE
        if pool is None:
            return outermost
        slabless = outermost & (self.pool == pool) & (self.is_programs | bool(pool))
        return np.asarray(slabless | (blocks.is_slab & (self.owner == pool)))

    def _curve(
        self, what: str, device: int | None, pool: PoolId | None, ends: Rows, select: Callable[[], Mask]
    ) -> Curve:
        key = (what, self.fullest if device is None else device, pool)
        if key not in self._curves:
            chosen = self._on(key[1]) & select()
            self._curves[key] = Curve.of(self._blocks.alloc[chosen], ends[chosen], self._blocks.size[chosen])
        return self._curves[key]

    def _group(self, blocks: Rows, keys: NDArray[Any]) -> list[tuple[int, Rows]]:
        if not len(blocks):
            return []
        order = np.argsort(keys, kind="stable")
        blocks, keys = blocks[order], keys[order]
        starts = np.flatnonzero(append(True, keys[1:] != keys[:-1]))
        parts = np.split(blocks, starts[1:])
        ranking = np.argsort(-np.add.reduceat(self._blocks.size[blocks], starts), kind="stable")
        return [(int(keys[starts[k]]), parts[k]) for k in ranking]

    def _named(self, name: str, blocks: Rows) -> Group:
        sizes = self._blocks.size[blocks]
        return Group(name, int(sizes.sum()), blocks, BlockId(blocks[sizes.argmax()]))
