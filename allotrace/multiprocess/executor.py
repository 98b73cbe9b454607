"""Does one piece of work on many traces: here, with a process for each core, or on a Dask cluster."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Generic, TypeVar

from allotrace.errors import UserError
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.loading import load_trace
from allotrace.trace.trace import Trace

T = TypeVar("T")

SMALL_BYTES: Final = 2 << 20
"""Files that come to less than this are done before a second process could have started."""
EXPANSION: Final = 70
"""About how many times its file's size a trace takes in memory while it is analysed."""


@dataclass(frozen=True)
class Failed:
    reason: str  # a sentence that names the file


@dataclass(frozen=True)
class Task(Generic[T]):
    path: Path
    work: Callable[[Trace], T]  # this and its result must be fit to pickle

    def run(self, copy: Path | None = None) -> T | Failed:
        """`copy` is where the file is on this machine, if not at `path`."""
        try:
            trace = load_trace(copy or self.path)
            trace.path = self.path
            return self.work(trace)
        except UserError as error:
            return Failed(str(error).replace(str(copy or self.path), str(self.path)))
        except Exception as error:
            return Failed(f"{self.path} could not be analysed: {error!r}. Name it alone to see the traceback.")


def run_tasks(
    tasks: Sequence[Task[T]], jobs: int | None = None, scheduler: str | None = None, progress: Progress | None = None
) -> list[T | Failed]:
    """The results, in the order of the tasks. One task's failure, or its process's death, does not lose the rest."""
    results: dict[int, T | Failed] = {}

    def collect(finished: Iterator[tuple[int, T | Failed]]) -> None:
        for number, result in finished:
            results[number] = result
            if progress:
                progress(len(results) / len(tasks))

    if scheduler is not None:
        from allotrace.multiprocess.dask_executor import run_on_cluster

        collect(run_on_cluster(tasks, scheduler))
    # What a cluster left undone, for want of workers, is done here.
    if left := {number: task for number, task in enumerate(tasks) if number not in results}:
        if (jobs := min(jobs or default_jobs([task.path for task in left.values()]), len(left))) > 1:
            collect(_in_processes(left, jobs))
        else:
            collect((number, task.run()) for number, task in left.items())
    return [results[number] for number in range(len(tasks))]


def default_jobs(paths: Sequence[Path]) -> int:
    sizes = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths]
    if sum(sizes) < SMALL_BYTES:
        return 1
    jobs = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, IndexError, ValueError):
        available = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
        jobs = min(jobs, available // (max(sizes) * EXPANSION))
    return max(jobs, 1)


def _in_processes(tasks: dict[int, Task[T]], jobs: int) -> Iterator[tuple[int, T | Failed]]:
    """A death takes the whole pool down, so what was unfinished is tried again, each in a process of its own."""
    context, unfinished = multiprocessing.get_context("spawn"), []
    pool = ProcessPoolExecutor(jobs, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
    try:
        futures = {}
        for number, task in tasks.items():
            try:
                futures[pool.submit(task.run)] = number
            except BrokenProcessPool:
                unfinished.append(number)
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenProcessPool:
                unfinished.append(futures[future])
    finally:
        pool.shutdown(cancel_futures=True)
    for number in unfinished:
        if len(tasks) > 1:
            yield from _in_processes({number: tasks[number]}, 1)
        else:
            yield number, Failed(f"the process that read {tasks[number].path} was killed, perhaps for want of memory.")
