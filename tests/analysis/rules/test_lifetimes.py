"""Uses and frees of blocks that are gone, too small, or never filled."""

from dataclasses import replace

import pytest
from story import HOST, Pointer, Story

from allotrace.trace.schema import Flag, Memory, Op

both = pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])


@pytest.fixture
def story():
    return Story()


def graded(story):
    return [(finding.kind, finding.severity) for finding in story.findings() if finding.kind != "leak"]


@pytest.mark.parametrize("use", ["launch", "memset"])
@both
def test_a_pool_block_is_used_after_its_free(story, use, fixed):
    block = story.take(story.pool(), stream=story.default)
    if not fixed:
        story.free(block)
    story.launch(story.default, block) if use == "launch" else story.memset(block, story.default)
    assert graded(story) == ([] if fixed else [("use-after-free", "error")])


def test_freed_host_memory_may_go_to_the_heap(story):
    story.free(pinned := story.malloc(memory=Memory.PINNED))
    story.copy(story.malloc(), replace(pinned, memory=Memory.PAGEABLE))
    assert graded(story) == []


def test_a_device_reset_frees_its_blocks(story):
    block = story.malloc()
    story.add(Op.DEVICE_RESET)
    story.launch(story.default, replace(block, memory=Memory.UNMAPPED))
    assert story.alarms() == ["use-after-free"]


def test_a_library_s_pointer_before_its_block_is_no_use_of_the_neighbour(story):
    slab = story.pool()
    story.free(story.take(slab, stream=story.default))
    story.launch(story.default, story.take(slab + 1024, stream=story.default) + -8, flags=Flag.VENDOR)
    assert graded(story) == []


@pytest.mark.parametrize(
    ("flags", "freed", "has_tenant", "expected"),
    [
        (0, "after", True, [("use-after-free", "error")]),
        (0, "after", False, [("use-after-free", "warning")]),
        (0, "inside", True, [("use-after-free", "error")]),
        (0, "inside", False, [("use-after-free", "note")]),
        (0, "never", False, []),
        (Flag.GRAPH_POOL, "inside", True, []),
    ],
)
def test_a_graph_s_blocks_must_be_alive_at_each_launch(story, flags, freed, has_tenant, expected):
    slab, stream = story.pool("cupy", "device"), story.stream()
    block = None if freed == "inside" else story.take(slab, stream=stream, flags=flags)
    with story.capture(stream) as graph:
        story.launch(stream, block := block or story.take(slab, stream=stream, flags=flags))
        if freed == "inside":
            story.free(block)
    if freed == "after":
        story.launch_graph(graph, stream)
        story.free(block)
    if has_tenant:
        story.take(slab, stream=stream, flags=flags)
    story.launch_graph(graph, stream)
    assert graded(story) == expected


def upload_table(story, table, *blocks):
    pointers = [(block.address, 8 * i, 0, 8, block.memory, 0) for i, block in enumerate(blocks)]
    story.copy(table, HOST, size=8 * len(blocks), pointers=pointers)


@both
def test_a_kernel_reaches_the_blocks_in_an_uploaded_table(story, fixed):
    slab, table = story.pool(), story.malloc()
    kept, dropped = story.take(slab, stream=story.default), story.take(slab + 1024, stream=story.default)
    upload_table(story, table, kept, dropped)
    story.free(dropped)
    if fixed:
        upload_table(story, table, kept)
    story.launch(story.default, table)
    story.copy(HOST, kept)
    assert story.alarms() == ([] if fixed else ["use-after-free"])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda s, block: s.copy(block, HOST, size=1000), []),
        (lambda s, block: s.copy(block, HOST, size=1001), ["out-of-bounds"]),
        (lambda s, block: s.copy(HOST, block + 8, size=1000), ["out-of-bounds"]),
        (lambda s, block: s.memset(block + 1004, s.default, 4), ["out-of-bounds"]),
        (lambda s, block: s.memset(block, s.default, 200, shape=(100, 2, 1, 900, 0, 0, 0)), []),
        (lambda s, block: s.memset(block, s.default, 200, shape=(100, 2, 1, 901, 0, 0, 0)), ["out-of-bounds"]),
        (lambda s, block: s.add(Op.PREFETCH, address=block.address, size=2000, stream=0), ["out-of-bounds"]),
        (lambda s, block: s.memset(block, s.default, 2**64 - 1), ["out-of-bounds"]),
    ],
)
def test_bounds_are_those_that_were_asked_for(story, call, expected):
    story.memset(block := story.take(story.pool(), 1000, story.default), story.default)
    call(story, block)
    assert story.alarms() == expected


