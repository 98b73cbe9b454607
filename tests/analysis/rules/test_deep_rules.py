"""What the rules make of the facts that a deep recording adds."""

import numpy as np
import pytest
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.trace.journal.records import LAYOUTS, SlotType
from allotrace.trace.journal.reorder import LateEvents
from allotrace.trace.schema import Memory, Op
from allotrace.viewer.model.lanes import Lanes


@pytest.fixture
def story():
    return Story(deep=True)


def fact(story, op, about, where, size=0, **fields):
    time = int(story.trace().events.time[about])
    return story.add(op, source=time, address=where.address, size=size, **fields)


def graded(story):
    return [(finding.kind, finding.severity) for finding in story.findings() if finding.kind != "leak"]


def filled(story):
    story.memset(block := story.malloc(), story.default)
    story.sync()
    return block


@pytest.mark.parametrize(
    ("second", "lanes", "expected"),
    [(508, 0b1111, [("data-race", "error")]), (512, 0b1111, []), (508, 0b0011, [("data-race", "note")])],
)
def test_kernels_race_where_they_were_seen_to_write_the_same_bytes(story, second, lanes, expected):
    block, other = filled(story), filled(story)
    launches = [story.launch(story.stream(), block, other) for _ in range(2)]
    story.free(block)
    fact(story, Op.WROTE, launches[0], block, 512, value=0b1100)
    fact(story, Op.WROTE, launches[1], block + second, 256, value=lanes)
    assert graded(story) == expected


@pytest.mark.parametrize(("written", "expected"), [(1024, ["data-race"]), (512, []), (None, [])])
def test_a_kernel_that_is_given_a_block_races_with_one_that_wrote_all_of_it(story, written, expected):
    block, other = filled(story), filled(story)
    launches = [story.launch(story.stream(), block, other) for _ in range(2)]
    if written:
        fact(story, Op.WROTE, launches[0], block, written, value=15)
    assert story.alarms() == expected


@pytest.mark.parametrize(
    ("direction", "host", "waits", "expected"),
    [
        ("upload", Op.HOST_WRITE, False, ["data-race"]),
        ("upload", Op.HOST_READ, False, []),
        ("download", Op.HOST_READ, False, ["data-race"]),
        ("download", Op.HOST_WRITE, True, []),
    ],
)
def test_the_host_races_with_a_copy_that_it_has_not_waited_for(story, direction, host, waits, expected):
    device, pinned, stream = filled(story), story.malloc(memory=Memory.PINNED), story.stream()
    copy = story.copy(*((device, pinned) if direction == "upload" else (pinned, device)), stream)
    if waits:
        story.sync(stream)
    access = story.add(host, address=pinned.address + 8, size=1)
    assert story.alarms() == expected
    if expected:
        assert [op.event for op in story.findings()[0].ops[:2]] == [access, copy]


@pytest.mark.parametrize(
    ("gaps", "severity", "advice"),
    [
        ([(200, 256), (456, 512), (712, 768)], "warning", "width of 200 bytes and a source pitch of 256"),
        ([(8, 16), (24, 32), (40, 48)], "note", "width of 8 bytes"),
        ([(600, 1024)], "note", "copy 600 bytes"),
        ([(0, 1024)], "warning", "fill the block"),
    ],
)
def test_poison_in_a_copy_s_source(story, gaps, severity, advice):
    story.launch(story.default, block := story.malloc())
    copy = story.copy(HOST, block)
    for start, end in gaps:
        fact(story, Op.UNWRITTEN, copy, block + start, end - start)
    assert graded(story) == [("uninitialized-read", severity)]
    assert advice in story.findings()[0].fix


@pytest.mark.parametrize(("result", "expected"), [(700, ["host-pointer", "device-fault"]), (0, [])])
def test_a_host_pointer_in_a_structure_matters_if_the_kernel_faulted(story, result, expected):
    launch = story.launch(story.default, story.malloc(memory=Memory.MANAGED))
    fact(story, Op.REACHED, launch, HOST, memory=Memory.PAGEABLE, label="+0, +8")
    story.sync(result=result)
    assert story.alarms() == expected
    if expected:
        assert "by the offsets +0, +8" in story.findings()[0].message


def test_a_freed_block_in_a_structure(story):
    story.free(block := story.take(story.pool(), stream=story.default))
    launch = story.launch(story.default, story.malloc(memory=Memory.MANAGED))
    fact(story, Op.REACHED, launch, block, memory=Memory.DEVICE, label="+8")
    assert story.alarms() == ["use-after-free"]


def test_managed_memory_given_to_free(story):
    story.add(Op.HOST_FREE, "free", address=story.malloc(memory=Memory.MANAGED).address)
    assert [(finding.kind, finding.fix) for finding in story.findings()] == [("invalid-free", "free it with cudaFree")]


def test_paging_has_a_lane_of_its_own(story):
    block = story.malloc(memory=Memory.MANAGED)
    rows = [story.add(op, address=block.address, value=1) for op in (Op.PAGE_FAULT, Op.MIGRATION)]
    lanes = Lanes(Analysis(story.trace()))
    assert [lanes[lanes.of(row)].name for row in (1, *rows)] == ["thread 1", "managed memory", "managed memory"]


def test_late_events_go_back_to_their_own_time_across_pieces():
    slots = np.zeros(5, LAYOUTS[SlotType.EVENT])
    slots["op"] = [Op.ALLOC, Op.LAUNCH, Op.FREE, Op.MIGRATION, Op.PAGE_FAULT]
    slots["time"], slots["source"] = [10, 20, 30, 40, 50], [0, 0, 0, 25, 15]
    late = LateEvents()
    for piece in (slots[:2], slots[2:]):
        late.gather(piece)
    (first, moved), (second, _) = late.merge(slots[:2], -1), late.merge(slots[2:], 20)
    assert (first["time"].tolist(), moved.tolist(), second["time"].tolist()) == ([10, 15, 20], [0, 2], [25, 30])
