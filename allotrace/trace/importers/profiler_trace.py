"""A torch.profiler trace that was made with `profile_memory`, as a trace.

It has each block of PyTorch's allocator, at its rounded size, and the allocator's totals. It has no segments, and does
not say which stream a block belongs to.
"""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, NamedTuple

import msgspec

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import MAX_DEVICES
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.importers.profiler_events import CUDA, Event, Report, Size, stacks_at
from allotrace.trace.importers.stream_handles import stream_flags
from allotrace.trace.importers.torch_records import MAX_TEXT
from allotrace.trace.metadata import Device, Meta
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.trace import Trace

_MEMORY, _FAILURE = "[memory]", "[OutOfMemory]"
_POOL: Final = 1
_UNSEEN_ADDRESS: Final = 1 << 62
"""Where each device's one block for all that the profile does not list is put, far from any real address."""
_UNSEEN_SPACING: Final = 1 << 50


class _Card(msgspec.Struct, rename="camel"):
    id: Annotated[int, msgspec.Meta(ge=0, lt=MAX_DEVICES)] = 0
    name: str = ""
    total_global_mem: Size = 0


class _Distributed(msgspec.Struct):
    rank: int | None = None


class _Request(NamedTuple):
    event: Event
    report: Report
    stack: int

    @property
    def change(self) -> int:
        return 0 if self.event.name == _FAILURE else self.report.size


def import_profile(document: Mapping[str, msgspec.Raw], path: Path) -> Trace:
    """`document` has the members of the file's one object."""

    def member(key: str, kind: Any, default: Any) -> Any:
        return msgspec.json.decode(document[key], type=kind, strict=False) if key in document else default

    try:
        events: list[Event] = member("traceEvents", list[Event], [])
        moments = sorted((event for event in events if event.name in (_MEMORY, _FAILURE)), key=lambda event: event.ts)
        reports = [msgspec.json.decode(event.args, type=Report, strict=False) for event in moments]
        cards: list[_Card] = member("deviceProperties", list[_Card], [])
        rank = member("distributedInfo", _Distributed, _Distributed()).rank
        epoch: int = member("baseTimeNanoseconds", Annotated[int, msgspec.Meta(ge=0, le=1 << 61)], 0)
        meta = Meta("torch-profile", ordered=False, from_start=False, host=member("host_name", str, "")[:MAX_TEXT])
    except msgspec.ValidationError as error:
        raise TraceError(f"{path} is not a torch.profiler trace as PyTorch writes it: {error}") from None
    on_gpu = [(event, report) for event, report in zip(moments, reports, strict=True) if report.device_type == CUDA]
    if not on_gpu:
        raise TraceError(f"{path} {_why_no_memory(document, events, bool(moments))}.")
    if any(report.address is None for event, report in on_gpu if event.name == _MEMORY):
        raise TraceError(f"{path} has memory events with no address. Profile with a later PyTorch.")

    marks = [event for event in events if event.cat == "user_annotation" and event.ph == "X"]
    first = min([on_gpu[0][0].ts, *(mark.ts for mark in marks)])
    meta.started = max(epoch + int(first) * 1000, 0)
    meta.pid = _number(on_gpu[0][0].pid)
    meta.devices = [Device(card.id, card.name[:MAX_TEXT], total_bytes=card.total_global_mem) for card in cards]
    meta.settings = {} if rank is None else {"RANK": str(rank)}
    meta.notices.append("A profile has blocks at their rounded sizes, and does not show their segments or streams.")
    builder = TraceBuilder(meta)
    builder.pool("torch", "device")
    stacks = (builder.stack(stack) if stack else NONE for stack in stacks_at([event for event, _ in on_gpu], events))
    _write(builder, [_Request(*pair, stack) for pair, stack in zip(on_gpu, stacks, strict=True)], marks, int(first))
    return builder.build()


def _why_no_memory(document: Mapping[str, msgspec.Raw], events: Sequence[Event], has_cpu_memory: bool) -> str:
    if has_cpu_memory or bytes(document.get("profile_memory", b"0")) not in (b"0", b"false"):
        return (
            "is a torch.profiler trace with no allocation on a GPU. Either the code ran on the CPU alone, or it "
            "used the cudaMallocAsync backend or a custom allocator, which do not report to the profiler"
        )
    if "schemaVersion" in document or any(event.cat in ("cpu_op", "Operator") for event in events):
        return "is a torch.profiler trace that was made without profile_memory. Profile again with profile_memory=True"
    return (
        "is a Chrome or Perfetto trace with none of PyTorch's memory events. Give one that torch.profiler made with "
        "profile_memory=True, or the trace that this was exported from"
    )


def _number(value: object) -> int:
    """A process's or a thread's id, which the format allows to be any text."""
    return int(text) if (text := str(value)).isdecimal() and len(text) < 10 else 0


