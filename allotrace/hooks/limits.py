"""Lets the recorder ask PyTorch and CuPy for their limits; see native/recorder/adaptors/limits.cpp.

A library that cannot be asked costs only that fact: a replay then estimates the room from a failure.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from allotrace.hooks import native
from allotrace.native.elf import Elf

_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_FRACTION = b"_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator17getMemoryFractionE"
_SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")


def watch_torch(torch: ModuleType) -> None:
    """Call this as PyTorch starts CUDA, if it has its native allocator."""
    with suppress(Exception):
        allocator = ctypes.c_void_p.in_dll(ctypes.CDLL("libc10_cuda.so", mode=os.RTLD_NOLOAD), _ALLOCATOR)
        elf = Elf(os.path.join(os.path.dirname(str(torch.__file__)), "lib", "libc10_cuda.so"))
        function, anchor = elf.address_of(_FRACTION), elf.address_of(_ALLOCATOR.encode())
        if function and anchor:
            address = ctypes.c_void_p(ctypes.addressof(allocator) - anchor + function)
            native.recorder().allotrace_ask_torch_for_limit(allocator, address)
    with suppress(Exception):
        # The settings can be read only with the GIL, which the allocator's hook must not wait for.
        for name in _SETTERS:
            if setter := getattr(torch._C, name, None):
                setattr(torch._C, name, _noting(setter))
        if getter := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
            _note(getter())
        elif not torch.cuda.is_initialized():  # later, a snapshot may take seconds
            _note(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def watch_cupy(cupy: ModuleType) -> None:
    with suppress(Exception):
        native.recorder().allotrace_ask_cupy_for_limit(ctypes.py_object(cupy.cuda.get_allocator))


def _note(settings: object) -> None:
    native.note("setting.torch_allocator", str(settings))


def _noting(setter: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(setter)
    def set_and_note(settings: str) -> Any:
        result = setter(settings)
        _note(settings)
        return result

    return set_and_note
