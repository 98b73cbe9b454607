"""The adaptor for RMM. The native recorder hooks the releases it knows; the rest get a callback resource."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from allotrace.hooks import native
from allotrace.hooks.import_watcher import watcher

TITLE = "RMM"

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


def allocate(rmm: ModuleType, size: int) -> object:
    return rmm.DeviceBuffer(size=size)


def is_hooked_natively() -> bool:
    return bool(native.blocking_recorder().allotrace_watch_rmm())


def attach(rmm: ModuleType) -> None:
    if is_hooked_natively():
        # Libraries such as cuDF have their own copies of RMM's function tables, so each import may bring more to hook.
        watcher.on_any_import = native.recorder().allotrace_watch_rmm
        return
    _wrap_current_resources(rmm)
    native.notice(
        f"RMM {rmm.__version__} is recorded through a callback resource, which takes the GIL and sees only what is "
        "allocated through the current device resource."
    )


def logging_callbacks(upstream: Any) -> tuple[Callable[..., int], Callable[..., None]]:
    """The two functions of a CallbackMemoryResource that logs what it passes on."""
    resource = upstream
    while type(resource).__name__ not in _KINDS and hasattr(resource, "get_upstream"):
        resource = resource.get_upstream()
    recorder = native.recorder()
    pool = recorder.allotrace_pool(b"rmm", _KINDS.get(type(resource).__name__, "other").encode(), id(resource))

    def handle(stream: tuple[Any, ...]) -> int:
        # Older releases pass no stream. Guessing one could invent a race.
        return int(stream[0].__cuda_stream__()[1]) if stream else native.NO_STREAM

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
    """Put a logging resource over each device's current one, and hide it from the functions that return those."""
    get_resource, set_resource = rmm.mr.get_per_device_resource, rmm.mr.set_per_device_resource

    class Logged(rmm.mr.CallbackMemoryResource):  # type: ignore[name-defined,misc]
        def __init__(self, upstream: Any) -> None:
            super().__init__(*logging_callbacks(upstream))
            self.upstream = upstream

    def wrap(device: int) -> None:
        if not isinstance(resource := get_resource(device), Logged):
            set_resource(device, Logged(resource))

    def after(function: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def both(*args: Any, **kwargs: Any) -> Any:
            return step(function(*args, **kwargs))

        return both

    def wrap_all(result: Any) -> Any:
        for device in rmm.mr.get_log_filenames():  # its keys are the devices that have a resource
            wrap(device)
        return result

    def unwrapped(resource: Any) -> Any:
        return resource.upstream if isinstance(resource, Logged) else resource

    for name in ("set_per_device_resource", "set_current_device_resource"):
        setattr(rmm.mr, name, after(getattr(rmm.mr, name), wrap_all))
    for name in ("get_per_device_resource", "get_current_device_resource"):
        setattr(rmm.mr, name, after(getattr(rmm.mr, name), unwrapped))
    for name in ("get_per_device_resource_type", "get_current_device_resource_type"):
        if hasattr(rmm.mr, name):
            setattr(rmm.mr, name, after(getattr(rmm.mr, name.removesuffix("_type")), type))
    for module in (rmm, sys.modules["rmm.rmm"]):
        vars(module)["reinitialize"] = after(module.reinitialize, wrap_all)
    wrap(0)
