"""The adaptors for PyTorch's device and pinned allocators; native/recorder/adaptors/torch.cpp has the hooks."""

import ctypes
import os
from types import ModuleType

from allotrace.hooks import native
from allotrace.hooks.adaptors import limits
from allotrace.hooks.adaptors.compatibility import UnknownVersionError, notice_on_failure, release
from allotrace.native.elf import Elf

TITLE = "PyTorch"

# The releases whose TraceEntry and DataPtr are laid out as the hooks expect.
OLDEST, NEWEST = (2, 9), (2, 14)

_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_ATTACH = b"_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator27attachAllocatorTraceTrackerE"
_HOST_ALLOCATOR = "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE"
_DEVICE_TYPE_CUDA = 1


def allocate(torch: ModuleType, size: int) -> object:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def attach(torch: ModuleType) -> None:
    if not torch.version.cuda:
        return
    if not OLDEST <= release(torch) <= NEWEST:
        raise UnknownVersionError("the adaptor knows {}.{} to {}.{}".format(*OLDEST, *NEWEST))
    with notice_on_failure("the pinned allocator", torch):
        _attach_pinned()

    def attach_device() -> None:
        with notice_on_failure("the device allocator", torch):
            _attach_device(torch)

    # A tracker is kept for each device, and there are none until PyTorch starts CUDA.
    torch.cuda._lazy_call(attach_device)


def _loaded(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)


def _attach_pinned() -> None:
    get_allocator = _loaded("libtorch_cpu.so")[_HOST_ALLOCATOR]
    get_allocator.restype, get_allocator.argtypes = ctypes.c_void_p, [ctypes.c_int8]
    allocator = get_allocator(_DEVICE_TYPE_CUDA)
    if not allocator or not native.blocking_recorder().allotrace_watch_torch_pinned(allocator):
        raise UnknownVersionError("it cannot be hooked")


def _attach_device(torch: ModuleType) -> None:
    # The async backend, a pluggable allocator and no caching at all show each block through CUDA's or RMM's calls.
    if torch.cuda.get_allocator_backend() != "native" or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        return
    limits.watch_torch(torch)
    library = _loaded("libc10_cuda.so")
    allocator = ctypes.c_void_p.in_dll(library, _ALLOCATOR)
    # The function is virtual and not exported. Its place in the table differs between releases; its name does not.
    elf = Elf(os.path.join(os.path.dirname(str(torch.__file__)), "lib", "libc10_cuda.so"))
    function, anchor = elf.address_of(_ATTACH), elf.address_of(_ALLOCATOR.encode())
    if function is None or anchor is None:
        raise UnknownVersionError("its libc10_cuda.so has no symbol table")
    base = ctypes.addressof(allocator) - anchor
    if not native.blocking_recorder().allotrace_watch_torch(allocator.value, base + function):
        raise UnknownVersionError("it cannot be hooked")
