"""The tables of events and of blocks, for Parquet and the Python API."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.names import Names
from allotrace.analysis.model.part import is_blank
from allotrace.analysis.model.steps import Steps
from allotrace.trace.arrow.schema import COUNT_COLUMN, WORDS
from allotrace.trace.arrow.writer import Encoder, to_table
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace


def event_table(analysis: Analysis) -> pa.Table:
    """The trace's columns, with each row's number and call site in place of its frames."""
    table = _with_sites(analysis, analysis.trace, to_table(analysis.trace))
    return table.filter(~is_blank(analysis.events)) if analysis.trace.meta.first_event else table


def event_tables(analysis: Analysis) -> Iterator[pa.Table]:
    """The same, a batch at a time for a long trace."""
    if analysis.source is None:
        yield event_table(analysis)
        return
    encoder = Encoder(analysis.trace)
    for piece in analysis.source.pieces():
        table = _with_sites(analysis, piece, pa.table(encoder.batch(piece, None)))
        yield table.filter(~is_blank(piece.events)) if piece.meta.first_event else table


def _with_sites(analysis: Analysis, trace: Trace, table: pa.Table) -> pa.Table:
    table = table.drop_columns(["frames", COUNT_COLUMN])
    table = table.add_column(0, "event", pa.array(_numbers(analysis, trace, np.arange(len(table)))))
    frames, site = trace.stacks.frames, analysis.sites.site[trace.events.stack]
    for name in ("file", "line", "function"):
        values = [getattr(frame, name) for frame in frames]
        column = pa.array(values, pa.int32()) if name == "line" else pa.array(values, pa.string()).dictionary_encode()
        table = table.append_column(name, column.take(_optional(site)))
    return table


def _numbers(analysis: Analysis, trace: Trace, rows: Rows) -> NDArray[Any]:
    """In 32 bits, unless the trace is too long for that."""
    numbers = trace.numbers_of(rows)
    return numbers.astype(np.int32) if max(analysis.past.event_count, numbers.max(initial=0)) < 1 << 31 else numbers


def _optional(values: NDArray[Any]) -> pa.Array:
    return pa.array(values, mask=values == NONE)


def block_tables(analysis: Analysis) -> Iterator[pa.Table]:
    """Of a long trace, a table for each window, with the blocks that ended there."""
    for window in analysis.windows():
        if window is not analysis:  # a role goes by all the run's steps
            window.steps = Steps(window.trace, window.tensors, analysis.spans)
        free = window.blocks.free
        yield block_table(window).filter((free >= window.past.first_new) | (free == NONE) & window.past.is_last)


def block_table(analysis: Analysis) -> pa.Table:
    trace, blocks, accounts, time = analysis.trace, analysis.blocks, analysis.accounts, analysis.events.time
    frames, site = trace.stacks.frames, _optional(np.maximum(accounts.sites_of(np.arange(len(blocks))), NONE))
    ids = np.arange(len(blocks), dtype=np.int32) if analysis.past.is_whole else analysis.events.block[blocks.alloc]

    def texts(names: Names) -> pa.Array:
        return pa.array(names.texts, pa.string()).take(pa.array(names.codes, mask=names.codes == 0))

    return pa.table(
        {
            "block": ids,
            "address": blocks.address,
            "size": blocks.size,
            "device": blocks.device,
            "memory": pa.array(WORDS["memory"]).take(blocks.memory),
            "pool": pa.array([str(pool) for pool in trace.meta.pools]).take(blocks.pool),
            "is_slab": blocks.is_slab,
            "slab": pa.array(ids).take(_optional(blocks.parent)),
            "stream": _optional(blocks.stream),
            "allocated": _numbers(analysis, trace, blocks.alloc),
            "freed": _optional(_numbers(analysis, trace, blocks.free)),
            "file": pa.array([frame.file for frame in frames], pa.string()).take(site),
            "line": pa.array([frame.line for frame in frames], pa.int32()).take(site),
            "function": pa.array([frame.function for frame in frames], pa.string()).take(site),
            "role": texts(replace(roles := analysis.roles.names, codes=roles.codes * accounts.is_programs)),
            "module": texts(analysis.tensors.module),
            "shape": texts(analysis.tensors.shape),
            "holder": texts(analysis.holders.path),
            "mark": texts(accounts.marks.names_at(blocks.alloc)),
            "operation": texts(accounts.operations.names_at(blocks.alloc)),
            "allocated_time": time[blocks.alloc],
            "freed_time": pa.array(time[blocks.free], mask=blocks.free == NONE),
        }
    )
