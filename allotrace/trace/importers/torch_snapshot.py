"""A PyTorch memory snapshot as a trace."""

import heapq
from collections import defaultdict
from itertools import repeat
from typing import Any, Final

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import MAX_DEVICES
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.importers.safe_pickle import BadPickle, load_plain
from allotrace.trace.importers.stream_handles import stream_flags
from allotrace.trace.importers.torch_history import History
from allotrace.trace.importers.torch_records import DEFAULT_POOL, Entry, RecordParser, text_of
from allotrace.trace.metadata import TORCH_SETTINGS, Meta
from allotrace.trace.schema import Flag, Memory, Op, Result
from allotrace.trace.trace import Trace
from allotrace.units import GIB, MIB

PICKLE_MAGICS: Final = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
MAX_BYTES: Final = 4 * GIB

_POOL: Final = 1
_SMALL_SEGMENT: Final = 2 * MIB
_CALLS: Final = {
    "alloc": (Op.ALLOC, "allocate", 0),
    "oom": (Op.ALLOC, "allocate", 0),
    "free": (Op.FREE, "deallocate", 0),
    "defer": (Op.FREE, "deallocate", Flag.DEFERRED.value),
    "reclaim": (Op.RECLAIM, "reclaim", 0),
    "segment_alloc": (Op.ALLOC, "cudaMalloc", 0),
    "segment_free": (Op.FREE, "cudaFree", 0),
    "segment_map": (Op.ALLOC, "cuMemMap", Flag.VIRTUAL.value),
    "segment_unmap": (Op.FREE, "cuMemUnmap", Flag.VIRTUAL.value),
}
_MARKS: Final = {"START": Op.MARK_BEGIN, "END": Op.MARK_END}


def import_torch_snapshot(source: InputStream) -> Trace:
    data = source.read_all(MAX_BYTES, "a snapshot")
    try:
        return snapshot_to_trace(load_plain(data), len(data))
    except BadPickle as error:
        raise TraceError(f"{source.path} {error}.") from None


def snapshot_to_trace(snapshot: Any, file_bytes: int) -> Trace:
    """From plain dicts and lists. `file_bytes` bounds the work. Raises BadPickle, whose text follows a file's name."""
    if type(snapshot) is list:
        snapshot = {"segments": snapshot}
    if type(snapshot) is not dict or not snapshot.keys() & {"segments", "device_traces"}:
        raise BadPickle("is a pickle, but not a PyTorch snapshot: it has no segments")
    builder = TraceBuilder(Meta("torch-snapshot", ordered=False, from_start=False, settings=_settings(snapshot)))
    builder.pool("torch", "device")
    records = RecordParser(builder, file_bytes)
    histories = _histories(snapshot, records)
    starts = {device: history.initial_entries() for device, history in histories.items()}
    times = [entry.time for history in histories.values() for entry in history.entries if entry.time]
    first = min(times, default=0)
    builder.meta.started = first * 1000

    writer = _Writer(builder, first)
    for device, start in starts.items():
        for entry in start:
            writer.add(device, entry)
    # Without times on the entries, marks cannot be placed among them.
    marks = sorted(records.marks(snapshot.get("external_annotations")), key=lambda mark: mark.time) if times else []
    per_device = [zip(repeat(device), history.later_entries(starts[device])) for device, history in histories.items()]
    for device, entry in heapq.merge(zip(repeat(0), marks), *per_device, key=lambda item: item[1].time):
        writer.add(device, entry)

    notices = builder.meta.notices
    if not any(history.entries for history in histories.values()):
        notices.append(
            "The snapshot holds only the final state. For a history, call "
            "torch.cuda.memory._record_memory_history() before the work."
        )
    if any(history.has_gaps for history in histories.values()):
        notices.append("Some allocations or frees are missing from the snapshot's history, so its peak is approximate.")
    if snapshot.get("host_segments") or snapshot.get("host_traces"):
        notices.append("The snapshot's pinned host memory is left out.")
    return builder.build()


def _settings(snapshot: dict[str, Any]) -> dict[str, str]:
    settings = snapshot.get("allocator_settings")
    if type(settings) is not dict:
        return {}
    found = {
        name: text for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if (text := text_of(settings, name))
    }
    # The texts are only the latest that were given. The values beside them are those in force.
    options = list(found.values())[:1]
    if type(size := settings.get("max_split_size")) is int and 0 < size < 1 << 50:
        options.append(f"max_split_size_mb:{size // MIB}")
    if type(threshold := settings.get("garbage_collection_threshold")) is float and 0 < threshold < 1:
        options.append(f"garbage_collection_threshold:{threshold}")
    return found | ({TORCH_SETTINGS: ",".join(options)} if options != list(found.values())[:1] else {})


def _histories(snapshot: dict[str, Any], records: RecordParser) -> dict[int, History]:
    histories: defaultdict[int, History] = defaultdict(History)
    for segment in records.dicts(snapshot.get("segments"), "segments"):
        device, whole, blocks = records.segment(segment)
        histories[device].segments.append(whole)
        histories[device].blocks += blocks
    traces = snapshot.get("device_traces") or []
    if type(traces) is not list or len(traces) > MAX_DEVICES:
        raise BadPickle("is not a PyTorch snapshot: its device_traces are not a list for each device")
    for device, entries in enumerate(traces):
        histories[device].entries = list(records.entries(entries))
    for history in histories.values():
        history.split_mappings(records.charge)
        history.name_private_pools()
    return dict(sorted(histories.items()))


class _Writer:
    def __init__(self, builder: TraceBuilder, first_time: int) -> None:
        self._builder = builder
        self._first_time = first_time
        self._streams: dict[tuple[int, int], int] = {}

    def add(self, device: int, entry: Entry) -> None:
        time = max(entry.time - self._first_time, 0) * 1000
        if entry.action in _MARKS:
            self._builder.add(_MARKS[entry.action], "record_function", label=entry.label, time=time, value=entry.value)
            return
        op, name, flags = _CALLS[entry.action]
        columns: dict[str, Any]
        if entry.action.startswith("segment"):
            columns = {"within": _POOL}
        else:
            columns = {"pool": _POOL, "stream": self._stream(device, entry.stream)}
        if entry.action == "oom":
            columns |= {"result": Result.OUT_OF_MEMORY, "value": entry.value}
        columns |= {"device": device, "address": entry.address, "size": entry.size, "memory": Memory.DEVICE}
        is_private = entry.private_pool != DEFAULT_POOL
        flags |= entry.flags | (Flag.GRAPH_POOL.value if is_private else 0)
        label = str(entry.private_pool) if op == Op.ALLOC and is_private else ""
        row = self._builder.add(op, name, label=label, time=time, stack=entry.stack, flags=flags, **columns)
        if op == Op.ALLOC and "within" in columns and flags & Flag.IMPLICIT.value:
            is_small = entry.size == _SMALL_SEGMENT if entry.is_small is None else entry.is_small
            self._builder.add_record("segments", row, stream_handle=entry.stream, is_small=is_small)

    def _stream(self, device: int, handle: int) -> int:
        key = (device, max(handle, 1))  # 0 and 1 are one stream
        if key not in self._streams:
            stream = self._streams[key] = len(self._streams)
            self._builder.add(
                Op.STREAM_CREATE, stream=stream, device=device, address=handle, flags=stream_flags(handle)
            )
        return self._streams[key]
