"""The event table, one NumPy array per column."""

from dataclasses import dataclass, field, fields
from functools import reduce
from operator import ior
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.compat import Self
from allotrace.native.bridge import Argument
from allotrace.native.layout import Field, as_field, layout_id, record
from allotrace.trace.schema import NONE, Memory, Op

Rows = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]


def _column(member: Any, default: int = 0) -> Any:
    return field(metadata={"field": as_field(member)._replace(default=default)})


@dataclass
class Events:
    """An event's id is its row."""

    time: NDArray[np.int64] = _column("i8")  # ns since the recording began; never decreases
    duration: NDArray[np.int64] = _column("i8")  # ns until the call returned to the host
    op: NDArray[np.uint8] = _column(Op)
    name: NDArray[np.int32] = _column("i4")  # index into Trace.names: the function that was called
    label: NDArray[np.int32] = _column("i4")  # index into Trace.labels: the kernel or the mark
    thread: NDArray[np.int32] = _column("i4")
    device: NDArray[np.int16] = _column("i2")
    stream: NDArray[np.int32] = _column("i4", NONE)
    cuda_event: NDArray[np.int32] = _column("i4", NONE)
    graph: NDArray[np.int32] = _column("i4", NONE)
    result: NDArray[np.int16] = _column("i2")
    flags: NDArray[np.uint32] = _column("u4")
    pool: NDArray[np.int16] = _column("i2")  # index into Meta.pools: who serves this block; 0 is CUDA itself
    within: NDArray[np.int16] = _column("i2")  # the pool that made this call; 0 is the program
    block: NDArray[np.int32] = _column("i4", NONE)
    address: NDArray[np.uint64] = _column("u8")
    size: NDArray[np.uint64] = _column("u8")
    memory: NDArray[np.uint8] = _column(Memory)
    source: NDArray[np.uint64] = _column("u8")
    source_memory: NDArray[np.uint8] = _column(Memory)
    value: NDArray[np.int64] = _column("i8")
    stack: NDArray[np.int32] = _column("i4", NONE)
    origin: NDArray[np.int32] = _column("i4", NONE)  # in a replay, the row of the recording that this repeats

    @classmethod
    def of(cls, count: int, **columns: Any) -> Self:
        """`count` events. A column is an array or one value for all; the rest take their defaults."""
        if unknown := columns.keys() - COLUMNS.keys():
            raise TypeError(f"no such column: {', '.join(sorted(unknown))}")
        arrays = {}
        for name, dtype in COLUMNS.items():
            arrays[name] = np.zeros(count, dtype)
            if name in columns or DEFAULTS[name]:
                arrays[name][:] = columns.get(name, DEFAULTS[name])
        return cls(**arrays)

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: slice | Rows | Mask) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i":
            rows = rows.astype(np.intp, copy=False)  # once, and not for each column
            return type(self)(**{name: getattr(self, name).take(rows) for name in COLUMNS})  # quicker than indexing
        return type(self)(**{name: getattr(self, name)[rows] for name in COLUMNS})

    def where(self, *ops: int) -> Rows:
        """The rows of these operations, whatever their result."""
        return np.flatnonzero(self.is_any(*ops))

    def is_any(self, *ops: int) -> Mask:
        """Whether each row is one of these operations."""
        if 0 < len(ops) <= 6:  # comparing is several times faster than looking up
            return np.asarray(reduce(ior, (self.op == np.uint8(op) for op in ops)))
        wanted = np.zeros(256, bool)
        wanted[list(ops)] = True
        return wanted[self.op]

    def has(self, flag: int, rows: Rows | int | slice = slice(None)) -> Mask:
        """Whether each row carries any bit of `flag`."""
        flags = self.flags[rows]
        return np.asarray(np.bitwise_and(flags, np.uint32(flag), out=np.empty(flags.shape, bool), casting="unsafe"))


FIELDS: Final[dict[str, Field]] = {f.name: f.metadata["field"] for f in fields(Events)}
COLUMNS: Final[dict[str, np.dtype[Any]]] = {name: np.dtype(field.dtype) for name, field in FIELDS.items()}
DEFAULTS: Final[dict[str, int]] = {name: int(field.default) for name, field in FIELDS.items()}

NATIVE_EVENT: Final = record("EventColumns", **FIELDS)
"""C++ gets a pointer to each of these fields' columns."""
_POINTERS: Final = np.dtype([("layout", "u8"), ("count", "i8"), *((name, "u8") for name in COLUMNS)])


def columns_of(events: Events) -> Argument:
    """The events, as the input of a native pass."""
    arrays = [np.ascontiguousarray(getattr(events, name), dtype) for name, dtype in COLUMNS.items()]
    if any(array.shape != (len(events),) for array in arrays):
        raise ValueError("the event columns differ in length")
    addresses = (array.ctypes.data for array in arrays)
    return Argument(_POINTERS, layout_id(NATIVE_EVENT), len(events), *addresses, arrays=arrays)
