"""Call sites whose blocks pile up, told apart from those that fill something finite.

Building a model, loading a data set and filling a cache all keep blocks in a loop, as a leak does. What marks a leak
is that nothing comes back to its blocks, nothing evicts them, and it stops only because its loop does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.pile_history import (
    LEAST_BLOCKS,
    Pile,
    by_site,
    follow_sites,
    follow_work,
    may_leak,
    work_rows,
)
from allotrace.analysis.memory.transfers import Usage
from allotrace.analysis.model.call_sites import is_users, library_of, posix, users_frames
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag, Result
from allotrace.units import KIB, MIB

SURE_BLOCKS: Final = 20
"""More than the bounded caches of libraries hold, such as CuPy's 16 FFT plans."""
SURE_BLOCKS_UNSEEN: Final = 150
"""Where uses are not recorded: more than a model has layers."""
MOST_PARAMETERS: Final = 2000
"""Up to this many blocks made inside PyTorch's modules may belong to one model, or to one pass through it."""
STREAM_POOL: Final = 64
"""Libraries keep a workspace for each stream or thread, and take those from pools of at most this many."""
STREAM_BLOCKS: Final = 2
THREAD_BLOCKS: Final = 6
"""A cuBLAS handle takes three blocks, and a thread may have two handles."""
MAX_EXAMINED: Final = 24
"""The last tests take a pass over the trace, so only this many of the largest piles get them."""

LEFT_AT_EXIT: Final = "was still live at exit"
"""How the note on such blocks ends. Most correct programs get it, so text reports fold it."""

_BUILDERS: Final = ("__init__", "_apply", "_init_group", "load_state_dict", "__deepcopy__")


@dataclass(frozen=True)
class LeakCandidate:
    """The blocks that one call site kept, in order of allocation."""

    blocks: Rows
    bytes: int
    doubt: str  # why it may be no leak, as a sentence; empty when it very likely is one


