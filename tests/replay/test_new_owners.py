"""A freed block's addresses may go to the host's heap or to a module's variable, which a replay must not move."""

from dataclasses import replace

import pytest
from programs import PlainRmm, alarms
from story import Story

from allotrace.replay import replay
from allotrace.trace.schema import Memory, PointerFlag, Result

USES = {
    "download": lambda story, live, stale: story.copy(stale, live, story.default, 16),
    "upload": lambda story, live, stale: story.copy(live, stale, story.default, 16),
    "launch": lambda story, live, stale: story.launch(story.default, stale),
}


def verdicts(story):
    return story.alarms(), alarms(replay(story.trace(), "pool,initial=4MiB", "model"))


def with_freed_block():
    story = PlainRmm()
    story.memset(live := story.allocate(), story.default)
    story.deallocate(freed := story.allocate())
    return story, live, freed


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_the_heap_moves_into_a_freed_block(use):
    story, live, freed = with_freed_block()
    use(story, live, replace(freed, memory=Memory.PAGEABLE))
    recorded, replayed = verdicts(story)
    assert "use-after-free" not in recorded and replayed == recorded


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_dangling_pointer_still_moves_with_its_block(use):
    story, live, freed = with_freed_block()
    use(story, live, replace(freed, memory=Memory.UNMAPPED))
    assert verdicts(story) == (["use-after-free"], ["use-after-free"])


@pytest.mark.parametrize(("result", "expected"), [(Result.SUCCESS, False), (Result.INVALID_VALUE, True)])
def test_a_copy_that_cuda_takes_is_to_a_module_s_variable(result, expected):
    story = Story()
    story.free(freed := story.malloc())
    story.memset(freed + 256, story.default, result=result)
    assert ["use-after-free" in kinds for kinds in verdicts(story)] == [expected, expected]


def test_a_kernel_is_given_a_module_s_variable():
    story = Story()
    story.free(freed := story.malloc())
    story.launch(story.default, pointers=[(freed.address + 256, 0, 0, 8, Memory.DEVICE, PointerFlag.UNSEEN)])
    assert verdicts(story) == ([], [])


def test_a_module_s_variable_moves_into_what_rmm_gave_back_to_cuda():
    story, _, freed = with_freed_block()
    story.memset(freed + 256, story.default)
    story.launch(story.default, pointers=[(freed.address + 256, 0, 0, 8, Memory.DEVICE, PointerFlag.UNSEEN)])
    assert verdicts(story) == ([], [])


def test_a_pool_s_block_dangles_though_its_slab_goes_back_later():
    story = Story()
    slab = story.pool(size=1024)
    story.free(freed := story.take(slab, stream=story.default))
    story.memset(freed + 256, story.default)
    story.free(replace(slab, pool=0), within=slab.pool)
    assert story.alarms() == alarms(replay(story.trace(), "cuda", "model")) == ["use-after-free"]
