"""Hands NumPy tables to the analysis library, and takes its tables back. engine/tables.hpp is the other side."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from allotrace.native import library_path
from allotrace.native.layout import Field, aligned_record, layout_id


class Status(IntEnum):
    """What a native function returns."""

    OK = 0
    OUT_OF_MEMORY = 1
    WRONG_LAYOUT = 2
    FAILED = 3


TABLE: Final = aligned_record("Table", data=Field("u8", "void*"), count="i8", layout="u8")
MAX_OUTPUTS: Final = 8
OUTPUTS: Final = aligned_record("Outputs", count="i8", tables=Field(TABLE, length=MAX_OUTPUTS))


class Argument:
    """A struct for ctypes to pass by address, with the arrays that it points into, which must outlive the call."""

    def __init__(self, dtype: np.dtype[np.void], *values: object, arrays: object = None) -> None:
        self.struct, self._arrays = np.array([values], dtype) if values else np.zeros(1, dtype), arrays
        self._as_parameter_ = ctypes.c_void_p(self.struct.ctypes.data)


@cache
def engine() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path("engine"))
    library.allotrace_free.argtypes, library.allotrace_free.restype = [ctypes.c_void_p], None
    return library


def view_of(table: NDArray[Any]) -> Argument:
    """An input table. The pass refuses it unless its records are those that the pass was built for."""
    table = np.ascontiguousarray(table)
    return Argument(TABLE, table.ctypes.data, len(table), layout_id(table.dtype), arrays=table)


def check_status(name: str, status: int) -> None:
    if status == Status.OUT_OF_MEMORY:
        raise MemoryError(f"the {name} pass ran out of memory")
    if status == Status.WRONG_LAYOUT:
        raise RuntimeError(f"the {name} pass was built for other records. Run `make generate`, and build it again.")
    if status:
        raise RuntimeError(f"the {name} pass failed")


class _NativeMemory:
    """A table that a pass allocated. It is freed with the last array that views it."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._free = address, engine().allotrace_free
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}

    def __del__(self) -> None:
        self._free(self._address)


def run_pass(name: str, inputs: Sequence[Any], outputs: Sequence[DTypeLike]) -> list[NDArray[Any]]:
    """No Python code runs inside a pass: ctypes would swallow a Ctrl-C that arrived in a callback."""
    result, dtypes = Argument(OUTPUTS), [np.dtype(dtype) for dtype in outputs]
    check_status(name, getattr(engine(), f"allotrace_{name}")(*inputs, result))
    tables = result.struct["tables"][0][: result.struct["count"][0]].tolist()
    if [layout for _, _, layout in tables] != [layout_id(dtype) for dtype in dtypes]:
        check_status(name, Status.WRONG_LAYOUT)
    return [
        np.asarray(_NativeMemory(address, count * dtype.itemsize)).view(dtype)
        for (address, count, _), dtype in zip(tables, dtypes, strict=True)
    ]


def return_freed_memory() -> None:
    """glibc holds on to freed arrays of under 32 MB, which add up to a tenth of a large analysis."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def demangle(symbol: str) -> str:
    """The C++ name of a symbol; anything else comes back unchanged."""
    if not symbol.startswith("_Z"):
        return symbol
    buffer = ctypes.create_string_buffer(1 << 14)
    done = engine().allotrace_demangle(symbol.encode(errors="replace"), buffer, len(buffer))
    return buffer.value.decode(errors="replace") if done else symbol
