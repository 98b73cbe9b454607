"""The native loop that does a replay's frequent steps; see replay/gpu/loop.cpp."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.native.bridge import check_status, engine, view_of
from allotrace.native.layout import Field, aligned_record
from allotrace.replay.gpu.driver import Device, check_result
from allotrace.replay.gpu.steps import Action
from allotrace.replay.libraries.base import RealAllocator
from allotrace.units import MIB

SCRATCH_BYTES: Final = 16 * MIB
"""A pinned buffer stands for the far side of a copy, so no longer copy than this leaves the device."""

DRIVER_FUNCTIONS: Final = {
    "cuStreamSynchronize": "Handle",
    "cuStreamWaitEvent": "Handle, Handle, unsigned",
    "cuEventCreate": "Handle*, unsigned",
    "cuEventRecord": "Handle, Handle",
    "cuEventSynchronize": "Handle",
    "cuEventDestroy_v2": "Handle",
    "cuCtxSynchronize": "",
    "cuMemcpyAsync": "uint64_t, uint64_t, size_t, Handle",
    "cuMemsetD8Async": "uint64_t, unsigned char, size_t, Handle",
    "cuLaunchKernel": f"Handle, {'unsigned, ' * 7}Handle, void**, void**",
}
"""Each with the types of its parameters."""

LOOP_SETTING: Final = aligned_record(
    "LoopSetting",
    **{name: Field("u8", f"Function<int({parameters})>") for name, parameters in DRIVER_FUNCTIONS.items()},
    touch_kernel=Field("u8", "Handle"),
    allocate=Field("u8", "Function<uint64_t(size_t, int, Handle)>"),
    deallocate=Field("u8", "Function<void(uint64_t, size_t, int, Handle)>"),
    stamp=Field("u8", "Function<void(int)>"),
    addresses=Field("u8", "uint64_t*"),
    position=Field("u8", "volatile int64_t*"),  # another process watches it
    scratch="u8",
    scratch_bytes="u8",
    actions="u8",  # a bit for each that is the loop's to do
    allocator_ns="i8",
)

_CALLS: Final = {
    Action.SYNC_STREAM,
    Action.WAIT,
    Action.RECORD,
    Action.SYNC_EVENT,
    Action.DESTROY_EVENT,
    Action.SYNC_DEVICE,
    Action.COPY,
    Action.MEMSET,
    Action.LAUNCH,
}
_OUT_OF_MEMORY: Final = -1


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class Loop:
    def __init__(
        self,
        device: Device,
        allocator: RealAllocator,
        tables: tuple[NDArray[np.void], NDArray[np.void], NDArray[np.uint64], NDArray[np.int64]],
        stamp: Callable[[int], object] | None,
    ) -> None:
        """`tables` are the steps, the touches, the addresses and the position. `stamp` is a ctypes function."""
        own = allocator.c_functions
        self.actions = frozenset(_CALLS | ({Action.ALLOCATE, Action.RELEASE} if own else set()))
        """The steps that it does."""
        functions = [device.c_function(name) for name in DRIVER_FUNCTIONS]
        words = [*map(_address, functions), device.kernel("touch"), *map(_address, [*(own or (None, None)), stamp])]
        words += [table.ctypes.data for table in tables[2:]]
        words += [device.malloc_pinned(SCRATCH_BYTES), SCRATCH_BYTES, sum(1 << action for action in self.actions), 0]
        self._setting = np.array([tuple(words)], LOOP_SETTING)
        views = [view_of(table) for table in (self._setting, *tables[:2])]
        self._kept = (functions, own, stamp, tables, views)
        self._message = ctypes.create_string_buffer(1024)

        library = engine()
        library.allotrace_loop_set_stream.argtypes = [c_void_p, c_int32, c_uint64]
        library.allotrace_loop_run.argtypes = [c_void_p, c_int64, c_int64, c_char_p, c_size_t]
        self._loop, self._run = c_void_p(), library.allotrace_loop_run
        check_status("replay", library.allotrace_loop_new(*views, ctypes.byref(self._loop)))
        weakref.finalize(self, library.allotrace_loop_delete, self._loop)

    @property
    def allocator_ns(self) -> int:
        return int(self._setting["allocator_ns"][0])

    def set_stream(self, stream: int, handle: int) -> None:
        """A handle of 0 ends it."""
        check_status("replay", engine().allotrace_loop_set_stream(self._loop, stream, handle))

    def run(self, start: int, stop: int) -> None:
        """Ends early before a step that is not one of its `actions`. The position is that of the last step begun."""
        result = self._run(self._loop, start, stop, self._message, len(self._message))
        if result < 0:
            words = self._message.value.decode(errors="replace")
            raise (MemoryError if result == _OUT_OF_MEMORY else RuntimeError)(words)
        if result:
            check_result(result)
