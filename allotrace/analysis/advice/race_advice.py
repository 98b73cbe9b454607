"""Fixes for missing order, in the terms of the library that the user writes in."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.advice.variables import stream_variable
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.call_sites import own_frames
from allotrace.analysis.model.handle_names import place
from allotrace.analysis.model.libraries import CUDA, LIBRARIES, Library, library_named
from allotrace.trace.ids import Row, StackId
from allotrace.trace.schema import NONE, Flag, Op


def dialect(analysis: Analysis, *rows: Row) -> Library:
    """The library whose stream objects the user has at hand where these events were made."""
    libraries = [analysis.sites.library(StackId(analysis.events.stack[row])).removesuffix("_cuda") for row in rows]
    # Calls into a compiled module leave no frame of its own, so the pool and the imports have to tell.
    if any(not frame.module for row in rows for frame in analysis.trace.stack(row)):
        libraries += [analysis.trace.meta.pools[analysis.events.pool[row]].library for row in rows]
        libraries = [name for name in libraries if library_named(name) is not CUDA]
        libraries += [name for name in LIBRARIES if name in analysis.trace.meta.versions]
    return next((library for library in map(library_named, libraries) if library.wait_code), CUDA)


def wait(library: Library, waiter: str, other: str) -> str:
    return library.wait_code.format(waiter=waiter, other=other)


def stream_code(analysis: Analysis, library: Library, row: Row, placeholder: str) -> str:
    """How the program would spell the stream of this row."""
    if (number := int(analysis.events.stream[row])) == NONE:
        return placeholder
    if Flag.LEGACY in analysis.streams[number].flags:
        return library.default_stream or placeholder
    return stream_variable(analysis, row) or placeholder


def wait_between(analysis: Analysis, library: Library, waiter: tuple[Row, str], other: tuple[Row, str]) -> str:
    """Each is a row on the stream, and what to call the stream if the source has no name for it."""
    names = [stream_code(analysis, library, *each) for each in (waiter, other)]
    # One variable may hold each of several streams in turn.
    return wait(library, *(names if names[0] != names[1] else (waiter[1], other[1])))


def early_waits(analysis: Analysis, before: Row, after: Row) -> Iterator[str]:
    """Where the program did wait between two racing rows, but for an event that it had not yet recorded."""
    events = analysis.events
    waits = before + events[before:after].where(Op.EVENT_SYNC, Op.STREAM_WAIT)
    is_stream = events.op[waits] == Op.STREAM_WAIT
    is_its = np.where(
        is_stream, events.stream[waits] == events.stream[after], events.thread[waits] == events.thread[after]
    )
    records = before + events[before:].where(Op.EVENT_RECORD)
    for row in waits[is_its][-1:].tolist():
        analysis.past.keep(row)
        for record in records[events.cuda_event[records] == events.cuda_event[row]][:1].tolist():
            if record > row and events.stream[record] == events.stream[before]:
                name = analysis.streams.event_name(events.cuda_event[row])
                yield (
                    f"{name[0].upper()}{name[1:]} was waited for{_where(analysis, row)} before it was recorded"
                    f"{_where(analysis, record)}. A wait covers only the work before the event's latest record."
                )


def _where(analysis: Analysis, row: Row) -> str:
    frames = own_frames(analysis.trace.stack(row))
    return f" ({place(frames[0]) + ', ' if frames else ''}event {analysis.trace.number(row)})"
