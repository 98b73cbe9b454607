"""A PyTorch snapshot's segments, blocks and entries, checked and given types."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Final, NamedTuple

from allotrace.trace.arrow.reader import MAX_DEVICES
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.importers.safe_pickle import BadPickle
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Frame

MAX_TEXT: Final = 1000
MAX_NUMBER: Final = 1 << 63
DEFAULT_POOL: Final = (0, 0)

_PENDING: Final = ("active_pending_free", "active_awaiting_free")
_NATIVE: Final = re.compile(r"^(?:\?\?)?$|\.(?:c|cc|cpp|cxx|cu|cuh|h|hpp|inc|tcc|S|o|so[.\d]*)$")
_TORCH: Final = re.compile(r"\b(?:at|c10|c10d|torch)::")
_UNWINDER: Final = re.compile(r"torch::unwind|CapturedTraceback|::gather(?:_with_cpp)?\b|CachingAllocator::")


class Entry(NamedTuple):
    """A trace entry; also a segment or a block, as the entry that would have made it."""

    action: str
    address: int
    size: int
    stream: int = 0
    stack: int = NONE
    flags: int = 0
    time: int = 0  # microseconds since the Unix epoch; 0 when unknown
    value: int = 0  # the device's free bytes for `oom`, and the pairing id for a mark
    label: str = ""
    private_pool: tuple[int, int] = DEFAULT_POOL
    is_small: bool | None = None  # whether a segment is for small requests; only the final state says


class RecordParser:
    def __init__(self, builder: TraceBuilder, file_bytes: int) -> None:
        self._builder = builder
        # By identity: frames and their lists are shared, and the snapshot keeps them all alive.
        self._stacks: dict[int, int] = {}
        self._frames: dict[int, Frame | None] = {}
        # A pickle can name one list a million times, and so describe far more than it holds.
        self._budget = 100_000 + file_bytes

    def charge(self, count: int) -> None:
        """Counts work against the limit that the file's size sets."""
        self._budget -= count
        if self._budget < 0:
            raise BadPickle("describes far more blocks than a file of its size can hold")

    def dicts(self, items: Any, what: str) -> list[dict[str, Any]]:
        if items is None:
            return []
        if type(items) is not list or any(type(item) is not dict for item in items):
            raise BadPickle(f"is not a PyTorch snapshot: its {what} are not a list of dicts")
        self.charge(4 * len(items))
        return items

    def segment(self, segment: dict[str, Any]) -> tuple[int, Entry, list[Entry]]:
        """The segment's device, its own entry, and an entry for each of its blocks that is not free."""
        address, stream = _number(segment, "address"), _number(segment, "stream", 0)
        if (device := _number(segment, "device", 0)) >= MAX_DEVICES:
            raise BadPickle(f"is not a PyTorch snapshot: it has a segment on device {device}")
        pool = _pool_id(segment.get("segment_pool_id"))
        action = "segment_map" if segment.get("is_expandable") else "segment_alloc"
        whole = Entry(action, address, _number(segment, "total_size"), stream, self._stack(segment))
        whole = whole._replace(private_pool=pool, is_small=segment.get("segment_type") == "small")
        blocks = []
        for block in self.dicts(segment.get("blocks"), "blocks"):
            address, size = _number(block, "address", address), _number(block, "size")
            if (state := block.get("state")) == "active_allocated" or state in _PENDING:
                # Before 2.1, the request and its stack were in `history`.
                latest = next(iter(self.dicts(block.get("history"), "histories")), block)
                asked = _number(block, "requested_size", 0) or _number(latest, "real_size", size)
                action = "pending" if state in _PENDING else "alloc"
                blocks.append(Entry(action, address, asked, stream, self._stack(latest), private_pool=pool))
            address = min(address + size, MAX_NUMBER - 1)
        return device, whole, blocks

    def entries(self, entries: Any) -> Iterator[Entry]:
        time = 0
        for entry in self.dicts(entries, "trace entries"):
            action = entry.get("action")
            if action in ("snapshot", "annotate") or type(action) is not str:
                continue
            time = max(time, _time(entry))
            address, size, stream = _number(entry, "addr", 0), _number(entry, "size", 0), _number(entry, "stream", 0)
            pool, free = _pool_id(entry.get("pool_id")), _number(entry, "device_free", 0)
            yield Entry(action, address, size, stream, self._stack(entry), 0, time, free, "", pool)

    def marks(self, annotations: Any) -> Iterator[Entry]:
        """The ranges of `torch.profiler.record_function`."""
        ids: dict[str, int] = {}
        for note in self.dicts(annotations, "annotations"):
            if note.get("stage") in ("START", "END") and (name := text_of(note, "name")) and (time := _time(note)):
                yield Entry(note["stage"], 0, 0, time=time, value=ids.setdefault(name, len(ids)), label=name)

    def _stack(self, record: dict[str, Any]) -> int:
        if not (frames := record.get("frames")):
            return NONE
        if id(frames) not in self._stacks:
            if type(frames) is not list:
                raise BadPickle("is not a PyTorch snapshot: its frames are not a list")
            known = self._frames
            known |= {id(frame): _frame(frame) for frame in frames if id(frame) not in known}
            kept = [frame for frame in map(known.get, map(id, frames)) if frame]
            self._stacks[id(frames)] = self._builder.stack(kept) if kept else NONE
        return self._stacks[id(frames)]


def _frame(frame: Any) -> Frame | None:
    if type(frame) is not dict:
        return None
    line = frame.get("line")
    line = line if type(line) is int and 0 < line < 1 << 31 else 0
    return _named_frame(text_of(frame, "filename"), line, text_of(frame, "name"))


@lru_cache(1 << 14)
def _named_frame(file: str, line: int, function: str) -> Frame | None:
    """None for the interpreter's, the unwinder's and the allocator's own native frames."""
    if (line or file.endswith(".py")) and not _NATIVE.search(file):
        return Frame(file, line, function)
    name = function.replace("(anonymous namespace)::", "").partition("(")[0]
    if _TORCH.search(function):
        return None if _UNWINDER.search(name) else Frame("libtorch", 0, name, "libtorch")
    return Frame(file, line, name, file) if line and file.endswith((".cu", ".cpp", ".cc")) else None


def text_of(record: dict[str, Any], key: str) -> str:
    text = record.get(key)
    return text[:MAX_TEXT] if type(text) is str else ""


def _number(record: dict[str, Any], key: str, default: int | None = None) -> int:
    value = record.get(key)
    value = default if value is None else value
    if type(value) is not int or not 0 <= value < MAX_NUMBER:
        raise BadPickle(f"is not a PyTorch snapshot: a record's {key!r} is missing or is no count")
    return value


def _time(record: dict[str, Any]) -> int:
    time = record.get("time_us")
    return time if type(time) is int and 0 < time < 1 << 52 else 0


def _pool_id(value: Any) -> tuple[int, int]:
    if type(value) not in (list, tuple) or len(value) != 2 or not any(value):
        return DEFAULT_POOL
    first, second = (half if type(half) is int and 0 <= half < MAX_NUMBER else 1 for half in value)
    return first, second
