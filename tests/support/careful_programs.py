"""Seeded random programs on several streams that are correct, but for a few habits that each seed picks."""

import random
from dataclasses import replace

from story import HOST, Story

from allotrace.trace.schema import Flag, Memory, Op, PointerFlag, Result
from allotrace.trace.stacks import Frame
from allotrace.units import KIB, MIB

HABITS = [
    "uses early",
    "frees early",
    "frees elsewhere",
    "uses late",
    "frees twice",
    "reads unwritten",
    "passes stale words",
    "has blocking streams",
    "renews streams",
    "launches graphs",
    "asks for too much",
    "has threads",
]
SLOT, SLOTS = 32 * MIB, 12


class CarefulProgram:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.habits = choose.sample(HABITS, choose.choice([0, 1, 1, 2, 3]))
        self.story, self.library = Story(), choose.choice(["rmm", "torch", "cupy"])
        self.slab = self.story.pool(self.library, "pool" if self.library == "rmm" else "device", SLOT * SLOTS)
        self.streams = [self.story.default, *(self.new_stream() for _ in range(choose.randrange(1, 4)))]
        self.live, self.dead, self.graphs = [], [], []

    def trace(self, steps):
        for step in self.random.choices([self.take, self.use, self.free, self.other], [3, 4, 2.5, 1], k=steps):
            stack = self.story.builder.stack([Frame("app.py", self.random.randrange(3), step.__name__)])
            with self.story.on(stack=stack, thread=1 + self.lapses("has threads", 0.5)):
                step() if self.live else self.take()
        return self.story.trace()

    def lapses(self, habit, chance=0.1):
        return habit in self.habits and self.random.random() < chance

    def new_stream(self, **fields):
        return self.story.stream(0 if self.lapses("has blocking streams", 0.7) else Flag.NON_BLOCKING, **fields)

    def order(self, later, earlier):
        if later != earlier:
            self.story.sync(earlier) if self.random.random() < 0.1 else self.story.follow(later, earlier)

    def take(self):
        at = self.slab + SLOT * self.random.randrange(SLOTS)
        if all(block.address != at.address for block in self.live):
            size = self.random.choice([100, 4 * KIB, 300 * KIB, MIB, 3 * MIB, self.random.randrange(1, SLOT)])
            self.live.append(block := self.story.take(at, size, self.random.choice(self.streams)))
            if not self.lapses("reads unwritten"):
                self.story.memset(block, block.stream)

    def use(self):
        block, stream = self.random.choice(self.live), self.random.choice(self.streams)
        if not self.lapses("uses early"):
            self.order(stream, block.stream)
        if self.dead and self.lapses("uses late"):
            self.story.launch(stream, self.dead[-1], kernel="fill(float*)")
        elif self.dead and self.lapses("passes stale words", 0.5):
            words = [(block.address, 0, 0, 8, Memory.DEVICE, 0)]
            words.append((self.random.choice(self.dead).address, 8, 1, 128, Memory.DEVICE, PointerFlag.NOISY_SLOT))
            self.story.launch(stream, pointers=words)
        elif self.random.random() < 0.2:
            self.story.copy(HOST, block, stream)
        else:
            self.story.launch(stream, block, kernel=self.random.choice(["fill(float*)", "sum(float const*)"]))
        if not self.lapses("frees early"):
            self.order(block.stream, stream)

    def free(self):
        block, side = self.live.pop(self.random.randrange(len(self.live))), self.random.choice(self.streams)
        self.dead.append(block)
        if self.library == "rmm" and self.lapses("frees elsewhere", 0.5):
            self.order(side, block.stream)
            self.story.memset(block, side)
            self.story.free(block, side)
        elif self.library == "torch" and self.random.random() < 0.2:  # as after record_stream
            self.order(side, block.stream)
            self.story.launch(side, block)
            self.story.free(block, flags=Flag.DEFERRED)
            with self.story.on(within=block.pool):
                self.story.add(Op.EVENT_QUERY, "cudaEventQuery", cuda_event=self.story.record(side))
            self.story.add(Op.RECLAIM, address=block.address, size=block.size, pool=block.pool, stream=block.stream)
        else:
            self.story.free(block)
        if self.lapses("frees twice"):
            self.story.free(self.random.choice(self.dead))

    def other(self):
        last = self.streams[-1]
        if self.lapses("renews streams", 0.8):
            for block in [block for block in self.live if block.stream == last]:
                self.live.remove(block)
                self.story.free(block)
            self.story.add(Op.STREAM_DESTROY, stream=last)
            self.streams[-1] = self.new_stream(address=0x2000)
        elif self.lapses("launches graphs", 0.8):
            block = self.random.choice(self.live)
            with self.story.capture(last) as graph:
                self.story.launch(last, block, kernel="fill(float*)")
            self.graphs.append((graph, block.stream))
            graph, stream = self.random.choice(self.graphs)
            self.story.launch_graph(graph, stream if stream in self.streams else last)
        elif self.lapses("asks for too much", 0.8):
            refused = replace(self.slab, address=0)
            self.story.take(refused, self.random.choice([SLOT, 100 * SLOT]), last, result=Result.OUT_OF_MEMORY)
        else:
            self.story.sync(self.random.choice([None, *self.streams]))
            self.story.add(Op.STREAM_DESTROY, stream=self.story.stream(address=0x2000))  # as libraries do
