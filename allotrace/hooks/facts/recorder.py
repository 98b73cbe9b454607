"""The recorder's functions for facts; see native/recorder/facts/."""

import ctypes
from ctypes import c_char_p, c_int, c_int64, c_uint64, c_void_p, py_object
from functools import cache
from typing import Any

from allotrace.hooks import native

_SIGNATURES: dict[str, tuple[Any, list[type]]] = {
    "set_task_runner": (None, [py_object]),
    "set_frame_evaluator": (None, [py_object]),
    "delay_task": (None, [c_int, c_int64]),
    "on_collection": (None, [py_object, py_object]),
    "garbage_was_found": (None, []),
    "answer_request": (None, []),
    "frame_local": (py_object, [py_object, c_int, py_object]),
    "describe_tensors": (c_int, [py_object, py_object, c_int, c_int, c_char_p]),
    "tensor_address": (c_uint64, [c_void_p, c_int]),
    "tensor_bytes": (c_int64, [c_void_p]),
    "name_module": (c_int, [c_void_p, c_char_p]),
    "is_module_named": (c_int, [c_void_p]),
    "forget_module": (None, [c_void_p, py_object]),
}


@cache
def recorder() -> ctypes.CDLL:
    library = native.recorder()
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, f"allotrace_{name}")
        function.restype, function.argtypes = result, arguments
    return library
