"""The backend that needs no GPU: models of the allocators, written in C++."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allotrace.native.bridge import check_status, engine, run_pass, view_of
from allotrace.native.layout import INDEX, STREAM_ID, Field, aligned_record
from allotrace.replay.requests import CALL, CHANGE, FAILURE, Leeway, Outcome
from allotrace.replay.spec import Spec

UNSET: Final = (1 << 64) - 1
LEVEL: Final = aligned_record(
    "Level", name=Field("u1", "char", length=16), options=Field("u8", length=8), allocator=INDEX
)
"""One allocator of a chain. Its options are in the order in which its entry in allocators.py lists them."""
SETTING: Final = aligned_record("Setting", capacity="u8", default_stream=STREAM_ID, logs="?")
TOTALS: Final = aligned_record(
    "Totals",
    peak_reserved="u8",
    peak_card="u8",
    driver_calls="u8",
    syncs="u8",
    least_room="u8",
    most_room="u8",
    least_arena="u8",
)
_NO_CHANGES: Final = np.zeros(0, CHANGE)


class Simulation:
    """One device's allocators, which keep their state from one batch of requests to the next."""

    def __init__(
        self,
        specs: Sequence[Spec],
        capacity: int | None,
        default_stream: int,
        with_calls: bool = True,
        changes: NDArray[np.void] = _NO_CHANGES,
        stream_order: ArrayLike = (),
    ) -> None:
        """`specs` have been `sized`; a capacity of None has no end. `changes` has each kind that a batch will bring.

        `stream_order` is that in which RMM searches streams, which a real run leaves to chance.
        """
        links = [(number, link) for number, chain in enumerate(specs) for link in reversed(list(chain))]
        levels = np.zeros(len(links), LEVEL)
        for level, (number, link) in zip(levels, links, strict=True):
            level["allocator"] = number
            level["name"][: len(link.name)] = list(link.name.encode())
            for index, key in enumerate(link.allocator.options):
                level["options"][index] = link.options.get(key, UNSET if key.startswith("max") else 0)
        setting = np.array([(UNSET if capacity is None else capacity, default_stream, with_calls)], SETTING)
        inputs = map(view_of, (setting, levels, changes, np.asarray(stream_order, "i4")))
        self._state = ctypes.c_void_p()
        check_status("simulate", engine().allotrace_simulation_new(*inputs, ctypes.byref(self._state)))
        weakref.finalize(self, engine().allotrace_simulation_delete, self._state)

    def serve(
        self,
        requests: NDArray[np.void],
        changes: NDArray[np.void] = _NO_CHANGES,
        owners: ArrayLike = (),
        slab_addresses: ArrayLike = (),
        block_addresses: ArrayLike = (),
        earlier: ArrayLike = (),
    ) -> Outcome:
        """The peaks and counts are those of all batches so far. `changes` are sorted by request.

        `earlier` has the addresses of the past requests that this batch may undo. Wherever a request is named by its
        place, here or in the outcome, those come first.

        With several allocators, `owners` gives for each request the one that serves it; and for a held block the one
        whose reserve it is part of, UNSEEN_POOL or NONE.

        The addresses settle what a real run leaves to chance, so as to compare with one. `slab_addresses` gives for
        each request where CUDA put the slab that served it, and last where it put the one that the allocator starts
        with. `block_addresses` chooses among gaps of one size for CuPy.
        """
        columns = [np.asarray(each, "u8") for each in (slab_addresses, block_addresses, earlier)]
        inputs = [self._state, *map(view_of, (requests, changes, np.asarray(owners, "i4"), *columns))]
        addresses, reserved, calls, failures, totals = run_pass("simulate", inputs, ["u8", "u8", CALL, FAILURE, TOTALS])
        peak_reserved, peak_card, driver_calls, syncs, *leeway = totals[0].tolist()
        outcome = Outcome(addresses, calls, failures, peak_reserved, peak_card, reserved, Leeway(*leeway))
        outcome.counts = driver_calls, syncs
        return outcome


def count_calls(calls: NDArray[np.void]) -> tuple[int, int]:
    """Those that take or give back memory, and those that wait for the device."""
    [totals] = run_pass("count_calls", [view_of(calls)], [TOTALS])
    return int(totals["driver_calls"][0]), int(totals["syncs"][0])


def simulate(
    requests: NDArray[np.void],
    spec: Spec | Sequence[Spec],
    capacity: int | None,
    default_stream: int,
    with_calls: bool = True,
    slab_addresses: ArrayLike = (),
    block_addresses: ArrayLike = (),
    stream_order: ArrayLike = (),
    owners: ArrayLike = (),
    changes: NDArray[np.void] = _NO_CHANGES,
) -> Outcome:
    """Serve all of one device's requests as one batch. `Simulation` explains the arguments."""
    specs = [spec] if isinstance(spec, Spec) else spec
    simulation = Simulation(specs, capacity, default_stream, with_calls, changes, stream_order)
    return simulation.serve(requests, changes, owners, slab_addresses, block_addresses)
