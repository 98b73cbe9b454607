"""What a replay means. Both backends pass these; the GPU's run is skipped without one."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from programs import RMM_LOG, SPECS, PlainRmm, alarms, pipeline, recorded_stream_use, safe_until_pooled
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.replay import Replayer, parse_spec, replay
from allotrace.replay.gpu import missing_library
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.loading import load_trace
from allotrace.trace.metadata import Device
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, KIB, MIB

POOL = "pool,initial=4MiB"


@pytest.fixture(params=["model", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    def run(trace, mr, **options):
        if request.param == "gpu" and (missing := missing_library(parse_spec(mr))):
            pytest.skip(missing)
        result = replay(trace.trace() if isinstance(trace, Story) else trace, mr, request.param, timed=False, **options)
        assert result.backend == request.param
        return result

    return run


def model(story, mr, **options):
    return replay(story.trace(), mr, "model", **options)


@pytest.mark.parametrize("mr", SPECS)
def test_a_correct_program_is_clean_under_every_allocator(run, mr):
    result = run(pipeline(), mr)
    assert (result.ok, result.failed_event, alarms(result)) == (True, None, [])
    assert result.peak_live_bytes == 1600 * KIB
    assert result.peak_reserved_bytes >= result.peak_live_bytes


def test_a_pool_uncovers_the_race_that_cuda_free_hid(run):
    story, culprit = safe_until_pooled()
    assert story.alarms() == []
    result = run(story, POOL)
    assert alarms(result) == ["free-race"]
    use = next(op for op in result.findings[0].ops if op.event == culprit)
    assert use.stack == story.trace().stack(culprit)
    assert alarms(run(safe_until_pooled(fixed=True)[0], POOL)) == []


@pytest.mark.parametrize(("mr", "races"), [("cuda", False), ("managed", False), ("async", True), ("cupy", True)])
def test_only_allocators_that_do_not_wait_uncover_it(mr, races):
    assert alarms(model(safe_until_pooled()[0], mr)) == ["free-race"] * races


def test_a_pointer_past_the_end_is_not_taken_for_the_next_block():
    story = Story()
    slab, other = story.pool(), story.stream()
    mine = story.take(slab, KIB, other)
    neighbour = story.take(slab + KIB, KIB, story.default)
    story.launch(other, mine, mine + KIB)
    story.free(neighbour)
    assert story.alarms() == alarms(model(story, "torch")) == alarms(model(story, "arena")) == []


def test_the_prefetch_adaptor_fails_on_an_empty_block(run):
    story = PlainRmm()
    story.deallocate(story.allocate(32))
    story.deallocate(story.allocate(0))
    empty = int(story.trace().events.where(Op.ALLOC)[-1])
    result = run(story, "prefetch:managed")
    assert alarms(result) == ["invalid-prefetch"]
    assert result.findings[0].ops[0].event == empty


def test_the_prefetch_adaptor_fails_on_device_memory(run):
    assert alarms(run(pipeline(), "prefetch:cuda")).count("invalid-prefetch") >= 1


def test_the_rmm_log_fails_where_it_did(run):
    trace = load_trace(RMM_LOG)
    result = run(trace, "pool,initial=256MiB,max=8GiB")
    assert not result.ok
    assert trace.events.size[result.failed_event] == 16 * GIB
    assert result.peak_reserved_bytes == 4.125 * GIB
    assert result.peak_live_bytes == 1_470_903_192
    assert not result.trace.meta.ordered
    assert [finding.kind for finding in result.findings] == ["out-of-memory"]


def test_the_pool_model_repeats_every_address_in_the_rmm_log():
    trace = load_trace(RMM_LOG)
    blocks = Analysis(replayed := replay(trace, "pool,initial=256MiB,max=8GiB", "model").trace).blocks
    served = ~blocks.is_slab
    shifts = blocks.address[served] - trace.events.address[replayed.events.origin[blocks.alloc[served]]]
    assert served.sum() == 4335
    assert len(set(zip(blocks.parent[served].tolist(), shifts.tolist(), strict=True))) == 2  # one for each slab


def test_a_request_that_failed_is_tried_again():
    result = replay(load_trace(RMM_LOG), "pool,initial=20GiB", "model")
    assert (result.ok, result.findings) == (True, [])
    assert result.peak_live_bytes > 16 * GIB


def test_a_replay_stops_at_the_first_request_that_fails(run):
    story = PlainRmm()
    story.allocate(3 * MIB)
    story.allocate(6 * MIB)
    story.launch(story.default, story.allocate(KIB))
    result = run(story, "pool,initial=4MiB,max=8MiB")
    assert story.trace().events.size[result.failed_event] == 6 * MIB
    assert "pass its max" in result.error
    assert result.trace.events.origin[-1] == result.failed_event
    assert alarms(result) == ["out-of-memory"]


@pytest.mark.parametrize("mr", ["cuda", "pool,initial=0", "cupy", "torch"])
def test_a_smaller_card_counts_what_stays_outside_the_allocator(run, mr):
    story = PlainRmm()
    story.malloc(40 * MIB)
    story.allocate(30 * MIB)
    assert run(story, mr, device_memory=80 * MIB).peak_other_bytes == 40 * MIB
    assert "no room" in run(story, mr, device_memory=60 * MIB).error


def test_an_allocator_that_cannot_start_fails_at_the_first_request(run):
    result = run(pipeline(), "pool,initial=64MiB", device_memory=32 * MIB)
    assert "first slab" in result.error
    assert result.failure.description.startswith("allocate of 200 KiB")


@pytest.mark.parametrize("mr", [POOL, "async", "cuda", "torch"])
def test_record_stream_binds_any_allocator(run, mr):
    assert alarms(run(recorded_stream_use(), mr)) == []


@pytest.mark.parametrize("mr", [POOL, "async", "torch"])
def test_a_missing_record_stream_is_a_race_under_any_pool(mr):
    assert alarms(model(recorded_stream_use(tells_allocator=False), mr)) == ["free-race"]


@pytest.mark.parametrize("mr", ["managed", "pool:managed", "cupy:managed"])
def test_more_managed_memory_than_the_card_has_is_refused(mr):
    story = PlainRmm(devices=[Device(0, total_bytes=GIB)])
    story.allocate(2 * GIB)
    refused = model(story, mr)
    assert (refused.ok, refused.failed_event, len(refused.trace)) == (False, None, 0)
    assert "--oversubscribe" in refused.error
    assert model(story, mr, oversubscribe=True).ok


def test_a_direct_allocation_is_good_on_every_stream_but_its_free_no_longer_waits():
    def program(waits):
        story = Story()
        stream, block = story.stream(), story.malloc()
        story.launch(stream, block)
        if waits:
            story.sync(stream)
        story.free(block)
        story.launch(story.default, story.malloc())
        return story

    assert alarms(model(program(waits=True), "async")) == []
    assert alarms(model(program(waits=False), "async")) == ["free-race"]


def test_direct_allocations_stay_when_the_program_has_a_pool():
    story = pipeline()
    stream, workspace = story.stream(), story.malloc(MIB)
    story.launch(stream, workspace)
    story.free(workspace)
    result = model(story, POOL)
    assert (alarms(result), result.peak_other_bytes) == ([], MIB)


def test_a_vendor_librarys_own_memory_stays():
    story = Story()
    cublas = Frame("/lib/libcublas.so.13", 0, "cublasCreate_v2", "/lib/libcublas.so.13")
    workspace = story.malloc(MIB, frames=[cublas])
    story.launch(story.stream(), workspace)
    story.free(workspace)
    story.free(story.malloc(KIB))
    result = model(story, POOL)
    assert (alarms(result), result.peak_other_bytes, result.peak_live_bytes) == ([], MIB, KIB)


@pytest.mark.parametrize("mr", [POOL, "cuda"])
def test_a_graphs_private_memory_stays(mr):
    story = Story()
    slab, stream = story.pool("torch", "device"), story.stream()
    static = story.take(slab, KIB, stream)
    with story.capture(stream) as graph:
        private = replace(story.malloc(2 * MIB, within=slab.pool), pool=slab.pool)
        scratch = story.take(private, KIB, stream, flags=Flag.GRAPH_POOL)
        story.launch(stream, scratch, static)
        story.free(scratch, flags=Flag.GRAPH_POOL)
    story.launch_graph(graph, stream)
    result = model(story, mr)
    assert (alarms(result), result.peak_other_bytes) == ([], 2 * MIB)


def test_a_cupy_block_may_outlive_its_stream(run):
    story = Story()
    slab, stream = story.pool("cupy", "device"), story.stream()
    block = story.take(slab, KIB, stream)
    story.launch(stream, block)
    story.add(Op.STREAM_DESTROY, "cudaStreamDestroy", stream=stream)
    story.free(block, NONE, size=0)
    assert alarms(run(story, POOL)) == alarms(run(story, "cupy")) == []


def test_cupy_reuses_the_blocks_of_a_stream_whose_handle_is_recycled(run):
    story = PlainRmm()
    for _ in range(5):
        stream = story.stream(address=0x5000)
        story.deallocate(story.allocate(MIB, stream))
        story.add(Op.STREAM_DESTROY, "cudaStreamDestroy", stream=stream)
    assert run(story, "cupy").peak_reserved_bytes == MIB


def test_emptying_pytorchs_cache_is_replayed():
    def program(empties):
        story = Story()
        slab = story.pool("torch", "device", 600 * MIB)
        story.free(story.take(slab, 600 * MIB, story.default))
        if empties:
            story.free(replace(slab, pool=0), within=slab.pool)
            slab = replace(story.malloc(16 * MIB, within=slab.pool), pool=slab.pool)
        story.take(slab, 16 * MIB, story.default)
        story.take(replace(story.malloc(700 * MIB, within=slab.pool), pool=slab.pool), 700 * MIB, story.default)
        return story

    assert model(program(empties=True), "torch,max=1000MiB").ok
    assert model(program(empties=False), "torch,max=1000MiB").findings[0].cause == "fragmentation"
    assert model(program(empties=False), "torch,max=1000MiB,expandable=true").ok


def test_blocks_that_went_with_their_pool_are_freed_safely():
    story = Story()
    slab = story.pool()
    story.launch(stream := story.stream(), story.take(slab, 3 * MIB, stream))
    story.free(replace(slab, pool=0), within=slab.pool)
    story.launch(story.default, story.take(story.pool(), 3 * MIB, story.default))
    result = model(story, POOL)
    assert (alarms(result), result.peak_reserved_bytes) == ([], 4 * MIB)


def test_the_programs_own_prefetch_needs_managed_memory(run):
    story = PlainRmm(Memory.MANAGED)
    block = story.allocate(MIB)
    story.add(
        Op.PREFETCH, "cudaMemPrefetchAsync", stream=story.default, address=block.address, size=MIB, memory=block.memory
    )
    assert alarms(run(story, "pool:managed")) == []
    assert alarms(run(story, POOL)) == ["invalid-prefetch"]


def test_a_recorded_mistake_shows_in_the_replay_and_is_not_carried_out(run):
    story = PlainRmm()
    block = story.allocate(8000)
    story.copy(HOST, block, size=1 << 30)
    story.free(block, size=1000)
    result = run(story, POOL)
    assert result.ok
    assert {"out-of-bounds", "invalid-free"} <= set(alarms(result))


def test_a_failure_that_the_program_overcame_is_no_failure():
    story = PlainRmm()
    spilled = story.allocate(6 * MIB)
    for result in (Result.OUT_OF_MEMORY, Result.SUCCESS):
        if result:
            story.add(Op.ALLOC, "allocate", size=7 * MIB, pool=story.resource, stream=story.default, result=result)
            story.deallocate(spilled)
        else:
            story.allocate(7 * MIB)
    result = model(story, "pool,initial=8MiB,max=8MiB")
    assert (result.ok, alarms(result)) == (True, [])


def test_each_device_has_its_own_allocator():
    story = PlainRmm(devices=[Device(0, total_bytes=GIB), Device(1, total_bytes=GIB)])
    story.allocate(600 * MIB)
    with story.on(device=1):
        stream = story.stream()
        story.launch(stream, story.allocate(700 * MIB, stream))
    result = model(story, "pool,initial=0")
    accounts = Analysis(result.trace).accounts
    assert [accounts.reserved(device).peak for device in (0, 1)] == [600 * MIB, 700 * MIB]
    assert (result.ok, result.peak_reserved_bytes) == (True, 700 * MIB)


@pytest.mark.parametrize("mr", SPECS)
def test_a_replay_is_a_trace_that_points_back(mr, tmp_path):
    recorded = pipeline().trace()
    result = replay(recorded, mr, "model")
    write_trace(result.trace, tmp_path / "replay.arrow")
    saved = load_trace(tmp_path / "replay.arrow")
    launches = saved.events.where(Op.LAUNCH)
    assert saved.events.origin[launches].tolist() == recorded.events.where(Op.LAUNCH).tolist()
    assert all(saved.stack(row) == recorded.stack(saved.events.origin[row]) for row in launches)
    assert (np.diff(saved.events.time) > 0).all()
    analysis = Analysis(saved)
    assert analysis.blocks.is_live(analysis.blocks.pointee, saved.pointers["row"]).all()
    assert (analysis.blocks.pool[analysis.blocks.pointee] == len(recorded.meta.pools)).all()
    if "async" not in mr:
        assert analysis.accounts.reserved().peak == result.peak_reserved_bytes
    assert replay(saved, mr, "model").peak_reserved_bytes == result.peak_reserved_bytes


def test_a_trace_with_no_blocks_says_so():
    for story in (Story(), Story(devices=[])):
        result = model(story, "pool")
        assert (result.ok, result.peak_reserved_bytes) == (True, 0)
        assert "no block" in result.notices[-1]


def test_progress_can_cancel_from_another_thread():
    seen, raised = [], []

    def progress(fraction):
        seen.append(fraction)
        if fraction > 0.5:
            raise InterruptedError

    def work():
        try:
            Replayer(pipeline().trace(), "model").run(POOL, progress=progress)
        except InterruptedError as error:
            raised.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert raised
    assert seen == sorted(seen)
