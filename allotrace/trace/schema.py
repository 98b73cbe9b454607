"""The trace's vocabulary and columns. docs/reference/trace-format.md explains each.

The format grows by adding columns, operations and flags. Nothing here is renamed or renumbered.
"""

from enum import IntEnum, IntFlag
from typing import Final

from allotrace.native.layout import ROW, record
from allotrace.trace.ids import NoId

FORMAT_VERSION: Final = 1

NONE: Final = NoId(-1)
"""No stream, CUDA event, graph, block, device, stack or row."""

PENDING: Final = -1
"""The result of a call that had not returned when the recording ended."""


class Op(IntEnum):
    """What an event did. The `name` column says through which function."""

    CALL = 0  # any other call, kept because it failed; or, with TRUNCATED, one that may order or write in unknown ways
    ALLOC = 1
    FREE = 2
    RECLAIM = 3  # the pool may now reuse a block whose FREE was DEFERRED
    VIRTUAL = 4  # address ranges and physical handles; mapping and unmapping are ALLOC and FREE
    SHARE = 5  # the block, the CUDA event or (VIRTUAL) the handle in `value` was given to another process or device
    PREFETCH = 6
    ADVISE = 7
    COPY = 8
    MEMSET = 9
    LAUNCH = 10
    HOST_FUNCTION = 11
    STREAM_CREATE = 12
    STREAM_DESTROY = 13
    STREAM_SYNC = 14
    STREAM_QUERY = 15
    STREAM_WAIT = 16  # with no stream: the whole device waits
    EVENT_CREATE = 17
    EVENT_DESTROY = 18
    EVENT_RECORD = 19  # with no stream: covers the whole device
    EVENT_SYNC = 20
    EVENT_QUERY = 21
    DEVICE_SYNC = 22
    DEVICE_RESET = 23
    WRITE_VALUE = 24
    WAIT_VALUE = 25  # `source` is CUDA's comparison. With no address: waits for something outside the trace
    CAPTURE_BEGIN = 26
    CAPTURE_END = 27
    GRAPH_INSTANTIATE = 28  # `graph` takes the work of the graph in `value`; NONE there means work we cannot see
    GRAPH_LAUNCH = 29
    GRAPH_DESTROY = 30
    LAST_ERROR = 31  # the program collected the error in `value`
    MARK_BEGIN = 32
    MARK_END = 33
    # Deep recording. What we learn of a launch or copy comes later, and has its `time` in `source`.
    WROTE = 34  # the launch changed all the sampled words here (with no size, just some), in the bytes set in `value`
    UNWRITTEN = 35  # the copy read these bytes while they still held poison
    REACHED = 36  # the launch's argument `value` leads to `address`, through the offsets in `label`
    HOST_READ = 37
    HOST_WRITE = 38
    HOST_FREE = 39  # CUDA's memory was given to the C library's free
    PAGE_FAULT = 40  # `value` faults on managed memory; `source` is their own time
    MIGRATION = 41  # managed bytes moved to device `value`, or (-1) to the host; `source` is their own time


class Memory(IntEnum):
    """What an address pointed at when the call was made."""

    UNKNOWN = 0
    DEVICE = 1
    MANAGED = 2
    PINNED = 3
    REGISTERED = 4
    PAGEABLE = 5  # ordinary host memory
    UNMAPPED = 6  # neither CUDA's nor readable by the host
    ARRAY = 7  # a CUDA array, which has no address


