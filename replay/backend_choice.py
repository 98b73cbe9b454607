"""Decides whether the real allocators can run a replay, and how much of the card they get."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Final

import numpy as np

from allotrace.errors import UserError
from allotrace.replay import gpu
from allotrace.replay.layout import LIMITS, Layout
from allotrace.replay.recorded_device import RecordedDevice
from allotrace.replay.requests import Kind
from allotrace.replay.room import Room
from allotrace.replay.spec import Spec
from allotrace.units import format_bytes

BACKENDS: Final = ("auto", "gpu", "model")


def is_one_allocator(specs: Sequence[Spec]) -> bool:
    """False too for one library's pool over another's, which no spec can name."""
    return len(specs) == 1 and not (specs[0].allocator.upstreams and len(list(specs[0])) > 2)


class Backend:
    def __init__(self, name: str, is_held_whole: bool = True) -> None:
        if name not in BACKENDS:
            raise UserError(f"there is no backend named {name!r}. Choose {', '.join(BACKENDS)}.")
        self._name, self._is_held_whole = name, is_held_whole

    @cached_property
    def _card(self) -> gpu.Card | str:
        return gpu.find_card()

    def choose(
        self,
        spec: Spec | None,
        devices: Mapping[int, RecordedDevice],
        layouts: Mapping[int, Layout],
        rooms: Mapping[int, Room],
        device_memory: int | None,
        confirm: bool,
    ) -> tuple[gpu.Card | None, list[str]]:
        """The card to run on, or None for the models, with a notice of why. A `spec` of None is the recorded ones."""
        obstacle, is_needed = "--backend model was given", confirm or self._name == "gpu"
        if self._name != "model":
            specs = [spec] if spec else [each for layout in layouts.values() for each in layout.specs]
            obstacle = next(filter(None, map(gpu.missing_library, specs or [Spec("cuda")])), "")
            obstacle = obstacle or (self._card if isinstance(self._card, str) else "")
        if not obstacle and isinstance(self._card, gpu.Card):
            ran_out = not is_needed and any(len(device.room.failures) for device in devices.values())
            is_midway = not is_needed and any(device.starts_mid_run for device in devices.values())
            wanted = device_memory or max((room.bytes or 0 for room in rooms.values() if ran_out), default=0)
            if not self._is_held_whole:
                obstacle = "the trace is too long to hold whole"
            elif wanted > self._card.free_bytes:
                obstacle = f"{self._card.name} has only {format_bytes(self._card.free_bytes)} free"
            elif spec is None and any(each.specs and not is_one_allocator(each.specs) for each in layouts.values()):
                obstacle = "the real allocators run one at a time, and the recording has several"
            elif spec is None and (ran_out or is_midway):
                obstacle = "only a model can be given the very state and room that the run had"
            else:
                return self._card, []
        if is_needed:
            raise UserError(f"cannot {'confirm races' if confirm else 'replay'} on a GPU: {obstacle}.")
        return None, [] if self._name == "model" else [f"This ran on a model of the allocator, because {obstacle}."]


def size_on_gpu(device: RecordedDevice, layout: Layout, room: Room, card: gpu.Card, is_asked_for: bool) -> int | None:
    """The size to which the real card is cut down, unless it is near that or the allocator's own limit does it."""
    if room.bytes is None or (room.is_limit and not np.isin(layout.changes["kind"], LIMITS).any()):
        return layout.card_bytes if is_asked_for else None
    if room.is_limit:
        recorded = device.allocators
        return room.bytes + recorded.plan.peak_demand(recorded.device, Kind.HOLD, ~device.requests["may_fail"])
    is_tight = is_asked_for or len(device.room.failures) or room.bytes < 0.9 * card.free_bytes
    return max(room.bytes, 1) if is_tight else None
