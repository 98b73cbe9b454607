"""Hands NumPy columns to the analysis library, and takes its tables back."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from allotrace.native import library_path

if TYPE_CHECKING:
    from allotrace.trace.events import Events

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@cache
def engine() -> ctypes.CDLL:
    return ctypes.CDLL(library_path("engine"))


def _words(words: Sequence[int], keep: object) -> Any:
    packed: Any = (ctypes.c_uint64 * len(words))(*words)
    packed.keep = keep  # the arrays must outlive the call
    return packed


def columns_of(events: "Events") -> Any:
    """A `Columns` of engine/columns.hpp."""
    from allotrace.trace.events import COLUMNS

    arrays = [np.ascontiguousarray(getattr(events, name), dtype) for name, dtype in COLUMNS.items()]
    if any(array.shape != (len(events),) for array in arrays):
        raise ValueError("the event columns differ in length")
    return _words([len(events), *(array.ctypes.data for array in arrays)], arrays)


def view_of(table: NDArray[Any], dtype: DTypeLike) -> Any:
    """A `View` of engine/columns.hpp."""
    table = np.ascontiguousarray(table, dtype)
    return _words([table.ctypes.data, len(table)], table)


def return_freed_memory() -> None:
    """glibc holds on to freed arrays of under 32 MB, which add up to a tenth of a large analysis."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def run_pass(name: str, inputs: Sequence[Any], outputs: Sequence[DTypeLike]) -> list[NDArray[Any]]:
    """Call a pass, which asks for room for each of its output tables in turn."""
    tables: list[NDArray[Any]] = []

    def allocate(count: int, item_size: int) -> int:
        dtype = np.dtype(outputs[len(tables)])
        if dtype.itemsize != item_size:
            return 0
        try:
            tables.append(np.empty(count, dtype))
        except MemoryError:
            return 0
        return int(tables[-1].ctypes.data)

    failed = getattr(engine(), f"allotrace_{name}")(*map(ctypes.byref, inputs), _Allocate(allocate))
    if failed or len(tables) != len(outputs):
        raise MemoryError(f"the {name} pass ran out of memory, or the native library is out of date")
    return tables


def demangle(symbol: str) -> str:
    """The C++ name of a symbol; anything else comes back unchanged."""
    if not symbol.startswith("_Z"):
        return symbol
    buffer = ctypes.create_string_buffer(1 << 14)
    done = engine().allotrace_demangle(symbol.encode(errors="replace"), buffer, len(buffer))
    return buffer.value.decode(errors="replace") if done else symbol
