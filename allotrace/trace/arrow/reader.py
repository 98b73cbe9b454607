"""Reads an Arrow trace. Files come from strangers, so everything that is later used as an index is checked here."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.trace.arrow import messages
from allotrace.trace.arrow.alterations import Evidence, account_for_alterations
from allotrace.trace.arrow.arrow_file import Batches, open_arrow
from allotrace.trace.arrow.columns import TableReader, check_range, stacks_of, texts_of, values_of
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.arrow.schema import (
    COUNT_COLUMN,
    FRAME,
    META_KEY,
    REQUIRED,
    VERSION_KEY,
    WORDS,
    file_schema,
    table_columns,
)
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.events import COLUMNS, DEFAULTS, Events
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import FORMAT_VERSION, NONE, POINTER, SHAPE
from allotrace.trace.trace import Trace

MAGIC = messages.MAGIC
MAX_EVENTS = (1 << 31) - 2
MAX_DEVICES = 1024

Progress = Callable[[float], None]
"""Called now and then with the fraction done. It may raise to cancel the work."""


def read_trace(path: Path, progress: Progress | None = None) -> Trace:
    """Also reads what is left of a trace that was cut short, or changed by another program. Its notices say so."""
    with naming_the_cause(path), open_arrow(path) as file:
        meta, is_retyped = meta_of(file.schema, path), has_other_types(file.schema)
        batches = file.batches([field for field in file_schema() if field.name in file.schema.names], is_retyped)
        trace, stack_rows, event_count = _decode(batches, meta or Meta(), path, progress)
        LateFacts.of(file.schema.metadata).apply(trace)
        account_for_alterations(trace, Evidence(file, meta is not None, is_retyped, stack_rows, event_count))
        check_ranges(trace)
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()
    return trace


def read_meta(path: Path) -> Meta:
    """The metadata alone, without reading any event. Unlike `read_trace`, this refuses a file that is cut short."""
    with naming_the_cause(path), open_arrow(path) as file:
        meta = meta_of(file.schema, path)
        if meta is None or not file.has_index:
            problem = "has lost its metadata" if meta is None else "is a stream" if file.is_stream else "is cut short"
            raise TraceError(f"{path} {problem}. Open it by its own name to read the events that it holds.")
        return meta


@contextmanager
def naming_the_cause(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise TraceError(f"{path} does not fit in this machine's memory, or is corrupt.") from None
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, OSError) and error.errno:
            raise TraceError(f"cannot read {path}: {os.strerror(error.errno)}") from error
        cause = " ".join(str(error).split())[:200]
        raise TraceError(f"{path} is corrupt, or another program changed it: {cause}") from error


def meta_of(schema: pa.Schema, path: Path) -> Meta | None:
    """None if the file has a trace's columns but has lost its metadata."""
    metadata = schema.metadata or {}
    has_meta = VERSION_KEY in metadata and META_KEY in metadata
    if not has_meta and not set(REQUIRED) <= set(schema.names):
        raise TraceError(
            f"{path} is an Arrow file, but allotrace did not write it: it has neither a trace's metadata nor both of "
            f"the columns {' and '.join(REQUIRED)}."
        )
    if has_meta and (version := int(metadata[VERSION_KEY])) > FORMAT_VERSION:
        raise TraceError(
            f"{path} is format {version}; this allotrace reads up to {FORMAT_VERSION}. Upgrade allotrace to open it."
        )
    for name in file_schema().names:
        if (count := schema.names.count(name)) > 1 or (not count and name in REQUIRED):
            raise ValueError(f"its column {name!r} is {'repeated' if count else 'missing'}")
    return Meta.from_json(metadata[META_KEY]) if has_meta else None


def has_other_types(schema: pa.Schema) -> bool:
    present = (field for field in file_schema() if field.name in schema.names)
    return not all(_can_read(schema.field(field.name).type, field.type) for field in present)


def _can_read(found: pa.DataType, wanted: pa.DataType) -> bool:
    """A side table may have fewer fields than we know, or more."""
    if not (pa.types.is_list(wanted) and pa.types.is_list(found) and pa.types.is_struct(found.value_type)):
        return bool(found == wanted)
    if wanted.value_type == FRAME:
        return bool(found == wanted)
    known = {field.name: field.type for field in wanted.value_type}
    names = [field.name for field in found.value_type]
    return len(set(names)) == len(names) and all(known.get(f.name, f.type) == f.type for f in found.value_type)


