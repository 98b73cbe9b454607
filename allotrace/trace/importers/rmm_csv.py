"""The rows of an RMM log, in any of its layouts, as arrays."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import MAX_DEVICES
from allotrace.trace.importers.csv_table import BadRow, CsvTable, RowBatch
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.schema import NONE

MAX_ROWS: Final = 500_000_000
MAX_SIZE: Final = 1 << 56


class Action(IntEnum):
    ALLOCATE = 0
    FREE = 1
    FAILURE = 2
    REALLOCATE = 3


ROW: Final = np.dtype(
    [
        ("line", "i8"),
        ("action", "u1"),
        ("address", "u8"),
        ("size", "u8"),
        ("stream", "u8"),
        ("thread", "i4"),
        ("time", "i8"),  # ns since midnight, or since the old logger started; NONE where it cannot be read
        ("device", "i2"),
        ("device_free", "i8"),
        ("location", "i4"),
    ]
)

_ACTIONS: Final = {
    "allocate": Action.ALLOCATE,
    "free": Action.FREE,
    "allocate failure": Action.FAILURE,
    "alloc": Action.ALLOCATE,
    "realloc": Action.REALLOCATE,
}
# The logging adaptor's columns (RMM 0.13 on), and those of the logger that RMM had until 0.14.
_ADAPTOR: Final = ("action", "pointer", "size", "stream")
_LOGGER: Final = ("event type", "address", "size (bytes)", "stream")
_CLOCK: Final = r"(?:^|[ T])(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d)(?:[.:,](?P<f>\d{1,9}))? ?(?P<half>[aApP]?)[mM]?$"


@dataclass
class Log:
    rows: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, ROW))
    is_old_logger: bool = False
    locations: dict[str, int] = field(default_factory=dict)
    device_bytes: dict[int, int] = field(default_factory=dict)
    cut_line: int = 0  # the last line, if it was cut short and left out


def read_log(source: InputStream) -> Log:
    table = CsvTable(source)
    if not table.find_header(lambda names: any(len(set(names) & set(layout)) >= 3 for layout in (_ADAPTOR, _LOGGER))):
        if any(re.search(r"[,;\t]\W*(?:allocate|free)\W*[,;\t]", line, re.IGNORECASE) for line in table.skipped):
            raise table.error(1, "the log's header is missing. Put back `Thread,Time,Action,Pointer,Size,Stream`")
        raise TraceError(f"{source.path} is not a trace, an RMM log or a PyTorch snapshot or profile.")
    log = Log(is_old_logger=len(set(table.header) & set(_LOGGER)) >= 3)
    for name in _LOGGER if log.is_old_logger else _ADAPTOR:
        if (count := table.header.count(name)) != 1:
            raise table.error(
                len(table.skipped) + 1, f"the header has {count or 'no'} {name} column{'s' * (count > 1)}"
            )
    parts, total = [log.rows], 0
    for batch in table.batches():
        parts.append(_read_batch(table, batch, log))
        if (total := total + len(batch)) > MAX_ROWS:
            raise TraceError(f"{source.path} has more than {MAX_ROWS:,} rows, which is the limit.")
    log.rows = np.concatenate(parts)
    return log


def _read_batch(table: CsvTable, batch: RowBatch, log: Log) -> NDArray[np.void]:
    try:
        return _parse(batch, log)
    except BadRow as bad:
        # Columns are read one by one, so an earlier row may be bad in a later column.
        rows = _read_batch(table, batch.head(bad.row), log) if bad.row else np.zeros(0, ROW)
        if batch.is_last and bad.row == len(batch) - 1 and _looks_cut(batch.rows[bad.row].as_py(), batch.header):
            log.cut_line = int(batch.lines[-1])
            return rows
        raise table.error(batch.lines[bad.row], str(bad)) from None


def _looks_cut(cells: list[str], header: list[str]) -> bool:
    """Whether the row stops early. Empty cells do not count, since a spreadsheet pads a short row with them."""
    filled = [cell for cell in cells if cell.strip(" \0")]
    return len(filled) < len(list(filter(None, header))) or filled[-1].strip(" \0").lower() == "0x"


def _parse(batch: RowBatch, log: Log) -> NDArray[np.void]:
    action, address, size, stream = _LOGGER if log.is_old_logger else _ADAPTOR
    if not log.is_old_logger:  # whose last field is a path, which may hold the delimiter
        batch.check_width()
    rows = np.zeros(len(batch), ROW)
    rows["line"], rows["time"], rows["location"] = batch.lines, NONE, NONE
    rows["action"] = batch.convert(action, _action, "u1")
    rows["address"], rows["size"], rows["stream"] = (batch.integers(name) for name in (address, size, stream))
    _check_below(rows["size"] * (rows["action"] == Action.ALLOCATE), MAX_SIZE, size)
    if "thread" in batch.header:
        rows["thread"] = batch.integers("thread") & np.uint64(0x7FFF_FFFF)
    if "time" in batch.header:
        rows["time"] = _clock_times(batch.texts("time"))
    if log.is_old_logger:
        _parse_old_columns(batch, log, rows)
    return rows


def _parse_old_columns(batch: RowBatch, log: Log, rows: NDArray[np.void]) -> None:
    def optional(column: str, limit: int) -> NDArray[np.uint64]:
        return (
            _check_below(batch.integers(column), limit, column)
            if column in batch.header
            else np.zeros(len(batch), "u8")
        )

    rows["device"] = optional("device id", MAX_DEVICES)
    rows["device_free"] = optional("free memory", MAX_SIZE)
    totals = optional("total memory", MAX_SIZE)
    log.device_bytes |= dict(zip(rows["device"][totals > 0].tolist(), totals[totals > 0].tolist(), strict=True))
    if "start" in batch.header:
        rows["time"] = batch.convert("start", _elapsed, "i8")
    if "location" in batch.header:
        rows["location"] = batch.convert("location", lambda at: log.locations.setdefault(at, len(log.locations)), "i4")
    # This logger has no word for a failure: it leaves the address null.
    rows["action"][(rows["action"] != Action.FREE) & (rows["address"] == 0) & (rows["size"] > 0)] = Action.FAILURE


def _check_below(values: NDArray[np.uint64], limit: int, column: str) -> NDArray[np.uint64]:
    if len(beyond := np.flatnonzero(values >= limit)):
        raise BadRow(int(beyond[0]), f"its {column} {values[beyond[0]]} is too large to be real")
    return values


def _action(text: str) -> Action:
    if (action := _ACTIONS.get(" ".join(text.lower().split()))) is None:
        raise ValueError("is none of allocate, free and allocate failure")
    return action


def _elapsed(text: str) -> int:
    try:
        seconds = float(text.replace(",", "."))
    except ValueError:
        return NONE
    return round(seconds * 1e9) if 0 <= seconds < 1e9 else NONE


def _clock_times(texts: pa.Array) -> NDArray[np.int64]:
    matches = pc.extract_regex(texts, _CLOCK)
    hours, minutes, seconds, fraction, half = (pc.fill_null(part, "0") for part in matches.flatten())
    hour, minute, second, nanosecond = (
        part.cast(pa.int64()).to_numpy() for part in (hours, minutes, seconds, pc.ascii_rpad(fraction, 9, "0"))
    )
    before_noon, after_noon = (np.asarray(pc.equal(pc.ascii_lower(half), letter)) for letter in "ap")
    hour = np.where(before_noon | after_noon, hour % 12 + 12 * after_noon, hour)
    return np.where(np.asarray(matches.is_valid()), ((hour * 60 + minute) * 60 + second) * 10**9 + nanosecond, NONE)
