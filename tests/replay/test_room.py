"""With no allocator named, a replay fails at the recorded event and reserves the recorded bytes."""

import json
from dataclasses import replace

import pytest
from limited_programs import PROGRAMS
from paths import SAMPLES, TESTS
from programs import RMM_LOG, PlainRmm, replayer_in_windows
from story import Story
from torch_histories import History, lost_in_gaps, starts_mid_run

from allotrace.analysis import Analysis
from allotrace.analysis.model.failed_allocations import FailureOutcome
from allotrace.replay import Replayer, parse_spec, replay
from allotrace.replay.fit import fit
from allotrace.replay.torch_settings import recorded_options, setting_text
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Op
from allotrace.units import GIB, MIB

DATA = TESTS / "data"
RECORDED = DATA / "recordings" / "default"


def own(trace, **options):
    return replay(trace, backend="model", **options)


def check_first_law(path):
    analysis = Analysis(load_trace(path))
    failures, result = analysis.failures, own(analysis)
    lasting = [each.row for each in failures.unrecovered if failures.outcome(each.row) != FailureOutcome.RECOVERED]
    assert result.failed_event == next(iter(lasting), None), path
    assert "taken as recorded" not in result.error, path
    if result.agreement:
        assert result.agreement.parting == "", path
        assert result.agreement.recorded_bytes in (None, result.peak_reserved_bytes), path
    return result


@pytest.mark.parametrize(
    "folder", ["recordings/default", "recordings/deep", "recordings/kernels", "dask_skew", "room", "scale"]
)
def test_the_first_law_holds_on_every_recording(folder):
    results = list(map(check_first_law, sorted((DATA / folder).iterdir())))
    assert any(result.peak_reserved_bytes for result in results)


@pytest.mark.parametrize("mr", [None, "pool"])
def test_a_block_of_a_sleeping_pool_stays_there_and_its_use_is_still_found(mr):
    trace = load_trace(RECORDED / "tensor_used_while_pool_sleeps-bug.arrow")
    assert "use-after-free" in [finding.kind for finding in own(trace, mr=mr).findings]


