"""Runs tasks on many traces: in this process, in a pool of processes, or on a Dask cluster."""

import atexit
import gc
import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.windows.long_trace import Gather
from allotrace.errors import TraceError
from allotrace.multiprocess.budget import default_jobs
from allotrace.multiprocess.tasks import Failed, Task
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.discovery import Process, Run
from allotrace.trace.trace import Trace

T = TypeVar("T")


def map_run(
    run: Run,
    work: Callable[[Trace], T] | Callable[[Analysis], T],
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    gather: Gather | None = None,
) -> tuple[list[tuple[Process, T]], list[str]]:
    """Each process that could be read, with its result; and why the others could not. Raises if none could."""
    tasks = [Task(process.path, work, part=run.part, gather=gather) for process in run.processes]
    results = run_tasks(tasks, jobs, scheduler, progress)
    reasons = [result.reason for result in results if isinstance(result, Failed)]
    if len(reasons) == len(results):
        raise TraceError(reasons[0])
    done = [(p, result) for p, result in zip(run.processes, results, strict=True) if not isinstance(result, Failed)]
    return done, run.problems + reasons


def run_tasks(
    tasks: Sequence[Task[T]], jobs: int | None = None, scheduler: str | None = None, progress: Progress | None = None
) -> list[T | Failed]:
    """The results, in the order of the tasks. One task's failure, or its process's death, does not lose the rest."""
    results: dict[int, T | Failed] = {}

    def collect(finished: Generator[tuple[int, T | Failed], None, None]) -> None:
        with closing(finished):
            for number, result in finished:
                results[number] = result
                if progress:
                    progress(len(results) / len(tasks))

    if scheduler is not None:
        from allotrace.multiprocess.dask_executor import run_on_cluster

        collect(run_on_cluster(tasks, scheduler))
    # Tasks that a cluster left undone, because it lost its workers, run here.
    if left := {number: task for number, task in enumerate(tasks) if number not in results}:
        if (jobs := min(jobs or _default_jobs(list(left.values())), len(left))) > 1:
            collect(_run_in_pool(left, jobs))
        else:
            collect((number, task.run()) for number, task in left.items())
    return [results[number] for number in range(len(tasks))]


def _default_jobs(tasks: Sequence[Task[T]]) -> int:
    # A part is held whole, and may be most of its trace.
    in_windows = {task.path for task in tasks if task.gather and not task.part}
    return default_jobs([(task.path, task.workload) for task in tasks], in_windows)


def _run_in_pool(tasks: dict[int, Task[T]], jobs: int) -> Generator[tuple[int, T | Failed], None, None]:
    """One worker's death breaks the whole pool, so each unfinished task is then retried in a process of its own."""
    unfinished, others = [], set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _prepare_worker)
    try:
        futures = {}
        with _ctrl_c_blocked():
            for number, task in tasks.items():
                try:
                    futures[pool.submit(task.run)] = number
                except BrokenProcessPool:
                    unfinished.append(number)
        for future in as_completed(futures):
            number = futures[future]
            try:
                result = future.result()
            except BrokenProcessPool:
                unfinished.append(number)
                continue
            except Exception as error:  # the task or its result could not be sent
                result = tasks[number].failure(error)
            yield number, result
    except BaseException:
        # Shutting down would wait for the tasks that are running.
        for worker in set(multiprocessing.active_children()) - others:
            worker.terminate()
        raise
    finally:
        with suppress(RuntimeError):  # it joins a thread that a lack of memory may have kept from starting
            pool.shutdown(cancel_futures=True)
    for number in unfinished:
        if len(tasks) > 1:
            yield from _run_in_pool({number: tasks[number]}, 1)
        else:
            yield number, Failed(f"the process that read {tasks[number].path} was killed, perhaps for lack of memory.")


def _prepare_worker() -> None:
    atexit.register(gc.freeze)  # we wait for its shutdown, which would search all that was imported for garbage


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Workers started here inherit the mask. They never see Ctrl-C, and print no traceback: we stop them instead."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
