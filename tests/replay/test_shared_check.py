"""`fit` lets one clean check under `async` stand for other allocators. Its answers must be those of checking each."""

import pytest
from careful_programs import CarefulProgram
from programs import PlainRmm, pipeline, recorded_stream_use, replayer_in_windows, safe_until_pooled
from story import Story

from allotrace.analysis.findings.suppressions import load_policy
from allotrace.replay import Replayer, fit, parse_spec
from allotrace.replay.shared_check import can_share_check
from allotrace.trace.schema import Op, Result
from allotrace.units import KIB, MIB

pytestmark = pytest.mark.usefixtures("short_sweeps")


def fitted(replayer, mrs=fit.CANDIDATES):
    """The fits, which must equal those found one by one, and the allocators that were checked in full."""
    specs, checked, run = [parse_spec(mr) for mr in mrs], [], Replayer.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replayer, "run", lambda self, mr, **more: checked.append(mr.name) or run(self, mr, **more))
        fits = fit.fit_each(replayer, specs)
    assert fits == [fit.fit(replayer, spec) for spec in specs]
    return fits, checked


@pytest.mark.parametrize("story", [pipeline, recorded_stream_use])
def test_a_correct_program_is_checked_only_where_an_allocator_promises_less(story):
    mrs = (*fit.CANDIDATES, "managed", "prefetch:cuda", "pool:async")
    checked = fitted(Replayer(story().trace(), "model"), mrs)[1]
    assert sorted(checked) == ["async", "binning", "managed", "pool", "prefetch"]


def test_so_is_a_long_one():
    assert fitted(replayer_in_windows(pipeline().trace(), 60), ("torch", "async", "cuda"))[1] == ["async"]


def test_careful_programs():
    mrs = ("async", "cuda", "pool", "cupy", "torch,expandable=true")
    counts = {len(fitted(Replayer(CarefulProgram(seed).trace(40), "model"), mrs)[1]) for seed in range(12)}
    assert counts >= {1, len(mrs)}


def freed_on_another_stream():
    story = PlainRmm()
    side = story.stream()
    block = story.allocate()
    story.follow(side, story.default)
    story.memset(block, side)
    story.deallocate(block, side)
    story.memset(story.allocate(), story.default)
    return story


def dangling_into_the_next_block(use):
    story = Story()
    slab = story.pool()
    block = story.take(slab, 2 * KIB, story.default)
    story.free(block)
    story.memset(story.take(slab + MIB, 4 * MIB, story.default), story.default)
    use(story, block)
    return story


def stream_with_an_old_handle():
    story = Story()
    slab = story.pool()
    for _ in range(2):
        stream = story.stream(address=0x2000)
        story.memset(block := story.take(slab, KIB, stream), stream)
        story.free(block)
        story.add(Op.STREAM_DESTROY, stream=stream)
    return story


def ordered_only_by_an_allocation():
    story = Story()
    slab, first, second = story.pool(), story.stream(0), story.stream(0)
    story.memset(block := story.take(slab, KIB, first), first)
    story.take(slab + MIB, KIB, story.default)
    story.memset(block, second)
    return story


@pytest.mark.parametrize(
    ("story", "mr", "kind"),
    [
        (freed_on_another_stream(), "cupy", "free-race"),
        (dangling_into_the_next_block(lambda s, block: s.memset(block, s.default)), "binning", "use-after-free"),
        (dangling_into_the_next_block(lambda s, block: s.launch(s.default, block)), "binning", "use-after-free"),
        (stream_with_an_old_handle(), "cupy", "free-race"),
        (ordered_only_by_an_allocation(), "torch", "data-race"),
    ],
)
def test_what_async_hides_is_still_found(story, mr, kind):
    trace = story.trace()
    for replayer in (Replayer(trace, "model"), replayer_in_windows(trace, 3)):
        quiet, other = fitted(replayer, ("async", mr))[0]
        assert (quiet.findings, [finding.kind for finding in other.findings]) == ([], [kind])


def test_a_request_that_fails_again_is_still_noted():
    story = Story()
    slab = story.pool()
    for size, result in ((20 * MIB, Result.OUT_OF_MEMORY), (MIB, 0)):
        story.take(slab, size, story.default, result=result)
    quiet, other = fitted(Replayer(story.trace(), "model"), ("async", "pool"))[0]
    assert (quiet.findings, [finding.kind for finding in other.findings]) == ([], ["out-of-memory"])


def test_a_suppressed_finding_is_no_clean_check(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[[tool.allotrace.suppress]]\nkind = "free-race"\nreason = "known"\n')
    monkeypatch.chdir(tmp_path)
    fits, checked = fitted(Replayer(safe_until_pooled()[0].trace(), "model", policy=load_policy()), ("async", "pool"))
    assert (fits[0].findings, checked) == ([], ["async", "pool"])


def test_a_library_may_destroy_a_stream_that_had_no_blocks():
    story = pipeline()
    story.launch(stream := story.stream())
    story.add(Op.STREAM_DESTROY, stream=stream)
    story.take(story.pool(), KIB, story.default)
    assert can_share_check(Replayer(story.trace(), "model").plan)


def test_a_program_with_graphs_shares_no_check():
    story = pipeline()
    assert can_share_check(Replayer(story.trace(), "model").plan)
    with story.capture(stream := story.stream()):
        story.launch(stream)
    assert not can_share_check(Replayer(story.trace(), "model").plan)
