"""Call sites whose blocks pile up, told apart from those that fill something finite.

Building a model, loading a data set and filling a cache all keep blocks in a loop, as a leak does. What marks a leak
is that nothing comes back to its blocks, nothing evicts them, and it stops only because its loop does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.transfers import Usage
from allotrace.analysis.model.call_sites import is_users, library_of, posix, users_frames
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Op, Result
from allotrace.units import KIB, MIB

LEAST_BLOCKS: Final = 8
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
        self._analysis, self._accounts = analysis, analysis.accounts
        self._events, self._blocks = analysis.events, analysis.blocks
        self._usage = Usage(analysis)
        self._is_new = self._accounts.is_new & ~self._events.has(Flag.GRAPH_POOL, self._blocks.alloc)
        self._is_new &= self._blocks.size > 0

    @cached_property
    def _work(self) -> Rows:
        """The rows in which the program did something but tidy up. Spans are measured in these, as time misleads."""
        events = self._events
        rows = events.where(Op.ALLOC, *ops_with(Trait.WORK)).astype(np.int32)
        done = (events.within[rows] == 0) & (events.result[rows] <= 0) & ~events.has(Flag.IMPLICIT, rows)
        return np.compress(done, rows)

    @cached_property
    def _path(self) -> NDArray[np.int32]:
        """For each stack and then NONE, a number shared by those with the same frames of the user's."""
        stacks = self._analysis.trace.stacks
        weights = np.random.default_rng(0).integers(1, 1 << 62, len(stacks.frames) + 1, np.uint64)
        mine = np.array([is_users(frame) for frame in stacks.frames], bool)
        sums = np.append(np.uint64(0), np.cumsum((weights[:-1] * mine)[stacks.members]))
        hashes = np.append(np.diff(sums[stacks.offsets]), np.uint64(0))
        hashes = np.where(hashes != 0, hashes, weights[self._analysis.sites.site])
        return np.unique(hashes, return_inverse=True)[1].astype(np.int32)

    @cached_property
    def ran_out(self) -> bool:
        """Whether the program's work ended in a failed allocation."""
        return bool((self._events.result[self._work[-1] :] == Result.OUT_OF_MEMORY).any())

    def candidates(self) -> Iterator[LeakCandidate]:
        """Largest first."""
        blocks = self._blocks
        if not self._is_new.any() or not len(self._work):
            return
        is_kept = self._is_new & ((blocks.free == NONE) | (blocks.free > self._work[-1]))
        candidates, counts = np.unique(self._keys(np.flatnonzero(is_kept)), return_counts=True)
        candidates = candidates[counts >= LEAST_BLOCKS]
        may_be = np.isin(self._path, candidates // 2)
        may_be[NONE] = (candidates < 0).any()
        members = np.flatnonzero(self._is_new & may_be[self._events.stack[blocks.alloc]])
        members = members[np.isin(self._keys(members), candidates)]
        members = members[np.argsort(self._keys(members), kind="stable")]
        sites = np.split(members, np.flatnonzero(np.diff(self._keys(members))) + 1) if len(members) else []
        growing = [
            site[is_kept[site]] for site in sites if self._keeps_growing(site[is_kept[site]], site[~is_kept[site]])
        ]
        growing.sort(key=lambda kept: -blocks.size[kept].sum())
        for kept in growing[:MAX_EXAMINED]:
            if not self._is_one_pass(kept) and not self._is_finite(kept):
                yield LeakCandidate(kept, int(blocks.size[kept].sum()), self._doubt(kept))

    def _keys(self, some: Rows) -> NDArray[np.int64]:
        """A number for each block's call site. Without a stack, as in an RMM log, its size is the best sign of one."""
        blocks = self._blocks
        stacks = self._events.stack[blocks.alloc[some]]
        return np.where(stacks == NONE, -blocks.size[some], self._path[stacks] * 2 + blocks.on_device[some])

    def _keeps_growing(self, kept: Rows, freed: Rows) -> bool:
        blocks, events = self._blocks, self._events
        rows, count = blocks.alloc[kept], len(kept)
        if np.count_nonzero(self._usage.last_touch[kept[: -count // 4]] > rows[-(-count // 4) :]) >= count // 4:
            return False  # still in use long after they were made: weights, a data set, a KV cache, results
        if np.count_nonzero(blocks.free[freed] - blocks.alloc[freed] > (rows[-1] - rows[0]) // 2) >= 3:
            return False  # blocks as old as these have been let go before: a bounded cache, or one cleared each epoch
        for owners, most in ((events.stream[rows], STREAM_BLOCKS), (events.thread[rows], THREAD_BLOCKS)):
            shares = np.unique(owners, return_counts=True)[1]
            if 1 < len(shares) <= STREAM_POOL and np.median(shares) <= most:
                return False
        stack = self._analysis.trace.stack(Row(rows[-1]))
        inner = stack[: next((k for k, frame in enumerate(stack) if is_users(frame)), len(stack))]
        if count <= MOST_PARAMETERS and any("/torch/" in posix(f.file) and f.function in _BUILDERS for f in inner):
            return False
        # The site's live bytes must rise all the way, and not only change hands.
        marks = np.linspace(0, count - 1, LEAST_BLOCKS).astype(int)
        rises = np.diff(self._accounts.curve_of(np.concatenate([kept, freed])).sample(rows[marks]))
        return bool((2 * rises >= np.diff(np.cumsum(blocks.size[kept])[marks])).all())

    def _span(self, kept: Rows) -> tuple[int, int, int]:
        """Where the pile's first, middle and last blocks lie in the program's work."""
        rows = self._blocks.alloc[kept[[0, len(kept) // 2, -1]]]
        first, middle, last = np.searchsorted(self._work, rows.astype(self._work.dtype)).tolist()
        return first, middle, last

    def _lasts_to_the_end(self, kept: Rows) -> bool:
        first, _, last = self._span(kept)
        return len(self._work) - last <= (last - first) * max(0.1, 3 / len(kept))

    def _is_one_pass(self, kept: Rows) -> bool:
        """Whether the blocks come from one call of a model, layer after layer."""
        analysis, rows = self._analysis, self._blocks.alloc[kept]
        if len(kept) > MOST_PARAMETERS:
            return False
        if (modules := analysis.tensors.module.codes[kept]).all():
            return bool(np.bincount(modules).max() < LEAST_BLOCKS)
        if analysis.trace.meta.ordered:
            return False  # the uses of each layer's weights will tell
        stack = analysis.trace.stack(Row(rows[0]))
        calls = [k for k, frame in enumerate(stack) if frame.function.endswith("_call_impl") and not frame.module]
        inner_call = max(
            (k for k in calls if k + 1 < len(stack) and k + 1 not in calls and k + 1 < calls[-1]), default=0
        )
        if not inner_call:
            return False
        # Between two calls of a model, something is allocated outside the line that runs its layers.
        outer = stack[inner_call + 1 :]
        span = slice(kept[0], kept[-1])
        between = np.unique(self._events.stack[self._blocks.alloc[span][self._is_new[span]]])
        return all(analysis.trace.stacks[each][-len(outer) :] == outer for each in between.tolist())

    def _is_finite(self, kept: Rows) -> bool:
        """Whether the growth had an end of its own."""
        events, work = self._events, self._work
        first, middle, last = self._span(kept)
        step = -(-(last - first) // (len(kept) - 1))
        during, after = work[middle:last], work[last + 2 * step :]
        if not self._analysis.trace.meta.ordered:
            # With no uses to go by, only growth that lasts through a steady run is worth a word.
            if 5 * (last - first) < 4 * len(work) or not self._has_turnover(kept) or self._mirrors_older(kept):
                return True
        elif self._launches(work[last:]) and not self._launches(during) and not self._has_turnover(kept):
            return True  # set-up, for kernels that may reach the blocks through a table
        if len(after) and np.count_nonzero(self._usage.last_touch[kept[:-2]] >= after[0]) >= max(3, len(kept) // 100):
            return True
        if not self._lasts_to_the_end(kept):
            in_loop = np.zeros(len(self._path), bool)
            in_loop[self._path[events.stack[during]]] = True
            loop_went_on = np.count_nonzero(in_loop[self._path[events.stack[after]]]) > len(during) // 2
            if loop_went_on or not self._has_turnover(kept) or 10 * (last - first) < len(work):
                return True
        # One block for each of some older ones: activations, gradients or optimizer state, layer by layer.
        early, late = (self._usage.touched_between(work[a], work[b]) for a, b in ((first, middle), (middle, last)))
        visited = (late & ~early & self._accounts.is_programs)[: kept[0]]
        return bool(np.count_nonzero(visited) * 8 >= max(len(kept), 24))

    def _launches(self, rows: Rows) -> bool:
        return bool(np.isin(self._events.op[rows], (Op.LAUNCH, Op.GRAPH_LAUNCH)).any())

    def _mirrors_older(self, kept: Rows) -> bool:
        """Whether other sites already held blocks of the same mix of sizes, as parameters are to their gradients."""
        blocks, stacks = self._blocks, self._events.stack
        older = self._accounts.live_at(Row(blocks.alloc[kept[0]]), int(self._accounts.place[kept[0]]))
        older = older[self._path[stacks[blocks.alloc[older]]] != self._path[stacks[blocks.alloc[kept[0]]]]]
        sizes = np.unique(blocks.size[kept])
        return bool(np.isin(sizes, blocks.size[older]).all() and np.isin(blocks.size[older], sizes).sum() >= len(kept))

    def _has_turnover(self, kept: Rows) -> bool:
        """Whether other blocks came and went meanwhile, as they do in a program's steady state."""
        free = self._blocks.free[kept[0] : kept[-1]]
        return bool(np.count_nonzero((free != NONE) & (free < self._blocks.alloc[kept[-1]])) * 2 >= len(kept))

    def _doubt(self, kept: Rows) -> str:
        blocks, meta = self._blocks, self._analysis.trace.meta
        size, count = int(blocks.size[kept].sum()), len(kept)
        _, middle, last = self._span(kept)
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
        during = self._work[middle:last]
        if (self._events.op[during] == Op.COPY).any() and not self._launches(during):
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
