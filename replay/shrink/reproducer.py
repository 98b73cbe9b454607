"""Writes a small trace as a Python program that makes the same calls.

The trace is untrusted. Its numbers become sizes and offsets into the program's own buffers, and its text
appears only in comments, cut down to printable ASCII.
"""

import re
import textwrap
from collections import Counter
from typing import Final

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.describe import describe_event, kernel_name
from allotrace.analysis.model.call_sites import describe
from allotrace.replay.gpu import kernels
from allotrace.replay.gpu.confirm import RACES
from allotrace.replay.libraries import binding_of
from allotrace.replay.libraries.base import number
from allotrace.replay.recorded_spec import recorded_spec
from allotrace.replay.setup_code import construction
from allotrace.replay.shrink.minimize import Shrunk
from allotrace.replay.spec import Spec
from allotrace.trace.ids import BlockId, PoolId, Row, StackId
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.trace import span_of
from allotrace.units import MIB

_MAX_HOST_BYTES: Final = 1024 * MIB
_HOST_FREES: Final = ("cudaFreeHost", "cuMemFreeHost", "cudaHostUnregister", "cuMemHostUnregister")

_CALL: Final = """def call(function, *arguments):
    error, *results = function(*arguments)
    if error:
        print(f"{function.__name__} failed: {error.name}")
    return int(results[0]) if results and not error else 0"""

_LAUNCH: Final = """def launch(name, stream, *arguments):
    words = (ctypes.c_uint64 * {count})(*arguments)
    table = (ctypes.c_void_p * {count})(*(ctypes.addressof(words) + 8 * i for i in range({count})))
    call(cu.cuLaunchKernel, kernels[name], 1, 1, 1, 1, 1, 1, 0, stream, ctypes.addressof(table), 0)"""

_HANDLE: Final = """class Handle(int):
    def __cuda_stream__(self):
        return 0, int(self)"""


def write_reproducer(shrunk: Shrunk, recorded: Analysis) -> str:
    return _Program(shrunk, recorded).text()


def _comment(text: str) -> str:
    return "# " + re.sub(r"[^ -~]", "?", text)


