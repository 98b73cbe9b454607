"""Declares the records that Python and C++ share. tools/generate_native.py writes the C++ structs from them."""

import zlib
from enum import Enum
from functools import cache
from typing import Any, Final, NamedTuple

import numpy as np


class Field(NamedTuple):
    """A member whose C++ type or default does not follow from its NumPy type."""

    dtype: Any
    cpp_type: str = ""
    default: int | str = 0  # a string is a C++ expression
    enum: type[Enum] | None = None
    length: int = 0  # of an array


class Record(NamedTuple):
    name: str
    fields: dict[str, Field]


ROW: Final = Field("i4", "Row", -1)
BLOCK_ID: Final = Field("i4", "BlockId", -1)
STREAM_ID: Final = Field("i4", "StreamId", -1)
INDEX: Final = Field("i4", default=-1)
"""A position in another table, or NONE."""

_RECORDS: Final[dict[np.dtype[np.void], Record]] = {}


def as_field(member: Any) -> Field:
    """From a NumPy type, another record, or an enum, which takes one byte."""
    if isinstance(member, Field):
        return member
    return Field("u1", enum=member) if isinstance(member, type) and issubclass(member, Enum) else Field(member)


def record(struct: str, /, **members: Any) -> np.dtype[np.void]:
    """The NumPy type of the packed C++ struct with this name."""
    return _declare(struct, members, aligned=False)


def aligned_record(struct: str, /, **members: Any) -> np.dtype[np.void]:
    """The same, padded as a compiler pads a struct."""
    return _declare(struct, members, aligned=True)


def _declare(struct: str, members: dict[str, Any], aligned: bool) -> np.dtype[np.void]:
    fields = {name: as_field(member) for name, member in members.items()}
    types = [(name, (field.dtype, field.length) if field.length else field.dtype) for name, field in fields.items()]
    dtype = np.dtype(types, align=aligned)
    _RECORDS[dtype] = Record(struct, fields)
    return dtype


def declaration_of(dtype: np.dtype[Any]) -> Record:
    return _RECORDS[dtype]


@cache
def layout_id(dtype: np.dtype[Any]) -> int:
    """Changes with any field's name, type or offset, and with the members of its enums. A scalar's is its size."""
    if not dtype.fields:
        return dtype.itemsize
    parts: list[object] = [dtype.itemsize]
    parts += [(name, kind.base.str, layout_id(kind.base), at) for name, (kind, at, *_) in dtype.fields.items()]
    for field in _RECORDS[dtype].fields.values() if dtype in _RECORDS else ():
        parts += [field.cpp_type, [(member.name, member.value) for member in field.enum or ()]]
    return zlib.crc32(repr(parts).encode())
