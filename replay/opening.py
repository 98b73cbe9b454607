"""How a command opens a trace for `replay` or `fit`: whole or a window at a time, and in how many processes."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Final

from allotrace.analysis import Analysis
from allotrace.analysis.findings.suppressions import Policy
from allotrace.analysis.windows.long_trace import Gather
from allotrace.analysis.windows.opening import most_events_held_whole, open_analysis, open_long_trace
from allotrace.multiprocess.budget import Workload, default_jobs, peak_bytes
from allotrace.multiprocess.machine import available_memory
from allotrace.native.heap import prepare_memory, reusing_memory, share_one_heap
from allotrace.replay import Replayer
from allotrace.replay.gather import WINDOW_EVENTS, gather_part, gather_replay
from allotrace.trace.discovery import Run
from allotrace.trace.loading import load_trace
from allotrace.trace.record_count import estimate_records
from allotrace.trace.trace import Trace

LEAST_BYTES: Final = 150
"""For each record. Any replay of a trace that is held whole takes this much besides the trace."""


@dataclass(frozen=True)
class Settings:
    backend: str
    policy: Policy
    device_memory: int | None = None
    oversubscribe: bool = False
    confirm: bool = False

    def replayer(self, trace: Trace | Analysis) -> Replayer:
        size, oversubscribe = self.device_memory, self.oversubscribe
        replayer = Replayer(
            trace, self.backend, device_memory=size, oversubscribe=oversubscribe, policy=self.policy, by_number=True
        )
        _ = replayer.libraries, replayer.analysis.limits  # now, or they would unpack some columns again
        replayer.recording.pack()
        return replayer

    @property
    def may_use_gpu(self) -> bool:
        return self.backend != "model" and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def gather_for(run: Run, allocators: int, settings: Settings) -> Gather | None:
    """What a long trace is read with; None to hold it whole, as a GPU and the merging of processes need it."""
    if settings.may_use_gpu or not run.is_single:
        return None
    share_one_heap()  # before Arrow starts its threads, whose heaps later threads would take over
    with open_long_trace(path := run.processes[0].path) as long:
        if not long:
            return None
        # Windows are planned again for each allocator, which doubles the time of several.
        is_nearly_short = allocators > 1 and len(long.file) <= 2 * most_events_held_whole()
    if is_nearly_short and 2 * peak_bytes(estimate_records(path), Workload.REPLAY) < available_memory():
        return None
    return gather_part if run.part else gather_replay


def jobs_for(run: Run, allocators: int, settings: Settings) -> int:
    """A long trace gets one, so that its memory is bounded on any machine."""
    if gather_for(run, allocators, settings):
        return 1
    return default_jobs([(process.path, Workload.REPLAY) for process in run.processes] * allocators)


@contextmanager
def open_trace(
    run: Run, allocators: int, settings: Settings, is_wanted_whole: bool = False
) -> Iterator[Trace | Analysis]:
    """A run's only trace, in this process."""
    if is_wanted_whole or not (gather := gather_for(run, allocators, settings)):
        with reusing_memory():
            trace = load_trace(run.processes[0].path, part=run.part)
            prepare_memory((len(trace) + len(trace.pointers)) * LEAST_BYTES)
            yield trace
        return
    with open_analysis(run.processes[0].path, gather, None, run.part, WINDOW_EVENTS) as analysis:
        yield analysis


def memory_for(subject: Trace | Analysis) -> AbstractContextManager[None]:
    """Each replay of a trace that is held whole takes over the last one's memory. Windows gain nothing by that."""
    return reusing_memory() if isinstance(subject, Trace) else nullcontext()


def replayer_for(subject: Trace | Analysis, settings: Settings) -> Replayer:
    """For `replay`, which unlike `fit` depends on each recorded pool's size and life."""
    replayer = settings.replayer(subject)
    if replayer.recording.lacks_lives and (path := replayer.analysis.trace.path):
        return settings.replayer(load_trace(path))
    return replayer