def _write(builder: TraceBuilder, requests: list[_Request], marks: list[Event], first: int) -> None:
    by_device: defaultdict[int, list[_Request]] = defaultdict(list)
    for request in requests:
        by_device[max(request.report.device, 0)].append(request)
    writers = {
        device: _DeviceWriter(builder, device, stream, own) for stream, (device, own) in enumerate(by_device.items())
    }
    timeline = heapq.merge(_mark_ends(marks), ((each.event.ts, each) for each in requests), key=lambda item: item[0])
    for moment, item in timeline:
        time = round((moment - first) * 1000)
        if isinstance(item, _Request):
            writers[max(item.report.device, 0)].add(item, time)
        else:
            op, number = item
            label, thread = marks[number].name[:MAX_TEXT], _number(marks[number].tid)
            builder.add(op, "record_function", label=label, time=time, value=number, thread=thread)
    if any(writer.has_gaps for writer in writers.values()):
        builder.meta.notices.append(
            "The profile lacks some allocations or frees, as of threads that it did not watch. They count as one older "
            "block, of changing size."
        )


def _mark_ends(marks: list[Event]) -> Iterator[tuple[float, tuple[Op, int] | _Request]]:
    order = sorted(range(len(marks)), key=lambda number: -marks[number].dur)
    ends = [(marks[number].ts, Op.MARK_BEGIN, number) for number in order]
    ends += [(marks[number].ts + max(marks[number].dur, 0), Op.MARK_END, number) for number in reversed(order)]
    return ((moment, (op, number)) for moment, op, number in sorted(ends, key=lambda end: end[0]))


class _DeviceWriter:
    """Keeps one device's live bytes equal to PyTorch's total, with a block for all that the profile does not list."""

    def __init__(self, builder: TraceBuilder, device: int, stream: int, requests: list[_Request]) -> None:
        self.has_gaps = False
        self._reserved: int | None = None
        self._builder = builder
        self._columns: dict[str, Any] = {"device": device, "stream": stream, "pool": _POOL, "memory": Memory.DEVICE}
        self._unseen_address, self._unseen = _UNSEEN_ADDRESS + device * _UNSEEN_SPACING, 0
        self._live = _older_blocks(requests)
        self._starts = sorted(self._live)
        self._listed = sum(self._live.values())
        row = builder.add(Op.STREAM_CREATE, stream=stream, device=device, flags=stream_flags(0))
        self._note_reserved(row, requests[0])
        self._match_total(requests[0])
        for address, size in sorted(self._live.items()):
            self._imply(Op.ALLOC, address, size)

    def add(self, request: _Request, time: int) -> None:
        address, change = request.report.address or 0, request.change
        for overwritten in self._blocks_between(address, address + change) if change > 0 else ():
            self.has_gaps = True
            self._imply(Op.FREE, overwritten, self._forget(overwritten))
        self.has_gaps |= self._match_total(request)
        columns = self._columns.copy()
        columns.update(time=time, stack=request.stack, thread=_number(request.event.tid))
        if request.event.name == _FAILURE:
            size = max(request.report.size, 0)
            row = self._builder.add(Op.ALLOC, "allocate", size=size, result=Result.OUT_OF_MEMORY, **columns)
        elif change > 0:
            self._live[address] = change
            self._listed += change
            insort(self._starts, address)
            row = self._builder.add(Op.ALLOC, "allocate", address=address, size=change, **columns)
        elif change < 0 and address in self._live:
            row = self._builder.add(Op.FREE, "deallocate", address=address, size=self._forget(address), **columns)
        else:
            self.has_gaps |= bool(change)
            return
        self._note_reserved(row, request)

    def _note_reserved(self, row: int, request: _Request) -> None:
        reserved = request.report.reserved
        if reserved is not None and reserved != self._reserved and reserved >= (request.report.allocated or 0):
            self._reserved = reserved
            self._builder.add_record("reported_reserves", row, device=self._columns["device"], bytes=reserved)

    def _blocks_between(self, start: int, end: int) -> list[int]:
        nearby = self._starts[max(bisect_left(self._starts, start) - 1, 0) : bisect_left(self._starts, end)]
        return [address for address in nearby if address + self._live[address] > start]

    def _forget(self, address: int) -> int:
        del self._starts[bisect_left(self._starts, address)]
        size = self._live.pop(address)
        self._listed -= size
        return size

    def _match_total(self, request: _Request) -> bool:
        """Resizes the unseen block to what it must have been just before this request. Returns whether that changed."""
        if (total := request.report.allocated) is None:
            return False
        if (unseen := max(total - request.change - self._listed, 0)) == self._unseen:
            return False
        for op, size in ((Op.FREE, self._unseen), (Op.ALLOC, unseen)):
            if size:
                self._imply(op, self._unseen_address, size)
        self._unseen = unseen
        return True

    def _imply(self, op: Op, address: int, size: int) -> None:
        name = "allocate" if op == Op.ALLOC else "deallocate"
        self._builder.add(op, name, address=address, size=size, flags=Flag.IMPLICIT, **self._columns)


def _older_blocks(requests: list[_Request]) -> dict[int, int]:
    """The blocks that are freed and never allocated. None, if the totals show that some came after the start."""
    older: dict[int, int] = {}
    live: dict[int, int] = {}
    seen: set[int] = set()
    listed, room = 0, 1 << 62
    for request in requests:
        address, change = request.report.address or 0, request.change
        if request.report.allocated is not None:
            room = min(room, request.report.allocated - change - listed)
        if change < 0 and address not in seen:
            older[address] = -change
            if (room := room + change) < 0:
                return {}
        if change:
            seen.add(address)
            listed += max(change, 0) - live.pop(address, 0)
        if change > 0:
            live[address] = change
    return older