def test_a_copy_may_span_neighbouring_mappings(story):
    first = story.malloc(1 << 21, flags=Flag.VIRTUAL)
    story.malloc(1 << 21, at=first + (1 << 21), flags=Flag.VIRTUAL)
    story.copy(first, HOST, size=1 << 22)
    assert story.alarms() == []


@both
def test_regular_gaps_suggest_a_pitched_copy(story, fixed):
    table = story.malloc(4 * 512)
    story.copy(table, HOST, size=1600, shape=(400, 4, 1, 512, 0, 400, 0))
    story.copy(HOST, table, size=1600, shape=(400, 4, 1, 400, 0, 512, 0) if fixed else None)
    assert graded(story) == ([] if fixed else [("uninitialized-read", "warning")])
    if not fixed:
        assert "width of 400 bytes and a source pitch of 512" in story.findings()[0].fix


def test_an_unfilled_tail_is_a_note(story):
    story.copy(block := story.malloc(1024), HOST, size=600)
    story.copy(HOST, block)
    assert graded(story) == [("uninitialized-read", "note")]
    assert story.findings()[0].details == ("Unwritten bytes: 600 to 1,024.",)


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda s, block: s.launch(s.default, s.malloc()), ["uninitialized-read"]),
        (lambda s, block: s.launch(s.default, block), []),
        (lambda s, block: s.add(Op.SHARE, address=block.address), []),
        (lambda s, block: s.launch(s.default, s.malloc(memory=Memory.PINNED)), []),
    ],
)
def test_a_download_of_a_block_that_nothing_can_have_written(story, between, expected):
    between(story, block := story.malloc())
    story.copy(HOST, block)
    assert story.alarms() == expected


def message(story):
    (finding,) = [finding for finding in story.findings() if finding.kind == "invalid-free"]
    return f"{finding.severity}: {finding.message}; {finding.fix}"


@pytest.mark.parametrize("pooled", [False, True])
def test_a_double_free(story, pooled):
    block = story.take(story.pool(), stream=story.default) if pooled else story.malloc()
    story.free(block)
    story.free(block, result=0 if pooled else 1)
    assert "is freed twice" in message(story)
    assert [op.role for op in story.findings()[0].ops] == ["free", "first free", "allocation"]


@pytest.mark.parametrize(("size", "severity"), [(1000, "error"), (7999, "note")])
def test_a_free_with_the_wrong_size(story, size, severity):
    story.free(story.take(story.pool(), 8000, story.default), size=size)
    assert message(story).startswith(f"{severity}: a block of 8,000 bytes is freed with a size of {size:,}")


def test_a_free_of_an_interior_pointer(story):
    story.free(story.malloc() + 16, result=1)
    assert "16 bytes into" in message(story)


def test_a_free_of_host_memory(story):
    story.free(HOST, result=1)
    assert "is given ordinary host memory" in message(story)


def test_the_wrong_deallocator(story):
    story.free(story.malloc(memory=Memory.PINNED), result=1)
    assert "free it with cudaFreeHost" in message(story)


def test_a_pool_s_block_given_to_cuda_free_or_to_another_pool():
    for pool in ("cuda", "other"):
        story = Story()
        block = story.take(story.pool(), stream=story.default)
        story.free(replace(block, pool=0 if pool == "cuda" else story.pool().pool))
        assert "free it with the rmm pool that made it" in message(story)


@pytest.mark.parametrize("from_start", [True, False])
def test_a_block_older_than_the_trace_is_no_invalid_free(from_start):
    story = Story(from_start=from_start)
    story.free(Pointer(0x7000, 64, pool=story.builder.pool("rmm", "pool")))
    story.free(Pointer(0x8000, 64))
    assert story.alarms() == (["invalid-free"] if from_start else [])
