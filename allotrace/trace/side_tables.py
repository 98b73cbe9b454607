"""Side tables hold the facts that only some events have, such as a launch's pointers or a copy's shape.

Each record names its event in `row`, and a table is sorted by that. A fact about a block or a stream goes on the event
that made it; or, if it is learned later, on the latest event, with the address in a field of its own.

A table that is declared here is written, read, cut and replayed with no further code. A size cap keeps the records that
the recorder gave a particular event for as long as it keeps that event. A file that lacks a table gives an
empty one. Add fields only at the end: a journal's shorter record takes the defaults for them.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.native.layout import ROW, Field, declaration_of, record

Table = NDArray[np.void]

TEXT: Final = Field("i4", "TextId")
"""An index into `Trace.texts`, where 0 is the empty text."""

MAX_RECORD_BYTES: Final = 80
"""What fits in one slot of the journal."""

SIDE_TABLES: Final[dict[str, np.dtype[np.void]]] = {}
"""By the name of their column in the file. Pointers and shapes have attributes of their own, and are not listed."""


def side_table(name: str, /, **members: Any) -> np.dtype[np.void]:
    dtype = record(name.title().replace("_", "") + "Record", row=ROW, **members)
    texts = text_fields(dtype)
    # The recorder knows no table's layout, and must find the texts that a record refers to.
    if dtype.itemsize > MAX_RECORD_BYTES or list(members)[: len(texts)] != texts:
        raise TypeError(f"a record of {name} must have its texts first, and fit in {MAX_RECORD_BYTES} bytes")
    SIDE_TABLES[name] = dtype
    return dtype


def text_fields(dtype: np.dtype[np.void]) -> list[str]:
    return [name for name, field in declaration_of(dtype).fields.items() if field == TEXT]


def defaults(dtype: np.dtype[np.void], count: int) -> Table:
    """`count` records whose fields have their defaults."""
    table = np.zeros(count, dtype)
    for name, field in declaration_of(dtype).fields.items():
        if field.default:
            table[name] = field.default
    return table


NO_LIMIT: Final = -1
_LIMIT: Final = Field("i8", default=NO_LIMIT)

POOL_LIMITS: Final = side_table("pool_limits", max_bytes=_LIMIT, upstream_bytes=_LIMIT, live_bytes=_LIMIT)
"""On a pool's request that took a slab or failed: the pool's own maximum, and limiting adaptors under and over it."""

DEVICE_MEMORY: Final = side_table("device_memory", free_bytes="i8")
"""What the event's device had free when the call returned."""

SEGMENTS: Final = side_table("segments", stream_handle="u8", is_small="?")
"""On a slab of PyTorch's that is older than a snapshot's history: whose requests it serves."""

REPORTED_RESERVES: Final = side_table("reported_reserves", bytes="i8", device="i2")
"""In a PyTorch profile, which has no slabs: what the allocator said that it had reserved, from this event on."""

TENSORS: Final = side_table("tensors", shape=TEXT, module="i4", sequence="i8", node=Field("i8", default=-1), flags="u1")
"""On an allocation by PyTorch. `sequence` numbers the autograd node made last, and `node` the one that is running."""

SAVED: Final = side_table("saved", address="u8", sequence="i8")
"""The autograd node with this number saved the block at `address` for backward."""

MODULES: Final = side_table("modules", name=TEXT, module="i4")
"""The name of a module that other records know by its number. The last one counts."""

ROLES: Final = side_table("roles", role=TEXT, address="u8", module="i4")
"""The block at `address` was found among a model's or an optimizer's tensors."""

WALKS: Final = side_table("walks", reason=TEXT, walk="i4", is_whole="?")
"""A walk of Python's objects."""

HOLDERS: Final = side_table(
    "holders", path=TEXT, cycle=TEXT, shape=TEXT, address="u8", walk="i4", first_node="i8", last_node="i8"
)
"""The way by which a walk reached the block at `address`, and the numbers of the autograd nodes that hang from it."""

COLLECTED: Final = side_table("collected", generation="u1")
"""On a free that Python's cycle collector made."""

HANDLE_NAMES: Final = side_table("handle_names", name=TEXT, handle="u8", is_event="?")
"""The name that NVTX gave a stream or an event."""

DOMAINS: Final = side_table("domains", name=TEXT)
"""On the beginning of a range of a named NVTX domain."""

WATCHES: Final = side_table("watches", launch_time="i8", flags="u1")
"""On a watched launch; on a graph's launch, one for each watched kernel. `launch_time` is that of the kernel's own
event, which for a graph is the captured one. `flags` are of `Watch`."""

FOOTPRINTS: Final = side_table(
    "footprints",
    file=TEXT,
    line="i4",
    launch_time="i8",
    block="u8",
    start="u8",
    end="u8",
    width="u4",
    pitch="u4",
    flags="u2",
    address="u8",
    size="u1",
    pc="u4",
    cta_x="u4",
    cta_y="u2",
    cta_z="u2",
    thread_x="u2",
    thread_y="u2",
    thread_z="u1",
)
"""Beside those: a range that the kernel touched, in the block that begins at `block`, or with 0 outside every block.
With a `pitch`, it is rows of `width` bytes. `flags` are of `Footprint`. The other fields describe one such access."""
