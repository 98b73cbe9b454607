"""Seeded random programs that make every kind of mistake now and then."""

import random
from dataclasses import replace

from story import HOST, Story

from allotrace.trace.metadata import Device
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.stacks import Frame

KERNELS = ["add(float const*, float*)", "fill(float*)", "work", "sort(int*, int*)", "gemm"]
SLOT, SLOTS = 1 << 16, 24


class RandomProgram:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.story = story = Story(devices=[Device(index, "Test card", total_bytes=1 << 30) for index in (0, 1)])
        self.streams = [story.default, story.stream(), story.stream(), story.stream(0)]
        self.events = [story.event() for _ in range(3)]
        self.pools = [story.pool(*choose.choice([("rmm", "pool"), ("torch", "device"), ("cupy", "device")]))]
        self.pools.append(story.pool(memory=choose.choice([Memory.DEVICE, Memory.MANAGED, Memory.PINNED])))
        self.live, self.dead, self.graphs, self.marks, self.deferred = [], [], [], [], []
        self.kept = story.pool(size=1 << 29)
        self.leaked = 0
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        # Each program leaves some kinds of step out, and does much of others.
        self.weights = [choose.choice([0, 0.2, 1, 1, 4]) for _ in self.steps]

    def trace(self, steps):
        for step in self.random.choices([*self.steps, self.do_take, self.do_launch], [*self.weights, 5, 5], k=steps):
            frames = [Frame("app.py", self.random.randrange(2), step.__name__)]
            thread = 1 + self.is_rare()
            with self.story.on(thread=thread, stack=self.story.builder.stack(frames)):
                step()
        trace = self.story.trace()
        trace.events.duration[:] = [self.random.choice([0, 0, 0, 0, 5000]) for _ in range(len(trace))]
        return trace

    def is_rare(self):
        return self.random.random() < 0.07

    def stream(self):
        return self.random.choice(self.streams)

    def block(self):
        if self.dead and self.is_rare():
            return self.random.choice(self.dead[-8:])
        if not self.live:
            self.do_malloc()
        block = self.random.choice(self.live)
        return block + block.size // 2 if self.is_rare() else block

    def do_take(self):
        at = self.random.choice(self.pools) + SLOT * self.random.randrange(SLOTS)
        if all(block.address != at.address for block in self.live + self.deferred):
            self.live.append(self.story.take(at, self.random.choice([256, 4096, SLOT]), self.stream()))

    def do_malloc(self):
        stream = self.random.choice([NONE, self.stream()])
        reused = [b for b in self.dead if not b.pool and all(b.address != other.address for other in self.live)]
        at = self.random.choice([None, *reused[-1:]])
        block = self.story.malloc(self.random.choice([1024, 1 << 20]), stream=stream, at=at, device=int(self.is_rare()))
        self.live.append(replace(block, stream=stream))

    def do_free(self):
        for _ in range(min(len(self.live), 3)):
            block = self.live.pop(self.random.randrange(len(self.live)))
            if block.pool and self.is_rare():
                self.story.free(block, flags=Flag.DEFERRED)
                self.deferred.append(block)
            else:
                self.story.free(block, None if block.pool or block.stream == NONE else self.stream())
            self.dead.append(block)

    def do_reclaim(self):
        for block in self.deferred:
            self.story.add(Op.RECLAIM, address=block.address, pool=block.pool, stream=block.stream)
        self.deferred.clear()

    def do_free_wrongly(self):
        block = self.block()
        self.story.free(block + self.random.choice([0, 16]), result=0 if block.pool else Result.INVALID_VALUE)

    def do_leak(self):
        block = self.story.take(self.kept + self.leaked * (1 << 18), 1 << 18, self.streams[1])
        self.story.memset(block, block.stream)
        self.leaked += 1

    def do_launch(self):
        kernel, blocks = self.random.choice(KERNELS), [self.block() for _ in range(self.random.choice([1, 2, 2]))]
        flags = Flag.VENDOR if kernel == "gemm" else Flag.TRUNCATED if self.is_rare() else 0
        size = 128 if kernel == "work" else 8
        self.story.launch(self.stream(), *blocks, kernel=kernel, flags=flags, parameter_size=size)

    def do_copy(self):
        target, source = self.random.choice([(HOST, self.block()), (self.block(), HOST), (self.block(), self.block())])
        size = min(target.size, source.size) * self.random.choice([1, 2, 4, 4, 4, 5]) // 4
        self.story.copy(target, source, None if self.is_rare() else self.stream(), size)

    def do_memset(self):
        block = self.block()
        self.story.memset(block, self.stream(), block.size // self.random.choice([1, 1, 4]))

    def do_upload_table(self):
        pointers = [(self.block().address, 0, 0, 0, Memory.DEVICE, 0)]
        self.story.copy(self.block(), HOST, self.stream(), 8, pointers=pointers)

    def do_prefetch(self):
        block = self.block()
        result = 0 if block.memory == Memory.MANAGED else Result.INVALID_VALUE
        fields = {"address": block.address, "size": block.size, "memory": block.memory, "flags": Flag.RUNTIME}
        self.story.add(Op.PREFETCH, stream=self.stream(), result=result, **fields)

    def do_record(self):
        self.story.record(self.stream(), self.random.choice(self.events))

    def do_wait(self):
        event = self.random.choice(self.events)
        self.story.add(Op.EVENT_SYNC, cuda_event=event) if self.is_rare() else self.story.wait(self.stream(), event)

    def do_sync(self):
        self.story.sync(None if self.is_rare() else self.stream())

    def do_renew_handle(self):
        if self.random.random() < 0.5:
            self.story.add(Op.EVENT_DESTROY, cuda_event=self.events[0])
            self.events = [*self.events[not self.is_rare() :], self.story.event()]
        else:
            self.story.add(Op.STREAM_DESTROY, stream=self.streams[-1])
            self.streams[-1] = self.story.stream(0)

    def do_mark(self):
        if self.marks and self.random.random() < 0.6:
            value, label = self.marks.pop()
            self.story.add(Op.MARK_END, label=label, value=value)
        else:
            self.marks.append((len(self.story.builder), self.random.choice(["load", "step"])))
            self.story.add(Op.MARK_BEGIN, label=self.marks[-1][1], value=self.marks[-1][0])

    def do_graph(self):
        if not self.graphs or self.is_rare():
            blocks = [self.block(), self.block()]
            with self.story.capture(self.streams[1]) as graph:
                self.story.launch(self.streams[1], *blocks, kernel=KERNELS[0])
            self.graphs.append(graph)
        self.story.launch_graph(self.random.choice(self.graphs), self.stream())

    def do_fail(self):
        if self.random.random() < 0.5:
            self.story.add(Op.LAUNCH, "cudaLaunchKernel", stream=self.stream(), result=9, flags=Flag.RUNTIME)
        elif self.random.random() < 0.7:
            self.story.add(Op.LAST_ERROR, value=9)
        else:
            fields = {"pool": self.random.choice([0, self.pools[0].pool]), "value": 1 << 20, "memory": Memory.DEVICE}
            self.story.add(Op.ALLOC, size=self.random.choice([SLOT, 1 << 28]), result=Result.OUT_OF_MEMORY, **fields)
