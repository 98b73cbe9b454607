"""The adaptors for CuPy's device and pinned pools."""

import ctypes
import itertools
import sys
from types import ModuleType
from typing import Any

from allotrace.record import native
from allotrace.record.adaptors import UnknownVersionError, or_notice

_callbacks: list[object] = []  # native code holds pointers to these


def attach(cupy: ModuleType) -> None:
    with or_notice("the device pool", cupy):
        _attach_device(cupy)
    with or_notice("the pinned pool", cupy):
        _attach_pinned(cupy)


def device_hook(cuda: Any) -> Any:
    """A MemoryHook whose methods are those of native/recorder/cupy_hook.cpp."""
    method_at = native.recorder().allotrace_cupy_method
    method_at.argtypes, method_at.restype = [ctypes.c_int, ctypes.py_object], ctypes.py_object
    methods = itertools.takewhile(bool, (method_at(index, cuda.get_current_stream) for index in itertools.count()))
    return type("Hook", (cuda.MemoryHook,), {"name": "allotrace", **{method.__name__: method for method in methods}})()


def _exported(module: ModuleType, name: str) -> tuple[int, bytes]:
    """The address and C signature of a function that a Cython module shares with others."""
    capsule = ctypes.py_object(module.__pyx_capi__[name])
    get_name, get_pointer = ctypes.pythonapi["PyCapsule_GetName"], ctypes.pythonapi["PyCapsule_GetPointer"]
    get_name.restype, get_pointer.restype = ctypes.c_char_p, ctypes.c_void_p
    signature = get_name(capsule)
    return get_pointer(capsule, signature), signature


def _attach_device(cupy: ModuleType) -> None:
    """A hook belongs to one thread, so native/recorder/cupy.cpp has ours added to each that uses the pool."""
    hooks, memory = sys.modules["cupy.cuda.memory_hook"], sys.modules["cupy.cuda.memory"]
    has_hooks, signature = _exported(hooks, "_has_memory_hooks")
    if signature != b"int (int __pyx_skip_dispatch)":
        raise UnknownVersionError("its memory hooks have changed")
    hook, get_hooks = device_hook(cupy.cuda), hooks.get_memory_hooks
    add_hook = ctypes.PYFUNCTYPE(None)(lambda: get_hooks().__setitem__(hook.name, hook))
    _callbacks.append(add_hook)
    if not native.recorder().allotrace_watch_cupy(_exported(memory, "alloc")[0], has_hooks, add_hook):
        raise UnknownVersionError("its memory hooks have changed")


def _attach_pinned(cupy: ModuleType) -> None:
    """This pool has no hooks, but each of its blocks is an instance of a plain Python class."""
    recorder = native.recorder()
    pool = recorder.allotrace_pool(b"cupy", b"pinned", 0)
    block_type = cupy.cuda.pinned_memory.PooledPinnedMemory
    take, give_back, no_stream = block_type.__init__, block_type.free, native.NO_STREAM

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        take(self, *args, **kwargs)
        recorder.allotrace_pool_alloc(pool, self.ptr, self.size, no_stream, 0)

    def free(self: Any) -> None:
        if self.ptr:
            recorder.allotrace_pool_free(pool, self.ptr, self.size, no_stream, False)
        give_back(self)

    block_type.__init__ = __init__
    block_type.free = block_type.__del__ = free
