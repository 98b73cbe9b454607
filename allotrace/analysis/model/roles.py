"""What each block is to the program. docs/guides/summary.md defines the roles."""

from copy import copy
from enum import IntEnum
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.call_sites import Sites
from allotrace.analysis.model.frame_traits import Doing, workspaces
from allotrace.analysis.model.names import Names
from allotrace.analysis.model.records import blocks_named_by
from allotrace.analysis.model.steps import Phase, Steps
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Flag, Result
from allotrace.trace.trace import Trace


class Role(IntEnum):
    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    TEMPORARIES = 4
    WORKSPACE = 5
    OTHER = 6


ROLES: Final = tuple(role.name.lower() for role in Role)
BUFFERS: Final = "modules' buffers"
GATHERED: Final = "gathered parameters"


class Roles:
    """Columns are indexed by block. A block has one role for all its life."""

    def __init__(self, trace: Trace, blocks: Blocks, sites: Sites, steps: Steps) -> None:
        self._trace, self._blocks, self._sites, self._steps = trace, blocks, sites, steps
        self._stack, self._sizes = blocks.stack, blocks.size
        self._found, self._found_records = blocks_named_by(blocks, trace.table("roles"))
        self._saved, self._saved_records = blocks_named_by(blocks, trace.table("saved"))
        self.are_recorded = bool(len(self._found) or len(self._saved))
        """Whether the recorder looked at the program's tensors. If not, all rests on stacks and lifetimes."""

        library = trace.stacks.derived(workspaces)
        self.role: NDArray[np.uint8] = np.full(len(blocks), Role.OTHER, np.uint8)
        details = library.codes[self._stack]
        # Each line overrules those before it.
        self.role[self._is_temporary()] = Role.TEMPORARIES
        if len(steps.first):
            self.role[self._is_activation()] = Role.ACTIVATIONS
            self.role[self._outlives(Phase.BACKWARD)] = Role.GRADIENTS
            self.role[self._outlives(Phase.OPTIMIZER)] = Role.OPTIMIZER
        self.role[self._made_while(Doing.BUILDING_OPTIMIZER)] = Role.OPTIMIZER
        self.role[self._made_while(Doing.BUILDING_MODEL)] = Role.PARAMETERS
        self.role[details > 0] = Role.WORKSPACE
        for role in (Role.OTHER, Role.OPTIMIZER, Role.GRADIENTS, Role.PARAMETERS):
            is_named = np.array([text == ("buffers" if role == Role.OTHER else ROLES[role]) for text in trace.texts])
            some = self._found[is_named[self._found_records["role"]]]
            self.role[some], details[some] = role, len(library.texts) if role == Role.OTHER else 0
        is_gathered = self._made_while(Doing.GATHERING) & (self.role != Role.WORKSPACE)
        self.role[is_gathered], details[is_gathered] = Role.TEMPORARIES, len(library.texts) + 1
        self.detail = Names(details, [*library.texts, BUFFERS, GATHERED])
        """A workspace's library, BUFFERS or GATHERED."""

    def of_blocks(self, blocks: Rows) -> Self:
        """The same roles for a trace that has only these blocks."""
        some = copy(self)
        some.role, some.detail = self.role[blocks], Names(self.detail.codes[blocks], self.detail.texts)
        some._sizes = self._sizes[blocks]
        return some

    @property
    def names(self) -> Names:
        return Names(self.role.astype(np.int32) + 1, ["", *ROLES])

    def bytes_of(self, blocks: Rows) -> dict[str, int]:
        """Every role is there."""
        sums = np.zeros(len(ROLES), np.int64)
        np.add.at(sums, self.role[blocks], self._sizes[blocks])
        return dict(zip(ROLES, sums.tolist(), strict=True))

    def say_much(self, blocks: Rows) -> bool:
        """A program with no model and no library's workspace has only temporaries and other."""
        return not np.isin(self.role[blocks], (Role.TEMPORARIES, Role.OTHER)).all()

    def _made_while(self, doing: Doing) -> Mask:
        return np.asarray((self._steps.doing & doing != 0)[self._stack])

    @cached_property
    def _end(self) -> Rows:
        return np.where(self._blocks.free == NONE, len(self._trace) - 1, self._blocks.free)

    @cached_property
    def _step(self) -> Rows:
        return self._steps.step_at(self._blocks.alloc)

    @cached_property
    def _is_short_lived(self) -> Mask:
        """Freed by the end of the next step, as a result is when its variable gets the next one."""
        is_soon = self._steps.step_at(self._end) <= np.minimum(np.maximum(self._step, 1) + 1, self._steps.count)
        # What set-up made and the end of the run freed was kept all along, however few the steps.
        is_kept = (self._step == 0) & (self._end > self._steps.last.max(initial=NONE))
        return np.asarray(is_soon & ~is_kept & (self._blocks.free != NONE))

    def _is_temporary(self) -> Mask:
        blocks, steps, events = self._blocks, self._steps, self._trace.events
        is_freed, site = blocks.free != NONE, self._sites.site[self._stack]
        by_same_line = (site == self._sites.site[events.stack[blocks.free]]) & (site != NONE)
        found = is_freed & (by_same_line | self._made_while(Doing.FORWARD))
        if steps.count:
            in_training = (self._step > 0) & (self._step <= steps.count)
            found = np.where(in_training, self._step == steps.count, found) | self._is_short_lived
        return np.asarray(found & ~blocks.has(Flag.IMPLICIT))

    def _is_activation(self) -> Mask:
        blocks, steps = self._blocks, self._steps
        if not len(self._saved):
            is_released = (blocks.free != NONE) & (steps.phase_at(self._end) == Phase.BACKWARD)
            return np.asarray(is_released & (steps.phase_at(blocks.alloc) != Phase.BACKWARD))
        # A data set or a constant is saved too, step after step, and is no activation.
        last_use = np.zeros(len(blocks), np.int64)
        last_use[self._saved] = steps.step_at(self._saved_records["row"])
        is_saved = np.zeros(len(blocks), bool)
        is_saved[self._saved] = True
        return np.asarray(is_saved & np.where(self._step > 0, last_use == self._step, self._is_short_lived))

    def _outlives(self, phase: Phase) -> Mask:
        """Made in a span of this phase, and alive after it. A span that a failure cut short shows nothing."""
        steps, blocks = self._steps, self._blocks
        span = steps.span_at(blocks.alloc)
        is_whole = append(steps.phase == phase, False)
        if self.are_recorded:
            failures = np.flatnonzero(self._trace.events.result == Result.OUT_OF_MEMORY)
            is_whole[steps.span_at(failures[self._trace.events.within[failures] == 0])] = False
        last = steps.last[span]
        is_alive = (blocks.free == NONE) | (blocks.free > last)
        return np.asarray(is_whole[span] & (blocks.alloc <= last) & is_alive)
