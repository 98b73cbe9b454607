"""Turns a batch's Arrow arrays into a trace's columns, side tables and stacks, and checks each index."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.trace.arrow.schema import record_fields, words_of
from allotrace.trace.side_tables import TEXT, Table, defaults
from allotrace.trace.stacks import Frame, Stacks, in_package


class TableReader:
    """Collects a side table from each batch's lists."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        # A bytearray grows in place, where joining the parts would hold them all twice.
        self._dtype, self._bytes = dtype, bytearray()
        self._text_ids: dict[str, NDArray[np.int32]] = {}

    def add(self, lists: pa.ListArray, first_row: int, texts: dict[str, int]) -> None:
        self._bytes += self.read(lists, first_row, texts).view(np.uint8).data

    def read(self, lists: pa.ListArray, first_row: int, texts: dict[str, int]) -> Table:
        """One batch's records. Texts that `texts` lacks are added to it."""
        if not len(lists.values):
            return np.zeros(0, self._dtype)
        lists.validate(full=True)
        flat = lists.flatten()
        records, lengths = defaults(self._dtype, len(flat)), lists.value_lengths().fill_null(0).to_numpy()
        records["row"] = np.repeat(np.arange(first_row, first_row + len(lists), dtype=np.int32), lengths)
        for name, field in record_fields(self._dtype).items():
            if flat.type.get_field_index(name) < 0:
                continue
            values = values_of(name, array := flat.field(name), words_of(field))
            if field == TEXT and name not in self._text_ids:
                self._text_ids[name] = np.array(
                    [texts.setdefault(text, len(texts)) for text in texts_of(array)], np.int32
                )
            records[name] = self._text_ids[name][values] if field == TEXT else values
        return records

    def finish(self) -> Table:
        return np.frombuffer(self._bytes, self._dtype)


def texts_of(array: pa.DictionaryArray) -> list[str]:
    return [text or "" for text in array.dictionary.to_pylist()]


def values_of(name: str, array: pa.Array, known: list[str] | None = None) -> NDArray[Any]:
    """For an enum, `known` lists its words, and the values are positions in that list."""
    if array.null_count:
        raise ValueError(f"its column {name!r} has nulls")
    if not pa.types.is_dictionary(array.type):
        return np.asarray(array.to_numpy(zero_copy_only=False))
    codes = np.asarray(array.indices.to_numpy())
    check_range(name, codes, 0, len(array.dictionary))
    if not known or (words := texts_of(array)) == known[: len(array.dictionary)]:
        return codes
    for code in np.unique(codes):
        if words[code] not in known:
            raise ValueError(f"its column {name!r} holds {words[code]!r}, which this allotrace does not know")
    return np.take([known.index(word) if word in known else 0 for word in words], codes)


def stacks_of(parts: list[pa.ListArray], packages: dict[str, str]) -> Stacks:
    if not parts:
        return Stacks.of()
    lists = pa.concat_arrays(parts)
    flat = lists.flatten()
    file, line, function, module = columns = [values_of(name, flat.field(name)) for name in Frame._fields]
    members = np.zeros(len(flat), np.int32)
    for column in columns:
        members = pc.dictionary_encode(members.astype(np.int64) << 32 | column.view(np.uint32)).indices.to_numpy()
    example = np.zeros(members.max(initial=-1) + 1, np.intp)
    example[members] = np.arange(len(members))
    files, functions, modules = (texts_of(flat.field(name)) for name in ("file", "function", "module"))
    frames = [Frame(files[file[i]], int(line[i]), functions[function[i]], modules[module[i]]) for i in example]
    frames = [in_package(frame, packages.get(frame.home, "")) for frame in frames]
    return Stacks(frames, members, np.concatenate([[0], np.cumsum(lists.value_lengths().to_numpy(), dtype=np.int64)]))


def check_range(name: str, values: NDArray[Any], low: int, end: int) -> None:
    if len(values) and (values.min() < low or values.max() >= end):
        raise ValueError(f"its column {name!r} holds a value out of range")
