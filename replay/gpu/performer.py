"""Carries out a script's steps on a device."""

from collections.abc import Callable, Iterator
from time import perf_counter_ns
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.replay.gpu.allocators import Allocator
from allotrace.replay.gpu.device import Device
from allotrace.replay.gpu.script import Action
from allotrace.trace.schema import NONE
from allotrace.units import MIB

SCRATCH_BYTES: Final = 16 * MIB
"""A pinned buffer stands for the far side of a copy, so no longer copy than this leaves the device."""

_STEPS_AT_ONCE: Final = 1 << 14


class Step(NamedTuple):
    """A record of script.STEP."""

    action: int
    row: int
    stream: int
    block: int
    offset: int
    size: int
    other: int
    other_offset: int
    switch: bool


class Performer:
    def __init__(
        self, device: Device, allocator: Allocator, touches: NDArray[np.void], addresses: NDArray[np.uint64]
    ) -> None:
        """`addresses` receives each request's block."""
        self.device, self.allocator, self.touches = device, allocator, touches
        self.addresses = addresses.data
        self.allocator_ns = 0
        self.held_bytes = 0
        self.card_bytes: int | None = None
        """The size of the card that is asked about, if it is not this one."""
        self.handles = {NONE: 0}
        self._streams: dict[int, Any] = {NONE: allocator.stream(0)}
        self._events: dict[int, int] = {}
        self._scratch = device.malloc_pinned(SCRATCH_BYTES)
        self._actions: list[Callable[[Step], None]] = [getattr(self, action.name.lower()) for action in Action]

    def perform(self, step: Step) -> None:
        self._actions[step.action](step)

    def is_finished(self) -> bool:
        return False

    def allocate(self, step: Step) -> None:
        allocate, size, stream = self.allocator.allocate, step.size, self._streams[step.stream]
        began = perf_counter_ns()
        address = allocate(size, stream)
        self.allocator_ns += perf_counter_ns() - began
        self.addresses[step.block] = address

    def release(self, step: Step) -> None:
        if address := self.addresses[step.block]:
            deallocate, size, stream = self.allocator.deallocate, step.size, self._streams[step.stream]
            began = perf_counter_ns()
            deallocate(address, size, stream)
            self.allocator_ns += perf_counter_ns() - began

    def trim(self, step: Step) -> None:
        self.allocator.trim()

    def hold(self, step: Step) -> None:
        if self.card_bytes and self.allocator.limited_bytes() + self.held_bytes + step.size > self.card_bytes:
            raise MemoryError
        self.addresses[step.block] = self.device.malloc(step.size)
        self.held_bytes += step.size

    def drop(self, step: Step) -> None:
        if address := self.addresses[step.block]:
            self.device.free(address)
            self.held_bytes -= step.size

    def create_stream(self, step: Step) -> None:
        self.handles[step.stream] = handle = self.device.new_stream(step.switch)
        self._streams[step.stream] = self.allocator.stream(handle)

    def destroy_stream(self, step: Step) -> None:
        del self._streams[step.stream]
        self.device.destroy_stream(self.handles.pop(step.stream))

    def sync_stream(self, step: Step) -> None:
        self.device.sync(self.handles[step.stream])

    def record(self, step: Step) -> None:
        if step.other not in self._events:
            self._events[step.other] = self.device.new_event()
        self.device.record(self._events[step.other], self.handles[step.stream])

    # An event that was never recorded, or has been destroyed, holds nothing back.
    def wait(self, step: Step) -> None:
        if step.other in self._events:
            self.device.wait(self.handles[step.stream], self._events[step.other])

    def sync_event(self, step: Step) -> None:
        if step.other in self._events:
            self.device.sync_event(self._events[step.other])

    def destroy_event(self, step: Step) -> None:
        if step.other in self._events:
            self.device.destroy_event(self._events.pop(step.other))

    def sync_device(self, step: Step) -> None:
        self.device.sync()

    def copy(self, step: Step) -> None:
        target, source = self._at(step.block, step.offset), self._at(step.other, step.other_offset)
        if step.size and (target or source):
            size = step.size if target and source else min(step.size, SCRATCH_BYTES)
            self.device.copy(target or self._scratch, source or self._scratch, size, self.handles[step.stream])
        if step.switch:
            self.sync_stream(step)

    def memset(self, step: Step) -> None:
        if step.size and (target := self._at(step.block, step.offset)):
            self.device.memset(target, step.size, self.handles[step.stream])

    def prefetch(self, step: Step) -> None:
        if step.size and (target := self._at(step.block, step.offset)):
            self.device.prefetch(target, step.size, step.switch, self.handles[step.stream])

    def launch(self, step: Step) -> None:
        touched = [self._at(*touch) for touch in self.touches[step.other : step.other + step.size].tolist()]
        self.device.launch("touch", self.handles[step.stream], touched)

    def _at(self, block: int, offset: int) -> int:
        """0 for a block that the child does not have."""
        start: int = 0 if block == NONE else self.addresses[block]
        return start and start + offset


def each_step(steps: NDArray[np.void]) -> Iterator[Step]:
    for start in range(0, len(steps), _STEPS_AT_ONCE):
        yield from map(Step._make, steps[start : start + _STEPS_AT_ONCE].tolist())
