"""What a backend is asked to do, and what it answers."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.native.layout import INDEX, ROW, STREAM_ID, record
from allotrace.trace.events import Mask
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Memory, Op


class Kind(IntEnum):
    ALLOCATE = 0
    RELEASE = 1
    TRIM = 2  # the program emptied its allocator's cache
    HOLD = 3  # device memory that does not come from the allocator, but takes room on the card
    DROP = 4  # the end of a HOLD


REQUEST: Final = record(
    "Request",
    row=ROW,  # in the plan's trace
    kind=Kind,
    may_fail="?",  # it failed in the recording, so nothing depends on it
    stream=STREAM_ID,
    handle=STREAM_ID,  # equal for streams that had the same CUDA handle, one after the other
    partner=INDEX,  # for a RELEASE or DROP, the request that it undoes
    size="u8",
)


def peak_demand(requests: NDArray[np.void], kind: Kind, among: Mask | bool = True) -> int:
    """The most bytes that one device's requests of this kind hold at once."""
    starts = (requests["kind"] == kind) & among
    if not starts.any():
        return 0
    ends = append(starts, False).take(requests["partner"])
    steps = requests["size"].astype(np.int64) * (starts.view(np.int8) - ends.view(np.int8))
    return int(np.cumsum(steps, out=steps).max())


class ChangeKind(IntEnum):
    """What happens to the card or to an allocator between requests."""

    ROOM = 0  # the card has `size` bytes for the program
    BUILD = 1  # an allocator with no such change is there from the start
    DESTROY = 2
    MAX = 3  # the allocator's own limit is `size`
    UPSTREAM_LIMIT = 4  # it may take `size` bytes from CUDA
    LIVE_LIMIT = 5  # it may give out `size` bytes
    SLAB = 6  # it had this slab when the trace began
    IDLE_SLAB = 7  # likewise, but an empty one, which it would have given up for want of room
    PLACE = 8  # the request is a block that lay here when the trace began
    SETTLE = 9  # the host has waited for `stream`, or with NONE for the device
    TRIM = 10


CHANGE: Final = record(
    "Change",
    request=INDEX,  # the one that it precedes
    kind=ChangeKind,
    allocator=INDEX,
    stream=STREAM_ID,
    handle=STREAM_ID,
    is_small="?",
    address="u8",
    size="u8",
)

UNSEEN_POOL: Final = -2
"""In place of an allocator: the held block counts as reserved, but against no pool's limit."""

CALL: Final = record(
    "Call",
    request=INDEX,  # NONE while the allocator is being built
    allocator=INDEX,
    op=Op,
    stream=STREAM_ID,
    cuda_event=INDEX,  # counted from 0 among the allocator's own
    address="u8",
    size="u8",
    memory=Memory,
    flags="u4",
    result="i2",
    value="i8",
)
"""A CUDA call that the allocator made. The fields from `op` on are columns of a trace."""
CALL_COLUMNS: Final = (CALL.names or ())[2:]


class Reason(IntEnum):
    UNKNOWN = 0
    CARD_FULL = 1
    POOL_LIMIT = 2
    TOO_LARGE = 3
    ARENA_FULL = 4


FAILURE: Final = record("Failure", request=INDEX, reason=Reason, free_bytes="i8")


class Leeway(NamedTuple):
    """The other sizes at which a model would have taken the very same steps."""

    least_room: int
    most_room: int
    least_arena: int  # and any larger one; UNSET if no other size would do


@dataclass
class Outcome:
    """How one device's requests went."""

    addresses: NDArray[np.uint64]  # for each request; 0 for one that failed, was empty or was not reached
    calls: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, CALL))
    failures: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, FAILURE))
    peak_reserved_bytes: int = 0
    peak_card_bytes: int = 0  # device memory, held blocks included
    reserved: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))  # after each, if with calls
    leeway: Leeway | None = None  # of a model
    seconds: float | None = None
    allocator_seconds: float | None = None
    crash: str = ""  # why a replay on the GPU ended early, if not for want of memory
    crash_row: Row = NONE
    counts: tuple[int, int] = (0, 0)  # `count_calls` of all that a model has made, whether or not it kept them
