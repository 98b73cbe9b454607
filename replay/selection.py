"""Decides which blocks would come from the new allocator, and which events would go away with the old one."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.analysis.model.call_sites import library_of
from allotrace.analysis.model.libraries import pools_where
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result


def of_blocks(mask: Mask, blocks: Rows) -> Mask:
    """`mask` for each of `blocks`, and False for NONE."""
    return append(mask, False).take(blocks)


class Selection:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._events = events = analysis.events
        self._blocks = blocks = analysis.blocks
        pools, past = analysis.trace.meta.pools, analysis.past
        self.is_cache = pools_where(analysis.trace.meta, lambda library: library.is_cache)
        self.frees_by_address = pools_where(analysis.trace.meta, lambda library: library.frees_by_address)
        """These two are by pool."""

        attempts = events.where(Op.ALLOC)
        failed = attempts[(events.result[attempts] == Result.OUT_OF_MEMORY) & (events.within[attempts] == 0)]
        for_host = np.array([pool.kind == "pinned" for pool in pools])
        for_host[blocks.pool[~blocks.on_device]] = True
        for_host[0] = False
        for_host = past.ever("pools for the host", np.arange(len(pools)), for_host)
        failed = failed[~for_host[events.pool[failed]] & (events.memory[failed] <= Memory.MANAGED)]
        on_device = blocks.on_device & ~for_host[blocks.pool] & (blocks.memory != Memory.ARRAY)
        self._is_ours = on_device & ~blocks.has(Flag.EXTERNAL)

        self.replaced: Mask = ~for_host
        """For each pool, whether the new allocator takes its place."""
        self.replaced[0] = False

        candidates = self._is_ours & ~blocks.is_slab
        is_shared, shared = np.zeros(len(blocks), bool), blocks.target[events.where(Op.SHARE)]
        is_shared[shared[shared != NONE]] = True
        is_shared = past.highest_ever("shared blocks", is_shared, blocks.alloc)
        is_opaque = analysis.ownership.is_opaque
        if past.is_ever("pools to replace", (candidates & (blocks.pool != 0)).any() or events.pool[failed].any()):
            # The direct calls of a program that has a pool are its libraries' own, or meant to avoid the pool.
            movable, tried_again = blocks.pool != 0, events.pool[failed] != 0
        else:
            movable = ~is_opaque & ~blocks.has(Flag.VIRTUAL)
            asking, keeping = self._callers(failed), self._callers(blocks.alloc[candidates & ~movable])
            callers = np.union1d(asking, keeping)
            keeping = callers[past.ever("callers whose blocks stay", callers, np.isin(callers, keeping))]
            movable, tried_again = movable & ~is_shared, ~np.isin(asking, keeping)

        self.moves: Mask = candidates & movable & ~self._belongs_to_a_graph()
        """For each block, whether it comes from the new allocator."""
        self.failed_requests: Rows = failed[tried_again]
        self.failed_elsewhere: Rows = failed[~tried_again & (events.memory[failed] != Memory.MANAGED)]
        """Direct requests that failed, perhaps because of what the old allocator held."""

    def _callers(self, rows: Rows) -> NDArray[np.str_]:
        """The binaries that made these calls."""
        frames = self._analysis.trace.stacks.frames
        callers, which = np.unique(self._analysis.sites.caller[self._events.stack[rows]], return_inverse=True)
        return np.array([frames[caller].module if caller >= 0 else "" for caller in callers], str)[which]

    @cached_property
    def owner(self) -> NDArray[np.int16]:
        """As the accounts' `owner`, but known from a slab's start where only a later window has its first block."""
        blocks, owner = self._blocks, self._analysis.accounts.owner
        maker = self._events.within[blocks.alloc]
        other = self._analysis.past.highest_ever("slabs' owners", np.where(owner == maker, 0, owner), blocks.alloc)
        return np.where(other == 0, maker, other)

    @cached_property
    def _is_private(self) -> Mask:
        """The blocks and slabs that are said to be in one of PyTorch's private pools."""
        rows = self._blocks.alloc
        return np.asarray(self._events.has(Flag.GRAPH_POOL, rows) | (self._events.label[rows] != 0))

    def of_unseen_pools(self, unseen: Collection[str]) -> Mask:
        """The slabs of these libraries, whose pools have no adaptor."""
        analysis, blocks = self._analysis, self._blocks
        if not unseen:
            return np.zeros(len(blocks), bool)
        is_theirs = [library_of(frame) in unseen for frame in analysis.trace.stacks.frames]
        callers = analysis.sites.caller[blocks.stack]
        return np.asarray(of_blocks(np.array(is_theirs, bool), callers) & (blocks.pool == 0) & ~blocks.is_slab)

    def _belongs_to_a_graph(self) -> Mask:
        """A graph goes on using such memory after its free, which only the allocator that made it allows."""
        events, blocks, past = self._events, self._blocks, self._analysis.past
        private = self._is_private | of_blocks(self._is_private, blocks.parent)
        edges = events.where(Op.CAPTURE_BEGIN, Op.CAPTURE_END)
        # A capture that fails ends all the same.
        edges = edges[(events.result[edges] == 0) | (events.op[edges] == Op.CAPTURE_END)]
        edges = edges[edges >= past.first_new]
        steps = np.where(events.op[edges] == Op.CAPTURE_BEGIN, 1, -1)
        open_captures = np.cumsum(append(past.tally("open captures", steps.sum()) - steps.sum(), steps))
        is_node = blocks.has(Flag.ASYNC) & (blocks.alloc >= past.first_new)
        is_node[is_node] = open_captures[np.searchsorted(edges, blocks.alloc[is_node])] > 0
        is_node = past.highest("graphs' own blocks", is_node)
        return np.asarray(private | is_node | of_blocks(is_node, blocks.parent))

    @cached_property
    def old_slabs(self) -> Mask:
        """Slabs that go with the old allocator: all but those under a block that stays."""
        blocks = self._blocks
        needed = (~blocks.is_slab & ~self.moves) | self._is_private
        for _ in range(int(blocks.table["depth"].max(initial=0))):
            parents = blocks.parent[needed]
            needed[parents[parents != NONE]] = True
        needed = self._analysis.past.highest_ever("slabs that stay", needed & blocks.is_slab, blocks.alloc)
        return np.asarray(self._is_ours & blocks.is_slab & ~needed & ~self._remaps_of(needed))

    def _remaps_of(self, slabs: Mask) -> Mask:
        """The mappings with which the program itself replaced one of these slabs, under its live blocks."""
        blocks = self._blocks
        remaps = self._analysis.past.highest("remaps of slabs that stay", np.zeros(len(blocks), bool))
        if len(unmapped := np.flatnonzero((slabs | remaps) & blocks.is_suspended)):
            own = np.flatnonzero(blocks.is_slab & blocks.has(Flag.VIRTUAL) & (self._events.within[blocks.alloc] == 0))
            unmapped = unmapped[np.argsort(blocks.address[unmapped])]
            ends = np.maximum.accumulate(blocks.address[unmapped] + blocks.size[unmapped].view(np.uint64))
            below = np.searchsorted(blocks.address[unmapped], blocks.address[own], "right") - 1
            remaps[own] |= (below >= 0) & (blocks.address[own] < ends[below])
        return remaps

    @cached_property
    def held(self) -> Mask:
        """Blocks that stay as they are, and take room on a card."""
        blocks = self._blocks
        stays = self._is_ours & ~self.moves & ~self.old_slabs
        return np.asarray(stays & (blocks.parent == NONE) & (blocks.memory != Memory.MANAGED) & (blocks.size > 0))

    @cached_property
    def kept(self) -> Mask:
        """For each row, whether the program would make this call under any allocator."""
        events, target = self._events, self._blocks.target
        kept = ~self.replaced[events.within]
        inner = np.flatnonzero(~kept)
        ops = events.op[inner]
        # PyTorch's events carry out record_stream, which is the program's wish and binds any allocator.
        follows = pools_where(self._analysis.trace.meta, lambda library: library.follows_other_streams)
        is_recorded_use = follows[events.within[inner]] & np.isin(ops, ops_with(Trait.ON_EVENT))
        kept[inner] = is_recorded_use | (ops == Op.STREAM_CREATE)
        kept[events.where(*ops_with(Trait.OBSERVED))] = False
        lifetimes = events.where(Op.ALLOC, Op.FREE, Op.RECLAIM)
        lifetimes = lifetimes[target[lifetimes] != NONE]
        kept[lifetimes] = ~self.old_slabs[target[lifetimes]]
        return np.asarray(kept)

    @cached_property
    def trims(self) -> Rows:
        """Where the program emptied CuPy's or PyTorch's cache: slabs went back with no request pressing for room."""
        events, trace, past = self._events, self._analysis.trace, self._analysis.past
        is_cache = self.replaced & self.is_cache
        rows = events.where(Op.ALLOC, Op.FREE)
        # CuPy has no hook for giving a slab back, so only the slab tells whose call that is.
        slab_of_cache = of_blocks(is_cache[self.owner], self._blocks.target[rows])
        is_slabs = is_cache[events.within[rows]] | slab_of_cache
        concerned = is_slabs | is_cache[events.pool[rows]]
        rows, is_slabs = rows[concerned], is_slabs[concerned]
        gives_back = is_slabs & (events.op[rows] == Op.FREE)
        after_failure = append(False, (is_slabs & (events.result[rows] != 0))[:-1])[: len(rows)]
        starts = np.flatnonzero(gives_back & ~append(False, gives_back[:-1])[: len(rows)] & ~after_failure)
        # The last window may have ended before the request that follows, or in the middle of a trim.
        undecided = trace.rows_from(past.before("undecided trims", np.zeros(0, np.int64)))
        starts = append(undecided, rows[starts[rows[starts] >= past.first_new]])
        requests = rows[~is_slabs & (events.op[rows] == Op.ALLOC)]
        following = append(requests, NONE)[np.searchsorted(requests, starts)]
        past.keep(starts[following == NONE], rows[-1:])
        past.leave("undecided trims", trace.numbers_of(starts[following == NONE]))

        # At a limit of its own, a pool empties its cache with no call that fails. The request then has the same stack.
        limits, pools = trace.table("pool_limits"), np.arange(len(is_cache))
        is_limited = np.isin(pools, events.pool[limits["row"][limits["max_bytes"] >= 0]]) & is_cache
        is_limited = past.ever("caches with limits", pools, is_limited)
        is_forced = (following != NONE) & (is_limited[events.pool[following]] | (events.result[following] != 0))
        is_forced[is_forced] = [
            self._analysis.failures.same_line(*pair)
            for pair in zip(starts[is_forced], following[is_forced], strict=True)
        ]
        is_forced = past.ever("forced trims", trace.numbers_of(starts), is_forced)
        return np.asarray(starts[~self.kept[starts] & ~is_forced & (starts >= past.first_new)])
