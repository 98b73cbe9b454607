"""What a backend is asked to do, and what it answers."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.native.layout import INDEX, ROW, STREAM_ID, record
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

CALL: Final = record(
    "Call",
    request=INDEX,  # NONE while the allocator is being built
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
"""A CUDA call that the allocator made. The fields after `request` are columns of a trace."""


class Reason(IntEnum):
    UNKNOWN = 0
    CARD_FULL = 1
    POOL_LIMIT = 2
    TOO_LARGE = 3
    ARENA_FULL = 4


FAILURE: Final = record("Failure", request=INDEX, reason=Reason, free_bytes="i8")


@dataclass
class Outcome:
    """How one device's requests went."""

    addresses: NDArray[np.uint64]  # for each request; 0 for one that failed, was empty or was not reached
    calls: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, CALL))
    failures: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, FAILURE))
    peak_reserved_bytes: int = 0
    peak_card_bytes: int = 0  # device memory, held blocks included
    seconds: float | None = None
    allocator_seconds: float | None = None
    crash: str = ""  # why a replay on the GPU ended early, if not for want of memory
    crash_row: Row = NONE
