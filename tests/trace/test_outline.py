"""The outline must give the analysis's own figures, however the trace is cut into batches."""

import random
from dataclasses import replace

import numpy as np
import pytest
from paths import TESTS
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.model.accounting import HOST
from allotrace.trace.arrow import writer
from allotrace.trace.loading import load_trace
from allotrace.trace.outline import outliner
from allotrace.trace.outline.outline import Outline
from allotrace.trace.outline.section import Section
from allotrace.trace.schema import Flag, Memory, Op

RECORDED = sorted([*(TESTS / "data").rglob("*.arrow"), TESTS / "data/rmm_training.dev0.csv"])


def outline_of(trace, monkeypatch, batch_rows, stretch=3):
    monkeypatch.setattr(writer, "BATCH_ROWS", batch_rows)
    monkeypatch.setattr(outliner, "STRETCH", stretch)
    pieces, slabs = list(writer._pieces(trace)), {}
    for _ in range(2):
        maker = outliner.Outliner(slabs)
        sections = (maker.add(piece, piece is pieces[-1]) for piece in pieces)
        outline = Outline([Section.from_json(each.to_json()) for each in sections if each])
        if not (slabs := outline.late_slabs):
            return outline
    raise AssertionError("the second pass found slabs that the first did not")


def assert_agrees(trace, outline):
    accounts = Analysis(trace).accounts
    assert [device for device in outline.devices if device != HOST] == accounts.devices
    assert np.array_equal(outline.times, trace.events.time[np.minimum(outline.edges, len(trace) - 1)])
    for device in (HOST, *accounts.devices):
        curves, live = outline.curves(device), accounts.live(device)
        assert np.array_equal((curves.low, curves.high), live.envelope(outline.edges))
        assert np.array_equal(curves.reserved, accounts.reserved(device).envelope(outline.edges)[1])
        assert curves.final == live.final
        assert curves.knows_reserved == all(accounts.has_slabs(device, pool) for pool in accounts.pools(device) if pool)


def test_it_agrees_with_the_accounts_of_every_recording(monkeypatch):
    assert len(RECORDED) > 100
    for path in RECORDED:
        trace = load_trace(path)
        assert_agrees(trace, outline_of(trace, monkeypatch, len(trace) // 5 + 1, len(trace) // 100 + 1))


def random_story(seed):
    """Pools in and out of each other, on two devices, with frees that are late, unseen, or by a reset or an unmap."""
    dice, story = random.Random(seed), Story()
    pools, slabs, blocks, held, asleep = [story.builder.pool("rmm", kind) for kind in ("a", "b")], [], [], [], []

    def pick(items):
        return items.pop(dice.randrange(len(items)))

    for _ in range(150):
        match dice.randrange(14):
            case 0 | 1:
                flags, memory = dice.choice([0, 0, Flag.VIRTUAL, Flag.EXTERNAL]), dice.choice(list(Memory)[1:4])
                fields = {"flags": flags, "within": dice.choice([0, pools[0]]), "device": dice.randrange(2)}
                slabs.append((replace(story.malloc(4096, memory, **fields), pool=pools[0]), fields))
            case 2 | 3 | 4 | 5 if slabs:
                at = dice.choice(slabs)[0] + 512 * dice.randrange(7)
                size = dice.choice([100, 512, 1000])
                # A block that lay there has gone by a free that was not seen.
                for others in (blocks, held):
                    others[:] = [each for each in others if not -each.size < each.address - at.address < size]
                blocks.append(story.take(at, size))
            case 6 if outer := [each for each in blocks if each.size == 1000]:
                blocks.append(story.take(replace(dice.choice(outer) + 256, pool=pools[1]), 100))
            case 7 | 8 if blocks:
                story.free(pick(blocks))
            case 9 if blocks:
                story.free(block := pick(blocks), flags=Flag.DEFERRED)
                held.append(block)
            case 10 if held:
                story.add(Op.RECLAIM, address=(block := pick(held)).address, pool=block.pool)
            case 11 if slabs:
                slab, fields = pick(slabs)
                story.free(replace(slab, pool=0), size=slab.size, flags=fields["flags"], within=dice.choice([0, 1]))
                asleep += [(slab, fields)] if fields["flags"] == Flag.VIRTUAL else []
            case 12 if asleep:
                slab, fields = pick(asleep)
                if dice.random() < 0.3:
                    story.add(Op.VIRTUAL, address=slab.address, size=slab.size)
                story.malloc(slab.size, slab.memory, at=slab, **{**fields, "within": 0})
                slabs.append((slab, fields))
            case 13 if dice.random() < 0.1:
                story.add(Op.DEVICE_RESET, device=dice.randrange(2))
        for _ in range(dice.choice([0, 0, 0, 9])):
            story.sync()
    return story


@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_the_accounts_of_random_programs(monkeypatch, seed):
    trace = random_story(seed).trace()
    assert_agrees(trace, outline_of(trace, monkeypatch, 5 + seed % 20))
