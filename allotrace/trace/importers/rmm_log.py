"""An RMM log as a trace. Events keep the order of the file's rows, whatever their times say."""

import re
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.arrow.reader import MAX_DEVICES
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.events import Events, Rows
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.importers.rmm_csv import MAX_SIZE, Action, Log, read_log
from allotrace.trace.importers.stream_handles import PER_THREAD, stream_flags
from allotrace.trace.metadata import CUDA, Device, Meta, Pool
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.stacks import Frame, Stacks
from allotrace.trace.trace import Trace

_NAMES: Final = ["", "allocate", "deallocate"]
_SECOND: Final = 10**9
_DAY: Final = 24 * 3600 * _SECOND


def import_rmm_log(source: InputStream) -> Trace:
    log = read_log(source)
    meta = Meta("rmm-log", ordered=False, from_start=False, pools=[CUDA, Pool("rmm", "logged")])
    meta.devices = [Device(index, total_bytes=total) for index, total in sorted(log.device_bytes.items())]
    if log.cut_line or source.is_cut:
        meta.complete = False
        meta.notices.append("The log is cut short" + (f"; line {log.cut_line} is left out." if log.cut_line else "."))
    named = re.findall(r"\.dev([0-9]{1,4})\b", source.path.name)
    if named and int(named[-1]) < MAX_DEVICES and not log.is_old_logger:
        log.rows["device"] = int(named[-1])
    log.rows["time"] = _elapsed(log, meta.notices)
    older = _match_frees(log, meta.notices)
    events = _events(log.rows, older)
    BlockNumbering().fill(events)
    return Trace(meta, events, names=list(_NAMES), stacks=Stacks.of(map(_stack, log.locations)))


def _elapsed(log: Log, notices: list[str]) -> NDArray[np.int64]:
    """Nanoseconds since the first row, which never decrease."""
    times, lines = log.rows["time"], log.rows["line"]
    known = np.flatnonzero(times != NONE)
    if len(known) < len(times):
        notices.append(f"Some times cannot be read, first on line {lines[np.argmax(times == NONE)]}. Bytes are exact.")
    steps = np.diff(times[known])
    if not log.is_old_logger:
        # The clock has no date. A step back of up to two hours is a late row or the end of summer time, not a new day.
        steps = (steps + _DAY // 12) % _DAY - _DAY // 12
    if len(back := np.flatnonzero(steps < -_SECOND)):
        notices.append(
            f"Time runs backwards on line {lines[known[back[0] + 1]]}. Rows count in the file's order: "
            "if they were sorted, use the original log."
        )
        steps[back] = 0
    elapsed = np.zeros(len(times), np.int64)
    elapsed[known[1:]] = np.clip(np.cumsum(steps), 0, 1 << 61)
    return np.maximum.accumulate(elapsed)


def _previous_at_address(rows: NDArray[np.void]) -> Rows:
    """For each row, the last one before it with the same pointer, or NONE."""
    real = np.flatnonzero((rows["address"] != 0) & (rows["action"] != Action.FAILURE))
    addresses = rows["address"][real]
    order = np.argsort(addresses, kind="stable")
    real, addresses = real[order], addresses[order]
    again = np.flatnonzero(addresses[1:] == addresses[:-1])
    previous = np.full(len(rows), NONE, np.int32)
    previous[real[again + 1]] = real[again]
    return previous


def _match_frees(log: Log, notices: list[str]) -> NDArray[np.void]:
    """Match frees with allocations, and return the frees of blocks that are older than the log."""
    rows = log.rows
    previous = _previous_at_address(rows)
    action, size = rows["action"], rows["size"]
    is_free = action == Action.FREE
    was_live = (previous != NONE) & ~is_free[previous] & (size[previous] > 0)
    older: NDArray[np.void] = rows[
        is_free & (previous == NONE) & (size > 0) & (size < MAX_SIZE) & (rows["address"] > 0)
    ]
    if len(twice := np.flatnonzero(was_live & (action == Action.ALLOCATE))):
        notices.append(
            f"Line {rows['line'][twice[0]]} allocates an address that was never freed ({len(twice):,} in all): "
            "rows are missing, doubled or out of order. The earlier block is taken to end there."
        )
    if log.is_old_logger:
        unsized = is_free & was_live & (size == 0)
        size[unsized] = size[previous[unsized]]
        resized = action == Action.REALLOCATE
        if len(moved := np.flatnonzero(resized & ~was_live)):
            notices.append(
                f"Line {rows['line'][moved[0]]} reallocates a block without saying which ({len(moved):,} in all), "
                "so the old block still counts as live."
            )
        in_place = np.flatnonzero(resized & was_live)
        frees = rows[in_place]
        frees["action"], frees["size"] = Action.FREE, size[previous[in_place]]
        log.rows = np.insert(rows, in_place, frees)
    return older


def _ranks(values: NDArray[Any]) -> NDArray[np.int64]:
    return np.searchsorted(np.unique(values), values).astype(np.int64)


def _number_streams(rows: NDArray[np.void]) -> tuple[Rows, Rows]:
    """Each row's stream, numbered in order of first use, and the row that first uses each."""
    handle = rows["stream"]
    thread = np.where(handle == PER_THREAD, rows["thread"], 0)
    keys = _ranks(_ranks(np.maximum(handle, 1)) << 31 | thread) * MAX_DEVICES + rows["device"]  # 0 and 1 are one stream
    keys = _ranks(keys)
    first = np.full(keys.max(initial=-1) + 1, len(rows))
    np.minimum.at(first, keys, np.arange(len(rows)))
    return _ranks(first)[keys], np.sort(first)


def _events(logged: NDArray[np.void], older: NDArray[np.void]) -> Events:
    older["action"], older["time"], older["location"] = Action.ALLOCATE, 0, NONE
    rows = np.concatenate([older, logged]) if len(older) else logged
    stream, first_uses = _number_streams(rows)
    start, examples = len(first_uses), rows[first_uses]
    is_free, failed = rows["action"] == Action.FREE, rows["action"] == Action.FAILURE

    events = Events.of(start + len(rows))
    events.op[:start], events.stream[:start] = Op.STREAM_CREATE, np.arange(start)
    events.flags[:start] = [stream_flags(handle) for handle in examples["stream"].tolist()]
    events.address[:start], events.thread[:start] = examples["stream"], examples["thread"]
    events.device[:start] = examples["device"]

    blocks = events[start:]
    blocks.op[:], blocks.name[:] = np.where(is_free, Op.FREE, Op.ALLOC), 1 + is_free
    blocks.pool[:], blocks.memory[:], blocks.stream[:], blocks.stack[:] = 1, Memory.DEVICE, stream, rows["location"]
    for column in ("time", "thread", "device", "address", "size"):
        getattr(blocks, column)[:] = rows[column]
    blocks.result[failed], blocks.value[failed] = Result.OUT_OF_MEMORY, rows["device_free"][failed]
    blocks.flags[: len(older)] = Flag.IMPLICIT
    return events


def _stack(location: str) -> list[Frame]:
    match = re.fullmatch(r"(.+):([0-9]{1,9})", location)
    return [Frame(match[1], int(match[2]), "??")] if match else []
