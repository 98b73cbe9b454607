"""Gives the trace's own column types back to a table that another program saved with types of its choice."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from allotrace.trace.arrow.schema import FRAME
from allotrace.trace.arrow.size_limit import SizeLimit


def conform(batches: Iterable[pa.RecordBatch], fields: list[pa.Field], limit: SizeLimit) -> list[pa.RecordBatch]:
    """The batches with these columns alone, and with one dictionary for each column of text.

    Raises ValueError for a column whose values do not fit its type.
    """
    names, converted = [field.name for field in fields], []
    for batch in batches:
        batch.validate()
        columns = []
        for field in fields:
            try:
                limit.charge(_shared_text_bytes(column := batch[field.name]))
                column.validate(full=True)
                columns.append(_convert(column, field.type))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, TypeError) as error:
                raise ValueError(f"its column {field.name!r} has the wrong type or values: {error}") from None
        converted.append(pa.RecordBatch.from_arrays(columns, names))
    if not converted:
        return []
    return [batch for batch in pa.Table.from_batches(converted).unify_dictionaries().to_batches() if len(batch)]


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _shared_text_bytes(array: pa.Array) -> int:
    """The text that converting will copy. The file may hold it once for many string views, or for many batches."""
    if pa.types.is_string_view(array.type) or pa.types.is_binary_view(array.type):
        lengths = np.frombuffer(array.buffers()[1] or b"", "<u4", 4 * (array.offset + len(array)))[::4]
        return int(lengths.sum(dtype=np.uint64))
    if pa.types.is_dictionary(array.type):
        return int(array.dictionary.get_total_buffer_size()) + _shared_text_bytes(array.dictionary)
    if pa.types.is_struct(array.type):
        return sum(_shared_text_bytes(array.field(index)) for index in range(array.type.num_fields))
    if _is_list(array.type):
        return _shared_text_bytes(array.values)
    if array.type.num_fields or isinstance(array.type, pa.BaseExtensionType):
        raise TypeError(f"it holds {array.type}")
    return 0


def _convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(kind):
        return _text(array)
    if pa.types.is_list(kind):
        return _lists(array, kind.value_type)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        fields = [field for field in kind if array.type.get_field_index(field.name) >= 0]
        if not fields or (kind == FRAME and len(fields) < kind.num_fields):
            raise TypeError("its records lack a field")
        children = [_convert(array.field(field.name), field.type) for field in fields]
        return pa.StructArray.from_arrays(children, [field.name for field in fields])
    if pa.types.is_dictionary(array.type) and pa.types.is_integer(array.type.value_type):
        array = array.dictionary_decode()
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or array.type in (pa.bool_(), pa.null()):
        return array.cast(kind)
    raise TypeError(f"it holds {array.type}")


def _text(array: pa.Array) -> pa.Array:
    """A null is taken for empty text."""
    values = array.dictionary if pa.types.is_dictionary(array.type) else array
    if values.type not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        raise TypeError(f"it holds {values.type}")
    encoded = values.cast(pa.large_string()).fill_null("").dictionary_encode()
    codes = encoded.indices.take(array.indices) if pa.types.is_dictionary(array.type) else encoded.indices
    texts = pa.concat_arrays([encoded.dictionary.cast(pa.string()), pa.array([""] if codes.null_count else [], "str")])
    return pa.DictionaryArray.from_arrays(codes.fill_null(len(encoded.dictionary)), texts)


def _lists(array: pa.Array, item: pa.DataType) -> pa.Array:
    if pa.types.is_null(array.type):
        array = pa.nulls(len(array), pa.list_(item))
    if not _is_list(array.type):
        raise TypeError(f"it holds {array.type}")
    # pandas forgets the type of the items when every list is empty.
    items = _convert(pa.array([], item) if pa.types.is_null(array.type.value_type) else array.flatten(), item)
    offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=array.is_null())
