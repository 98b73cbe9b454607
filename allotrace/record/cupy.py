"""The adaptors for CuPy's device and pinned pools."""

import ctypes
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


def _device_hook(cupy: ModuleType) -> Any:
    recorder = native.recorder()
    pool = recorder.allotrace_pool(b"cupy", b"device", 0)
    log_alloc, log_free, at_work = (
        getattr(recorder, f"allotrace_pool_{name}") for name in ("alloc", "free", "at_work")
    )
    current_stream = cupy.cuda.get_current_stream

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[name-defined,misc]
        name = "allotrace"

        def alloc_preprocess(self, **_: int) -> None:
            at_work(pool)

        def alloc_postprocess(self, **_: int) -> None:
            at_work(0)

        def malloc_postprocess(self, size: int, mem_ptr: int, **_: int) -> None:
            if size:
                result = 0 if mem_ptr else native.OUT_OF_MEMORY
                log_alloc(pool, mem_ptr, min(size, sys.maxsize), current_stream().ptr, result)

        def free_preprocess(self, mem_ptr: int, **_: int) -> None:
            # The block goes back to the stream that it was allocated on, and the size given here is a rounded one.
            log_free(pool, mem_ptr, 0, native.NO_STREAM, False)

    return Hook()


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
    hook, get_hooks = _device_hook(cupy), hooks.get_memory_hooks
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
