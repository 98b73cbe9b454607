"""Has the C library keep freed memory for work that makes the same large arrays again and again."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's names for mallopt
_KEEPING: Final = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
_USUAL: Final = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}
"""glibc stops adjusting its thresholds once any option is set. These are where large arrays would have taken them."""

_depth = 0


def is_reusing_memory() -> bool:
    return _depth > 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Otherwise a large array goes back to the kernel, which must clear every page of the next one.

    It changes the whole process, so it is only for the main thread of a command or of its workers.
    """
    global _depth
    _depth += 1
    try:
        _set_options(_KEEPING)
        yield
    finally:
        _depth -= 1
        if not _depth:
            _set_options(_USUAL)


def _set_options(options: dict[int, int]) -> None:
    with suppress(AttributeError):  # another C library
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
