"""The order engine against a slow model that keeps, for every action, the set of all actions before it."""

import random
from dataclasses import dataclass, field

import pytest
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.analysis.access.happens_before import Hazard
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result


@dataclass
class Reference:
    streams: dict  # id -> (device, flags)
    actions: list = field(default_factory=list)  # (row, stream)
    before: dict = field(default_factory=dict)  # row -> the rows that precede it, itself included
    finished: set = field(default_factory=set)
    events: dict = field(default_factory=dict)

    def is_tied(self, one, other):
        (device, flags), (other_device, other_flags) = self.streams[one], self.streams[other]
        both = flags | other_flags
        return one == other or (device == other_device and both & Flag.LEGACY and not both & Flag.NON_BLOCKING)

    def pending(self, stream):
        tied = {other for other in self.streams if self.is_tied(other, stream)}
        return self.finished.union(*(self.before[row] for row, on in self.actions if on in tied))

    def act(self, row, stream, also=()):
        self.before[row] = self.pending(stream) | {row, *also}
        self.actions.append((row, stream))
        return self.before[row]

    def sync_device(self, device):
        for row, stream in self.actions:
            if device in (None, self.streams[stream][0]):
                self.finished |= self.before[row]


def cells(offset, shape):
    width, height, _, pitch = shape[:4]
    return {offset + y * pitch + x for y in range(height) for x in range(width)}


def random_program(seed):
    """Returns the story, and the rows of its racing accesses, early frees, early uses and finished work."""
    rng, story = random.Random(seed), Story()
    streams = {story.default: (0, Flag.LEGACY)}
    for device, flags in [(1, Flag.LEGACY)] + [
        (rng.randrange(2), rng.choice([0, Flag.NON_BLOCKING])) for _ in range(4)
    ]:
        streams[story.stream(flags, device=device)] = (device, flags)
    model, events = Reference(streams), [story.event() for _ in range(3)]
    blocks = {story.malloc(64): [] for _ in range(2)}  # -> (row, bytes, writes)
    made, pinned, work = {}, story.malloc(1 << 20, Memory.PINNED), []
    races, early_frees, early_uses = set(), set(), set()

    def access(row, stream, block, touched, writes):
        before = model.act(row, stream)
        work.append(row)
        if any(at not in before and touched & theirs and (writes or wrote) for at, theirs, wrote in blocks[block]):
            races.add(row)
        if block in made and made[block] not in before:
            early_uses.add(made.pop(block))
        blocks[block].append((row, touched, writes))

    for step in range(80):
        stream, event, block = rng.choice(list(streams)), rng.choice(events), rng.choice(list(blocks))
        offset, shape = rng.randrange(24), (rng.randint(1, 4), rng.randint(1, 4), 1, rng.randint(4, 9), 0, 0, 0)
        choice = rng.choices(range(11), [5, 4, 5, 5, 1, 1, 1, 0.3, 0.6, 1, 1])[0]
        if choice == 0:
            row = story.memset(block + offset, stream, shape[0] * shape[1], shape=shape)
            access(row, stream, block, cells(offset, shape), True)
        elif choice == 1:
            row = story.copy(pinned + 64 * step, block + offset, stream, 7)
            access(row, stream, block, set(range(offset, offset + 7)), False)
        elif choice == 2:
            model.events[event] = model.act(story.add(Op.EVENT_RECORD, stream=stream, cuda_event=event), stream)
        elif choice == 3:
            model.act(story.wait(stream, event), stream, model.events.get(event, ()))
        elif choice == 4:
            model.finished |= model.act(story.sync(stream), stream)
        elif choice == 5:
            story.add(Op.EVENT_SYNC, cuda_event=event)
            model.finished |= model.events.get(event, set())
        elif choice == 6:
            story.add(Op.STREAM_QUERY, stream=stream, result=Result.NOT_READY)
        elif choice == 7:
            story.sync(device=streams[stream][0])
            model.sync_device(streams[stream][0])
        elif choice == 8:
            model.finished |= model.pending(story.default)
            access(story.copy(block, HOST, size=8), story.default, block, set(range(8)), True)
        elif choice == 9:
            blocks[block := story.malloc(64, stream=stream)] = []
            made[block] = len(story.builder) - 1
            model.act(made[block], stream)
        elif len(blocks) > 1:
            before = model.act(row := story.free(block, stream), stream)
            if any(at not in before for at, _, _ in blocks.pop(block)):
                early_frees.add(row)
    return story, races, early_frees, early_uses, {row for row in work if row in model.finished}


@pytest.mark.parametrize("batch", range(10))
def test_the_engine_agrees_with_the_reference(batch):
    seen = [0, 0, 0]
    for seed in range(batch * 50, batch * 50 + 50):
        story, races, early_frees, early_uses, finished = random_program(seed)
        order = Analysis(story.trace()).order
        assert set(order.of(Hazard.DATA)["second_row"].tolist()) == races, seed
        assert set(order.of(Hazard.FREE)["second_row"].tolist()) == early_frees, seed
        assert set(order.of(Hazard.ALLOC)["first_row"].tolist()) == early_uses, seed
        assert set((order.done != NONE).nonzero()[0].tolist()) == finished, seed
        seen = [count + len(rows) for count, rows in zip(seen, (races, early_frees, early_uses), strict=True)]
    assert all(seen)
