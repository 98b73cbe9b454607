"""The outline must give the analysis's own figures, however the trace is cut into batches."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from paths import TESTS
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.model.accounting import HOST, Accounts
from allotrace.analysis.model.roles import Role
from allotrace.trace.arrow import writer
from allotrace.trace.arrow.writer import outline_of
from allotrace.trace.loading import load_trace
from allotrace.trace.outline import outliner
from allotrace.trace.outline.outline import Outline
from allotrace.trace.outline.section import SECTION_KEY
from allotrace.trace.outlined_trace import open_outlined_trace
from allotrace.trace.schema import Flag, Memory, Op

RECORDED = sorted([*(TESTS / "data").rglob("*.arrow"), TESTS / "data/rmm_training.dev0.csv"])


@pytest.fixture
def outlined(monkeypatch, tmp_path):
    """Writes a trace in tiny batches, and opens it. `change` may rewrite the metadata of each batch."""

    def write(trace, batch_rows, stretch=3, change=lambda metadata: metadata):
        with monkeypatch.context() as patch:
            patch.setattr(writer, "BATCH_ROWS", batch_rows)
            patch.setattr(writer, "outline_of", lambda *arguments: change(outline_of(*arguments)))
            patch.setattr(outliner, "STRETCH", stretch)
            writer.write_trace(trace, tmp_path / "t.arrow")
        return open_outlined_trace(tmp_path / "t.arrow", 0)

    return write


def assert_part_agrees(whole, opened, start):
    part = Analysis(opened.part(start, start + 1))
    rows = np.arange(part.trace.meta.first_event, len(part.trace))
    numbers = part.trace.numbers[rows]
    assert start in numbers and len(numbers) == np.ptp(numbers) + 1
    for device in (HOST, *whole.accounts.devices):
        for curve in (Accounts.live, Accounts.reserved):
            mine, right = (curve(each.accounts, device) for each in (part, whole))
            assert np.array_equal(mine.sample(rows), right.sample(numbers))
        blocks = part.accounts.live_at(rows[0], device)
        assert np.array_equal(part.events.block[part.blocks.alloc[blocks]], whole.accounts.live_at(numbers[0], device))
    return part, rows, numbers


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
    for trace in map(load_trace, RECORDED):
        monkeypatch.setattr(writer, "BATCH_ROWS", len(trace) // 3 + 1)
        monkeypatch.setattr(outliner, "STRETCH", len(trace) // 100 + 1)
        pieces, slabs = list(writer._pieces(trace)), {}
        for _ in range(2):
            maker = outliner.Outliner(slabs)
            outline = Outline([section for piece in pieces if (section := maker.add(piece, piece is pieces[-1]))])
            if not (slabs := outline.late_slabs):
                break
        assert_agrees(trace, outline)


@pytest.mark.parametrize("name", ["cupy_libraries", "pool_sleeps_and_wakes", "torch_streams", "shared_rmm"])
def test_a_part_has_the_blocks_marks_and_streams_of_the_whole(outlined, name):
    whole = Analysis(load_trace(TESTS / f"data/recordings/default/{name}-ok.arrow"))
    opened = outlined(whole.trace, len(whole.trace) // 4 + 1, 100)
    part, rows, numbers = assert_part_agrees(whole, opened, len(opened) - 1)
    marks = (each.accounts.marks.names_at(some) for each, some in ((part, rows), (whole, numbers)))
    assert np.array_equal(*(np.array(names.texts)[names.codes] for names in marks))
    for stream in np.unique(part.events.stream[rows]):
        assert part.streams.name(stream) == whole.streams.name(stream)


def test_a_part_knows_the_modules_and_roles_that_were_recorded_before_it(outlined):
    whole = Analysis(load_trace(TESTS / "data/recordings/default/roles_training-ok.arrow"))
    opened = outlined(whole.trace, len(whole.trace) // 8 + 1)
    part = Analysis(opened.part(len(opened) - 1, len(opened)))
    blocks = part.accounts.live_at(part.trace.meta.first_event)
    ids = part.events.block[part.blocks.alloc[blocks]]
    lasting = np.isin(whole.roles.role[ids], (Role.PARAMETERS, Role.OPTIMIZER))
    assert lasting.sum() > 10
    assert np.array_equal(part.roles.role[blocks[lasting]], whole.roles.role[ids[lasting]])
    assert [part.tensors.module[k] for k in blocks[lasting]] == [whole.tensors.module[k] for k in ids[lasting]]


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


@pytest.mark.parametrize("seed", [0, 1, 10, 11, 16, 40, 89, 128])
def test_it_agrees_with_the_accounts_of_random_programs(outlined, seed):
    trace = random_story(seed).trace()
    opened = outlined(trace, 15 + seed % 20)
    opened.complete_outline(lambda _: None)
    assert_agrees(trace, opened.outline)
    for start in range(0, len(trace), 150):
        assert_part_agrees(Analysis(trace), opened, start)


def churn(story, count):
    for _ in range(count):
        story.free(story.malloc(100))


def test_a_slab_that_shows_itself_late_is_not_left_as_a_live_block(outlined):
    story = Story()
    slab = replace(story.malloc(1 << 20), pool=story.builder.pool("rmm", "pool"))
    churn(story, 20)
    story.take(slab, 500)
    opened = outlined(story.trace(), 10)
    assert not opened.is_outlined and opened.outline.peaks(0)[0] > 1 << 20
    assert Analysis(opened.part(0, 1)).accounts.live().peak == 100
    opened.complete_outline(lambda _: None)
    assert opened.is_outlined and opened.outline.peaks(0) == (500, (1 << 20) + 100)


def test_what_is_carried_is_what_is_open_and_does_not_grow_with_the_trace(outlined):
    story = Story()
    story.add(Op.MARK_BEGIN, value=-1, label="epoch")
    slab, stream = story.pool(), story.stream()
    for number in range(200):
        story.add(Op.MARK_BEGIN, value=number)
        story.launch(stream, block := story.take(slab))
        story.free(block)
        story.add(Op.EVENT_DESTROY, cuda_event=story.record(stream))
        story.add(Op.MARK_END, value=number)
    opened = outlined(story.trace(), 50)
    part = opened.part(len(opened) - 1, len(opened))
    assert opened.is_outlined and part.meta.first_event <= 8
    assert Analysis(part).accounts.marks.names_at(np.array([len(part) - 1]))[0] == "epoch"


def edited(**fields):
    return lambda metadata: {key: json.dumps(json.loads(text) | fields) for key, text in metadata.items()}


@pytest.mark.parametrize(
    "change",
    [
        lambda _: None,
        lambda _: {SECTION_KEY: b"[" * 100_000},
        edited(start=0),
        edited(stretch=0),
        edited(stop=1 << 70),
        edited(times=[[1], [2]]),
        edited(times=[9, -1, -1, -1, -1]),
        edited(times=[1 << 70] * 5),
        edited(state={"added": [1 << 40], "removed": []}),
        edited(late_slabs=[[0, 99]]),
    ],
)
def test_an_outline_that_is_missing_or_does_not_fit_is_made_again(outlined, change):
    story = Story()
    churn(story, 20)
    opened = outlined(story.trace(), 10, change=change)
    assert not opened.is_outlined and not opened.outline.stop
    opened.complete_outline(lambda _: None)
    assert_agrees(story.trace(), opened.outline)
