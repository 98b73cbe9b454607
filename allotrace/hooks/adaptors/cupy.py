"""The adaptors for CuPy's device and pinned pools."""

import ctypes
import itertools
import sys
from types import GetSetDescriptorType, MethodDescriptorType, ModuleType
from typing import Any

from allotrace.hooks import limits, native
from allotrace.hooks.adaptors.compatibility import UnknownVersionError, notice_on_failure

TITLE = "CuPy"


def allocate(cupy: ModuleType, size: int) -> object:
    return cupy.empty(size, "uint8")


def attach(cupy: ModuleType) -> None:
    with notice_on_failure("the device pool", cupy):
        _attach_device(cupy)
    with notice_on_failure("the pinned pool", cupy):
        _attach_pinned(cupy)


def device_hook(cuda: Any) -> Any:
    """A MemoryHook whose methods are those of native/recorder/adaptors/cupy_hook.cpp."""
    method_at = native.recorder().allotrace_cupy_method
    method_at.argtypes, method_at.restype = [ctypes.c_int, ctypes.py_object], ctypes.py_object
    methods = itertools.takewhile(bool, (method_at(index, cuda.get_current_stream) for index in itertools.count()))
    return type("Hook", (cuda.MemoryHook,), {"name": "allotrace", **{method.__name__: method for method in methods}})()


def _exported(module: str, name: str, signature: bytes | None = None) -> int | None:
    """The address of a function that a Cython module shares with others; None if it lacks it or that C signature."""
    capsule = getattr(sys.modules.get(module), "__pyx_capi__", {}).get(name)
    if capsule is None:
        return None
    get_name, get_pointer = ctypes.pythonapi["PyCapsule_GetName"], ctypes.pythonapi["PyCapsule_GetPointer"]
    get_name.restype, get_pointer.restype = ctypes.c_char_p, ctypes.c_void_p
    actual = get_name(ctypes.py_object(capsule))
    return int(get_pointer(ctypes.py_object(capsule), actual)) if signature in (None, actual) else None


def _attach_device(cupy: ModuleType) -> None:
    """CuPy's hooks are per thread, so native/recorder/adaptors/cupy.cpp adds ours to each thread that uses the pool."""
    recorder, memory = native.recorder(), cupy.cuda.memory
    alloc_function = _exported("cupy.cuda.memory", "alloc")
    has_hooks = _exported("cupy.cuda.memory_hook", "_has_memory_hooks", b"int (int __pyx_skip_dispatch)")
    get_hooks = _exported("cupy.cuda.memory_hook", "get_memory_hooks", b"PyObject *(int __pyx_skip_dispatch)")
    hook = device_hook(cupy.cuda)
    if not (
        has_hooks and get_hooks and recorder.allotrace_watch_cupy(alloc_function, has_hooks, get_hooks, hook.name, hook)
    ):
        raise UnknownVersionError("its memory hooks have changed")
    limits.watch_cupy(cupy)
    get_stream = _exported("cupy_backends.cuda.stream", "get_current_stream_ptr", b"intptr_t (void)")
    malloc, address = memory.MemoryPool.malloc, getattr(memory.PooledMemory, "ptr", None)
    if get_stream and isinstance(malloc, MethodDescriptorType) and isinstance(address, GetSetDescriptorType):
        recorder.allotrace_add_cupy_shortcuts(alloc_function, malloc, memory.PooledMemory, address, get_stream)


def _attach_pinned(cupy: ModuleType) -> None:
    """This pool has no hooks, but each of its blocks is an instance of a plain Python class."""
    recorder = native.recorder()
    pool = recorder.allotrace_pool(b"cupy", b"pinned", 0)
    block_type = cupy.cuda.pinned_memory.PooledPinnedMemory
    original_init, original_free, no_stream = block_type.__init__, block_type.free, native.NO_STREAM

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        recorder.allotrace_pool_alloc(pool, self.ptr, self.size, no_stream, 0)

    def free(self: Any) -> None:
        if self.ptr:
            recorder.allotrace_pool_free(pool, self.ptr, self.size, no_stream, False)
        original_free(self)

    block_type.__init__ = __init__
    block_type.free = block_type.__del__ = free
