"""Has the C library keep freed memory for work that makes the same large arrays again and again."""

import ctypes
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # glibc's names for mallopt
_KEEPING: Final = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL: Final = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
"""glibc stops adjusting its thresholds once any option is set. These are where large arrays would have taken them."""
_POPULATE_WRITE: Final = 23  # for madvise
_HUGE_PAGE: Final = 2 << 20

_depth = 0


def share_one_heap() -> None:
    """Threads that start from now on use the gaps in the main heap, and keep none of their own. It cannot be undone."""
    _set_options({_ARENA_MAX: 1})


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Otherwise a large array goes back to the kernel, which must clear every page of the next one.

    It changes the whole process, so it is only for the main thread of a command or of its workers.
    """
    global _depth
    _depth += 1
    try:
        share_one_heap()
        _set_options(_KEEPING)
        yield
    finally:
        _depth -= 1
        if not _depth:
            _set_options(_USUAL)


def prepare_memory(size: int) -> None:
    """Within `reusing_memory`: has another thread get the kernel to clear so many bytes for the work to come."""
    libc = ctypes.CDLL(None)
    if size < 8 * _HUGE_PAGE or not hasattr(libc, "malloc_trim"):
        return
    libc.malloc_trim(ctypes.c_size_t(0))  # what earlier threads left in their own heaps is of no use to the work
    libc.malloc.restype = ctypes.c_void_p
    if not (start := libc.malloc(ctypes.c_size_t(size))):
        return
    libc.free(ctypes.c_void_p(start))  # it stays in the heap, and the advice changes nothing that is put there

    def populate() -> None:
        # In steps, since the heap cannot grow during one. An older kernel refuses the first.
        for address in range(start - start % _HUGE_PAGE + _HUGE_PAGE, start + size - _HUGE_PAGE, _HUGE_PAGE):
            libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(_HUGE_PAGE), mmap.MADV_HUGEPAGE)
            if libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(_HUGE_PAGE), _POPULATE_WRITE):
                return

    with suppress(RuntimeError):  # no thread can be started
        threading.Thread(target=populate, daemon=True).start()


def untouched_zeros(count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """They take no memory until they are written. `np.zeros` is like that only when it is not given reused memory."""
    if count * dtype.itemsize < _HUGE_PAGE:
        return np.zeros(count, dtype)
    try:
        pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # reading them is then a few page faults
    return np.frombuffer(pages, dtype)


def _set_options(options: dict[int, int]) -> None:
    with suppress(AttributeError):  # another C library
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