class Flag(IntFlag):
    ASYNC = 1 << 0  # the stream-ordered form of an allocation, free, copy or memset
    RUNTIME = 1 << 1  # made through the runtime API, so a failure stays in the last-error slot
    BATCH = 1 << 2  # part of the same call as the thread's previous event
    IMPLICIT = 1 << 3  # no such call was seen: the stream, event or block was there when we first met it
    NON_BLOCKING = 1 << 4
    LEGACY = 1 << 5
    PER_THREAD = 1 << 6
    VIRTUAL = 1 << 7  # a mapping made with cuMemMap
    EXTERNAL = 1 << 8  # a block or event of another process; a record or wait that reaches outside its capture
    GRAPH_POOL = 1 << 9  # the pool keeps this memory for a graph, even after the block is freed
    DEFERRED = 1 << 10  # the pool holds the block back until a RECLAIM
    PEER = 1 << 11  # a peer copy
    TRUNCATED = 1 << 12  # there may be more pointers than those listed
    BLOCKING = 1 << 13  # the memory has the SYNC_MEMOPS attribute
    DISCARD = 1 << 14  # a MEMSET that leaves the contents undefined
    EAGER_SOURCE = 1 << 15  # the source is read during the call, outside stream order
    VENDOR = 1 << 16  # the kernel belongs to one of NVIDIA's libraries


class PointerFlag(IntFlag):
    NOISY_SLOT = 1 << 0  # in some launch of this kernel, this slot held a value that is neither null nor a pointer
    UNSEEN = 1 << 1  # CUDA knows this memory, but its allocation is not in the trace
    NOT_AN_END = 1 << 2  # in a replay: the recording showed that this is not the end of another argument's range
    LISTED = 1 << 3  # an entry of one of PyTorch's lists of tensors, which this launch's grid uses
    RESUMED = 1 << 4  # of such an entry: the launch before this one worked on the tensor's first part


LIST_SHIFT = 5
"""The bits of a listed pointer's flags from this one up say which of the kernel's lists it is in."""


class Footprint(IntFlag):
    """Of a range that a watched kernel touched."""

    READ = 1 << 0  # in a block that it was given: bytes that the launch had not yet written
    WRITE = 1 << 1
    ATOMIC = 1 << 2  # by atomic operations alone
    EXACT = 1 << 3  # it touched every byte of the range, or of its rows; otherwise only some
    ROUGH = 1 << 4  # the block was too large to follow by the byte, so it may not have touched the range's ends
    STRAY = 1 << 5  # outside the blocks that the launch was given
    POINTED_AT = 1 << 6  # of a stray: the kernel was given, or loaded, a pointer into its block or gap
    ONE_INSTRUCTION = 1 << 7  # what one instruction touched of a block that borders on another argument


class Watch(IntFlag):
    """Of a watched launch of a kernel."""

    OWN = 1 << 0  # the kernel is the program's, and not a library's
    UNFINISHED = 1 << 1  # it faulted or never ended, so only its accesses outside every block are known
    OVERFLOWED = 1 << 2  # it strayed to more places than are listed
    READ_FOREIGN = 1 << 3  # it used a module's variable or the device's heap, which may hold pointers


class Result(IntEnum):
    """The CUDA results that have a meaning to us. The runtime and the driver number these alike."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_DEVICE = 101
    INVALID_HANDLE = 400
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_MERGE = 902
    CAPTURE_UNMATCHED = 903
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


STICKY_RESULTS: Final = (214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911)
"""Faults on the device. They surface at some later call, and every call after that fails too."""

CAPTURE_RESULTS: Final = tuple(range(Result.CAPTURE_UNSUPPORTED, Result.CAPTURE_WRONG_THREAD + 1))
"""The call was refused because of a stream capture."""

POINTER: Final = record(
    "Pointer",
    row=ROW,
    address="u8",
    offset="u2",  # in its parameter, or in the uploaded bytes
    parameter="u2",
    parameter_size="u2",
    memory=Memory,
    flags="u1",
)
"""A word that looks like a pointer, among a launch's arguments or in a small upload."""

SHAPE_FIELDS: Final = dict.fromkeys(
    ["width", "height", "depth", "pitch", "slice", "source_pitch", "source_slice"], "i8"
)
SHAPE: Final = record("ShapeRecord", row=ROW, **SHAPE_FIELDS)
"""The geometry of a 2D or 3D copy, memset or allocation. Width, pitches and slices are in bytes."""
