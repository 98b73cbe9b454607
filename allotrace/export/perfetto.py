"""The Trace Event Format: the JSON that Perfetto and Chrome's own tools open."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Events, Rows
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.trace import Trace

CHUNK_ROWS: Final = 1 << 16
_CATEGORIES: Final = {op.value: op.name.lower() for op in Op}
_PAGING: Final = (Op.PAGE_FAULT, Op.MIGRATION)


class Counter(NamedTuple):
    name: str
    rows: Rows
    values: NDArray[np.int64]


class Span(NamedTuple):
    name: str
    first_row: int
    last_row: int
    id: int | None = None  # by default, its place among the timeline's


class Instant(NamedTuple):
    name: str
    row: int
    args: dict[str, Any]


@dataclass
class Timeline:
    """What is shown of one process."""

    trace: Trace
    name: str
    offset: int  # ns from the start of the file to the start of this trace
    kernels: list[str]  # a short name for each of the trace's labels
    sites: list[str]  # the call site of each stack; the last entry is for events with no stack
    counters: list[Counter]
    spans: Iterable[Span]
    findings: list[Instant]
    calls: Rows | None = None  # the rows to show as slices; by default, all the program's calls
    goes_on: bool = False  # whether the next timeline is a later stretch of this process


def call_rows(events: Events) -> Rows:
    return np.flatnonzero(~np.isin(events.op, (Op.MARK_BEGIN, Op.MARK_END, *_PAGING)) & ~events.has(Flag.IMPLICIT))


def write_perfetto(timelines: Iterable[Timeline], file: BinaryIO) -> None:
    file.write(b'{"displayTimeUnit":"ns","traceEvents":[')
    # Real pids repeat between hosts, so processes are numbered.
    separator, pid, threads = "\n", 1, list[int]()
    for timeline in timelines:
        parts = [_names(timeline, pid, threads), _calls(timeline, pid, threads)]
        parts += (part(timeline, pid) for part in (_counters, _spans, _paging, _findings))
        for records in filter(None, chain(*parts)):
            file.write((separator + ",\n".join(records)).encode())
            separator = ",\n"
        if not timeline.goes_on:
            pid, threads = pid + 1, []
    file.write(b"\n]}\n")


def _microseconds(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03}"


def _tid(pid: int, index: Any) -> Any:
    """Perfetto takes a thread id to belong to one process at a time, so each gets its own."""
    return pid * 100_000 + index


def _names(timeline: Timeline, pid: int, threads: list[int]) -> Iterator[list[str]]:
    """Adds the threads that are new to `threads`."""
    records: list[dict[str, Any]] = []
    if not threads:
        records.append({"name": "process_name", "args": {"name": timeline.name}})
        records.append({"name": "process_sort_index", "args": {"sort_index": pid}})
    for thread in np.setdiff1d(timeline.trace.events.thread, threads).tolist():
        records.append({"name": "thread_name", "tid": _tid(pid, len(threads)), "args": {"name": f"thread {thread}"}})
        threads.append(thread)
    yield [json.dumps({"ph": "M", "pid": pid} | record) for record in records]


def _calls(timeline: Timeline, pid: int, threads: list[int]) -> Iterator[list[str]]:
    """Each call is a slice of its thread, for as long as the host spent in it."""
    trace, events = timeline.trace, timeline.trace.events
    rows, places = call_rows(events), np.argsort(threads)
    # Perfetto drops a slice that half overlaps another, so each ends where its thread's next begins.
    durations = events.duration.copy()
    by_thread = rows[np.argsort(events.thread[rows], kind="stable")]
    same = np.flatnonzero(np.diff(events.thread[by_thread]) == 0)
    durations[by_thread[same]] = np.minimum(durations[by_thread[same]], np.diff(events.time[by_thread])[same])

    rows = rows if timeline.calls is None else timeline.calls
    names, kernels, sites = (
        [json.dumps(t) for t in texts] for texts in (trace.names, timeline.kernels, timeline.sites)
    )
    pools = [f',"pool":{json.dumps(str(pool))}' if index else "" for index, pool in enumerate(trace.meta.pools)]
    columns: list[NDArray[Any]] = [
        events.time,
        durations,
        events.op,
        events.name,
        events.label,
        events.stream,
        events.address,
    ]
    columns += [events.size, events.result, events.pool, events.stack]
    for start in range(0, len(rows), CHUNK_ROWS):
        some, records = rows[start : start + CHUNK_ROWS], []
        tids = _tid(pid, places[np.searchsorted(threads, events.thread[some], sorter=places)]).tolist()
        numbers = trace.numbers_of(some).tolist()
        for row, tid, *values in zip(numbers, tids, *(column[some].tolist() for column in columns), strict=True):
            time, duration, op, name, label, stream, address, size, result, pool, stack = values
            title = kernels[label] if op == Op.LAUNCH and trace.labels[label] else names[name]
            args = f'"event":{row}{pools[pool]}' + (f',"stream":{stream}' if stream != NONE else "")
            args += (f',"address":"{address:#x}"' if address else "") + (f',"bytes":{size}' if size else "")
            args += (f',"result":{result}' if result else "") + (f',"site":{sites[stack]}' if stack != NONE else "")
            category = f'"{_CATEGORIES[op]}"'
            records.append(
                f'{{"ph":"X","pid":{pid},"tid":{tid},"ts":{_microseconds(time + timeline.offset)},'
                f'"dur":{_microseconds(duration)},"cat":{category},"name":{title if len(title) > 2 else category},'
                f'"args":{{{args}}}}}'
            )
        yield records


def _counters(timeline: Timeline, pid: int) -> Iterator[list[str]]:
    for name, rows, values in timeline.counters:
        head = f'{{"ph":"C","pid":{pid},"name":{json.dumps(name)},"ts":'
        for start in range(0, len(rows), CHUNK_ROWS):
            some = slice(start, start + CHUNK_ROWS)
            steps = zip(timeline.trace.events.time[rows[some]].tolist(), values[some].tolist(), strict=True)
            yield [f'{head}{_microseconds(t + timeline.offset)},"args":{{"bytes":{value}}}}}' for t, value in steps]


def _with_time(timeline: Timeline, time: int, record: dict[str, Any]) -> str:
    return f'{json.dumps(record)[:-1]},"ts":{_microseconds(time + timeline.offset)}}}'


def _spans(timeline: Timeline, pid: int) -> Iterator[list[str]]:
    """Marked ranges become asynchronous slices, which unlike a thread's slices may overlap in any way."""
    for place, (name, first, last, own) in enumerate(timeline.spans):
        number = place if own is None else own
        record = {"pid": pid, "tid": _tid(pid, 0), "cat": "mark", "name": name, "id2": {"local": hex(number)}}
        began, ended = timeline.trace.events.time[[first, last]].tolist()
        yield [_with_time(timeline, began, record | {"ph": "b"}), _with_time(timeline, ended, record | {"ph": "e"})]


def _paging(timeline: Timeline, pid: int) -> Iterator[list[str]]:
    """Page faults and migrations reach the trace late. The time at which they happened is in `source`."""
    events = timeline.trace.events  # only a deep recording has these, and it comes as one timeline
    for row in events.where(*_PAGING).tolist():
        args = {"event": row, "address": hex(events.address[row])}
        if events.op[row] == Op.PAGE_FAULT:
            name, args = "page faults", args | {"faults": int(events.value[row])}
        else:
            name = "migration to the host" if events.value[row] < 0 else f"migration to device {events.value[row]}"
            args["bytes"] = int(events.size[row])
        yield [_with_time(timeline, int(events.source[row]), _instant(pid, "paging", name, args))]


def _instant(pid: int, category: str, name: str, args: dict[str, Any]) -> dict[str, Any]:
    return {"ph": "i", "s": "p", "pid": pid, "tid": _tid(pid, 0), "cat": category, "name": name, "args": args}


def _findings(timeline: Timeline, pid: int) -> Iterator[list[str]]:
    time = timeline.trace.events.time
    yield [
        _with_time(timeline, int(time[row]), _instant(pid, "finding", name, args))
        for name, row, args in timeline.findings
    ]
