"""Carries out a script's steps on a device: the frequent ones in the native loop, and the rest here."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.replay.gpu.driver import Device
from allotrace.replay.gpu.loop import Loop
from allotrace.replay.gpu.steps import Action
from allotrace.replay.libraries.base import RealAllocator
from allotrace.trace.schema import NONE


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
    option: bool


class Executor:
    def __init__(
        self,
        device: Device,
        allocator: RealAllocator,
        steps: NDArray[np.void],
        touches: NDArray[np.void],
        addresses: NDArray[np.uint64],
        position: NDArray[np.int64],
        stamp: Callable[[int], object] | None = None,
    ) -> None:
        """`addresses` receives each request's block. `position[0]` and `stamp` are told of each step as it begins."""
        self.device, self.allocator, self.touches = device, allocator, touches
        self.addresses, self.position = addresses.data, position.data
        self.held_bytes = 0
        self.card_bytes: int | None = None
        """The size of the card that is asked about, if it is not this one."""
        self.handles: dict[int, int] = {NONE: 0}
        self._steps, self._stamp, self._allocator_ns = np.asarray(steps), stamp, 0
        self._streams: dict[int, Any] = {NONE: allocator.stream(0)}
        self._loop = Loop(device, allocator, (steps, touches, addresses, position), stamp)
        self._is_native = np.isin(steps["action"], list(self._loop.actions)).data
        self._actions: dict[int, Callable[[Step], None]] = {
            action: getattr(self, action.name.lower()) for action in Action if action not in self._loop.actions
        }

    @property
    def allocator_ns(self) -> int:
        return self._allocator_ns + self._loop.allocator_ns

    def step(self, index: int) -> Step:
        return Step._make(self._steps.item(index))

    def advance(self, start: int, stop: int) -> None:
        """Do the step at `start`, and perhaps more before `stop`. The position says how far that went."""
        if self._is_native[start]:
            self._loop.run(start, stop)
            return
        self.position[0] = start
        if self._stamp:
            self._stamp(start)
        step = self.step(start)
        self._actions[step.action](step)

    def is_finished(self) -> bool:
        return False

    def allocate(self, step: Step) -> None:
        allocate, size, stream = self.allocator.allocate, step.size, self._streams[step.stream]
        began = perf_counter_ns()
        address = allocate(size, stream)
        self._allocator_ns += perf_counter_ns() - began
        self.addresses[step.block] = address

    def release(self, step: Step) -> None:
        if address := self.addresses[step.block]:
            deallocate, size, stream = self.allocator.deallocate, step.size, self._streams[step.stream]
            began = perf_counter_ns()
            deallocate(address, size, stream)
            self._allocator_ns += perf_counter_ns() - began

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
        self.handles[step.stream] = handle = self.device.new_stream(step.option)
        self._streams[step.stream] = self.allocator.stream(handle)
        self._loop.set_stream(step.stream, handle)

    def destroy_stream(self, step: Step) -> None:
        del self._streams[step.stream]
        self._loop.set_stream(step.stream, 0)
        self.device.destroy_stream(self.handles.pop(step.stream))

    def prefetch(self, step: Step) -> None:
        if step.size and (target := self._at(step.block, step.offset)):
            self.device.prefetch(target, step.size, step.option, self.handles[step.stream])

    def _at(self, block: int, offset: int) -> int:
        """0 for a block that the child does not have."""
        start: int = 0 if block == NONE else self.addresses[block]
        return start and start + offset
