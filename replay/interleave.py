"""Lays an allocator's calls between the rows of a plan. interleave.cpp is the other side."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.native.bridge import run_pass, view_of
from allotrace.native.heap import untouched_zeros
from allotrace.native.layout import Field, aligned_record
from allotrace.trace.chunks import pieces
from allotrace.trace.events import COLUMNS, Mask, Rows

MERGED_COLUMN: Final = aligned_record(
    "MergedColumn",
    of_rows=Field("u8", "const void*"),
    of_calls=Field("u8", "const void*"),  # null if a call takes the value of the row that asked for it
    stride="i8",  # of those
    merged=Field("u8", "void*"),
    width="i8",
)


def call_keys(rows: Rows, follows: Mask) -> NDArray[np.int64]:
    """Where calls stand: each just before the row that asked for it, or just after."""
    return np.asarray(3 * rows.astype(np.int64) + 2 * follows - 1)


class Interleaving:
    """The plan's rows that are kept, and the calls. Calls with equal keys keep their order."""

    row_of: Rows
    """For each of the plan's rows, the new one, or NONE. `merge` sets it, and `calls`."""
    calls: Rows
    """The new row of each."""

    def __init__(self, is_kept: Mask, keys: NDArray[np.int64]) -> None:
        if len(keys) and not -1 <= keys.min() <= keys.max() <= 3 * len(is_kept) - 2:
            raise ValueError("a call was asked for by no row of the plan")
        self._is_kept, self._keys, self._count = is_kept, keys, int(np.count_nonzero(is_kept)) + len(keys)

    def merge(self, columns: Mapping[str, NDArray[Any]], of_calls: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """Some of the plan's columns, with the calls' laid in. Each of those may be one value for all.

        Where the calls lack a column, each is like the row that asked for it.
        """
        of_rows = {name: np.ascontiguousarray(column, COLUMNS[name]) for name, column in columns.items()}
        if any(column.shape != self._is_kept.shape for column in of_rows.values()):
            raise ValueError("the plan's columns differ in length")
        given = {name: np.asarray(of_calls[name], COLUMNS[name]) for name in of_rows.keys() & of_calls.keys()}
        merged, table = {}, []
        for name, column in of_rows.items():
            own = given.get(name)
            if _is_zero(column) and (own is None or _is_zero(own)):
                merged[name] = untouched_zeros(self._count, column.dtype)
                continue
            merged[name], strided = np.empty(self._count, column.dtype), (0, 0)
            if own is not None:
                strided = own.ctypes.data, np.broadcast_to(own, len(self._keys)).strides[0]
            table.append((column.ctypes.data, *strided, merged[name].ctypes.data, column.itemsize))
        inputs = self._is_kept, self._keys, np.array(table, MERGED_COLUMN)
        self.row_of, self.calls = run_pass("interleave", [*map(view_of, inputs)], ["i4", "i4"])
        return merged


def _is_zero(column: NDArray[Any]) -> bool:
    """Most columns show at once that they are not."""
    column = np.atleast_1d(column)
    return not any(np.bitwise_or.reduce(column[part]) for part in pieces(len(column)))
