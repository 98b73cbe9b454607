"""Attaches each adaptor when the program imports its library."""

import sys
from functools import cache
from importlib import import_module
from types import ModuleType

from allotrace.hooks import native
from allotrace.hooks.adaptors.compatibility import notice_on_failure
from allotrace.hooks.import_watcher import watcher

ADAPTORS = {
    "rmm": "rmm",
    "cupy": "cupy",
    "torch": "torch",
    "distributed": "dask_worker",
}
"""From the name that a program imports to its adaptor's module in this package."""

_ALSO_VERSIONED = ("cudf", "jax", "numba", "triton")


def adaptor_for(library: str) -> ModuleType:
    return import_module(f"{__package__}.{ADAPTORS[library]}")


def _attach(library: ModuleType) -> None:
    note_versions()
    with notice_on_failure("the pools", library):
        adaptor_for(library.__name__).attach(library)
    with notice_on_failure("the arrays", library):
        import_module("allotrace.hooks.facts.tasks").attach(library)


def gather_last_facts() -> None:
    """Before a recording stops. A program that has imported no library with a pool has nothing to gather."""
    if tasks := sys.modules.get("allotrace.hooks.facts.tasks"):
        tasks.end_recording()


@cache
def attach_all() -> None:
    """Once attached, an adaptor stays for the life of the process, and does nothing while no recording is on."""
    native.note("version.python", sys.version.split()[0])
    sys.meta_path.insert(0, watcher)
    for library in ADAPTORS:
        watcher.after(library, _attach)


def note_versions() -> None:
    for name in sorted((*ADAPTORS, *_ALSO_VERSIONED)):
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            native.note(f"version.{name}", str(version), lasting=False)
