"""The adaptor for RMM. The native recorder hooks the releases it knows; the rest get a callback resource."""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from allotrace.hooks import native
from allotrace.hooks.adaptors.compatibility import UnknownVersionError, notice_on_failure, release
from allotrace.hooks.import_watcher import watcher

TITLE = "RMM"
CALLBACKS_HAVE_STREAMS = (24, 12)
"""Before this release, a callback resource is not told the stream, and so would move the program's requests off it."""

_KINDS = {
    "CudaMemoryResource": "cuda",
    "ManagedMemoryResource": "managed",
    "CudaAsyncMemoryResource": "async",
    "CudaAsyncViewMemoryResource": "async",
    "PoolMemoryResource": "pool",
    "ArenaMemoryResource": "arena",
    "BinningMemoryResource": "binning",
    "FixedSizeMemoryResource": "fixed",
    "SystemMemoryResource": "system",
}
_USE_RESOURCES = {
    "set_per_device_resource",
    "set_current_device_resource",
    "reinitialize",
    "enable_logging",
    "disable_logging",
    "get_log_filenames",
    "_flush_logs",
}


def allocate(rmm: ModuleType, size: int) -> object:
    return rmm.DeviceBuffer(size=size)


def is_hooked_natively() -> bool:
    return bool(native.blocking_recorder().allotrace_watch_rmm())


def attach(rmm: ModuleType) -> None:
    if is_hooked_natively():
        # Libraries such as cuDF have their own copies of RMM's function tables, so each import may bring more to hook.
        watcher.on_any_import = native.recorder().allotrace_watch_rmm
        return
    if release(rmm) < CALLBACKS_HAVE_STREAMS:
        raise UnknownVersionError("the adaptor needs {}.{} or later".format(*CALLBACKS_HAVE_STREAMS))
    _wrap_current_resources(rmm)
    native.notice(
        f"RMM {rmm.__version__} is recorded through a callback resource, which takes the GIL and sees only what is "
        "allocated through the current device resource."
    )


@functools.cache
def _handle_reader(stream_type: Any) -> Callable[[Any], int]:
    """A function that gives a stream's handle, or NO_STREAM: a guess could invent a race."""
    if hasattr(stream_type, "__cuda_stream__"):
        return lambda stream: int(stream.__cuda_stream__()[1])
    # Before 25.12 the handle is a private field. It is the one that has CUDA's values in the two default streams.
    module = sys.modules.get(stream_type.__module__)
    known = [getattr(module, name, None) for name in ("LEGACY_DEFAULT_STREAM", "PER_THREAD_DEFAULT_STREAM")]
    if all(type(stream) is stream_type for stream in known):
        for offset in range(object.__basicsize__, stream_type.__basicsize__, 8):
            if [_word_in(offset, stream) for stream in known] == [1, 2]:
                return functools.partial(_word_in, offset)
    return lambda _: native.NO_STREAM


def _word_in(offset: int, value: object) -> int:
    return ctypes.c_int64.from_address(id(value) + offset).value


def logging_callbacks(upstream: Any) -> tuple[Callable[..., int], Callable[..., None]]:
    """The two functions of a CallbackMemoryResource that logs what it passes on."""
    resource = upstream
    while type(resource).__name__ not in _KINDS and hasattr(resource, "get_upstream"):
        resource = resource.get_upstream()
    recorder = native.recorder()
    pool = recorder.allotrace_pool(b"rmm", _KINDS.get(type(resource).__name__, "other").encode(), id(resource))

    def handle(stream: tuple[Any, ...]) -> int:
        return _handle_reader(stream[0].__class__)(stream[0]) if stream else native.NO_STREAM

    def logged_allocate(size: int, *stream: Any) -> int:
        outer = recorder.allotrace_set_active_pool(pool)
        address, result = 0, native.OTHER_FAILURE
        try:
            address, result = upstream.allocate(size, *stream), 0
            return int(address)
        except MemoryError:
            result = native.OUT_OF_MEMORY
            raise
        finally:
            recorder.allotrace_set_active_pool(outer)
            if outer != pool:
                recorder.allotrace_pool_alloc(pool, address, size, handle(stream), result)

    def logged_deallocate(address: int, size: int, *stream: Any) -> None:
        outer = recorder.allotrace_set_active_pool(0)
        if outer != pool:
            recorder.allotrace_pool_free(pool, address, size, handle(stream), True)
        recorder.allotrace_set_active_pool(pool)
        try:
            upstream.deallocate(address, size, *stream)
        finally:
            recorder.allotrace_set_active_pool(outer)
            if outer != pool:
                recorder.allotrace_pool_freed()

    return logged_allocate, logged_deallocate


def _wrap_current_resources(rmm: ModuleType) -> None:
    """Put a logging resource over each device's current one, and hide it from the functions that look at those."""
    get_resource, set_resource = rmm.mr.get_per_device_resource, rmm.mr.set_per_device_resource
    devices = rmm.mr.get_log_filenames  # its keys are the devices that have a resource
    # C++ keeps a bare pointer to the resource of each block, and the program keeps only its own resource alive.
    wrappers: dict[int, Any] = {}

    class Logged(rmm.mr.CallbackMemoryResource):  # type: ignore[name-defined,misc]
        def __init__(self, upstream: Any) -> None:
            allocate, deallocate = logging_callbacks(upstream)
            self.upstream, self.blocks = upstream, (blocks := set[int]())

            def allocate_and_keep(*request: Any) -> int:
                blocks.add(address := allocate(*request))
                return address

            def forget_and_deallocate(address: int, *request: Any) -> None:
                blocks.discard(address)
                deallocate(address, *request)

            super().__init__(allocate_and_keep, forget_and_deallocate)

    def unwrapped(resource: Any) -> Any:
        return resource.upstream if isinstance(resource, Logged) else resource

    def wrap_all() -> None:
        for device in devices():
            resource = unwrapped(get_resource(device))
            wrappers[id(resource)] = wrappers.get(id(resource)) or Logged(resource)
            set_resource(device, wrappers[id(resource)])
        current = [get_resource(device) for device in devices()]
        for key in [key for key, wrapper in wrappers.items() if not any(wrapper.blocks) and wrapper not in current]:
            del wrappers[key]

    def unwrap_all() -> None:
        for device in devices():
            set_resource(device, unwrapped(get_resource(device)))

    def on_own_resources(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with notice_on_failure("the pools", rmm):
                unwrap_all()
            try:
                return function(*args, **kwargs)
            finally:
                with notice_on_failure("the pools", rmm):
                    wrap_all()

        return call

    def then(function: Callable[..., Any], step: Callable[[Any], Any]) -> Callable[..., Any]:
        return functools.wraps(function)(lambda *args, **kwargs: step(function(*args, **kwargs)))

    get_resource(0)  # which makes the default one
    wrap_all()
    for name in ("get_per_device_resource", "get_current_device_resource"):
        setattr(rmm.mr, name, getter := then(getattr(rmm.mr, name), unwrapped))
        if hasattr(rmm.mr, f"{name}_type"):
            setattr(rmm.mr, f"{name}_type", then(getter, type))
    for module in (rmm, rmm.mr, sys.modules["rmm.rmm"]):
        for name in _USE_RESOURCES & vars(module).keys():
            setattr(module, name, on_own_resources(getattr(module, name)))
