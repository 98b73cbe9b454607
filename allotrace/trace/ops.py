"""What is known of each operation. Code asks for the operations with a trait, so a new one needs only a line here."""

from enum import Flag, IntEnum, auto
from functools import cache
from typing import Final

from allotrace.trace.schema import Op


class Family(IntEnum):
    """The operations, in as few groups as can be told apart by colour."""

    ALLOCATE = 0
    FREE = 1
    LAUNCH = 2
    COPY = 3
    PREFETCH = 4
    SYNC = 5
    OTHER = 6
    FAILED = 7  # no operation's own: any call that failed


class Trait(Flag):
    NONE = 0
    ADDRESS = auto()  # `address` and `size` mean bytes. A launch has its threads there, and a new stream its handle
    SIZED = auto()  # the program passed that size, so a description gives it
    WORK = auto()  # it computes or moves data on a stream
    ORDERS = auto()  # a program that goes on after it fails has lost an ordering that it asked for
    HOST_WAIT = auto()  # success tells the host that work has finished
    ON_EVENT = auto()  # a call on a CUDA event alone, as an allocator makes to follow a block's use
    STATE = auto()  # it begins or ends something that later events rely on, so a size cap keeps it
    OBSERVED = auto()  # no call: what a deep recording saw happen to memory, which holds for that run's addresses only
    LATE = auto()  # the driver reports it long afterwards, with its own time in `source`


_RANGE = Trait.ADDRESS | Trait.SIZED

OPS: Final[dict[Op, tuple[Family, Trait]]] = {
    Op.CALL: (Family.OTHER, Trait.NONE),
    Op.ALLOC: (Family.ALLOCATE, _RANGE | Trait.STATE),
    Op.FREE: (Family.FREE, _RANGE | Trait.STATE),
    Op.RECLAIM: (Family.FREE, Trait.ADDRESS | Trait.STATE),
    Op.VIRTUAL: (Family.OTHER, Trait.ADDRESS),
    Op.SHARE: (Family.OTHER, Trait.ADDRESS),
    Op.PREFETCH: (Family.PREFETCH, _RANGE),
    Op.ADVISE: (Family.PREFETCH, _RANGE),
    Op.COPY: (Family.COPY, _RANGE | Trait.WORK),
    Op.MEMSET: (Family.COPY, _RANGE | Trait.WORK),
    Op.LAUNCH: (Family.LAUNCH, Trait.WORK),
    Op.HOST_FUNCTION: (Family.LAUNCH, Trait.NONE),
    Op.STREAM_CREATE: (Family.OTHER, Trait.STATE),
    Op.STREAM_DESTROY: (Family.OTHER, Trait.STATE),
    Op.STREAM_SYNC: (Family.SYNC, Trait.HOST_WAIT | Trait.ORDERS),
    Op.STREAM_QUERY: (Family.SYNC, Trait.HOST_WAIT),
    Op.STREAM_WAIT: (Family.SYNC, Trait.ORDERS),
    Op.EVENT_CREATE: (Family.OTHER, Trait.ON_EVENT | Trait.STATE),
    Op.EVENT_DESTROY: (Family.OTHER, Trait.ON_EVENT | Trait.STATE),
    Op.EVENT_RECORD: (Family.SYNC, Trait.ON_EVENT | Trait.ORDERS),
    Op.EVENT_SYNC: (Family.SYNC, Trait.ON_EVENT | Trait.HOST_WAIT | Trait.ORDERS),
    Op.EVENT_QUERY: (Family.SYNC, Trait.ON_EVENT | Trait.HOST_WAIT),
    Op.DEVICE_SYNC: (Family.SYNC, Trait.HOST_WAIT | Trait.ORDERS),
    Op.DEVICE_RESET: (Family.OTHER, Trait.NONE),
    Op.WRITE_VALUE: (Family.COPY, Trait.ADDRESS),
    Op.WAIT_VALUE: (Family.SYNC, Trait.ADDRESS),
    Op.CAPTURE_BEGIN: (Family.OTHER, Trait.NONE),
    Op.CAPTURE_END: (Family.OTHER, Trait.NONE),
    Op.GRAPH_INSTANTIATE: (Family.OTHER, Trait.NONE),
    Op.GRAPH_LAUNCH: (Family.LAUNCH, Trait.WORK),
    Op.GRAPH_DESTROY: (Family.OTHER, Trait.NONE),
    Op.LAST_ERROR: (Family.OTHER, Trait.NONE),
    Op.MARK_BEGIN: (Family.OTHER, Trait.STATE),
    Op.MARK_END: (Family.OTHER, Trait.STATE),
    Op.WROTE: (Family.OTHER, Trait.OBSERVED),
    Op.UNWRITTEN: (Family.OTHER, Trait.OBSERVED),
    Op.REACHED: (Family.OTHER, Trait.OBSERVED),
    Op.HOST_READ: (Family.COPY, Trait.ADDRESS | Trait.OBSERVED),
    Op.HOST_WRITE: (Family.COPY, Trait.ADDRESS | Trait.OBSERVED),
    Op.HOST_FREE: (Family.FREE, Trait.ADDRESS | Trait.OBSERVED),
    Op.PAGE_FAULT: (Family.PREFETCH, Trait.ADDRESS | Trait.OBSERVED | Trait.LATE),
    Op.MIGRATION: (Family.COPY, Trait.ADDRESS | Trait.OBSERVED | Trait.LATE),
}


@cache
def ops_with(traits: Trait) -> tuple[Op, ...]:
    """Those that have any of these traits."""
    return tuple(op for op in Op if OPS[op][1] & traits)
