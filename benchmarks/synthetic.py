"""Makes large traces of a correct training loop.

    python benchmarks/synthetic.py big.arrow --events 10000000 --streams 8 --live-blocks 10000

Each stream runs a model of its own from PyTorch's pool, and lends one tensor a step to its neighbour, with a wait in
each direction. One step is written out event by event and then repeated with other sizes and times. One step in the
run is far larger than the rest, so a drawing that loses spikes shows it. The file is written a batch at a
time, so its length is not bound by memory.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.arrow.writer import BATCH_ROWS, write_pieces
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.events import Events
from allotrace.trace.metadata import Device, Meta
from allotrace.trace.schema import POINTER, Flag, Memory, Op
from allotrace.trace.stacks import Frame
from allotrace.trace.trace import Trace, span_of
from allotrace.units import GIB, KIB, MIB

LAYERS = 12
WEIGHT_BYTES = 64 * KIB
WEIGHTS, ACTIVATIONS, PINNED = 0x7E00_0000_0000, 0x7F00_0000_0000, 0x7D00_0000_0000
SLOT_BYTES = 16 * MIB
SLAB_BYTES = (LAYERS + 3) * SLOT_BYTES
KINDS = [("attention", "flash_fwd_kernel"), ("linear", "gemm_tn_128x128"), ("norm", "layer_norm_kernel")]


class _Script:
    """The set-up, one step and the tear-down, with one weight standing for all."""

    def __init__(self, streams: int, weights: int) -> None:
        device = Device(0, "Synthetic card", total_bytes=80 * GIB + streams * SLAB_BYTES + weights * WEIGHT_BYTES)
        self.builder = TraceBuilder(Meta(command=["python", "train.py"], devices=[device]))
        self.pool = self.builder.pool("torch", "device")
        self.streams = streams
        slabs = [(WEIGHTS, weights * WEIGHT_BYTES)]
        slabs += [(ACTIVATIONS + stream * 2 * SLAB_BYTES, SLAB_BYTES) for stream in range(streams)]
        pinned = {"address": PINNED, "size": 2 * streams * SLOT_BYTES, "memory": Memory.PINNED}

        for stream in range(streams):
            fields = {"stream": stream, "address": 0x1000 + stream, "flags": Flag.NON_BLOCKING}
            self.add(Op.STREAM_CREATE, "cudaStreamCreateWithFlags", "setup", **fields)
            self.add(Op.EVENT_CREATE, "cudaEventCreate", "setup", cuda_event=stream)
        self.add(Op.ALLOC, "cudaHostAlloc", "setup", **pinned)
        for address, size in slabs:
            self.add(
                Op.ALLOC, "cudaMalloc", "setup", address=address, size=size, memory=Memory.DEVICE, within=self.pool
            )
        self.first_weight = len(self.builder)
        weight = self.take("parameters", 0, WEIGHTS, WEIGHT_BYTES)
        self.add(Op.MEMSET, "cudaMemsetAsync", "parameters", flags=Flag.ASYNC, **weight)
        self.first_step = len(self.builder)
        self.step()
        self.tear_down = self.add(Op.DEVICE_SYNC, "cudaDeviceSynchronize", "finish")
        self.give_back("finish", weight)
        for address, _ in slabs:
            self.add(Op.FREE, "cudaFree", "finish", address=address, memory=Memory.DEVICE, within=self.pool)
        self.add(Op.FREE, "cudaFreeHost", "finish", address=PINNED, memory=Memory.PINNED)

    def add(self, op, name, function, layer=0, **fields):
        frames = [
            Frame("/opt/venv/lib/python3.11/site-packages/torch/nn/functional.py", 100 + op, name),
            Frame("/srv/job/model.py", 10 + sum(function.encode()) % 200, function),
            Frame("/srv/job/model.py", 300 + layer, "forward"),
            Frame("/srv/job/train.py", 42, "main"),
        ]
        thread = 1002 if function.endswith("backward") else 1001
        return self.builder.add(op, name, stack=self.builder.stack(frames), thread=thread, **fields)

    def take(self, function, stream, address, size, layer=0):
        block = {"stream": stream, "address": address, "size": size, "memory": Memory.DEVICE}
        self.add(Op.ALLOC, "allocate", function, layer, pool=self.pool, **block)
        return block

    def slot(self, function, stream, slot, size, layer=0):
        return self.take(function, stream, ACTIVATIONS + stream * 2 * SLAB_BYTES + slot * SLOT_BYTES, size, layer)

    def give_back(self, function, block):
        self.add(Op.FREE, "deallocate", function, pool=self.pool, **block)

    def launch(self, function, kernel, stream, *blocks, layer=0):
        pointers = [(block["address"], 8 * i, i, 8, Memory.DEVICE, 0) for i, block in enumerate(blocks)]
        self.add(Op.LAUNCH, "cudaLaunchKernel", function, layer, label=kernel, stream=stream, pointers=pointers)

    def follow(self, waiter, other):
        self.add(Op.EVENT_RECORD, "cudaEventRecord", "exchange", stream=other, cuda_event=other)
        self.add(Op.STREAM_WAIT, "cudaStreamWaitEvent", "exchange", stream=waiter, cuda_event=other)

    def step(self):
        streams = range(self.streams)
        self.add(Op.MARK_BEGIN, "mark", "main", label="step")
        saved = [[self.slot("load_batch", stream, 0, SLOT_BYTES // 2)] for stream in streams]
        for stream in streams:
            host = {"source": PINNED + 2 * stream * SLOT_BYTES, "source_memory": Memory.PINNED}
            self.add(Op.COPY, "cudaMemcpyAsync", "load_batch", flags=Flag.ASYNC, **host, **saved[stream][0])
        for layer in range(LAYERS):
            function, kernel = KINDS[layer % len(KINDS)]
            for stream in streams:
                output = self.slot(function, stream, layer + 1, SLOT_BYTES >> layer % len(KINDS), layer)
                weight = {"address": WEIGHTS + stream * WEIGHT_BYTES}
                self.launch(function, kernel, stream, saved[stream][-1], weight, output, layer=layer)
                saved[stream].append(output)
        for stream in streams if self.streams > 1 else ():
            neighbour = (stream + 1) % self.streams
            self.follow(neighbour, stream)
            self.launch("exchange", "all_reduce_kernel", neighbour, saved[stream][-1], saved[neighbour][-1])
            self.follow(stream, neighbour)
        for layer in reversed(range(LAYERS)):
            function = f"{KINDS[layer % len(KINDS)][0]}_backward"
            for stream in streams:
                gradient = self.slot(function, stream, LAYERS + 1 + layer % 2, SLOT_BYTES // 4, layer)
                self.launch(function, f"{function}_kernel", stream, saved[stream][-1], gradient, layer=layer)
                self.give_back(function, saved[stream].pop())
                self.give_back(function, gradient)
        loss = {"source": saved[0][0]["address"], "source_memory": Memory.DEVICE, "size": 4, "flags": Flag.ASYNC}
        host = {"address": PINNED + SLOT_BYTES, "memory": Memory.PINNED}
        self.add(Op.COPY, "cudaMemcpyAsync", "log_loss", stream=0, **host, **loss)
        for stream in streams:
            self.give_back("load_batch", saved[stream].pop())
        self.add(Op.STREAM_SYNC, "cudaStreamSynchronize", "log_loss", stream=0)
        self.add(Op.MARK_END, "mark", "main", label="step")


class TrainingRun:
    """At least `events` events, in whole steps. `live_blocks` weights, at least one a stream, last the whole run."""

    def __init__(self, events: int, streams: int = 4, live_blocks: int = 1000, seed: int = 0) -> None:
        self._streams, self._seed = streams, seed
        self._weights = weights = max(live_blocks // streams, 1) * streams
        self._script = script = _Script(streams, weights)
        self.head = script.builder.build()
        self._step = step = script.tear_down - script.first_step
        steps = max(-((len(self.head) - step + 3 * (weights - 1) - events) // step), 1)
        # The script's stretches: each one's first row, its length, and how many times it is repeated.
        firsts = np.array([0, script.first_weight, script.first_step, *(script.tear_down + np.arange(3))])
        self._firsts, self._lengths = firsts, np.diff(firsts, append=len(self.head))
        self._edges = np.cumsum([0, *(self._lengths * [1, weights, steps, 1, weights, 1])])
        noise = np.random.default_rng(seed).integers(0, 5, steps)
        self._sixty_fourths = (30 + 8 * np.sin(np.arange(steps) * 9 / steps) + noise).astype(np.uint64)
        self._sixty_fourths[steps * 2 // 3] = 64

    def __len__(self) -> int:
        return int(self._edges[-1])

    def pieces(self, rows: int = BATCH_ROWS) -> Iterator[Trace]:
        """The events are the same however they are cut. Their blocks have no ids yet."""
        durations, gaps = np.random.default_rng(self._seed).spawn(2)
        typical, now = np.full(len(Op), 600), 0
        typical[[Op.LAUNCH, Op.COPY, Op.MEMSET]] = 4000
        typical[[Op.STREAM_SYNC, Op.DEVICE_SYNC]] = 400_000
        for start in range(0, len(self), rows):
            stop = min(start + rows, len(self))
            table = self._events(start, stop)
            table.duration[:] = typical[table.op] * durations.uniform(0.7, 1.6, len(table))
            lengths = table.duration + gaps.uniform(500, 6000, len(table)).astype(np.int64)
            table.time[:] = now + np.cumsum(lengths) - lengths
            now += lengths.sum()
            yield replace(self.head, events=table, pointers=self._pointers(start, stop))

    def _events(self, start: int, stop: int) -> Events:
        counts = np.diff(np.clip(self._edges, start, stop))
        stretch = np.repeat(np.arange(len(counts), dtype=np.int8), counts)
        turn, offset = np.divmod(np.arange(start, stop) - self._edges[stretch], self._lengths[stretch])
        table = self.head.events[self._firsts[stretch] + offset]
        is_weight = (stretch == 1) | (stretch == 4)
        table.address[is_weight] = WEIGHTS + turn[is_weight] * WEIGHT_BYTES
        table.stream[is_weight] = turn[is_weight] % self._streams
        is_tensor = (stretch == 2) & (table.size > KIB)
        table.size[is_tensor] = table.size[is_tensor] // 64 * self._sixty_fourths[turn[is_tensor]]
        return table

    def _pointers(self, start: int, stop: int) -> NDArray[np.void]:
        first, last = np.clip([start, stop], *self._edges[2:4]) - self._edges[2]
        steps = np.arange(first // self._step, -(-last // self._step))[:, None]
        pointers = np.tile(self.head.pointers, (len(steps), 1))
        pointers["row"] += self._edges[2] - start - self._script.first_step + steps * self._step
        # Kernels take their stream's weights in turn.
        to_weight, streams = self.head.pointers["address"] < ACTIVATIONS, self._streams
        turns = (steps * to_weight.sum() + np.arange(to_weight.sum())) // streams % (self._weights // streams)
        pointers["address"][:, to_weight] += (turns * streams * WEIGHT_BYTES).astype(np.uint64)
        pointers = pointers.reshape(-1).astype(POINTER, copy=False)
        return pointers[span_of(pointers, 0, stop - start)]


def training_trace(events: int, streams: int = 4, live_blocks: int = 1000, seed: int = 0) -> Trace:
    """A `TrainingRun`, all in memory."""
    run = TrainingRun(events, streams, live_blocks, seed)
    trace = next(run.pieces(len(run)))
    BlockNumbering().fill(trace.events)
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a trace of a correct training loop.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--live-blocks", type=int, default=1000)
    arguments = parser.parse_args()
    run = TrainingRun(arguments.events, arguments.streams, arguments.live_blocks)
    write_pieces(run.head, run.pieces(), arguments.output)
    print(f"{arguments.output}: {len(run):,} events")


if __name__ == "__main__":
    main()
