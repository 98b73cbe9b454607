"""Looks at frames and objects without running their code: no property, `__getattr__`, `__hash__` or `__eq__`."""

import ctypes
import os
import sys
from functools import cache
from types import AsyncGeneratorType, CellType, CoroutineType, FrameType, GeneratorType
from typing import Any

from allotrace.hooks.facts.recorder import recorder
from allotrace.packages import installed_package

_FRAME_ATTRIBUTES = {id(GeneratorType): "gi_frame", id(CoroutineType): "cr_frame", id(AsyncGeneratorType): "ag_frame"}
_UNBOUND = object()
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_LIBRARY_FOLDERS = (_OWN_FOLDER, os.path.dirname(os.__file__) + os.sep, "<frozen ")

_get_dict = ctypes.pythonapi["PyObject_GenericGetDict"]
_get_dict.restype, _get_dict.argtypes = ctypes.py_object, [ctypes.c_void_p, ctypes.c_void_p]


def is_a(value: object, kind: Any) -> bool:
    """`isinstance` would ask the object for its `__class__`."""
    return issubclass(type(value), kind)


def of_type(kind: type, attribute: str) -> Any:
    """An attribute of a class, whatever its metaclass does."""
    return type.__dict__[attribute].__get__(kind)


def class_name(value: object) -> str:
    return str(of_type(type(value), "__name__"))


def attributes(value: object) -> dict[Any, Any]:
    """The object's own `__dict__`; empty if it has none."""
    if is_a(value, type):
        return dict(type.__dict__["__dict__"].__get__(value))
    if not of_type(type(value), "__dictoffset__"):
        return {}
    found: dict[Any, Any] = _get_dict(id(value), None)
    return found if is_a(found, dict) else {}


def entries(mapping: Any) -> list[tuple[Any, Any]]:
    """A copy, since another thread may be changing the dict."""
    return list(dict.items(mapping)) if is_a(mapping, dict) else []


def frame_of(value: Any) -> FrameType | None:
    """A frame itself, or that of a generator or coroutine."""
    attribute = _FRAME_ATTRIBUTES.get(id(type(value)))
    return getattr(value, attribute) if attribute else value if type(value) is FrameType else None


def variables(frame: FrameType) -> list[tuple[str, Any]]:
    """A function's local variables, and those that it shares with closures."""
    code, found = frame.f_code, []
    shared = (*code.co_cellvars, *code.co_freevars)
    names = (*code.co_varnames, *shared)
    # Before Python 3.11, an argument that a closure shares has two slots, and the first is empty.
    for index, name in enumerate(dict.fromkeys(names) if sys.version_info >= (3, 11) else names):
        value = recorder().allotrace_frame_local(frame, index, _UNBOUND)
        if name in shared and type(value) is CellType:
            try:
                value = value.cell_contents
            except ValueError:
                continue
        if value is not _UNBOUND:
            found.append((name, value))
    return found


@cache
def is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or bool(installed_package(file))


def thread_stacks() -> list[list[FrameType]]:
    """The program's frames in each thread, outermost first."""
    return list(map(_stack_from, sys._current_frames().values()))


def _stack_from(frame: FrameType | None) -> list[FrameType]:
    # Our own frames are left out. One that held itself would be a cycle, and keep the program's variables alive.
    stack = []
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN_FOLDER):
            stack.append(frame)
        frame = frame.f_back
    return stack[::-1]
