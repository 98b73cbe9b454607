"""Keeps a recording and its plan compressed in memory, while the replays that are made from them need the room."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.analysis.model.blocks import Blocks
from allotrace.trace.chunks import PIECE
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.trace import Trace

LEAST_PACKED: Final = 1 << 16
"""A shorter array is left as it is."""
_CODEC: Final = pa.Codec("lz4_raw")
_LEAST_RATIO: Final = 6
"""The codec is quick only for a column that it shrinks this much. For times it takes twenty times as long."""

Unpack = Callable[[], NDArray[Any]]


class _Packed:
    """An array that is asked for is unpacked, and stays so. The object's users see no difference."""

    packed: dict[str, Unpack]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("packed", ()):
            raise AttributeError(name)
        return vars(self).setdefault(name, self.packed[name]())


class _PackedEvents(_Packed, Events):
    def __len__(self) -> int:
        return len(self.op)

    def __getitem__(self, rows: Any) -> Any:
        return Events(**{name: column_of(self, name) for name in COLUMNS})[rows]


class _PackedTrace(_Packed, Trace):
    pass


class _PackedBlocks(_Packed, Blocks):
    pass


def pack(owner: Events | Trace | Blocks) -> None:
    """Its own large arrays. That is done in place, since many parts of an analysis hold the one object."""
    arrays = vars(owner)
    names = [name for name, value in arrays.items() if isinstance(value, np.ndarray) and len(value) >= LEAST_PACKED]
    names = [name for name in names if not hasattr(type(owner), name)]  # a default would be found in its place
    if not names or isinstance(owner, _Packed):
        return
    packed = arrays["packed"] = dict[str, Unpack]()
    owner.__class__ = {Events: _PackedEvents, Trace: _PackedTrace, Blocks: _PackedBlocks}[type(owner)]
    for name in names:
        packed[name] = _packed(arrays[name])
        del arrays[name]


def column_of(events: Events, name: str, is_copy: bool = False) -> NDArray[Any]:
    """It leaves a packed column packed. Only one that `is_copy` may be changed."""
    if isinstance(events, _Packed) and name not in vars(events):
        return events.packed[name]()
    column: NDArray[Any] = getattr(events, name)
    return column.copy() if is_copy else column


def _packed(array: NDArray[Any]) -> Unpack:
    if array.dtype.names:
        return partial(_records, len(array), array.dtype, {name: _packed(array[name]) for name in array.dtype.names})
    column = np.ascontiguousarray(array)
    dtype, size, sample = column.dtype, column.nbytes, column[len(column) // 2 :][:PIECE]
    if _LEAST_RATIO * len(_CODEC.compress(sample, asbytes=True)) <= sample.nbytes:
        data = _CODEC.compress(column, asbytes=True)  # an Arrow buffer would keep the room for the worst case
        # The C library's heap is NumPy's too. Arrow's own would keep what is freed for itself.
        return lambda: np.frombuffer(_CODEC.decompress(data, size, memory_pool=pa.system_memory_pool()), dtype)
    if dtype.itemsize > 1 and (sample[1:] >= sample[:-1]).all():
        steps = _narrowed(np.diff(column, prepend=dtype.type(0)))  # whatever wraps round, the sum wraps back
        return lambda: np.cumsum(values := steps.astype(dtype), out=values)
    narrow = _narrowed(column)
    return lambda: narrow.astype(dtype)


def _records(count: int, dtype: np.dtype[np.void], fields: dict[str, Unpack]) -> NDArray[np.void]:
    records = np.zeros(count, dtype)
    for name, unpack in fields.items():
        records[name] = unpack()
    return records


def _narrowed(column: NDArray[Any]) -> NDArray[Any]:
    low, high = int(column.min()), int(column.max())
    return column.astype(np.min_scalar_type(high if low >= 0 else min(low, -1 - high)))
