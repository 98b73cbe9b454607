"""The adaptors for PyTorch's allocators and its profiler; native/recorder/adaptors/torch*.cpp have the hooks."""

import ctypes
import os
from contextlib import suppress
from types import ModuleType

from allotrace.hooks import limits, native
from allotrace.hooks.adaptors.compatibility import UnknownVersionError, notice_on_failure, release
from allotrace.native.elf import Elf

TITLE = "PyTorch"
OLDEST = (2, 4)

ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
ATTACH = b"_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator27attachAllocatorTraceTrackerESt8function"
PUBLIC_HOOKS = (
    b"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
    b"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
    b"_ZN3c104cuda20getCurrentCUDAStreamEa",
    b"_ZNK3c104cuda10CUDAStream6streamEv",
)
HOST_ALLOCATORS = (
    ("libtorch_cpu.so", "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE"),
    ("libtorch_cuda.so", "_ZN2at4cuda23getCachingHostAllocatorEv"),  # before 2.8
)
_DEVICE_TYPE_CUDA = 1


def allocate(torch: ModuleType, size: int) -> object:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def attach(torch: ModuleType) -> None:
    if not torch.version.cuda:
        return
    if release(torch) < OLDEST:
        raise UnknownVersionError("the adaptor needs {}.{} or later".format(*OLDEST))
    with notice_on_failure("the pinned allocator", torch):
        _attach_pinned()
    native.blocking_recorder().allotrace_share_cupti(b"libtorch_cpu.so")

    def attach_device() -> None:
        with notice_on_failure("the device allocator", torch):
            _attach_device(torch)

    # A tracker is kept for each device, and there are none until PyTorch starts CUDA.
    torch.cuda._lazy_call(attach_device)


def _loaded(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)


def _attach_pinned() -> None:
    for library, symbol in HOST_ALLOCATORS:
        if get_allocator := getattr(_loaded(library), symbol, None):
            get_allocator.restype, get_allocator.argtypes = ctypes.c_void_p, [ctypes.c_int8]
            allocator = get_allocator(_DEVICE_TYPE_CUDA)
            if allocator and native.blocking_recorder().allotrace_watch_torch_pinned(allocator):
                return
    raise UnknownVersionError("it cannot be hooked")


def _attach_device(torch: ModuleType) -> None:
    # The async backend, a pluggable allocator and no caching at all show each block through CUDA's or RMM's calls.
    if torch.cuda.get_allocator_backend() != "native" or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        return
    limits.watch_torch(torch)
    allocator = ctypes.addressof(ctypes.c_void_p.in_dll(_loaded("libc10_cuda.so"), ALLOCATOR))
    names = (ctypes.c_char_p * len(PUBLIC_HOOKS))(*PUBLIC_HOOKS)
    if not native.blocking_recorder().allotrace_watch_torch(allocator, _attach_function(torch, allocator), names):
        raise UnknownVersionError("it makes no reports to its profiler")


def _attach_function(torch: ModuleType, allocator: int) -> int | None:
    """It is virtual and not exported. Its place in the table differs between releases; its name does not."""
    with suppress(OSError, ValueError):
        elf = Elf(os.path.join(os.path.dirname(str(torch.__file__)), "lib", "libc10_cuda.so"))
        function, anchor = elf.address_of(ATTACH), elf.address_of(ALLOCATOR.encode())
        if function and anchor:
            return allocator - anchor + function
    return None
