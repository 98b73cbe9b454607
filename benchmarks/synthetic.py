"""Makes large traces of a correct training loop.

    python benchmarks/synthetic.py big.arrow --events 10000000 --streams 8 --live-blocks 10000

Each stream runs a model of its own from PyTorch's pool, and lends one tensor a step to its neighbour, with a wait in
each direction. One step is written out event by event and then repeated with other sizes and times. One step in the
run is far larger than the rest, so a drawing that loses spikes shows it.
"""

import argparse
from dataclasses import replace

import numpy as np

from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.events import COLUMNS, Events
from allotrace.trace.metadata import Device, Meta
from allotrace.trace.schema import POINTER, Flag, Memory, Op
from allotrace.trace.stacks import Frame
from allotrace.trace.trace import Trace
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


def training_trace(events: int, streams: int = 4, live_blocks: int = 1000, seed: int = 0) -> Trace:
    """At least `events` events, in whole steps. `live_blocks` weights, at least one a stream, last the whole run."""
    random = np.random.default_rng(seed)
    weights = max(live_blocks // streams, 1) * streams
    script = _Script(streams, weights)
    small = script.builder.build()
    step = np.arange(script.first_step, script.tear_down, dtype=np.int32)
    steps = max(-((len(small) - len(step) + 3 * (weights - 1) - events) // len(step)), 1)
    parts = [
        np.arange(script.first_weight),
        np.tile([script.first_weight, script.first_weight + 1], weights),
        np.tile(step, steps),
        [script.tear_down],
        np.full(weights, script.tear_down + 1),
        np.arange(script.tear_down + 2, len(small)),
    ]
    edges = np.cumsum([0, *map(len, parts)])
    model = np.concatenate(parts)
    table = Events.of(len(model))
    for name in COLUMNS:
        np.take(getattr(small.events, name), model, out=getattr(table, name))

    for part, rows_each in ((1, 2), (4, 1)):
        weight = np.repeat(np.arange(weights), rows_each)
        table.address[edges[part] : edges[part + 1]] = WEIGHTS + weight * WEIGHT_BYTES
        table.stream[edges[part] : edges[part + 1]] = weight % streams

    sixty_fourths = (30 + 8 * np.sin(np.arange(steps) * 9 / steps) + random.integers(0, 5, steps)).astype(np.uint64)
    sixty_fourths[steps * 2 // 3] = 64
    sizes = table.size[edges[2] : edges[3]].reshape(steps, -1)
    tensors = sizes[0] > KIB
    sizes[:, tensors] = sizes[:, tensors] // 64 * sixty_fourths[:, None]

    typical = np.full(len(Op), 600)
    typical[[Op.LAUNCH, Op.COPY, Op.MEMSET]] = 4000
    typical[[Op.STREAM_SYNC, Op.DEVICE_SYNC]] = 400_000
    table.duration[:] = typical[table.op] * random.uniform(0.7, 1.6, len(table))
    table.time[1:] = np.cumsum(table.duration + random.integers(500, 6000, len(table)))[:-1]
    BlockNumbering().fill(table)

    pointers = np.tile(small.pointers, steps).reshape(steps, -1)
    pointers["row"] += (edges[2] - script.first_step + np.arange(steps, dtype=np.int32) * len(step))[:, None]
    # Kernels take their stream's weights in turn.
    to_weight = small.pointers["address"] < ACTIVATIONS
    turns = np.arange(steps * to_weight.sum()).reshape(steps, -1) // streams % (weights // streams)
    pointers["address"][:, to_weight] += (turns * streams * WEIGHT_BYTES).astype(np.uint64)
    return replace(small, events=table, pointers=pointers.reshape(-1).astype(POINTER, copy=False))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a trace of a correct training loop.")
    parser.add_argument("output")
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--live-blocks", type=int, default=1000)
    arguments = parser.parse_args()
    trace = training_trace(arguments.events, arguments.streams, arguments.live_blocks)
    write_trace(trace, arguments.output)
    print(f"{arguments.output}: {len(trace):,} events")


if __name__ == "__main__":
    main()