@pytest.mark.parametrize("name", ["pool_sleeps_and_wakes", "tensor_used_while_pool_sleeps"])
@pytest.mark.parametrize("mr", [None, "pool"])
def test_a_pool_that_woke_has_its_memory_again(name, mr):
    trace = load_trace(RECORDED / f"{name}-ok.arrow")
    windows = replayer_in_windows(trace, len(trace) // 6)
    assert own(trace, mr=mr).findings == windows.run(mr).findings == []


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the samples are not part of the project")
@pytest.mark.parametrize("name", ["torch_small", "torch_one_event", "torch_state_only"])
def test_the_first_law_holds_on_public_snapshots(name):
    assert check_first_law(SAMPLES / f"{name}.pickle").agreement.recorded_bytes


@pytest.mark.parametrize(
    ("name", "mr", "room"),
    [
        ("torch_settings_from_code", "torch,max=1000MiB,max_split=48MiB", 1000),
        ("torch_collection", "torch,max=1000MiB,gc=0.4", 1000),
        ("torch_roundup", "torch,max=1000MiB,divisions=4", 1000),
        ("torch_segment", "torch,max=1000MiB,segment=64MiB", 1000),
        ("cupy_limit", "cupy,max=1000MiB", 1000),
        ("rmm_maximum", "pool,initial=64MiB,max=1000MiB", 1000),
        ("rmm_limit_over_pool", "pool,initial=64MiB", 600),
        ("side_by_side", "pool,initial=1MiB + torch,max=4000MiB + cupy,max=400MiB", 400),
    ],
)
def test_limits_and_settings_are_recorded_facts(name, mr, room):
    assert name in PROGRAMS
    result = own(load_trace(DATA / "room" / f"{name}.arrow"))
    assert (result.resolved_mr, result.room.bytes, result.room.is_estimate) == (mr, room * MIB, False)


@pytest.mark.parametrize(
    ("name", "mr", "refuser"),
    [
        ("rmm_pool_on_full_pool", "pool,initial=64MiB:pool,initial=256MiB,max=1000MiB", "RMM's pool: 992 MiB"),
        (
            "rmm_full_pool_on_pool",
            "pool,initial=64MiB,max=600MiB:pool,initial=2000MiB",
            "RMM's pool (the upper one): 557.1 MiB",
        ),
        ("rmm_arena_on_pool", "arena,size=600MiB:pool,initial=2000MiB", "RMM's arena resource: 600 MiB"),
    ],
)
def test_a_pool_on_another_has_its_own_slabs_and_limit(name, mr, refuser):
    analysis = Analysis(load_trace(DATA / "room" / f"{name}.arrow"))
    assert own(analysis).resolved_mr == mr
    [line] = [line for line in analysis.findings[0].details if "refused at its own limit" in line]
    assert line.startswith(f"{refuser} reserved")
    assert ("limit of 1000 MiB" in line) == (name == "rmm_pool_on_full_pool")


def test_each_pool_of_a_replay_is_its_own_in_the_trace():
    recorded = Analysis(load_trace(DATA / "room" / "side_by_side.arrow"))

    def peaks(analysis):
        pools, accounts = analysis.trace.meta.pools, analysis.accounts
        return {str(pools[pool]): accounts.reserved(0, pool).peak for pool in accounts.pools(0) if pool}

    assert peaks(Analysis(own(recorded).trace)) == peaks(recorded)


def test_a_replay_that_parts_from_the_recording_says_where_and_does_not_fit():
    trace = load_trace(DATA / "room" / "torch_settings_from_code.arrow")
    recorded = own(trace)
    trace.meta.settings.clear()
    result = own(trace)
    assert trace.events.op[result.agreement.parts_at] == Op.ALLOC
    assert result.agreement.parts_at < recorded.failed_event
    assert "where the run had" in result.agreement.parting
    assert not result.ok


def test_a_failure_that_is_no_request_is_taken_as_recorded():
    story = Story()
    story.malloc(GIB)
    launch = story.launch(story.default, result=2)
    assert own(story.trace()).failed_event == launch
    assert "no request to a pool" in "".join(replay(story.trace(), "cuda", "model").notices)


def test_old_segments_stay_as_they_were():
    replayer = Replayer(starts_mid_run().trace(), "model")
    assert (replayer.run().ok, replayer.run().peak_reserved_bytes) == (False, 1000 * MIB)
    assert fit(replayer, parse_spec("torch")).card_bytes == 1200 * MIB
    assert "flatters" in "".join(replayer.run("cuda").notices)


def test_an_empty_old_segment_is_given_up_for_want_of_room():
    history = History()
    history.segment(500 * MIB, old=True)
    history.alloc(history.segment(100 * MIB, old=True), 100 * MIB, old=True)
    history.tensor(MIB)
    replayer = Replayer(history.trace(), "model")
    assert (replayer.run().peak_reserved_bytes, fit(replayer, parse_spec("torch")).card_bytes) == (602 * MIB, 102 * MIB)


def test_a_snapshots_room_is_estimated_from_its_failure():
    result = own(lost_in_gaps().trace())
    assert (result.ok, result.room.bytes, result.room.is_estimate) == (False, 10_200 * MIB, True)


def test_a_snapshots_settings_and_private_pools_are_kept():
    history = History()
    history.free(history.tensor(400 * MIB))
    history.tensor(20 * MIB)
    history.alloc(history.segment(800 * MIB, old=True, pool=(0, 1)), 800 * MIB, old=True)
    result = own(history.trace(allocator_settings={"max_split_size": 128 * MIB}))
    assert (result.mr, result.peak_reserved_bytes, result.agreement.parting) == (
        "torch,max_split=128MiB",
        1220 * MIB,
        "",
    )


@pytest.mark.parametrize(
    "text", ["max_split_size_mb:64,garbage_collection_threshold:0.8", "roundup_power2_divisions:[4:2,32:8,>:4]"]
)
def test_pytorchs_settings_read_back_as_themselves(text):
    options = recorded_options({"PYTORCH_ALLOC_CONF": text})
    assert options and recorded_options({"PYTORCH_CUDA_ALLOC_CONF": setting_text(options)}) == options


@pytest.mark.parametrize(
    ("mr", "card", "ok", "room"),
    [
        ("torch", None, False, 1200 * MIB),
        ("cuda", None, True, 1200 * MIB),
        ("torch,expandable=true", None, True, 1200 * MIB),
        ("torch,expandable=true,max=1000MiB", None, False, 1000 * MIB),
        ("torch,max=2GiB", None, True, 2 * GIB),
        ("torch", 4 * GIB, True, 3 * GIB),
        (None, 4 * GIB, True, 3 * GIB),
    ],
)
def test_a_candidate_has_the_same_room_unless_another_is_set(mr, card, ok, room):
    result = replay(load_trace(RECORDED / "shortest_batches_first-bug.arrow"), mr, "model", device_memory=card)
    assert (result.ok, result.room.bytes) == (ok, room)


@pytest.mark.parametrize("mr", ["cuda", "async", "arena", "binning:pool", "cupy"])
def test_no_candidate_cures_a_run_that_needs_more_than_its_limit(mr):
    assert not replay(load_trace(DATA / "room" / "cupy_limit.arrow"), mr, "model").ok


def test_a_huge_request_in_a_log_bounds_only_its_own_pool():
    assert not check_first_law(RMM_LOG).ok
    assert "no cure" in "".join(replay(load_trace(RMM_LOG), "cuda", "model").notices)


def test_what_no_block_explains_is_no_room_and_is_part_of_a_card():
    story = PlainRmm()
    story.allocate(GIB)
    story.builder.add_record("device_memory", story.sync(), free_bytes=15 * GIB - 600 * MIB)
    replayer = Replayer(story.trace(), "model")
    found = fit(replayer, parse_spec("cuda"))
    assert (replayer.run().room.bytes, found.card_bytes) == (16 * GIB - 600 * MIB, GIB + 600 * MIB)
    assert [replayer.on_card(found.card_bytes - less).run("cuda").ok for less in (0, MIB)] == [True, False]


def test_a_room_that_shrinks_does_not_fail_an_earlier_request():
    story = PlainRmm()
    story.deallocate(story.allocate(12 * GIB))
    failed = story.add(Op.ALLOC, size=4 * GIB, result=2, value=GIB)
    assert own(story.trace()).failed_event == failed


def test_pools_that_follow_each_other_are_not_added_up():
    story = Story()
    slab = story.pool(size=10 * GIB)
    story.free(story.take(slab, MIB, story.default))
    story.free(replace(slab, pool=0), within=slab.pool)
    story.take(replace(story.malloc(12 * GIB, within=slab.pool), pool=slab.pool), MIB, story.default)
    result = own(story.trace())
    assert (result.ok, result.peak_reserved_bytes, result.agreement.parting) == (True, 12 * GIB, "")


def test_a_private_pool_does_not_share_the_default_pools_segments():
    story = Story()
    slab = story.pool("torch", "device", 2 * MIB)
    story.take(slab, 512, story.default)
    story.take(replace(story.malloc(2 * MIB, within=slab.pool), pool=slab.pool), 512, story.default, label="(0, 1)")
    result = own(story.trace())
    assert (result.peak_reserved_bytes, result.agreement.parting) == (4 * MIB, "")


def test_a_pool_over_another_is_counted_once():
    story = Story()
    lent = story.take(
        story.pool(size=GIB), 64 * MIB, story.default, within=(cupy := story.builder.pool("cupy", "device"))
    )
    story.take(replace(lent, pool=cupy), 64 * MIB, story.default)
    result = own(story.trace())
    assert (result.mr, result.peak_reserved_bytes, result.agreement.parting) == ("cupy:pool,initial=1GiB", GIB, "")


@pytest.mark.parametrize("mr", [None, "pool"])
def test_a_pool_with_no_adaptor_is_counted_as_recorded(mr):
    analysis = Analysis(load_trace(RECORDED / "clean_jax-ok.arrow"))
    assert replay(analysis, mr, "model").peak_reserved_bytes == analysis.accounts.reserved().peak > 0


def test_a_run_on_a_shared_card_fails_as_it_did_and_holds_no_more_than_the_card(allotrace):
    [result] = json.loads(allotrace("replay", DATA / "dask_skew", "--backend", "model", "--json").stdout)["results"]
    assert (result["ok"], result["failed_event"], result["room"]["estimate"]) == (False, 8, True)
    assert result["peak_reserved_bytes"] < GIB


def test_an_allocator_that_fits_by_reserving_past_the_limit_says_so():
    replayer = Replayer(load_trace(TESTS / "data/recordings/default/logits_pile_up-bug.arrow"), "model")
    for spec, passes_limit in (("async", True), ("torch,expandable=true", False)):
        result = replayer.run(spec)
        assert result.ok and (result.peak_reserved_bytes > result.room.bytes) == passes_limit
        assert any("counts live bytes alone" in notice for notice in result.notices) == passes_limit
