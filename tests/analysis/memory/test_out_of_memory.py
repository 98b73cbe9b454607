from dataclasses import replace

import pytest
from story import Pointer, Story

from allotrace.analysis import Analysis, Severity
from allotrace.trace.schema import Flag, Memory, Op
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, MIB

CONTEXT = 500 * MIB  # the story's card has 16 GiB


def line(number, *inner):
    return {"frames": [*inner, Frame("/app/train.py", number, "main")]}


def fail(story, size, free, pool=0, asks_cuda=True, **fields):
    if pool and asks_cuda:
        story.add(Op.ALLOC, "cudaMalloc", size=size, result=2, value=free, within=pool)
    return story.add(Op.ALLOC, "allocate", size=size, result=2, value=free, pool=pool, **fields)


def oom_rows(story):
    return [finding for finding in story.findings() if finding.kind == "out-of-memory"]


def diagnosis(story):
    [finding] = oom_rows(story)
    return finding


def test_capacity_names_the_request_and_the_biggest_holder():
    story = Story()
    story.malloc(GIB, **line(3))
    for _ in range(3):
        story.malloc(4 * GIB, **line(5))
    fail(story, 4 * GIB, 3 * GIB - CONTEXT, **line(9))
    finding = diagnosis(story)
    assert (finding.cause, finding.severity) == ("capacity", Severity.ERROR)
    assert [(op.role, op.stack[0].line) for op in finding.ops] == [("request", 9), ("biggest holder", 5)]
    assert "held by the program: 12 GiB in 3 blocks from train.py:5 in main" in finding.details


def test_a_request_larger_than_the_card_is_capacity_whatever_else_is_wasted():
    story = Story()
    story.pool(size=12 * GIB)
    fail(story, 17 * GIB, GIB)
    assert (diagnosis(story).cause, "whole card" in diagnosis(story).message) == ("capacity", True)


@pytest.mark.parametrize(
    ("limit", "cause"), [(0, "fragmentation"), (1000 * MIB, "fragmentation"), (650 * MIB, "capacity")]
)
def test_a_small_block_pins_a_segment_under_a_limit(limit, cause):
    story = Story()
    torch = story.pool("torch", "device", 600 * MIB)
    story.free(story.take(torch, 600 * MIB))
    story.take(torch, 16 * MIB, **line(20))
    fail(story, 700 * MIB, 14 * GIB, torch.pool, asks_cuda=False, source=limit)
    finding = diagnosis(story)
    assert finding.cause == cause
    if cause == "capacity":
        assert "set_per_process_memory_fraction" in finding.fix
    else:
        assert "expandable_segments" in finding.fix
        assert (finding.ops[1].role, finding.ops[1].stack[0].line) == ("pins free space", 20)
        assert "pinning 584 MiB of free space: 16 MiB in 1 block from train.py:20 in main" in finding.details


@pytest.mark.parametrize(("request_mib", "cause"), [(128, "fragmentation"), (600, "capacity")])
def test_a_capped_pool_full_of_holes(request_mib, cause):
    story = Story()
    rmm = story.pool(size=GIB)
    blocks = [story.take(rmm + k * 64 * MIB, 64 * MIB) for k in range(16)]
    for block in blocks[::2]:
        story.free(block)
    fail(story, request_mib * MIB, 14 * GIB, rmm.pool, asks_cuda=False)
    assert diagnosis(story).cause == cause
    assert "512 MiB of it unused, largest free gap 64 MiB" in "".join(diagnosis(story).details)


def test_a_gap_runs_across_the_mappings_of_an_expandable_segment():
    story = Story()
    pool = story.builder.pool("torch", "device")
    first = story.malloc(20 * MIB, within=pool, flags=Flag.VIRTUAL)
    for k in (1, 2):
        story.malloc(20 * MIB, at=first + k * 20 * MIB, within=pool, flags=Flag.VIRTUAL)
    story.take(replace(first, pool=pool), 25 * MIB)
    fail(story, 40 * MIB, 14 * GIB, pool, asks_cuda=False)
    assert "35 MiB of it unused, largest free gap 35 MiB" in "".join(diagnosis(story).details)