class _Program:
    def __init__(self, shrunk: Shrunk, recorded: Analysis) -> None:
        self._shrunk, self._recorded = shrunk, recorded
        self._analysis = Analysis(shrunk.trace)
        self._trace, self._events, self._blocks = shrunk.trace, shrunk.trace.events, self._analysis.blocks
        self._finding = finding = shrunk.small_finding
        self._names: dict[tuple[str, int], str] = {}
        self._name_counts = Counter[str]()
        self._has_several_devices = len(np.unique(self._events.device.clip(0))) > 1
        self._pools: dict[int, Spec] = {}
        self._body: list[str] = []
        self._kernels: set[str] = set()
        self._host_bytes = 0
        self._device: int = NONE
        self._race = finding.missing_wait if finding.kind in RACES and finding.blocks else None
        if self._race and NONE in (self._events.stream[self._race[0]], self._stream_of(self._race[1])):
            self._race = None

    def text(self) -> str:
        for row in map(Row, range(len(self._trace))):
            if not self._events.within[row]:
                self._add_event(row)
            elif self._events.op[row] == Op.ALLOC and any(op.event == row for op in self._finding.ops):
                self._spec(PoolId(self._events.within[row]))  # a pool that is never used may still be the cause
        finding = self._shrunk.finding
        headline = f"{finding.kind}: {finding.message}"
        head = [
            '"""A reproducer, cut from a longer run by `allotrace shrink`. It needs an NVIDIA GPU."""',
            "",
            *(_comment(line) for line in textwrap.wrap(headline, 110, max_lines=8)),
            *map(_comment, filter(None, [self._shrunk.caveat])),
            "import ctypes",
            "",
            "from cuda.bindings import driver as cu, runtime as rt",
        ]
        helpers = [_CALL]
        if any(binding_of(spec).needs_handle_class for spec in self._pools.values()):
            helpers.append(_HANDLE)
        if self._kernels:
            helpers.append(_LAUNCH.format(count=kernels.TOUCHED))
        ending = ["call(rt.cudaDeviceSynchronize)"]
        if self._race:
            ending.append('print("reproduced" if ctypes.string_at(seen, 1) == b"\\xab" else "not reproduced")')
        main = "\n".join([*self._setup(), "", *self._body, "", *ending])
        return "\n\n\n".join(["\n".join(head), *helpers, main]) + "\n"

    def _setup(self) -> list[str]:
        lines = []
        for pool, spec in self._pools.items():
            lines += construction(spec, self._name("mr", pool), self._shrunk.setting.device_memory)
        lines += dict.fromkeys(line for spec in self._pools.values() for line in binding_of(spec).stream_imports)
        lines.append("call(rt.cudaFree, 0)  # starts CUDA")
        if self._kernels:
            ptx = kernels.HEADER + kernels.TOUCH * ("touch" in self._kernels) + kernels.HOLD * ("hold" in self._kernels)
            lines += [
                f'module = call(cu.cuModuleLoadData, b"""{ptx}\\0""")',
                "kernels = {}",
                f"for name in {sorted(self._kernels)}:",
                "    kernels[name] = call(cu.cuModuleGetFunction, module, name.encode())",
                "    launch(name, 0)  # a first launch may wait for the whole device",
                "call(rt.cudaDeviceSynchronize)",
            ]
        if self._host_bytes:
            lines += [
                f"buffer = ctypes.create_string_buffer({number(self._host_bytes)})",
                "host = ctypes.addressof(buffer)",
            ]
        return lines + ["seen = call(rt.cudaMallocHost, 1)"] * bool(self._race)

    def _name(self, kind: str, key: int) -> str:
        if (kind, int(key)) not in self._names:
            self._name_counts[kind] += 1
            self._names[kind, int(key)] = f"{kind}{self._name_counts[kind]}"
        return self._names[kind, int(key)]

    def _handle(self, kind: str, key: int, make: str) -> str:
        """A stream's or event's variable. One that is older than the trace is made here."""
        if (kind, int(key)) not in self._names:
            self._body.append(f"{self._name(kind, key)} = {make}")
        return self._name(kind, key)

    def _stream(self, number: int) -> str:
        stream = self._analysis.streams[int(number)]
        if number == NONE or Flag.LEGACY in stream.flags:
            return "0"
        flags = "rt.cudaStreamNonBlocking" if Flag.NON_BLOCKING in stream.flags else "0"
        return self._handle("stream", number, f"call(rt.cudaStreamCreateWithFlags, {flags})")

    def _event(self, row: Row) -> str:
        return self._handle("event", self._events.cuda_event[row], "call(rt.cudaEventCreate)")

    def _stream_of(self, row: Row) -> int:
        """A free that names no stream means its block's own."""
        stream, block = int(self._events.stream[row]), int(self._blocks.target[row])
        return int(self._blocks.stream[block]) if stream == NONE and block != NONE else stream

    def _address(self, block: BlockId, address: int, size: int = 1) -> str:
        if ("block", int(block)) in self._names:
            offset = int(address) - int(self._blocks.address[block])
            return self._name("block", block) + (f" + {offset}" if offset else "")
        if not address:
            return "0"
        self._host_bytes = max(self._host_bytes, min(size, _MAX_HOST_BYTES), 1)
        return "host"

    def _add_event(self, row: Row) -> None:
        events = self._events
        if (device := max(int(events.device[row]), 0)) != self._device and self._has_several_devices:
            self._body.append(f"call(rt.cudaSetDevice, {device})")
            self._device = device
        if events.op[row] == Op.STREAM_CREATE:
            self._stream(events.stream[row])
            return
        if events.op[row] == Op.EVENT_CREATE:
            self._event(row)
            return
        stream = self._stream(self._stream_of(row) if events.op[row] == Op.FREE else events.stream[row])
        if self._race and row == self._race[0]:
            self._kernels.add("hold")
            self._body.append(f'launch("hold", {stream}, 1_000_000_000)  # added: holds the stream back for a second')
        if statement := self._statement(row, stream):
            frame = self._analysis.sites.frame(StackId(events.stack[row]))
            notes = [op.role for op in self._finding.ops if op.event == row][:1]
            notes += [kernel_name(self._trace.label(row))] * bool(events.op[row] == Op.LAUNCH)
            notes += [describe(frame)] if frame else []
            self._body.append(statement + ("  " + _comment(", ".join(notes)[:120]) if notes else ""))
        if self._race and row in self._race:
            self._add_race_probe(row, stream)

    def _add_race_probe(self, row: Row, stream: str) -> None:
        """Makes the race visible: the earlier operation reads the block's first byte, and the later one writes it."""
        assert self._race
        block = self._finding.blocks[0]
        start = self._address(block, self._blocks.address[block])
        if row == self._race[0]:
            look = f"call(rt.cudaMemcpyAsync, seen, {start}, 1, rt.cudaMemcpyKind.cudaMemcpyDefault, {stream})"
            self._body.append(f"{look}  # added: what the block holds at this point")
            return
        if self._events.op[row] in (Op.FREE, Op.RECLAIM):
            tenant = self._allocation(Row(self._blocks.alloc[block]), "tenant", stream)
            self._body.append(f"{tenant}  # added: the next block of this size")
            start = "tenant"
        self._body.append(f"call(rt.cudaMemsetAsync, {start}, 0xAB, 1, {stream})  # added: must not be seen above")

    def _statement(self, row: Row, stream: str) -> str:
        events = self._events
        op, block, size = Op(int(events.op[row])), int(self._blocks.target[row]), int(events.size[row])
        if op == Op.ALLOC:
            if block != NONE and self._blocks.is_slab[block]:
                return ""
            return self._allocation(row, self._name("block", block) if block != NONE else "refused", stream)
        if op == Op.FREE:
            return "" if block != NONE and self._blocks.is_slab[block] else self._free(row, stream)
        if op in (Op.COPY, Op.MEMSET, Op.PREFETCH, Op.ADVISE):
            return self._access(row, op, size, stream)
        if op == Op.LAUNCH:
            self._kernels.add("touch")
            chosen = range(len(self._trace.pointers))[span_of(self._trace.pointers, row, row + 1)][: kernels.TOUCHED]
            arguments = [self._address(self._blocks.pointee[i], self._trace.pointers["address"][i]) for i in chosen]
            return f"""launch("touch", {", ".join([stream, *arguments])})"""
        if op in (Op.EVENT_DESTROY, Op.EVENT_SYNC, Op.EVENT_QUERY):
            function = "cudaEventDestroy" if op == Op.EVENT_DESTROY else "cudaEventSynchronize"
            return f"call(rt.{function}, {self._event(row)})"
        if op == Op.EVENT_RECORD:
            return f"call(rt.cudaEventRecord, {self._event(row)}, {stream})"
        if op == Op.STREAM_WAIT:
            return f"call(rt.cudaStreamWaitEvent, {stream}, {self._event(row)}, 0)"
        if op in (Op.CAPTURE_END, Op.GRAPH_INSTANTIATE, Op.GRAPH_LAUNCH):
            return self._graph(row, op, stream)
        return {
            Op.STREAM_DESTROY: f"call(rt.cudaStreamDestroy, {stream})",
            Op.STREAM_SYNC: f"call(rt.cudaStreamSynchronize, {stream})",
            Op.STREAM_QUERY: f"call(rt.cudaStreamSynchronize, {stream})",
            Op.DEVICE_SYNC: "call(rt.cudaDeviceSynchronize)",
            Op.DEVICE_RESET: "call(rt.cudaDeviceReset)",
            Op.LAST_ERROR: "call(rt.cudaGetLastError)",
            Op.CAPTURE_BEGIN: f"call(rt.cudaStreamBeginCapture, {stream}, rt.cudaStreamCaptureMode(2))",
            Op.RECLAIM: "",
        }.get(op, _comment(f"left out: {describe_event(self._trace, row)[:80]}"))

    def _graph(self, row: Row, op: Op, stream: str) -> str:
        events = self._events
        if op == Op.CAPTURE_END:
            return f"{self._name('graph', events.graph[row])} = call(rt.cudaStreamEndCapture, {stream})"
        source = int(events.value[row] if op == Op.GRAPH_INSTANTIATE else events.graph[row])
        if ("graph", source) not in self._names:
            return _comment("left out: a graph that was not captured")
        graph = self._name("graph", source)
        if op == Op.GRAPH_LAUNCH:
            return f"call(rt.cudaGraphLaunch, {graph}, {stream})"
        return f"{self._name('graph', events.graph[row])} = call(rt.cudaGraphInstantiate, {graph}, 0)"

    def _access(self, row: Row, op: Op, size: int, stream: str) -> str:
        events, blocks = self._events, self._blocks
        shape = self._trace.shape_of(row) if op == Op.COPY else None
        width, height, pitch, source_pitch = size, 1, 0, 0
        if shape is not None and shape["depth"] <= 1:
            width, height, pitch, source_pitch = (
                max(int(shape[k]), 0) for k in ("width", "height", "pitch", "source_pitch")
            )
            size = max(pitch, source_pitch, width) * height
        target = self._address(blocks.target[row], events.address[row], size)
        source = self._address(blocks.source[row], events.source[row], size) if op == Op.COPY else ""
        if "host" in (target, source) and size > _MAX_HOST_BYTES:
            size, height = _MAX_HOST_BYTES, 1
        if op == Op.MEMSET:
            return f"call(rt.cudaMemsetAsync, {target}, 0, {number(size)}, {stream})"
        if op == Op.COPY:
            extent = (
                f"{pitch}, {source}, {source_pitch}, {width}, {height}" if height > 1 else f"{source}, {number(size)}"
            )
            function = "cudaMemcpy" + "2D" * (height > 1)
            arguments = f"{target}, {extent}, rt.cudaMemcpyKind.cudaMemcpyDefault"
            if events.has(Flag.ASYNC, row):
                return f"call(rt.{function}Async, {arguments}, {stream})"
            return f"call(rt.{function}, {arguments})"
        self._body += [
            "place = rt.cudaMemLocation()",
            f"place.type = rt.cudaMemLocationType({1 + int(events.value[row] < 0)})",
        ]
        if op == Op.ADVISE:
            advice = "rt.cudaMemoryAdvise.cudaMemAdviseSetPreferredLocation"
            return f"call(rt.cudaMemAdvise, {target}, {number(size)}, {advice}, place)"
        return f"call(rt.cudaMemPrefetchAsync, {target}, {number(size)}, place, 0, {stream})"

    def _spec(self, pool: PoolId) -> Spec | None:
        """The allocator behind a pool; None where a direct call will do."""
        if not pool or self._trace.meta.pools[pool].kind == "pinned":
            return None
        if pool not in self._pools:
            is_new = pool >= len(self._recorded.trace.meta.pools)
            spec = recorded_spec(self._analysis if is_new else self._recorded, pool)
            self._pools[pool] = spec if self._finding.kind == "out-of-memory" else self._scaled_down(spec)
        return self._pools[pool]

    def _scaled_down(self, spec: Spec) -> Spec:
        """The same allocator, with no more memory than the remaining blocks need."""
        enough = (2 * int(self._blocks.size[~self._blocks.is_slab].sum()) // MIB + 16) * MIB
        key = {"pool": "initial", "arena": "size"}.get(spec.name)
        size = {key: min(enough, spec.options.get(key, spec.options.get("max", enough)))} if key else {}
        return Spec(spec.name, {**spec.options, **size}, spec.upstream and self._scaled_down(spec.upstream))

    def _allocation(self, row: Row, name: str, stream: str) -> str:
        events = self._events
        size, memory = number(int(events.size[row])), int(events.memory[row])
        if spec := self._spec(PoolId(events.pool[row])):
            variable = self._name("mr", events.pool[row])
            *before, last = binding_of(spec).allocation(variable, name, size, stream)
            self._body += before
            return last
        if memory in (Memory.PINNED, Memory.REGISTERED) or events.pool[row]:
            return f"{name} = call(rt.cudaMallocHost, {size})"
        if events.has(Flag.ASYNC, row):
            return f"{name} = call(rt.cudaMallocAsync, {size}, {stream})"
        if memory == Memory.MANAGED:
            return f"{name} = call(rt.cudaMallocManaged, {size}, rt.cudaMemAttachGlobal)"
        return f"{name} = call(rt.cudaMalloc, {size})"

    def _free(self, row: Row, stream: str) -> str:
        events, block = self._events, BlockId(self._blocks.target[row])
        address = self._address(block, events.address[row])
        if spec := self._spec(PoolId(events.pool[row])):
            size = number(int(events.size[row]))
            return binding_of(spec).release(self._name("mr", events.pool[row]), address, size, stream)
        if events.pool[row] or self._trace.name(row).startswith(_HOST_FREES):
            return f"call(rt.cudaFreeHost, {address})"
        return (
            f"call(rt.cudaFreeAsync, {address}, {stream})"
            if events.has(Flag.ASYNC, row)
            else f"call(rt.cudaFree, {address})"
        )
