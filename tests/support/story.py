"""Writes short GPU programs as traces, so that a test of the checker reads as a story and needs no GPU."""

import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace

from in_windows import assert_same_findings

from allotrace.analysis import Analysis, Severity
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.metadata import Device, Meta
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.stacks import Frame


@dataclass(frozen=True)
class Pointer:
    address: int
    size: int
    memory: Memory = Memory.DEVICE
    pool: int = 0
    stream: int = NONE

    def __add__(self, offset):
        return replace(self, address=self.address + offset, size=self.size - offset)


WINDOWS = int(os.environ.get("ALLOTRACE_TEST_WINDOWS", 2))
HOST = Pointer(0x5500_0000_0000, 1 << 40, Memory.PAGEABLE)


class Story:
    """Every event's stack is the line of the test that made it."""

    def __init__(self, **meta):
        self.builder = TraceBuilder(Meta(**{"devices": [Device(0, "Test card", total_bytes=16 << 30)], **meta}))
        self.defaults = {"thread": 1}
        self._next = {"stream": 0, "event": 0, "graph": 0, "address": 0x7F00_0000_0000}
        self.default = self.stream(Flag.LEGACY | Flag.IMPLICIT)

    def _take(self, what, step=1):
        self._next[what] += step
        return self._next[what] - step

    def _fields(self, fields):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or frame.f_globals["__name__"] == "contextlib":
            frame = frame.f_back
        here = Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        return {**self.defaults, "stack": self.builder.stack([*fields.pop("frames", ()), here]), **fields}

    def add(self, op, name="", **fields):
        return self.builder.add(op, name, **self._fields(fields))

    @contextmanager
    def on(self, **defaults):
        """Give the events inside another thread, device or `within`."""
        before, self.defaults = self.defaults, {**self.defaults, **defaults}
        yield
        self.defaults = before

    def stream(self, flags=Flag.NON_BLOCKING, **fields):
        stream = self._take("stream")
        self.add(
            Op.STREAM_CREATE, "cudaStreamCreate", stream=stream, flags=flags, **{"address": 0x1000 + stream, **fields}
        )
        return stream

    def event(self, **fields):
        event = self._take("event")
        self.add(Op.EVENT_CREATE, "cudaEventCreate", cuda_event=event, **fields)
        return event

    def record(self, stream, event=None, **fields):
        event = self.event() if event is None else event
        self.add(Op.EVENT_RECORD, "cudaEventRecord", stream=stream, cuda_event=event, **fields)
        return event

    def wait(self, stream, event, **fields):
        return self.add(Op.STREAM_WAIT, "cudaStreamWaitEvent", stream=stream, cuda_event=event, **fields)

    def follow(self, waiter, other):
        return self.wait(waiter, self.record(other))

    def sync(self, stream=None, **fields):
        if stream is None:
            return self.add(Op.DEVICE_SYNC, "cudaDeviceSynchronize", **fields)
        return self.add(Op.STREAM_SYNC, "cudaStreamSynchronize", stream=stream, **fields)

    def malloc(self, size=1024, memory=Memory.DEVICE, stream=NONE, at=None, **fields):
        """cudaMalloc and its kin; with a stream, cudaMallocAsync."""
        address = self._take("address", (size >> 21) + 1 << 21) if at is None else at.address
        name = "cudaMalloc" if stream == NONE else "cudaMallocAsync"
        fields = {"flags": Flag.ASYNC if stream != NONE else 0, **fields}
        self.add(Op.ALLOC, name, address=address, size=size, memory=memory, stream=stream, **fields)
        return Pointer(address, size, memory)

    def pool(self, library="rmm", kind="pool", size=1 << 24, memory=Memory.DEVICE):
        """A pool with one slab. Take blocks at offsets from what this returns."""
        pool = self.builder.pool(library, kind)
        return replace(self.malloc(size, memory, within=pool), pool=pool)

    def take(self, at, size=1024, stream=NONE, **fields):
        fields = {"memory": at.memory, "pool": at.pool, **fields}
        self.add(Op.ALLOC, "allocate", address=at.address, size=size, stream=stream, **fields)
        return replace(at, size=size, stream=stream)

    def free(self, block, stream=None, **fields):
        """Gives a block back to its pool, or calls cudaFree; with a stream, cudaFreeAsync."""
        if block.pool:
            fields = {
                "size": block.size,
                "pool": block.pool,
                "stream": block.stream if stream is None else stream,
                **fields,
            }
            return self.add(Op.FREE, "deallocate", address=block.address, **fields)
        if stream is None:
            return self.add(Op.FREE, "cudaFree", address=block.address, **{"memory": block.memory, **fields})
        return self.add(Op.FREE, "cudaFreeAsync", address=block.address, stream=stream, flags=Flag.ASYNC, **fields)

    def launch(self, stream, *arguments, kernel="work", parameter_size=8, **fields):
        pointers = [(a.address, 0, i, parameter_size, a.memory, 0) for i, a in enumerate(arguments)]
        return self.add(Op.LAUNCH, "cudaLaunchKernel", label=kernel, stream=stream, **{"pointers": pointers, **fields})

    def copy(self, target, source, stream=None, size=None, **fields):
        """cudaMemcpyAsync; without a stream, cudaMemcpy."""
        return self.add(
            Op.COPY,
            "cudaMemcpy" if stream is None else "cudaMemcpyAsync",
            stream=self.default if stream is None else stream,
            address=target.address,
            memory=target.memory,
            source=source.address,
            source_memory=source.memory,
            size=min(target.size, source.size) if size is None else size,
            **{"flags": 0 if stream is None else Flag.ASYNC, **fields},
        )

    def memset(self, target, stream, size=None, **fields):
        fields = {"size": target.size if size is None else size, "flags": Flag.ASYNC, "memory": target.memory, **fields}
        return self.add(Op.MEMSET, "cudaMemsetAsync", stream=stream, address=target.address, **fields)

    @contextmanager
    def capture(self, stream):
        """Yields the id of the executable graph that the captured work becomes."""
        graph, executable = self._take("graph"), self._take("graph")
        self.add(Op.CAPTURE_BEGIN, "cudaStreamBeginCapture", stream=stream)
        yield executable
        self.add(Op.CAPTURE_END, "cudaStreamEndCapture", stream=stream, graph=graph)
        self.add(Op.GRAPH_INSTANTIATE, "cudaGraphInstantiate", graph=executable, value=graph)

    def launch_graph(self, graph, stream):
        return self.add(Op.GRAPH_LAUNCH, "cudaGraphLaunch", graph=graph, stream=stream)

    def trace(self):
        return self.builder.build()

    def findings(self):
        """Each story is also a test that a long trace's windows find the same."""
        trace = self.trace()
        if not trace.meta.deep:
            assert_same_findings(trace, max(len(trace) // WINDOWS, 1))
        return Analysis(trace).findings

    def alarms(self):
        """The kinds of the errors and warnings."""
        return [finding.kind for finding in self.findings() if finding.severity != Severity.NOTE]
