"""How a trace's columns are typed in the Arrow file. The writer and the reader both go by this."""

from typing import Any, Final

import numpy as np
import pyarrow as pa

from allotrace.trace.events import COLUMNS
from allotrace.trace.schema import POINTER, SHAPE, Memory, Op

VERSION_KEY: Final = b"allotrace.format"
META_KEY: Final = b"allotrace.meta"

TEXT: Final = pa.dictionary(pa.int32(), pa.string())
WORD: Final = pa.dictionary(pa.int8(), pa.string())

_MEMORY_WORDS = [memory.name.lower() for memory in Memory]
WORDS: Final = {"op": [op.name.lower() for op in Op], "memory": _MEMORY_WORDS, "source_memory": _MEMORY_WORDS}
"""Columns that hold an enum. The file spells it out, so that it can be queried without us."""


def _type(name: str, dtype: np.dtype[Any]) -> pa.DataType:
    if name in WORDS:
        return WORD
    return TEXT if name in ("name", "label") else pa.from_numpy_dtype(dtype)


def _record(dtype: np.dtype[np.void]) -> pa.DataType:
    return pa.struct([(name, _type(name, dtype[name])) for name in dtype.names or () if name != "row"])


FRAME: Final = pa.struct([("file", TEXT), ("line", pa.int32()), ("function", TEXT), ("module", TEXT)])

SCHEMA: Final = pa.schema(
    [
        *((name, _type(name, dtype)) for name, dtype in COLUMNS.items()),
        ("pointers", pa.list_(_record(POINTER))),
        ("shape", pa.list_(_record(SHAPE))),
        ("frames", pa.list_(FRAME)),
    ]
)
