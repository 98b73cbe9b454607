"""The CSV log of RMM's logging adaptor, which RMM's replay benchmark reads."""

from collections.abc import Mapping
from typing import BinaryIO, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace

CHUNK_ROWS: Final = 1 << 16
_ACTIONS: Final = ("allocate", "free", "allocate failure")
_ALLOCATE, _FREE, _FAILURE = range(3)
_MICROSECONDS_A_DAY: Final = 86_400_000_000


def write_rmm_log(
    trace: Trace, allocs: Rows, frees: Rows, failures: Rows, handles: Mapping[int, int], file: BinaryIO, start: int = 0
) -> None:
    """`allocs` and `frees` are each block's rows; NONE means never freed. `handles` maps stream ids to handles.

    With a `start`, the log goes on from that row.
    """
    events, freed = trace.events, frees != NONE
    rows = np.concatenate([allocs, frees[freed], failures])
    # A free names its block as the allocation did, since the benchmark passes its size on to the allocator.
    alloc_rows = np.concatenate([allocs, allocs[freed], failures])
    actions = np.repeat([_ALLOCATE, _FREE, _FAILURE], [len(allocs), int(freed.sum()), len(failures)])
    # One event can give several lines: frees of older blocks, then its allocation, then that block's free if empty.
    order = np.lexsort((actions, alloc_rows, rows))
    order = order[rows[order] >= start]
    file.write(b"" if start else b"Thread,Time,Action,Pointer,Size,Stream\n")
    for first in range(0, len(order), CHUNK_ROWS):
        some = order[first : first + CHUNK_ROWS]
        at, block = rows[some], alloc_rows[some]
        pointers = np.where(actions[some] == _FAILURE, np.uint64(0), events.address[block])
        streams = np.where(events.stream[at] == NONE, events.stream[block], events.stream[at])
        columns = (np.maximum(events.thread[at], 0), actions[some], pointers, events.size[block], streams)
        lines = (
            f"{thread},{time},{_ACTIONS[action]},{hex(pointer) if pointer else '(nil)'},{size},"
            f"{hex(handles[stream]) if handles.get(stream) else 0}\n"
            for time, thread, action, pointer, size, stream in zip(
                _times_of_day(trace, at), *(column.tolist() for column in columns), strict=True
            )
        )
        file.write("".join(lines).encode())


def _times_of_day(trace: Trace, rows: Rows) -> list[str]:
    """In UTC."""
    times: NDArray[np.int64] = (trace.events.time[rows] // 1000 + trace.meta.started // 1000) % _MICROSECONDS_A_DAY
    return [text[11:] for text in np.datetime_as_string(times.astype("datetime64[us]")).tolist()]
