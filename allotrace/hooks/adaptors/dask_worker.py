"""The adaptor for Dask's workers: it gives the trace its worker's name, and marks each task's range."""

import functools
import sys
from contextlib import AbstractContextManager, suppress
from types import CodeType, ModuleType
from typing import Any

from allotrace.hooks import native
from allotrace.hooks.marks import mark


class _MarkingThreads(dict[int, object]):
    """Replaces a worker's table of running tasks, which each task's own thread updates as it begins and ends.

    A plugin is told of tasks too, but on the event loop, where a mark would belong to the wrong thread.
    """

    def __init__(self, before: dict[int, object]) -> None:
        from dask.utils import key_split

        self._before, self._name_of = before, key_split
        self._open: dict[int, AbstractContextManager[None]] = {}

    def __missing__(self, thread: int) -> object:
        return self._before[thread]  # a task that was already running keeps to the old table

    def __setitem__(self, thread: int, key: object) -> None:
        super().__setitem__(thread, key)
        self._end(thread)
        self._open[thread] = mark(f"task {self._name_of(key)}")
        self._open[thread].__enter__()

    def __delitem__(self, thread: int) -> None:
        self._end(thread)
        super().__delitem__(thread)

    def _end(self, thread: int) -> None:
        if opened := self._open.pop(thread, None):
            opened.__exit__(None, None, None)


def _with_file_name(code: CodeType, file: str) -> CodeType:
    inner = tuple(_with_file_name(each, file) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=inner)


@functools.cache
def _restore_file_names() -> None:
    """cloudpickle sends a script's own functions with `<dynamic-code>` for their file. Their globals still name it."""
    cloudpickle = sys.modules.get("cloudpickle.cloudpickle")
    if not (make := getattr(cloudpickle, "_make_function", None)):
        return

    @functools.wraps(make)
    def make_function(code: CodeType, names: dict[str, Any], *rest: Any) -> Any:
        is_nameless = code.co_filename == "<dynamic-code>" and isinstance(names.get("__file__"), str)
        return make(_with_file_name(code, names["__file__"]) if is_nameless else code, names, *rest)

    vars(cloudpickle)["_make_function"] = make_function


def mark_tasks(worker: Any, rename: bool = True) -> None:
    """The marks stay for the life of the worker, and do nothing while no recording is on."""
    _restore_file_names()
    if rename:
        native.note("worker", str(worker.name), lasting=False)
    if type(threads := getattr(worker, "active_threads", None)) is dict:
        worker.active_threads = _MarkingThreads(threads)
    elif not isinstance(threads, _MarkingThreads):
        native.notice("cannot mark the tasks of this release of Dask. Their CUDA calls are recorded.")


def attach(distributed: ModuleType) -> None:
    with suppress(AttributeError):
        register = distributed.Worker._register_with_scheduler

        # By now the worker has its name, and it has no task yet.
        @functools.wraps(register)
        async def mark_and_register(worker: Any, *args: Any, **kwargs: Any) -> Any:
            mark_tasks(worker)
            return await register(worker, *args, **kwargs)

        distributed.Worker._register_with_scheduler = mark_and_register
