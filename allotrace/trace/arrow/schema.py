"""How a trace's columns are typed in the Arrow file. The writer and the reader both go by this."""

from functools import cache
from typing import Any, Final

import numpy as np
import pyarrow as pa

from allotrace.native.layout import Field, declaration_of
from allotrace.trace import side_tables
from allotrace.trace.events import FIELDS
from allotrace.trace.schema import POINTER, SHAPE

VERSION_KEY: Final = b"allotrace.format"
META_KEY: Final = b"allotrace.meta"

REQUIRED: Final = ("time", "op")
"""Any other column, and any field of a side table, may be absent from a file, and then takes its default."""

FORMAT_1_COLUMNS: Final = (
    *("time", "duration", "op", "name", "label", "thread", "device", "stream", "cuda_event", "graph", "result"),
    *("flags", "pool", "within", "block", "address", "size", "memory", "source", "source_memory", "value", "stack"),
    *("origin", "pointers", "shape", "frames"),
)
"""Every release has written these, so a file that lacks one has had it removed."""

COUNT_COLUMN: Final = "event_count"
"""Null but for the last event, where it is the number of events. It shows whether a file was filtered.

It is not in the metadata, which is written before the events are counted, and which other programs drop.
"""

TEXT: Final = pa.dictionary(pa.int32(), pa.string())
WORD: Final = pa.dictionary(pa.int8(), pa.string())
FRAME: Final = pa.struct([("file", TEXT), ("line", pa.int32()), ("function", TEXT), ("module", TEXT)])


def words_of(field: Field) -> list[str]:
    """The file spells an enum out, so that it can be queried without us."""
    return [member.name.lower() for member in field.enum or ()]


WORDS: Final = {name: words_of(field) for name, field in FIELDS.items() if field.enum}


def table_columns() -> dict[str, np.dtype[np.void]]:
    """The columns that hold a side table, as a list of records for each event."""
    return {"pointers": POINTER, "shape": SHAPE, **side_tables.SIDE_TABLES}


def record_fields(dtype: np.dtype[np.void]) -> dict[str, Field]:
    """The fields of a side table that the file holds. A record's row is that of its list."""
    return {name: field for name, field in declaration_of(dtype).fields.items() if name != "row"}


@cache
def arrow_type(field: Field) -> pa.DataType:
    return WORD if field.enum else TEXT if field == side_tables.TEXT else pa.from_numpy_dtype(np.dtype(field.dtype))


def file_schema() -> pa.Schema:
    types: dict[str, Any] = {name: arrow_type(field) for name, field in FIELDS.items()}
    types |= {"name": TEXT, "label": TEXT, "pointers": None, "shape": None, "frames": pa.list_(FRAME)}
    for name, dtype in table_columns().items():
        types[name] = pa.list_(pa.struct({key: arrow_type(field) for key, field in record_fields(dtype).items()}))
    return pa.schema(types | {COUNT_COLUMN: pa.int64()})
