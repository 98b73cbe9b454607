"""Reads an Arrow trace. Files come from strangers, so everything that is later used as an index is checked here."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.trace.arrow.schema import META_KEY, SCHEMA, VERSION_KEY, WORDS
from allotrace.trace.arrow.size_limit import check_unpacked_size
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import FORMAT_VERSION, NONE, POINTER, SHAPE
from allotrace.trace.stacks import Frame, Stacks
from allotrace.trace.trace import Trace

MAGIC = b"ARROW1"
MAX_EVENTS = (1 << 31) - 2
MAX_DEVICES = 1024

Progress = Callable[[float], None]
"""Called now and then with the fraction done. It may raise to cancel the work."""


def read_trace(path: Path, progress: Progress | None = None) -> Trace:
    try:
        with pa.OSFile(bytes(path)) as file:
            # Arrow's own pool would keep some of the unpacked batches for each core.
            reader = pa.ipc.open_file(file, memory_pool=pa.system_memory_pool())
            _meta(reader.schema, path)  # a foreign or newer file is told so, however large it is
            check_unpacked_size(path)
            return _read(reader, path, progress)
    except MemoryError:
        raise TraceError(f"{path} does not fit in this machine's memory, or is corrupt.") from None
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise TraceError(f"{path} is cut short or corrupt: {cause}") from error


def read_meta(path: Path) -> Meta:
    """The metadata alone, without reading any event."""
    try:
        with pa.OSFile(bytes(path)) as file:
            return _meta(pa.ipc.open_file(file).schema, path)
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise TraceError(f"{path} is cut short or corrupt: {' '.join(str(error).split())[:200]}") from error


def _meta(schema: pa.Schema, path: Path) -> Meta:
    metadata = schema.metadata or {}
    if VERSION_KEY not in metadata or META_KEY not in metadata:
        raise TraceError(f"{path} is an Arrow file, but allotrace did not write it.")
    if (version := int(metadata[VERSION_KEY])) > FORMAT_VERSION:
        raise TraceError(
            f"{path} is format {version}; this allotrace reads up to {FORMAT_VERSION}. Upgrade allotrace to open it."
        )
    for field in SCHEMA:
        if schema.names.count(field.name) != 1 or schema.field(field.name).type != field.type:
            raise ValueError(f"its column {field.name!r} is missing or has the wrong type")
    return Meta.from_json(metadata[META_KEY])


def _read(reader: pa.RecordBatchFileReader, path: Path, progress: Progress | None) -> Trace:
    meta = _meta(reader.schema, path)
    columns = {name: np.zeros(0, dtype) for name, dtype in COLUMNS.items()}
    pointers, shapes, frames = _Pile(POINTER), _Pile(SHAPE), []
    names, labels, count = [""], [""], 0
    for index, (batch, own_pointers, own_shapes) in enumerate(_unpacked(reader)):
        if count + len(batch) > MAX_EVENTS:
            raise TraceError(f"{path} holds more than {MAX_EVENTS:,} events, which is the limit.")
        if index == 0:
            names, labels = (_texts(batch[name]) for name in ("name", "label"))
        for name, dtype in COLUMNS.items():
            if count + len(batch) > len(columns[name]):
                # Batches are alike, so this usually happens once. Pages that are never written cost nothing.
                room = np.zeros(max(len(batch) * min(reader.num_record_batches - index, 1024), count) + count, dtype)
                room[:count] = columns[name][:count]
                columns[name] = room
            if (values := _values(name, batch[name])).any():
                columns[name][count : count + len(batch)] = values
        pointers.add(own_pointers)
        shapes.add(own_shapes)
        if batch["frames"].null_count < len(batch):
            batch["frames"].validate(full=True)
            frames.append(batch["frames"].drop_null())
        count += len(batch)
        if progress:
            progress((index + 1) / reader.num_record_batches)
    events = Events(**{name: column[:count] for name, column in columns.items()})
    trace = Trace(meta, events, pointers.table(), shapes.table(), names, labels, _stacks(frames), path)
    check_ranges(trace)
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()
    return trace


def _unpacked(reader: pa.RecordBatchFileReader) -> Iterator[tuple[pa.RecordBatch, NDArray[np.void], NDArray[np.void]]]:
    """Each batch with its pointers and shapes. The next is unpacked while the caller copies this one."""

    def unpack(index: int, first_row: int) -> tuple[pa.RecordBatch, NDArray[np.void], NDArray[np.void]]:
        batch = reader.get_batch(index)
        # Every batch shares the first one's dictionaries, which are costly to check.
        batch.validate(full=index == 0)
        return batch, _records(batch["pointers"], POINTER, first_row), _records(batch["shape"], SHAPE, first_row)

    if not reader.num_record_batches:
        return
    ready, rows = unpack(0, 0), 0
    with ThreadPoolExecutor(1) as thread:
        for index in range(1, reader.num_record_batches):
            coming = thread.submit(unpack, index, rows := rows + len(ready[0]))
            yield ready
            ready = coming.result()
    yield ready


class _Pile:
    """Records that come in parts. A bytearray grows in place, where joining the parts would hold them all twice."""

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._dtype, self._bytes = dtype, bytearray()

    def add(self, records: NDArray[np.void]) -> None:
        self._bytes += records.view(np.uint8).data

    def table(self) -> NDArray[np.void]:
        return np.frombuffer(self._bytes, self._dtype)


def _texts(array: pa.DictionaryArray) -> list[str]:
    return [text or "" for text in array.dictionary.to_pylist()]


def _values(name: str, array: pa.Array) -> NDArray[Any]:
    if array.null_count:
        raise ValueError(f"its column {name!r} has nulls")
    if not pa.types.is_dictionary(array.type):
        return np.asarray(array.to_numpy())
    codes = np.asarray(array.indices.to_numpy())
    _check_range(name, codes, 0, len(array.dictionary))
    if name not in WORDS or (words := _texts(array)) == WORDS[name][: len(array.dictionary)]:
        return codes
    for code in np.unique(codes):
        if words[code] not in WORDS[name]:
            raise ValueError(f"its column {name!r} holds {words[code]!r}, which this allotrace does not know")
    return np.take([WORDS[name].index(word) if word in WORDS[name] else 0 for word in words], codes)


def _records(lists: pa.ListArray, dtype: np.dtype[np.void], first_row: int) -> NDArray[np.void]:
    lists.validate(full=True)
    flat = lists.flatten()
    records = np.zeros(len(flat), dtype)
    if len(flat):
        lengths = lists.value_lengths().fill_null(0).to_numpy()
        records["row"] = np.repeat(np.arange(first_row, first_row + len(lists), dtype=np.int32), lengths)
        for name in (dtype.names or ())[1:]:
            records[name] = _values(name, flat.field(name))
    return records


def _stacks(parts: list[pa.ListArray]) -> Stacks:
    if not parts:
        return Stacks.of()
    lists = pa.concat_arrays(parts)
    flat = lists.flatten()
    file, line, function, module = columns = [_values(name, flat.field(name)) for name in Frame._fields]
    members = np.zeros(len(flat), np.int32)
    for column in columns:
        members = pc.dictionary_encode(members.astype(np.int64) << 32 | column.view(np.uint32)).indices.to_numpy()
    example = np.zeros(members.max(initial=-1) + 1, np.intp)
    example[members] = np.arange(len(members))
    files, functions, modules = (_texts(flat.field(name)) for name in ("file", "function", "module"))
    frames = [Frame(files[file[i]], int(line[i]), functions[function[i]], modules[module[i]]) for i in example]
    return Stacks(frames, members, np.concatenate([[0], np.cumsum(lists.value_lengths().to_numpy(), dtype=np.int64)]))


def _check_range(name: str, values: NDArray[Any], low: int, end: int) -> None:
    if len(values) and (values.min() < low or values.max() >= end):
        raise ValueError(f"its column {name!r} holds a value out of range")


def check_ranges(trace: Trace) -> None:
    events = trace.events
    if not trace.meta.pools:
        raise ValueError("its list of pools is empty")
    for name in ("pool", "within"):
        _check_range(name, getattr(events, name), 0, len(trace.meta.pools))
    for name in ("stream", "cuda_event", "graph", "block", "origin"):
        _check_range(name, getattr(events, name), NONE, MAX_EVENTS)
    for name in ("time", "duration"):
        _check_range(name, getattr(events, name), 0, 1 << 62)
    _check_range("stack", events.stack, NONE, len(trace.stacks))
    _check_range("device", events.device, NONE, MAX_DEVICES)
    if (events.time[1:] < events.time[:-1]).any():
        raise ValueError("its times run backwards")