def read_preview(path: Path, batches: int, least_batches: int) -> Trace | None:
    """The first few batches; None if the file has fewer than `least_batches`, or another program saved it."""
    with naming_the_cause(path), open_arrow(path) as file:
        if (meta := meta_of(file.schema, path)) is None or not file.has_index or has_other_types(file.schema):
            return None
        whole = file.batches([field for field in file_schema() if field.name in file.schema.names], False)
        if whole.num_record_batches < least_batches:
            return None
        trace = _decode(whole._replace(num_record_batches=batches), meta, path, None)[0]
        LateFacts.of(file.schema.metadata).apply(trace)
        check_ranges(trace)
    return trace


def _decode(
    reader: Batches, meta: Meta, path: Path, progress: Progress | None
) -> tuple[Trace, NDArray[Any], int | None]:
    """The trace, the rows that spell a stack out, and the number of events that the file says it has."""
    present, stack_rows, event_count = set(reader.schema.names), [np.zeros(0, np.int64)], None
    columns = {name: np.zeros(0, dtype) for name, dtype in COLUMNS.items() if name in present}
    tables = {name: TableReader(dtype) for name, dtype in table_columns().items() if name in present}
    texts, frames = {"": 0}, []
    names, labels, count = [""], [""], 0

    def add_records(batch: pa.RecordBatch, first_row: int) -> None:
        for name, table in tables.items():
            table.add(batch[name], first_row, texts)

    for index, batch in enumerate(_batches(reader, add_records)):
        if count + len(batch) > MAX_EVENTS:
            raise TraceError(f"{path} holds more than {MAX_EVENTS:,} events, which is the limit.")
        if index == 0:
            names, labels = (texts_of(batch[name]) if name in present else [""] for name in ("name", "label"))
        for name, column in columns.items():
            if count + len(batch) > len(column):
                # Batches are alike, so this usually happens once. Pages that are never written cost nothing.
                room = max(len(batch) * min(reader.num_record_batches - index, 1024), count) + count
                columns[name] = np.zeros(room, column.dtype)
                columns[name][:count] = column[:count]
            if (values := values_of(name, batch[name], WORDS.get(name))).any():
                columns[name][count : count + len(batch)] = values
        if "frames" in present and batch["frames"].null_count < len(batch):
            batch["frames"].validate(full=True)
            frames.append(batch["frames"].drop_null())
            stack_rows.append(count + np.flatnonzero(batch["frames"].is_valid()))
        if COUNT_COLUMN in present and batch[COUNT_COLUMN].null_count < len(batch):
            event_count = batch[COUNT_COLUMN].drop_null()[-1].as_py()
        count += len(batch)
        if progress:
            progress((index + 1) / reader.num_record_batches)

    columns |= {name: np.full(count, DEFAULTS[name], COLUMNS[name]) for name in COLUMNS.keys() - present}
    events = Events(**{name: column[:count] for name, column in columns.items()})
    if "block" not in present:
        BlockNumbering().fill(events)
    if "frames" not in present:
        events.stack[:] = NONE
    found = {name: table.finish() for name, table in tables.items()}
    pointers, shapes = found.pop("pointers", np.zeros(0, POINTER)), found.pop("shape", np.zeros(0, SHAPE))
    stacks = stacks_of(frames, meta.packages)
    trace = Trace(meta, events, pointers, shapes, names, labels, stacks, path, found, list(texts))
    return trace, np.concatenate(stack_rows), event_count


def _batches(reader: Batches, visit: Callable[[pa.RecordBatch, int], None]) -> Iterator[pa.RecordBatch]:
    """While the caller copies one batch, the next is unpacked and given to `visit` with its first row."""

    def unpack(index: int, first_row: int) -> pa.RecordBatch:
        batch = reader.get_batch(index)
        # Every batch shares the first one's dictionaries, which are costly to check.
        batch.validate(full=index == 0)
        visit(batch, first_row)
        return batch

    if not reader.num_record_batches:
        return
    ready, rows = unpack(0, 0), 0
    with ThreadPoolExecutor(1) as thread:
        for index in range(1, reader.num_record_batches):
            coming = thread.submit(unpack, index, rows := rows + len(ready))
            yield ready
            ready = coming.result()
    yield ready


def check_ranges(trace: Trace) -> None:
    events = trace.events
    if not trace.meta.pools:
        raise ValueError("its list of pools is empty")
    for name in ("pool", "within"):
        check_range(name, getattr(events, name), 0, len(trace.meta.pools))
    for name in ("stream", "cuda_event", "graph", "block", "origin"):
        check_range(name, getattr(events, name), NONE, MAX_EVENTS)
    for name in ("time", "duration"):
        check_range(name, getattr(events, name), 0, 1 << 62)
    check_range("stack", events.stack, NONE, len(trace.stacks))
    check_range("device", events.device, NONE, MAX_DEVICES)
    if (events.time[1:] < events.time[:-1]).any():
        raise ValueError("its events are not in the order of time. If they were sorted, use the original")