class LeakFinder:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._events, self._blocks = analysis, analysis.events, analysis.blocks
        self._usage = Usage(analysis)
        self._last_work = Row(work_rows(analysis).max(initial=NONE))
        self._work_count = 0

    @cached_property
    def ran_out(self) -> bool:
        """Whether the program's work ended in a failed allocation."""
        return bool((self._events.result[self._last_work :] == Result.OUT_OF_MEMORY).any())

    def candidates(self) -> Iterator[LeakCandidate]:
        """Largest first."""
        analysis, blocks = self._analysis, self._blocks
        is_kept = may_leak(analysis) & ((blocks.free == NONE) | (blocks.free > self._last_work))
        if analysis.recent:
            is_kept &= analysis.trace.numbers_of(blocks.alloc) >= analysis.recent.first_event
        piles = [
            Pile(site, kept, analysis.trace.numbers_of(blocks.alloc[kept]), blocks.size[kept])
            for site, kept in by_site(analysis, np.flatnonzero(is_kept)).items()
            if len(kept) >= LEAST_BLOCKS and self._may_be_leak(kept)
        ]
        if piles:
            self._work_count = follow_sites(analysis, piles, analysis.trace.number(self._last_work))
        growing = sorted(filter(self._keeps_growing, piles), key=lambda pile: -pile.sizes.sum())[:MAX_EXAMINED]
        if growing:
            follow_work(analysis, growing)
        for pile in growing:
            if not self._is_one_pass(pile) and not self._is_finite(pile):
                yield LeakCandidate(pile.blocks, int(pile.sizes.sum()), self._doubt(pile))

    def _may_be_leak(self, kept: Rows) -> bool:
        events, rows, count = self._events, self._blocks.alloc[kept], len(kept)
        if np.count_nonzero(self._usage.last_touch[kept[: -count // 4]] > rows[-(-count // 4) :]) >= count // 4:
            return False  # still in use long after they were made: weights, a data set, a KV cache, results
        for owners, most in ((events.stream[rows], STREAM_BLOCKS), (events.thread[rows], THREAD_BLOCKS)):
            shares = np.unique(owners, return_counts=True)[1]
            if 1 < len(shares) <= STREAM_POOL and np.median(shares) <= most:
                return False
        stack = self._analysis.trace.stack(Row(rows[-1]))
        inner = stack[: next((k for k, frame in enumerate(stack) if is_users(frame)), len(stack))]
        functions = {frame.function.rpartition(".")[2] for frame in inner if "/torch/" in posix(frame.file)}
        return count > MOST_PARAMETERS or functions.isdisjoint(_BUILDERS)

    def _keeps_growing(self, pile: Pile) -> bool:
        if (life := min(pile.lives)) > (pile.numbers[-1] - pile.numbers[0]) // 2:
            return False  # blocks as old as these have been let go before: a bounded cache, or one cleared each epoch
        age = self._analysis.trace.number(self._last_work) - pile.numbers
        if np.count_nonzero(age > life) < min(LEAST_BLOCKS, len(age) // 2):
            return False  # the run stopped in the middle of a step, whose blocks would soon have been let go
        # The site's live bytes must rise all the way, and not only change hands.
        return bool((2 * np.diff(pile.levels) >= np.diff(np.cumsum(pile.sizes)[pile.marks])).all())

    def _is_one_pass(self, pile: Pile) -> bool:
        """Whether the blocks come from one call of a model, layer after layer."""
        analysis, kept = self._analysis, pile.blocks
        if len(kept) > MOST_PARAMETERS:
            return False
        if (modules := analysis.tensors.module.codes[kept]).all():
            return bool(np.bincount(modules).max() < LEAST_BLOCKS)
        if analysis.trace.meta.ordered:
            return False  # the uses of each layer's weights will tell
        stack = analysis.trace.stack(Row(self._blocks.alloc[kept[0]]))
        calls = [k for k, frame in enumerate(stack) if frame.function.endswith("_call_impl") and not frame.module]
        inner_call = max(
            (k for k in calls if k + 1 < len(stack) and k + 1 not in calls and k + 1 < calls[-1]), default=0
        )
        if not inner_call:
            return False
        # Between two calls of a model, something is allocated outside the line that runs its layers.
        outer = stack[inner_call + 1 :]
        return all(analysis.trace.stacks[each][-len(outer) :] == outer for each in pile.stacks_between)

    def _is_finite(self, pile: Pile) -> bool:
        """Whether the growth had an end of its own."""
        (first, middle, last), count, work = pile.span, len(pile.blocks), self._work_count
        has_turnover = pile.turnover * 2 >= count  # as in a program's steady state
        if not self._analysis.trace.meta.ordered:
            # With no uses to go by, only growth that lasts through a steady run is worth a word.
            if 5 * (last - first) < 4 * work or not has_turnover or pile.mirrors_older:
                return True
        elif pile.launches_later and not pile.launches_during and not has_turnover:
            return True  # set-up, for kernels that may reach the blocks through a table
        used_again = np.count_nonzero(self._usage.last_touch_number[pile.blocks[:-2]] >= pile.afterwards)
        if pile.afterwards != NONE and used_again >= max(3, count // 100):
            return True
        lasts_to_the_end = work - last <= (last - first) * max(0.1, 3 / count)
        loop_went_on = pile.loop_after > (last - middle) // 2
        if not lasts_to_the_end and (loop_went_on or not has_turnover or 10 * (last - first) < work):
            return True
        # One block for each of some older ones: activations, gradients or optimizer state, layer by layer.
        return pile.visited * 8 >= max(count, 24)

    def _doubt(self, pile: Pile) -> str:
        blocks, meta, kept = self._blocks, self._analysis.trace.meta, pile.blocks
        size, count = int(blocks.size[kept].sum()), len(kept)
        if np.count_nonzero(blocks.free[kept] != NONE) * 2 > count and not (self.ran_out or self._scope_ended(kept)):
            return "They were freed at the end, so they may have been kept on purpose."
        stack = self._analysis.trace.stack(Row(blocks.alloc[kept[-1]]))
        if self._events.has(Flag.VIRTUAL, blocks.alloc[kept]).all() or "nccl" in map(library_of, stack):
            return "They may be the pieces of one buffer, which kernels reach without naming each."
        in_module = any("/torch/nn/" in posix(frame.file) for frame in stack)
        if not meta.ordered and count < (MOST_PARAMETERS if in_module else SURE_BLOCKS_UNSEEN):
            return "This trace has no kernels or copies to show whether they are still in use."
        total = meta.device(int(blocks.device[kept[0]])).total_bytes
        if count < SURE_BLOCKS and not self.ran_out and not 0 < total <= 4 * size:
            return "They are few enough to be a cache that has not filled yet."
        if size < min(MIB, count * KIB):
            return "They are small enough to be metrics that are kept on purpose."
        if pile.copies_during and not pile.launches_during:
            return "No kernel ran meanwhile, so this may be data being loaded."
        return ""

    def _scope_ended(self, kept: Rows) -> bool:
        """Whether the blocks went only because a function around the loop returned, such as `main`."""
        block = kept[len(kept) // 2]
        if self._blocks.free[block] == NONE:
            return False
        made, freed = (
            users_frames(self._analysis.trace.stack(Row(rows[block])))
            for rows in (self._blocks.alloc, self._blocks.free)
        )
        return 0 < len(freed) < len(made) and made[-len(freed) :] == freed
