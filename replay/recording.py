"""A recording as replays go through it: a window at a time, where a trace that is held whole is one window."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import IO, Final, NamedTuple

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.model.libraries import library_of_pool
from allotrace.errors import UserError
from allotrace.replay.batch import Allocators, Batch
from allotrace.replay.device_requests import DeviceRequests
from allotrace.replay.layout import Layout
from allotrace.replay.packing import pack
from allotrace.replay.plan import Plan
from allotrace.replay.recorded_device import Batcher, RecordedDevice
from allotrace.replay.recorded_spec import lacks_slabs
from allotrace.replay.requests import Outcome

MAX_EVENTS: Final = int(np.iinfo(np.int32).max)
"""A replay's `origin` column names no later event."""

LayOut = Callable[[RecordedDevice, Batch], Layout]


class Served(NamedTuple):
    """One device's share of a window."""

    own: DeviceRequests
    batch: Batch
    layout: Layout
    outcome: Outcome
    modelled: Outcome  # the same, unless the real allocators ran

    @property
    def is_real(self) -> bool:
        return self.outcome is not self.modelled


class Step(NamedTuple):
    plan: Plan
    served: dict[int, Served]


class Recording:
    """`analysis` is that of a whole trace, or the last window of a long one that `gather_replay` was given."""

    def __init__(self, analysis: Analysis) -> None:
        if analysis.past.event_count > MAX_EVENTS:
            raise UserError(f"a replay takes at most {MAX_EVENTS:,} events. Choose a part, with --events or --time.")
        self.analysis, self.is_long = analysis, not analysis.past.is_whole

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.analysis)

    @cached_property
    def devices(self) -> dict[int, RecordedDevice]:
        return {device: RecordedDevice(self.plan, device) for device in self.plan.all_devices}

    @property
    def lacks_lives(self) -> bool:
        """Whether it is long, and has a pool of RMM's with no slabs, whose size and ends only all its blocks show."""
        pools = self.analysis.trace.meta.pools
        return self.is_long and any(
            (library := library_of_pool(pools[each.pool])).subdivides(pools[each.pool])
            and not library.is_cache
            and lacks_slabs(self.analysis, each.pool, device.allocators.blocks_of(each))
            for device in self.devices.values()
            for each in device.allocators
        )

    def pack(self) -> None:
        """Plans a trace that is held whole, and then keeps its events and the plan's in little memory."""
        if self.is_long:
            return
        _ = self.batches, self.plan.taken_regions, self.plan.last_cuda_event
        # These are large, and are worked out again in the rare case that they are wanted.
        for device in self.devices.values():
            _ = (survey := device.allocators.survey).count, survey.least_demand, device.room.context
            _forget(survey, "counts")
            _forget(survey.own, "numbers", "allocations")
        _forget(self.analysis, "arguments")
        owners = self.analysis.events, self.plan.trace.events, self.analysis.trace, self.analysis.blocks
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(pack, owners))

    def _windows(self) -> Iterator[tuple[Plan, dict[int, tuple[DeviceRequests, Batch]]]]:
        if not self.is_long:
            yield self.plan, {index: (each.allocators.own, each.batch) for index, each in self.devices.items()}
            return
        batchers = {index: Batcher(device) for index, device in self.devices.items()}
        for window in self.analysis.windows():
            plan = Plan(window, self.plan)
            _ = window.arguments, window.ownership
            owns = {index: DeviceRequests(plan, index) for index in batchers}
            yield plan, {index: (own, batchers[index].next(own)) for index, own in owns.items()}

    def serve(self, lay_out: LayOut) -> Iterator[Step]:
        """Every window on the models, with their calls."""
        allocators = {index: Allocators(with_calls=True) for index in self.devices}
        for plan, shares in self._windows():
            served = {}
            for index, (own, batch) in shares.items():
                layout = lay_out(self.devices[index], batch)
                outcome = allocators[index].serve(batch, layout)
                served[index] = Served(own, batch, layout, outcome, outcome)
            yield Step(plan, served)

    def serve_batches(self, lay_out: LayOut) -> Iterator[list[tuple[Batch, Outcome]]]:
        """Each window's `batches` on the models, with no plan made again and no calls kept."""
        allocators = {index: Allocators(with_calls=False) for index in self.devices}
        for batches in self.batches:
            yield [
                (batch, allocators[index].serve(batch, lay_out(self.devices[index], batch)))
                for index, batch in batches.items()
            ]

    @cached_property
    def batches(self) -> Iterable[dict[int, Batch]]:
        """Just the requests, for a search that serves them again and again."""
        batches = ({index: batch for index, (_, batch) in shares.items()} for _, shares in self._windows())
        return _Spool(batches) if self.is_long else list(batches)


def _forget(owner: object, *cached_properties: str) -> None:
    for name in cached_properties:
        vars(owner).pop(name, None)


class _Spool:
    """Keeps the batches in a temporary file that has no name, and so goes when the process does."""

    def __init__(self, batches: Iterable[dict[int, Batch]]) -> None:
        self._bounds = [0]
        try:
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, _close, self._file)
            for each in batches:
                pickle.dump(each, self._file, 5)
                self._bounds.append(self._file.tell())
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"cannot keep the requests in a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
            ) from None

    def __iter__(self) -> Iterator[dict[int, Batch]]:
        # Not by seeking, since several searches read at once.
        for start, stop in pairwise(self._bounds):
            yield pickle.loads(os.pread(self._file.fileno(), stop - start, start))


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # it tries again to write what did not fit
        file.close()
