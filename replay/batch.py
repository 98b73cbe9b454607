"""One device's requests in one window, as the models are given them, and the models at work on batch after batch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from allotrace.replay.layout import Layout
from allotrace.replay.models.backend import Simulation
from allotrace.replay.requests import FAILURE, Outcome
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE


@dataclass(frozen=True)
class Batch:
    """It holds nothing of its window, so that it is small enough to put aside."""

    requests: NDArray[np.void]  # those of carried rows, and then the new ones
    carried: Rows  # for each of the former, its place in the last batch; NONE for one that made no block
    first: int  # the first new one's place among all of the device's requests
    has_last: bool  # the device's last request is a new one here
    opener: int  # the request that fails if an allocator cannot be built, if it is a new one here; else NONE
    owners: NDArray[np.int16]  # in the recording; see `Simulation.serve`
    held: Rows  # the requests that hold or drop memory outside the allocators
    retried: dict[int, int]  # for each request that failed in the recording, its event's number
    slab_addresses: NDArray[np.uint64]
    block_addresses: NDArray[np.uint64]
    waits: tuple[Rows, Rows]  # for each of the host's, the request that it precedes, counted as `first` is; its stream

    @property
    def start(self) -> int:
        return len(self.carried)

    @property
    def stop(self) -> int:
        """The next batch's `first`."""
        return self.first + len(self.requests) - self.start


class Allocators:
    """One device's, in one replay."""

    def __init__(self, with_calls: bool) -> None:
        self._with_calls = with_calls
        self._simulation: Simulation | None = None
        self._addresses = np.zeros(0, np.uint64)
        self._unbuilt = np.zeros(0, FAILURE)

    def serve(self, batch: Batch, layout: Layout) -> Outcome:
        """The layout must be made for this batch, and otherwise alike each time."""
        due, start = layout.changes["request"], batch.start
        changes = layout.changes[
            (due >= (batch.first if self._simulation else NONE)) & (due < batch.stop + batch.has_last)
        ]
        changes["request"][changes["request"] != NONE] += start - batch.first
        if not self._simulation:
            self._simulation = Simulation(layout.specs, None, layout.default_stream, self._with_calls, layout.changes)
        earlier = np.zeros(start, np.uint64)
        earlier[batch.carried != NONE] = self._addresses[batch.carried[batch.carried != NONE]]
        owners, slabs, places = layout.owners[start:], layout.slab_addresses[start:], layout.block_addresses[start:]
        outcome = self._simulation.serve(batch.requests[start:], changes, owners, slabs, places, earlier)
        self._addresses = outcome.addresses
        # An allocator that could not be built fails the first request that it gets, however late that comes.
        if NONE in outcome.failures["request"] and batch.opener == NONE:
            self._unbuilt, outcome.failures = outcome.failures, self._unbuilt
        elif batch.opener != NONE and len(self._unbuilt):
            outcome.failures = self._unbuilt
        return outcome
