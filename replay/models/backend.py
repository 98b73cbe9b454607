"""The backend that needs no GPU: models of the allocators, written in C++."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from allotrace.native.bridge import run_pass, view_of
from allotrace.native.layout import INDEX, STREAM_ID, Field, aligned_record
from allotrace.replay.requests import CALL, CHANGE, FAILURE, Outcome
from allotrace.replay.spec import Spec

UNSET: Final = (1 << 64) - 1
LEVEL: Final = aligned_record(
    "Level", name=Field("u1", "char", length=16), options=Field("u8", length=8), allocator=INDEX
)
"""One allocator of a chain. Its options are in the order in which its entry in allocators.py lists them."""
SETTING: Final = aligned_record("Setting", capacity="u8", default_stream=STREAM_ID, logs="?")
TOTALS: Final = aligned_record("Totals", peak_reserved="u8", peak_card="u8")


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
    changes: NDArray[np.void] | None = None,
) -> Outcome:
    """Serve one device's requests. `spec` has been `sized`; a capacity of None has no end.

    With several allocators, `owners` gives for each request the one that serves it; and for a held block the one whose
    reserve it is part of, UNSEEN_POOL or NONE. `changes` are sorted by request.

    The rest settles what a real run leaves to chance, so as to compare with one. `slab_addresses` gives for each
    request where CUDA put the slab that served it, and last where it put the one that the allocator starts with.
    `block_addresses` chooses among gaps of one size for CuPy. `stream_order` is that in which RMM searches streams.
    """
    specs = [spec] if isinstance(spec, Spec) else spec
    links = [(number, link) for number, chain in enumerate(specs) for link in reversed(list(chain))]
    levels = np.zeros(len(links), LEVEL)
    for level, (number, link) in zip(levels, links, strict=True):
        level["allocator"] = number
        level["name"][: len(link.name)] = list(link.name.encode())
        for index, key in enumerate(link.allocator.options):
            level["options"][index] = link.options.get(key, UNSET if key.startswith("max") else 0)
    setting = np.array([(UNSET if capacity is None else capacity, default_stream, with_calls)], SETTING)
    inputs = [
        view_of(table) for table in (setting, levels, requests, np.zeros(0, CHANGE) if changes is None else changes)
    ]
    for column, dtype in ((owners, "i4"), (slab_addresses, "u8"), (block_addresses, "u8"), (stream_order, "i4")):
        inputs.append(view_of(np.asarray(column, dtype)))
    addresses, reserved, calls, failures, totals = run_pass("simulate", inputs, ["u8", "u8", CALL, FAILURE, TOTALS])
    peak_reserved, peak_card = totals[0].tolist()
    return Outcome(addresses, calls, failures, peak_reserved, peak_card, reserved)
