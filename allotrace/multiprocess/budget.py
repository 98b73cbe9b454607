"""How many traces can be worked on at once without running out of memory."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Final

from allotrace.analysis.windows.opening import open_long_trace
from allotrace.errors import UserError
from allotrace.multiprocess.machine import available_memory, usable_cores
from allotrace.trace.record_count import estimate_records
from allotrace.units import GIB, MIB

PROCESS_BYTES: Final = 128 * MIB
"""A worker with its libraries loaded, before any trace."""
FEW_RECORDS: Final = 500_000
"""Traces that come to fewer are done before a second process could have started."""
LONG_TRACE_BYTES: Final = 2 * GIB
"""A trace that is read in windows takes a quarter of this, and most of it with a million live blocks."""


class Workload(Enum):
    """A kind of work, and its peak resident bytes for each event and each kernel-argument pointer.

    These are for the costliest kind of trace, one of allocations and frees alone. A training run takes 140 and 270.
    """

    ANALYSIS = 200  # summary, check, diff and report
    REPLAY = 700  # replay and fit, which hold the recording, the replay and an analysis of each


def peak_bytes(records: int, workload: Workload) -> int:
    return PROCESS_BYTES + records * workload.value


def default_jobs(work: Sequence[tuple[Path, Workload]], in_windows: Collection[Path] = ()) -> int:
    """One job for each core, or as many as fit in memory if the largest pieces of work all run at once.

    The traces `in_windows` are read that way if they are long.
    """
    records = {path: estimate_records(path) for path in {path for path, _ in work}}
    if sum(records[path] for path, _ in work) < FEW_RECORDS:
        return 1

    def peak_of(path: Path, workload: Workload) -> int:
        whole = peak_bytes(records[path], workload)
        return LONG_TRACE_BYTES if whole > LONG_TRACE_BYTES and path in in_windows and _is_long(path) else whole

    room, jobs = available_memory(), 0
    for peak in sorted((peak_of(*each) for each in work), reverse=True):
        if (room := room - peak) < 0:
            break
        jobs += 1
    return max(min(jobs, usable_cores()), 1)


def _is_long(path: Path) -> bool:
    with suppress(UserError), open_long_trace(path) as long:  # its own job will say what is wrong with a file
        return long is not None
    return False
