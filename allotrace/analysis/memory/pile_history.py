"""What the program did while a call site's blocks piled up. Each function here takes one pass over the trace."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.transfers import Usage
from allotrace.analysis.model.call_sites import Sites, is_users
from allotrace.analysis.model.frame_traits import workspaces
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.stacks import Stacks

LEAST_BLOCKS: Final = 8


def work_rows(analysis: Analysis) -> Rows:
    """The rows in which the program did something but tidy up. Spans are measured in these, as time misleads."""
    events = analysis.events
    is_done = (events.within == 0) & (events.result <= 0) & ~events.has(Flag.IMPLICIT)
    return np.flatnonzero(events.is_any(Op.ALLOC, *ops_with(Trait.WORK)) & is_done).astype(np.int32)


def may_leak(analysis: Analysis) -> Mask:
    blocks = analysis.blocks
    return np.asarray(analysis.accounts.is_new & ~blocks.has(Flag.GRAPH_POOL) & (blocks.size > 0))


def paths(stacks: Stacks) -> NDArray[np.int32]:
    """For each stack and then NONE, a number shared by those with the same frames of the user's."""
    weights = np.random.default_rng(0).integers(1, 1 << 62, len(stacks.frames) + 1, np.uint64)
    mine = np.array([is_users(frame) for frame in stacks.frames], bool)
    sums = append(np.uint64(0), np.cumsum((weights[:-1] * mine)[stacks.members]))
    hashes = append(np.diff(sums[stacks.offsets]), np.uint64(0))
    hashes = np.where(hashes != 0, hashes, weights[stacks.derived(Sites).site])
    # A line's first call takes a library's workspace, which says nothing of the blocks that the line makes later.
    hashes += stacks.derived(workspaces).codes > 0
    return np.unique(hashes, return_inverse=True)[1].astype(np.int32)


def site_keys(analysis: Analysis, some: Rows) -> NDArray[np.int64]:
    """A number for each block's call site. Without a stack, as in an RMM log, its size is the best sign of one."""
    blocks, path = analysis.blocks, analysis.trace.stacks.derived(paths)
    stacks = analysis.events.stack[blocks.alloc[some]]
    return np.where(stacks == NONE, -blocks.size[some], path[stacks] * 2 + blocks.on_device[some])


def by_site(analysis: Analysis, some: Rows) -> dict[int, Rows]:
    keys = site_keys(analysis, some)
    order = np.argsort(keys, kind="stable")
    sites, starts = np.unique(keys[order], return_index=True)
    return dict(zip(sites.tolist(), np.split(some[order], starts[1:]), strict=False))


