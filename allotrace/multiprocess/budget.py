"""How many traces can be worked on at once without running out of memory."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Final

from allotrace.multiprocess.machine import available_memory, usable_cores
from allotrace.trace.record_count import estimate_records
from allotrace.units import MIB

PROCESS_BYTES: Final = 128 * MIB
"""A worker with its libraries loaded, before any trace."""
FEW_RECORDS: Final = 500_000
"""Traces that come to fewer are done before a second process could have started."""


class Workload(Enum):
    """A kind of work, and its peak resident bytes for each event and each kernel-argument pointer.

    These are for the costliest kind of trace, one of allocations and frees alone. A training run takes 140 and 360.
    """

    ANALYSIS = 200  # summary, check, diff and report
    REPLAY = 700  # replay and fit, which hold the recording, the replay and an analysis of each


def peak_bytes(records: int, workload: Workload) -> int:
    return PROCESS_BYTES + records * workload.value


def default_jobs(work: Sequence[tuple[Path, Workload]]) -> int:
    """One job for each core, or as many as fit in memory if the largest pieces of work all run at once."""
    records = {path: estimate_records(path) for path in {path for path, _ in work}}
    if sum(records[path] for path, _ in work) < FEW_RECORDS:
        return 1
    room, jobs = available_memory(), 0
    for peak in sorted((peak_bytes(records[path], workload) for path, workload in work), reverse=True):
        if (room := room - peak) < 0:
            break
        jobs += 1
    return max(min(jobs, usable_cores()), 1)