def test_a_little_waste_on_a_full_card_is_capacity():
    story = Story()
    torch = story.pool("torch", "device", 16 * GIB - CONTEXT - 4 * MIB)
    for k in range(10):
        story.take(torch + k * (torch.size // 10 // 512 * 512), torch.size // 10 - 15 * MIB)
    fail(story, 20 * MIB, 4 * MIB, torch.pool)
    assert diagnosis(story).cause == "capacity"


@pytest.mark.parametrize(("used", "cause"), [(0, "idle-pool"), (13 * GIB + 900 * MIB, "capacity")])
def test_one_pool_starves_another(used, cause):
    story = Story()
    rmm = story.pool(size=14 * GIB)
    if used:
        story.take(rmm, used)
    fail(story, 3 * GIB, 2 * GIB - CONTEXT, story.builder.pool("cupy", "device"))
    finding = diagnosis(story)
    assert finding.cause == cause
    assert ("rmm_cupy_allocator" in finding.fix) == (not used)


def test_an_idle_pool_is_not_to_blame_for_another_pools_own_limit():
    story = Story()
    story.pool(size=8 * GIB)
    fail(story, GIB, 7 * GIB, story.builder.pool("cupy", "device"), asks_cuda=False)
    assert (diagnosis(story).cause, "set_limit" in diagnosis(story).fix) == ("capacity", True)


def test_another_pools_blocks_do_not_count_against_the_limit_of_an_empty_pool():
    story = Story()
    story.take(story.pool("torch", "device", 8 * GIB), 8 * GIB)
    fail(story, 2 * GIB, 7 * GIB, story.builder.pool("cupy", "device"), asks_cuda=False, source=GIB)
    assert "only 0 B is live, and the request itself is too large for the limit of CuPy's" in diagnosis(story).message


def test_a_limiting_adaptor_counts_the_blocks_of_its_librarys_pools():
    story = Story()
    story.take(story.pool("torch", "device", 8 * GIB), 8 * GIB)
    story.take(story.pool(size=GIB), GIB)
    fail(story, GIB, 6 * GIB, story.builder.pool("rmm", "limiting"), asks_cuda=False, source=GIB)
    assert "with the 1 GiB already live, that exceeds the limit of RMM's limiting" in diagnosis(story).message


def test_memory_kept_for_a_graph_is_idle():
    story = Story()
    torch = story.pool("torch", "device", 14 * GIB)
    story.free(story.take(torch, 14 * GIB, flags=Flag.GRAPH_POOL))
    fail(story, 3 * GIB, 2 * GIB - CONTEXT, torch.pool)
    assert (diagnosis(story).cause, "graph" in diagnosis(story).fix) == ("idle-pool", True)


def test_jax_sets_aside_most_of_the_card():
    story = Story()
    story.malloc(12 * GIB, **line(2, Frame("/env/site-packages/jax/core.py", 1, "put")))
    fail(story, 5 * GIB, 4 * GIB - CONTEXT, story.builder.pool("torch", "device"))
    assert (diagnosis(story).cause, "PREALLOCATE" in diagnosis(story).fix) == ("idle-pool", True)


@pytest.mark.parametrize(("reclaimed", "cause"), [(False, "pending-frees"), (True, "fragmentation")])
def test_a_deferred_free(reclaimed, cause):
    story = Story()
    torch = story.pool("torch", "device", 10 * GIB)
    block = story.take(torch, 10 * GIB)
    story.free(block, flags=Flag.DEFERRED)
    if reclaimed:
        story.add(Op.RECLAIM, address=block.address, pool=block.pool)
    fail(story, 11 * GIB, 6 * GIB - CONTEXT, torch.pool)
    assert diagnosis(story).cause == cause


@pytest.mark.parametrize(("synced", "cause"), [(False, "pending-frees"), (True, "idle-pool")])
def test_what_cudas_own_pool_holds_is_not_another_process(synced, cause):
    story = Story()
    stream = story.stream()
    story.free(story.malloc(10 * GIB, stream=stream), stream)
    if synced:
        story.sync(stream)
    fail(story, 10 * GIB, 6 * GIB - CONTEXT)
    assert diagnosis(story).cause == cause


@pytest.mark.parametrize(("size", "free", "cause"), [(4, 1024, "other-process"), (14, 13 * 1024, "capacity")])
def test_another_process_but_not_our_own_context(size, free, cause):
    story = Story()
    story.malloc(2 * GIB)
    fail(story, size * GIB, free * MIB)
    assert diagnosis(story).cause == cause


def test_pinned_memory_is_the_hosts():
    story = Story()
    story.pool(size=14 * GIB)
    story.malloc(60 * GIB, Memory.PINNED)
    fail(story, GIB, 0, memory=Memory.PINNED)
    assert (diagnosis(story).cause, diagnosis(story).details[0]) == ("capacity", "pinned host memory: 60 GiB live")


def test_a_pool_that_flushes_and_retries_is_no_finding():
    story = Story()
    torch = story.pool("torch", "device", 10 * GIB)
    with story.on(within=torch.pool):
        fail(story, 12 * GIB, 5 * GIB)
        story.free(replace(torch, pool=0))
        slab = story.malloc(12 * GIB)
    story.take(replace(slab, pool=torch.pool), 12 * GIB)
    assert (oom_rows(story), len(Analysis(story.trace()).failures.seen)) == ([], 0)


@pytest.mark.parametrize("succeeds", [True, False])
def test_a_pool_with_no_adaptor_asks_for_less_and_less(succeeds):
    story = Story()
    for size in (8 * GIB, 7 * GIB, 6 * GIB):
        story.add(Op.ALLOC, size=size, address=1 << 40, result=0 if succeeds and size == 6 * GIB else 2)
    assert [(f.count, f.ops[0].event) for f in oom_rows(story)] == ([] if succeeds else [(1, 3)])


def test_spilling_and_asking_again_is_no_finding():
    story = Story()
    rmm = story.pool(size=GIB)
    spilled = story.take(rmm, GIB)
    for attempt in range(2):
        story.add(Op.ALLOC, size=GIB, pool=rmm.pool, address=rmm.address * attempt, result=2 - 2 * attempt)
        if not attempt:
            story.free(spilled)
    assert oom_rows(story) == []


def test_a_pool_that_cannot_be_built():
    story = Story()
    story.add(Op.ALLOC, "cudaMalloc", size=20 * GIB, result=2, within=story.builder.pool("rmm", "pool"))
    assert (diagnosis(story).cause, len(Analysis(story.trace()).failures.seen)) == ("capacity", 1)


@pytest.mark.parametrize(("then", "severity"), [(4 * GIB, Severity.NOTE), (512, Severity.WARNING)])
def test_a_caught_failure(then, severity):
    story = Story()
    torch = story.pool("torch", "device", 8 * GIB)
    fail(story, 32 * GIB, 7 * GIB, torch.pool)
    story.launch(story.default, story.take(torch, then))
    assert diagnosis(story).severity == severity


def test_another_exception_is_not_out_of_memory():
    story = Story()
    story.add(Op.ALLOC, size=GIB, result=999, pool=story.pool().pool)
    assert (oom_rows(story), len(Analysis(story.trace()).failures.seen)) == ([], 1)


def test_every_repeat_is_counted_however_many_differ():
    story = Story()
    pool = story.pool().pool
    for number in range(100):
        fail(story, 20 * GIB, GIB, pool, **line(number % 50 + 1))
    assert sum(finding.count for finding in oom_rows(story)) == 100


@pytest.mark.parametrize(("size", "cause"), [(5 * GIB, "fragmentation"), (9 * GIB, "capacity")])
def test_with_no_slabs_in_the_trace_a_pools_cache_is_not_another_process(size, cause):
    story = Story(ordered=False)
    torch = Pointer(1 << 40, 0, pool=story.builder.pool("torch", "device"))
    story.take(torch, 8 * GIB)
    story.free(story.take(torch + 8 * GIB, 7 * GIB))
    fail(story, size, GIB - CONTEXT, torch.pool, asks_cuda=False)
    assert diagnosis(story).cause == cause


def test_others_are_not_to_blame_when_the_card_had_room():
    story = Story()
    story.pool(size=4 * GIB)
    fail(story, GIB, 6 * GIB)
    assert diagnosis(story).cause == "capacity"