@dataclass
class Pile:
    """One call site's blocks that outlived the program's work."""

    site: int
    blocks: Rows
    numbers: NDArray[np.int64]  # of the events that made them
    sizes: NDArray[np.int64]

    # `follow_sites` fills these in.
    levels: list[int] = field(default_factory=list)  # the site's live bytes at each of `marks`
    lives: list[int] = field(default_factory=lambda: [0, 0, 0])  # the three longest of its blocks that were let go
    span: list[int] = field(default_factory=list)  # where the first, middle and last blocks lie in the program's work

    # `follow_work` fills these in. "During" is the span's second half.
    launches_during: bool = False
    copies_during: bool = False
    launches_later: bool = False
    afterwards: int = NONE  # the number of the work two steps after the last block
    loop_after: int = 0  # how much work since then came from the lines that worked during it
    turnover: int = 0  # how many blocks came and went within the span
    visited: int = 0  # how many older blocks were touched in the span's second half, and not in its first
    mirrors_older: bool = False  # other sites already held the same mix of sizes, as parameters are to their gradients
    stacks_between: set[int] = field(default_factory=set)  # that allocated within the span

    @property
    def marks(self) -> Rows:
        return np.linspace(0, len(self.blocks) - 1, LEAST_BLOCKS).astype(int)

    @property
    def corners(self) -> NDArray[np.int64]:
        return self.numbers[[0, len(self.blocks) // 2, -1]]


def _with_work(analysis: Analysis) -> Iterator[tuple[Analysis, Rows, int]]:
    """Each window, with its new rows of work and how much work came before them."""
    count = 0
    for window in analysis.windows():
        work = work_rows(window)
        work = work[np.searchsorted(work, np.int32(window.past.first_new)) :]
        yield window, work, count
        count += len(work)


def _new_rows(window: Analysis, numbers: NDArray[np.int64]) -> Rows:
    """Those of these events that are new in the window."""
    rows = window.trace.rows_from(numbers)
    return np.compress((rows >= window.past.first_new) & (rows < len(window.events)), rows)


def follow_sites(analysis: Analysis, piles: list[Pile], last_work: int) -> int:
    """Gives how much work the program did. `last_work` is the number of the last."""
    sites, count = np.array([pile.site for pile in piles]), 0
    may_be = np.isin(analysis.trace.stacks.derived(paths), sites // 2)
    may_be[NONE] = (sites < 0).any()
    for window, work, before in _with_work(analysis):
        blocks, trace, count = window.blocks, window.trace, before + len(work)
        members = by_site(window, np.flatnonzero(may_leak(window) & may_be[blocks.stack]))
        for pile in piles:
            if (own := members.get(pile.site)) is None:
                continue
            freed = own[blocks.free[own] >= window.past.first_new]
            made, ended = (trace.numbers_of(rows[freed]) for rows in (blocks.alloc, blocks.free))
            pile.lives = np.partition(append((ended - made)[ended <= last_work], pile.lives), -3)[-3:].tolist()
            if len(rows := _new_rows(window, pile.numbers[pile.marks])):
                pile.levels += window.accounts.curve_of(own).sample(rows).tolist()
            pile.span += (before + np.searchsorted(work, _new_rows(window, pile.corners))).tolist()
    return count


def follow_work(analysis: Analysis, piles: list[Pile]) -> None:
    path = analysis.trace.stacks.derived(paths)
    in_loop = np.zeros((len(piles), len(path)), bool)
    halves = [(set[int](), set[int]()) for _ in piles]
    for window, work, before in _with_work(analysis):
        usage, is_new = Usage(window), may_leak(window)
        for pile, lines, touched in zip(piles, in_loop, halves, strict=True):
            _follow_loop(window, pile, work, before, lines)
            _follow_blocks(window, pile, usage, is_new, touched)
    for pile, (early, late) in zip(piles, halves, strict=True):
        pile.visited = len(late - early)


def _follow_loop(window: Analysis, pile: Pile, work: Rows, before: int, in_loop: Mask) -> None:
    events, path = window.events, window.trace.stacks.derived(paths)
    first, middle, last = pile.span
    step = -(-(last - first) // (len(pile.blocks) - 1))
    middle, last, resumed = (max(place - before, 0) for place in (middle, last, last + 2 * step))
    during, after = work[middle:last], work[resumed:]
    launches = (Op.LAUNCH, Op.GRAPH_LAUNCH)
    pile.launches_during |= bool(np.isin(events.op[during], launches).any())
    pile.copies_during |= bool((events.op[during] == Op.COPY).any())
    pile.launches_later |= bool(np.isin(events.op[work[last:]], launches).any())
    if len(after) and pile.afterwards == NONE:
        pile.afterwards = window.trace.number(after[0])
    in_loop[path[events.stack[during]]] = True
    pile.loop_after += int(np.count_nonzero(in_loop[path[events.stack[after]]]))


def _follow_blocks(window: Analysis, pile: Pile, usage: Usage, is_new: Mask, touched: tuple[set[int], ...]) -> None:
    blocks, stacks, accounts, first_new = window.blocks, window.events.stack, window.accounts, window.past.first_new
    rows = window.trace.rows_from(pile.corners)
    if rows[0] == len(window.events) or rows[-1] < first_new:
        return
    begin, end = np.searchsorted(blocks.alloc, rows[[0, -1]]).tolist()
    free = blocks.free[begin:end]
    pile.turnover += int(np.count_nonzero((free >= first_new) & (free < rows[-1])))
    for found, start, stop in zip(touched, np.maximum(rows, first_new).tolist(), rows[1:].tolist(), strict=False):
        older = np.flatnonzero((usage.touched_between(start, stop) & accounts.is_programs)[:begin])
        found.update(window.trace.numbers_of(blocks.alloc[older]).tolist())
    if window.trace.meta.ordered:
        return
    pile.stacks_between.update(np.unique(stacks[blocks.alloc[begin:end][is_new[begin:end]]]).tolist())
    if rows[0] >= first_new:
        path, older = window.trace.stacks.derived(paths), accounts.live_at(Row(rows[0]), int(accounts.place[begin]))
        held, sizes = (
            blocks.size[older[path[stacks[blocks.alloc[older]]] != path[stacks[rows[0]]]]],
            np.unique(pile.sizes),
        )
        pile.mirrors_older = bool(np.isin(sizes, held).all() and np.isin(held, sizes).sum() >= len(pile.blocks))
