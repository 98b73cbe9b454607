"""The few driver calls that a replay makes, with plain integers for handles and addresses."""

import ctypes
from collections.abc import Sequence
from typing import Any

from allotrace.replay.gpu.kernels import PTX, TOUCHED


class CudaError(Exception):
    pass


def _checked(answer: Sequence[Any]) -> Any:
    if answer[0]:
        raise (MemoryError if int(answer[0]) == 2 else CudaError)(getattr(answer[0], "name", answer[0]))
    return answer[-1]


def check_result(result: int) -> None:
    """For a call that was made from native code."""
    from cuda.bindings import driver

    _checked([driver.CUresult(result)])


class Device:
    def __init__(self) -> None:
        from cuda.bindings import driver

        self._driver = driver
        _checked(driver.cuInit(0))
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(0))))
        module = _checked(driver.cuModuleLoadData(PTX.encode() + b"\0"))
        names = ("touch", "hold", "stamp", "probe")
        self._kernels = {name: _checked(driver.cuModuleGetFunction(module, name.encode())) for name in names}
        self._words: Any = (ctypes.c_uint64 * TOUCHED)()
        start = ctypes.addressof(self._words)
        self._arguments = (ctypes.c_void_p * TOUCHED)(*range(start, start + 8 * TOUCHED, 8))
        # A kernel's first launch may wait for the whole device, which would undo a race.
        for name in names:
            self.launch(name, 0, [])
        self.sync()

    def c_function(self, name: str) -> Any:
        return ctypes.CDLL("libcuda.so.1")[name]

    def kernel(self, name: str) -> int:
        return int(self._kernels[name])

    def launch(self, kernel: str, stream: int, arguments: list[int], threads: int = 1) -> None:
        self._words[:] = arguments + [0] * (TOUCHED - len(arguments))
        table = ctypes.addressof(self._arguments)
        _checked(self._driver.cuLaunchKernel(self._kernels[kernel], 1, 1, 1, threads, 1, 1, 0, stream, table, 0))

    def free_bytes(self) -> int:
        answer = self._driver.cuMemGetInfo()
        _checked(answer)
        return int(answer[1])

    def malloc(self, size: int) -> int:
        return int(_checked(self._driver.cuMemAlloc(size)))

    def malloc_pinned(self, size: int) -> int:
        return int(_checked(self._driver.cuMemAllocHost(size)))

    def free(self, address: int) -> None:
        _checked(self._driver.cuMemFree(address))

    def memset(self, target: int, size: int, stream: int) -> None:
        _checked(self._driver.cuMemsetD8Async(target, 0, size, stream))

    def prefetch(self, address: int, size: int, to_host: bool, stream: int) -> None:
        driver = self._driver
        place, kinds = driver.CUmemLocation(), driver.CUmemLocationType
        place.type = kinds.CU_MEM_LOCATION_TYPE_HOST if to_host else kinds.CU_MEM_LOCATION_TYPE_DEVICE
        place.id = 0
        # It fails on memory that is not managed, which the replay's trace shows.
        getattr(driver, "cuMemPrefetchAsync_v2", driver.cuMemPrefetchAsync)(address, size, place, 0, stream)

    def new_stream(self, non_blocking: bool) -> int:
        return int(_checked(self._driver.cuStreamCreate(int(non_blocking))))

    def destroy_stream(self, stream: int) -> None:
        _checked(self._driver.cuStreamDestroy(stream))

    def new_event(self) -> int:
        return int(_checked(self._driver.cuEventCreate(self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)))

    def record(self, event: int, stream: int) -> None:
        _checked(self._driver.cuEventRecord(event, stream))

    def is_done(self, event: int) -> bool:
        return int(self._driver.cuEventQuery(event)[0]) != 600

    def sync(self, stream: int | None = None) -> None:
        _checked(self._driver.cuCtxSynchronize() if stream is None else self._driver.cuStreamSynchronize(stream))

    def pool_of(self, address: int) -> Any:
        """The CUDA pool that a stream-ordered allocation came from."""
        attribute = self._driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        return _checked(self._driver.cuPointerGetAttribute(attribute, address))

    def peak_reserve(self, pool: Any) -> int:
        attribute = self._driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
        return int(_checked(self._driver.cuMemPoolGetAttribute(pool, attribute)))
