"""An outline's sections, joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.outline.section import Change, Numbers, Section


@dataclass(frozen=True)
class Curves:
    """One device's memory, with a value for each stretch."""

    low: NDArray[np.int64]
    high: NDArray[np.int64]
    reserved: NDArray[np.int64]
    final: int
    knows_reserved: bool  # false if a pool's slabs are not in the trace, as in an RMM log


class Outline:
    """The sections run from the trace's first event. While they are still being made, they stop short of its last."""

    def __init__(self, sections: Sequence[Section] = ()) -> None:
        self.sections = list(sections)
        self.bounds: Numbers = np.array([0, *(each.stop for each in sections)], np.int64)
        """Each section's first event, and then the one after the last section."""
        firsts = (np.arange(each.start, each.stop, each.stretch) for each in sections)
        self.edges: Numbers = np.concatenate([*firsts, self.bounds[-1:]])
        """Likewise for the stretches."""
        last_time = sections[-1].times[-1:] if sections else np.zeros(1, np.int64)
        self.times: NDArray[np.int64] = np.concatenate([*(each.times[:-1] for each in sections), last_time])
        """Of each stretch's first event, and then of the last event."""
        self._peaks: dict[int, tuple[int, int]] = {}
        for each in (figures for section in sections for figures in section.devices):
            live, reserved = self.peaks(each.device)
            self._peaks[each.device] = max(live, int(each.high.max())), max(reserved, int(each.reserved.max()))
        self.devices = sorted(self._peaks)
        self.late_slabs = {number: pool for each in sections for number, pool in each.late_slabs}
        self._curves: dict[int, Curves] = {}

    @property
    def stop(self) -> int:
        return int(self.bounds[-1])

    def peaks(self, device: int) -> tuple[int, int]:
        """Of the live and of the reserved bytes."""
        return self._peaks.get(device, (0, 0))

    def curves(self, device: int) -> Curves:
        if device not in self._curves:
            table, first, final = np.zeros((3, len(self.edges) - 1), np.int64), 0, 0
            pools, slab_pools = set[int](), {0}
            for section in self.sections:
                stop, final = first + len(section.times) - 1, 0
                for each in (each for each in section.devices if each.device == device):
                    table[:, first:stop], final = (each.low, each.high, each.reserved), each.final
                    pools.update(each.pools)
                    slab_pools.update(each.slab_pools)
                first = stop
            self._curves[device] = Curves(table[0], table[1], table[2], final, pools <= slab_pools)
        return self._curves[device]

    def around(self, start: int, stop: int) -> tuple[int, int]:
        """The events of the sections that hold any of these."""
        first = min(max(int(self.bounds.searchsorted(start, "right")) - 1, 0), len(self.sections) - 1)
        end = min(max(int(self.bounds.searchsorted(stop)), first + 1), len(self.sections))
        return int(self.bounds[first]), int(self.bounds[end])

    def open_at(self, start: int) -> tuple[Numbers, Numbers]:
        """The state and the cited events, as a section that begins with this event finds them."""
        state, cited = (numbers[(numbers < start) & (until > start)] for numbers, until in self._terms)
        return state, cited

    @cached_property
    def _terms(self) -> list[tuple[Numbers, Numbers]]:
        return [self._term([getattr(each, name) for each in self.sections]) for name in ("state", "cited")]

    def _term(self, changes: list[Change]) -> tuple[Numbers, Numbers]:
        """Every event that was ever in the set, with the start of the first section that finds it gone."""
        numbers = np.concatenate([change.added for change in changes])
        until = np.full(len(numbers) + 1, self.stop + 1)  # the last entry takes what a forged file removes past it
        for change, stop in zip(changes, self.bounds[1:], strict=True):
            until[numbers.searchsorted(change.removed)] = stop
        return numbers, until[:-1]
