"""Causes, remedies and recommendations. tests/gpu/test_room.py applies the cases' remedies on a GPU."""

import json
from dataclasses import replace

import pytest
from in_windows import long_trace
from paths import TESTS
from programs import RMM_LOG
from story import Story
from torch_histories import full_card, lost_in_gaps, starts_mid_run

import allotrace as package
from allotrace.analysis import Analysis
from allotrace.analysis.findings.finding import Remedy
from allotrace.analysis.memory.trend import Gain, still_growing
from allotrace.analysis.model.call_sites import NO_STACK
from allotrace.analysis.windows.gather import gather_findings
from allotrace.replay import Replayer, remedies, replay
from allotrace.replay.recommend import recommend
from allotrace.replay.remedies import findings_with_remedies
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Op, Result
from allotrace.units import GIB, MIB

RECORDED = TESTS / "data" / "recordings" / "default"
TRAINING = TESTS / "data" / "scale" / "gpt2-8.arrow"


def shortage(trace):
    [finding] = [each for each in findings_with_remedies(Analysis(trace)) if each.kind == "out-of-memory"]
    return finding


@pytest.mark.parametrize(
    ("case", "cure"),
    [
        ("oom_fragmented", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
        ("shortest_batches_first", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
        ("oom_idle_pool", "rmm_cupy_allocator"),
        ("oom_pending_frees", "cudaStreamSynchronize, before oom_pending_frees.py:"),
        ("oom_other_process", "CUDA_VISIBLE_DEVICES"),
        ("oom_pool_in_two_slabs", "initial_pool_size=1000 << 20"),
        ("oom_cupy_chunk_pinned", "free_all_blocks() before oom_cupy_chunk_pinned.py:15"),
    ],
)
def test_the_fix_is_the_first_remedy_that_fits(case, cure):
    finding = shortage(load_trace(RECORDED / f"{case}-bug.arrow"))
    assert finding.remedies[0].fits and cure in finding.remedies[0].change and cure in finding.fix
    assert "later requests are unknown" in "".join(finding.details)
    assert "growing" not in finding.fix + "".join(finding.details)


def test_a_setting_is_not_the_fix_when_growth_would_use_up_what_it_spares():
    finding = shortage(load_trace(RECORDED / "logits_pile_up-bug.arrow"))
    assert finding.fix.startswith("Keep less from logits_pile_up.py:16 in evaluate, which was still growing.")
    assert finding.remedies[0].fits and finding.remedies[0].change in finding.fix
    # Each batch adds 15.625 MiB, and fourteen lie between the two events.
    assert any(each.startswith("still growing: 218.8 MiB more between events") for each in finding.details)


def test_a_long_trace_gives_the_same_word_on_growth():
    trace = load_trace(RECORDED / "logits_pile_up-bug.arrow")
    long = long_trace(trace, len(trace) // 3).analyse(gather_findings)
    [finding] = [each for each in findings_with_remedies(long) if each.kind == "out-of-memory"]
    assert (finding.fix, finding.details) == (shortage(trace).fix, shortage(trace).details)


@pytest.mark.parametrize(("headroom", "is_enough"), [(99, False), (100, True), (None, True)])
def test_growth_leads_only_when_it_exceeds_the_headroom(headroom, is_enough):
    gains = [Gain(NO_STACK, 60, (1, 2)), Gain("app.py:3", 40, (1, 2))]
    advice = remedies._advice(Remedy("set it", True, headroom, None, False), gains)
    assert advice == "Set it" if is_enough else advice.startswith("Hold less, as memory was still growing.")


@pytest.mark.parametrize(("growing_steps", "gained"), [(100, True), (75, False)])
def test_growth_that_has_ended_does_not_count(growing_steps, gained):
    story = Story()
    for step in range(100):
        kept = story.malloc(MIB)
        story.free(story.malloc(MIB))
        if step >= growing_steps:
            story.free(kept)
    story.sync()
    analysis = Analysis(story.trace())
    gains = still_growing(analysis, len(analysis.events) - 1, 0, 1000)
    assert [gain.bytes for gain in gains] == [50 * MIB] * gained


def test_each_failure_s_remedies_name_the_room_of_its_own_pool():
    story, pools = Story(), []
    for size in (64 * MIB, 256 * MIB):
        pools.append(pool := story.builder.pool("rmm", "pool"))
        story.take(replace(story.malloc(size, within=pool), pool=pool), size * 3 // 4, story.default)
    failed = {"stream": story.default, "result": Result.OUT_OF_MEMORY, "value": 8 * GIB}
    story.add(Op.ALLOC, "allocate", pool=pools[0], size=32 * MIB, **failed)
    story.add(Op.ALLOC, "allocate", pool=pools[1], size=128 * MIB, **failed)
    findings = sorted(findings_with_remedies(Analysis(story.trace())), key=lambda finding: finding.ops[0].event)
    rooms = [line.split(",")[0] for finding in findings for line in finding.details if "in a room of" in line]
    assert rooms == [f"remedies were replayed in a room of ~{size} MiB" for size in (64, 256)]


def test_headroom_is_how_much_smaller_the_room_could_be():
    trace = load_trace(RECORDED / "shortest_batches_first-bug.arrow")
    least = 1200 * MIB - shortage(trace).remedies[0].headroom_bytes
    assert [replay(trace, f"torch,expandable=true,max={size}", "model").ok for size in (least, least - MIB)] == [
        True,
        False,
    ]


def test_gaps_are_the_cause_when_live_bytes_and_the_request_would_fit():
    finding = shortage(lost_in_gaps().trace())
    assert (finding.cause, finding.remedies[0].fits, finding.remedies[0].headroom_bytes) == (
        "fragmentation",
        True,
        200 * MIB,
    )


def test_when_nothing_works_the_shortfall_is_given():
    finding = shortage(full_card().trace())
    assert (finding.cause, {(each.fits, each.shortfall_bytes) for each in finding.remedies}) == (
        "capacity",
        {(False, 100 * MIB)},
    )
    assert "needs 100 MiB more room" in finding.fix


def test_those_that_fit_come_first_and_repacking_is_an_estimate():
    tried = shortage(starts_mid_run().trace()).remedies
    assert [(each.fits, each.is_estimate) for each in tried] == [(True, True), (True, True), (False, False)]


def test_a_huge_request_is_itself_to_blame():
    finding = shortage(load_trace(RMM_LOG))
    assert "the request itself is too large" in finding.message
    assert "holders" not in finding.fix and len(finding.ops) == 1


def test_a_small_budget_gives_fewer_remedies_and_no_more_headroom(monkeypatch):
    monkeypatch.setattr(remedies, "REQUEST_BUDGET", 1)
    [remedy] = shortage(lost_in_gaps().trace()).remedies
    assert remedy.fits and not remedy.headroom_bytes


def test_check_replay_and_the_api_give_the_same_remedies(allotrace):
    path = RECORDED / "oom_fragmented-bug.arrow"
    checked = json.loads(allotrace("check", path, "--json").stdout)["findings"][0]
    replayed = json.loads(allotrace("replay", path, "--backend", "model", "--json").stdout)["results"][0]["findings"][0]
    assert checked["remedies"][0]["fits"]
    assert checked == replayed == package.open(path).findings[0].to_json()


def test_bare_cuda_malloc_needs_least_and_does_not_win_for_a_training_loop():
    replayer = Replayer(load_trace(TRAINING), "model")
    bare, ordered, pool = results = [replayer.run(mr) for mr in ("cuda", "async", "pool")]
    assert bare.needed_bytes < ordered.needed_bytes and bare.cost.syncs > 1000
    best = recommend(results)
    assert best.mr == "async" and "backend:cudaMallocAsync" in best.python[-1]
    assert pool.reached_bytes < GIB < 10 * GIB < pool.peak_reserved_bytes and pool.fragmentation < 0.1


def test_an_allocator_that_uncovers_a_race_is_not_recommended_and_a_shared_race_is_shown_once(allotrace):
    mrs = ["--mr=pool,initial=1MiB", "--mr=pool,initial=2MiB", "--mr=cuda"]
    report = allotrace("replay", RECORDED / "safe_until_pooled-bug.arrow", "--backend", "model", *mrs).stdout
    assert report.count("[free-race]") == 1 and "Under pool,initial=1MiB and pool,initial=2MiB:" in report
    assert report.splitlines()[-1].startswith("Recommended: keep cuda.")


@pytest.mark.parametrize(("card", "status", "mr"), [("3GiB", 0, "torch"), ("1GiB", 1, None)])
def test_fit_recommends_only_what_fits_the_card(allotrace, card, status, mr):
    done = allotrace("fit", TRAINING, "--mr", "cuda", "--mr", "torch", "--device-memory", card, "--json", "-j1")
    best = json.loads(done.stdout)["recommendation"]
    assert (done.returncode, best and best["mr"]) == (status, mr)


def test_a_bare_number_gets_a_hint_about_units(allotrace):
    done = allotrace("fit", TRAINING, "--device-memory", "24")
    assert (done.returncode, "24GiB" in done.stderr) == (2, True)
