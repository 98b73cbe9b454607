"""Attaches each allocator's adaptor when the program imports its library."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

from allotrace.hooks import native
from allotrace.hooks.import_watcher import ImportWatcher

_VERSIONED = ("cudf", "cupy", "jax", "numba", "rmm", "torch", "triton")

watcher = ImportWatcher()


class UnknownVersionError(Exception):
    """The library is not built the way that its adaptor relies on."""


@contextmanager
def or_notice(what: str, module: ModuleType) -> Iterator[None]:
    """An adaptor that fails must not take the program's import, or its first CUDA call, down with it."""
    try:
        yield
    except Exception as error:
        version = getattr(module, "__version__", "of unknown version")
        message = f"cannot see inside {what} of {module.__name__} {version} ({error}). Its CUDA calls are recorded."
        native.notice(message)
        native.note("notice", message)


def _attacher(name: str) -> Callable[[ModuleType], None]:
    def attach_one(module: ModuleType) -> None:
        note_versions()
        with or_notice("the pools", module):
            import_module(f"{__name__}.{name}").attach(module)

    return attach_one


@cache
def attach() -> None:
    """Once attached, an adaptor stays for the life of the process, and does nothing while no recording is on."""
    native.note("version.python", sys.version.split()[0])
    sys.meta_path.insert(0, watcher)
    for name in ("rmm", "torch", "cupy"):
        watcher.after(name, _attacher(name))
    watcher.after("distributed", lambda module: import_module("allotrace.hooks.adaptors.dask_worker").attach(module))


def note_versions() -> None:
    for name in _VERSIONED:
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            native.note(f"version.{name}", str(version), lasting=False)


def release(module: ModuleType) -> tuple[int, int]:
    major, minor = str(module.__version__).split(".")[:2]
    return int(major), int(minor)
