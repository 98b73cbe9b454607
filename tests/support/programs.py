"""Programs that the replay tests share, as recordings."""

import random
from dataclasses import replace

from in_windows import long_trace
from paths import TESTS
from story import HOST, Story

from allotrace.analysis import Severity
from allotrace.replay import Replayer
from allotrace.replay.gather import gather_replay
from allotrace.trace.schema import Flag, Memory, Op
from allotrace.units import KIB, MIB

RMM_LOG = TESTS / "data" / "rmm_training.dev0.csv"

SPECS = [
    "cuda",
    "managed",
    "async",
    "pool,initial=4MiB",
    "pool,initial=4MiB:async",
    "arena,size=128MiB",
    "binning,min=1KiB,max=64KiB:pool,initial=32MiB",
    "fixed,size=4MiB,blocks=4",
    "prefetch:managed",
    "prefetch:pool,initial=4MiB,max=128MiB:managed",
    "cupy",
    "torch",
    "torch,expandable=true",
]


def alarms(result):
    return [finding.kind for finding in result.findings if finding.severity != Severity.NOTE]


def replayer_in_windows(trace, size, **options):
    replayer = Replayer(long_trace(trace, size).analyse(gather_replay), "model", **options)
    assert replayer.recording.is_long
    return replayer


class PlainRmm(Story):
    """A program that allocates through RMM's default resource: a cudaMalloc and a cudaFree for every block."""

    def __init__(self, memory=Memory.DEVICE, **meta):
        super().__init__(**meta)
        self.memory = memory
        self.resource = self.builder.pool("rmm", "managed" if memory == Memory.MANAGED else "cuda")

    def allocate(self, size=1024, stream=None, **fields):
        slab = self.malloc(size, self.memory, within=self.resource) if size else replace(HOST, address=0)
        at = replace(slab, pool=self.resource, memory=self.memory)
        return self.take(at, size, self.default if stream is None else stream, **fields)

    def deallocate(self, block, stream=None):
        row = self.free(block, stream, duration=2)
        self.free(replace(block, pool=0), within=self.resource)
        return row


def safe_until_pooled(fixed=False):
    """The story, and the row of the kernel that only cudaFree's wait protects."""
    story = PlainRmm()
    reader = story.stream()
    stream = reader if fixed else story.default
    result, data = story.allocate(256 * KIB, stream), story.allocate(256 * KIB, stream)
    story.sync(stream)
    culprit = story.launch(reader, result, data, kernel="move")
    story.deallocate(data)
    story.launch(story.default, story.allocate(256 * KIB), kernel="fill")
    story.sync()
    story.deallocate(result)
    return story, culprit


def pipeline():
    """Correct under any allocator: each stream works on blocks of its own, and hands one to the next."""
    story = Story()
    slab = story.pool(size=64 * MIB)
    streams = [story.stream() for _ in range(3)]
    pinned = story.malloc(3 * MIB, Memory.PINNED)
    for step in range(12):
        lane, size = step % 3, (1 + step % 4) * 200 * KIB
        stream, follower = streams[lane], streams[(lane + 1) % 3]
        staged = story.take(slab + 2 * step * MIB, size, stream)
        result = story.take(slab + (2 * step + 1) * MIB, size, stream)
        story.copy(staged, pinned + lane * MIB, stream)
        story.memset(result, stream)
        story.launch(stream, result, staged)
        story.free(staged)
        story.follow(follower, stream)
        story.copy(HOST, result, follower)
        story.follow(stream, follower)
        story.free(result)
    story.sync()
    story.free(pinned)
    return story


def recorded_stream_use(tells_allocator=True):
    """A PyTorch tensor that a side stream reads after the program has dropped it."""
    story = Story()
    slab = story.pool("torch", "device")
    side = story.stream()
    data = story.take(slab, 4096, story.default)
    story.launch(story.default, data)
    story.follow(side, story.default)
    story.launch(side, data)
    story.free(data, flags=Flag.DEFERRED if tells_allocator else 0)
    if tells_allocator:
        with story.on(within=slab.pool):
            event = story.record(side)
            story.add(Op.EVENT_QUERY, "cudaEventQuery", cuda_event=event)
        story.add(Op.RECLAIM, address=data.address, size=data.size, pool=slab.pool, stream=story.default)
    tenant = story.take(slab, 4096, story.default)
    story.launch(story.default, tenant)
    story.free(tenant)
    return story


def random_requests(seed, streams=1, count=600, largest=32 * MIB, live=60):
    """Allocations of sizes spread evenly in logarithm, each freed at a random later time on its own stream."""
    chance = random.Random(seed)
    story = Story(devices=[])
    resource = replace(HOST, memory=Memory.DEVICE, pool=story.builder.pool("rmm", "logged"))
    lanes = [story.default, *(story.stream() for _ in range(streams - 1))]
    blocks = []
    for index in range(count):
        while blocks and chance.random() < len(blocks) / (2 * live):
            story.free(blocks.pop(chance.randrange(len(blocks))))
        size = int(64 * (largest / 64) ** chance.random())
        blocks.append(story.take(resource + index * largest, size, chance.choice(lanes)))
    return story.trace()


def early_async_free():
    story = Story()
    owner, reader = story.stream(), story.stream()
    block = story.malloc(MIB, stream=owner)
    story.follow(reader, owner)
    story.launch(reader, block)
    story.free(block, owner)
    return story
