"""Makes a race go the wrong way, and shows it in the memory itself.

The stream of the earlier operation is held back, and that operation becomes a probe of its block. Whatever the program
does later to those bytes writes a tag instead. A probe that finds a tag ran after something meant to follow it.
"""

import ctypes
from dataclasses import dataclass
from typing import Final

from allotrace.replay.gpu.executor import Executor, Step
from allotrace.replay.gpu.kernels import TAG
from allotrace.replay.gpu.steps import Action
from allotrace.trace.schema import NONE
from allotrace.units import MIB

HOLD_NANOSECONDS: Final = 1_000_000_000
_WATCHED_BYTES: Final = 256 * MIB
_THREADS: Final = 1024


@dataclass(frozen=True)
class Race:
    early_row: int
    late_row: int  # NONE when the other side is whichever block next has these bytes
    block: int  # NONE for memory that the child does not have, for which a word of its own stands
    size: int


class RaceProbe(Executor):
    def watch(self, race: Race) -> None:
        self._race = race
        self._watched = (0, 0)
        self._probed = self.device.new_event()
        self._spare = self.device.malloc(8)
        self._finding = self.device.malloc_pinned(8)
        self.device.memset(self._spare, 8, 0)
        self.device.memset(self._finding, 8, 0)
        self.device.sync()
        self._sizes: dict[int, int] = {}

    def verdict(self) -> int:
        """The plan's row whose tag the probe found, or NONE."""
        self.device.sync()
        word = ctypes.c_uint64.from_address(self._finding).value
        return word & 0xFFFF_FFFF if word else NONE

    def is_finished(self) -> bool:
        return self._watched[1] > 0 and self.device.is_done(self._probed)

    def advance(self, start: int, stop: int) -> None:
        """One step at a time."""
        step = self.step(start)
        self.position[0] = start
        is_use = step.action in (Action.COPY, Action.MEMSET, Action.LAUNCH)
        if step.action == Action.ALLOCATE:
            self._sizes[step.block] = step.size
        if step.row == self._race.early_row and (is_use or step.action == Action.ALLOCATE):
            self._probe_late(start, step)
        elif is_use:
            self._use(step)
        else:
            super().advance(start, start + 1)
        if step.action == Action.COPY and step.option:
            self.device.sync(self.handles[step.stream])

    def _probe_late(self, index: int, step: Step) -> None:
        stream = self.handles[step.stream]
        self.device.launch("hold", stream, [HOLD_NANOSECONDS])
        if step.action == Action.ALLOCATE:
            super().advance(index, index + 1)
        start = self._at(self._race.block, 0)
        self._watched = (
            (start, start + min(self._race.size, _WATCHED_BYTES)) if start else (self._spare, self._spare + 8)
        )
        self.device.launch("probe", stream, [*self._watched, self._finding], _THREADS)
        self.device.record(self._probed, stream)

    def _use(self, step: Step) -> None:
        if step.action == Action.LAUNCH:
            blocks = self.touches["block"][step.other : step.other + step.size].tolist()
        else:
            blocks = [step.block, step.other] if step.action == Action.COPY else [step.block]
        low, high = self._watched
        ranges = [(low, high)] if step.row == self._race.late_row else []
        if self._race.late_row == NONE:
            tenants = [block for block in blocks if block in self._sizes and block != self._race.block]
            ranges = [(self._at(block, 0), self._at(block, self._sizes[block])) for block in tenants]
        for start, stop in ranges:
            if max(start, low) < min(stop, high):
                arguments = [max(start, low), min(stop, high), TAG << 32 | step.row]
                self.device.launch("stamp", self.handles[step.stream], arguments, _THREADS)
