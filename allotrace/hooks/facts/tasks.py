"""When facts are gathered. native/recorder/facts/tasks.cpp asks for each task, and this keeps their cost small."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cache
from types import ModuleType

from allotrace.hooks import native
from allotrace.hooks.facts.arrays import Arrays, family, instances
from allotrace.hooks.facts.holders import Walk, young_objects
from allotrace.hooks.facts.recorder import recorder
from allotrace.hooks.facts.torch_layout import Torch
from allotrace.hooks.facts.torch_models import Models

NAME_MODULES, FIND_ROLES, WALK_AFTER_FAILURE, WALK_GARBAGE, WALK_ON_REQUEST = 1, 2, 4, 8, 16

WALK_SECONDS = 2.0
REST = 1000
"""After its first few runs, a task waits this many times as long as it took."""
SHARE_FOR_ENDS = 0.02
FREE_RUNS = {NAME_MODULES: 32, FIND_ROLES: 6, WALK_AFTER_FAILURE: 3, WALK_GARBAGE: 12}

_torch: Torch | None = None
_models: Models | None = None
_runs_left = dict(FREE_RUNS)
_is_busy = False
_imported, _spent_on_ends = time.monotonic(), 0.0


def _setting(name: str) -> str:
    text = os.environ.get(name, "").lower()
    return "0" if text in ("off", "no", "false") else text


@cache
def _walk_seconds() -> float:
    try:
        seconds = float(_setting("ALLOTRACE_HOLDERS") or WALK_SECONDS)
    except ValueError:
        seconds = -1
    if not 0 <= seconds < float("inf"):
        native.notice("ALLOTRACE_HOLDERS must be a number of seconds, or 0. Holders are not recorded.")
        return 0
    return seconds


def attach(library: ModuleType) -> None:
    """For a library that has a pool."""
    if _walk_seconds() and recorder().allotrace_on_collection not in gc.callbacks:
        gc.callbacks.append(recorder().allotrace_on_collection)
    recorder().allotrace_set_task_runner(_run)
    if library.__name__ == "torch" and getattr(getattr(library, "version", None), "cuda", None):
        with _guarded("roles"):
            if _setting("ALLOTRACE_ROLES") != "0" and hasattr(library, "_C"):
                watch_torch(Torch(library))


def watch_torch(torch: Torch) -> None:
    global _torch, _models
    _torch, _models = torch, Models(torch)


def record_holders() -> None:
    """Record which variables hold the tensors and arrays that are alive now. Does nothing unless recording."""
    _walk_if_recording("request")


def _walk_if_recording(reason: str) -> None:
    if native.journal_path() and not _is_busy:
        with _guarded("holders"):
            _walk(reason)


def end_recording() -> None:
    """Ctrl-C ends the walk, and the trace is still written. The next recording starts with no task delayed."""
    global _spent_on_ends
    threading, began = sys.modules.get("threading"), time.monotonic()
    # A test suite makes a recording for each test. The program's own end always gets its walk.
    is_exiting = not threading or not threading.main_thread().is_alive()
    with suppress(KeyboardInterrupt):
        if is_exiting or _spent_on_ends < 2 * WALK_SECONDS + SHARE_FOR_ENDS * (began - _imported):
            _walk_if_recording("exit")
        elif _models and native.journal_path():
            with _guarded("roles"):
                _models.find_roles()
    _spent_on_ends += time.monotonic() - began
    _runs_left.update(FREE_RUNS)
    for task in FREE_RUNS:
        recorder().allotrace_delay_task(task, 0)


@contextmanager
def _guarded(what: str) -> Iterator[None]:
    """Our objects must start no collection, which would change when the program's garbage is freed."""
    global _is_busy
    was_collecting, _is_busy = gc.isenabled(), True
    gc.disable()
    try:
        with _torch.quietly() if _torch else nullcontext():
            yield
    except Exception as error:
        native.notice(f"{what} could not be recorded ({type(error).__name__}: {error}).")
    finally:
        _is_busy = False
        if was_collecting:
            gc.enable()


def _walk(reason: str) -> None:
    if not (arrays := Arrays(_torch)) or not _walk_seconds():
        if _models:
            _models.find_roles()
        return
    with closing(Walk(_torch, arrays, _walk_seconds())) as walk:
        optimizers = family(_torch.optimizer) if _torch else []
        found = instances(gc.get_objects(), {*arrays.classes, *map(id, optimizers)})
        if _models:
            _models.find_roles(found)
        walk.of_everything(reason, found)


def _walk_garbage(generation: int) -> None:
    objects, arrays = young_objects(generation), Arrays(_torch)
    if any(array and array.address for array in map(arrays.read, arrays.among(objects))):
        with closing(Walk(_torch, arrays, _walk_seconds())) as walk:
            if walk.of_garbage(objects):
                recorder().allotrace_garbage_was_found()


def _run(tasks: int, generation: int) -> None:
    if _is_busy or sys.is_finalizing():
        return
    work: dict[int, tuple[str, Callable[[], None]]] = {
        WALK_AFTER_FAILURE: ("holders", lambda: _walk("failure")),
        WALK_GARBAGE: ("holders", lambda: _walk_garbage(generation)),
    }
    if _models:
        work = {
            NAME_MODULES: ("modules", _models.name_running_modules),
            FIND_ROLES: ("roles", _models.find_roles),
        } | work
    for task, (what, function) in work.items():
        if tasks & task:
            began = time.perf_counter_ns()
            with _guarded(what):
                function()
            _runs_left[task] -= 1
            if _runs_left[task] <= 0:
                recorder().allotrace_delay_task(task, REST * (time.perf_counter_ns() - began))
    if tasks & WALK_ON_REQUEST:
        record_holders()
        recorder().allotrace_answer_request()
