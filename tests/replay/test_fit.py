import random

import pytest
from programs import PlainRmm, random_requests, safe_until_pooled

from allotrace.replay import Replayer, parse_spec, replay
from allotrace.replay.fit import CANDIDATES, fit, fit_each, search
from allotrace.units import MIB


def test_the_search_looks_past_sizes_that_fail_though_smaller_ones_fit():
    found = search(lambda size: size == 103 or (size >= 120 and size != 125), 100, 10_000, budget=100)
    assert (found.smallest, found.steady, found.step) == (103, 126, 1)
    assert search(lambda size: False, 100, 10_000, budget=100) is None


@pytest.mark.parametrize("mr", CANDIDATES)
def test_the_answer_fits_and_nothing_smaller_does(mr):
    trace = random_requests(7, count=150, largest=8 * MIB)
    replayer = Replayer(trace, "model")
    found = fit(replayer, parse_spec(mr))
    assert found.ok
    assert replay(trace, found.mr, "model", device_memory=found.card_bytes).ok
    assert found.step_bytes == MIB or mr == "cuda"
    for less in (1, 2, 5):
        if found.pool_bytes:
            smaller = found.mr.replace(f"={found.pool_bytes // MIB}MiB", f"={found.pool_bytes // MIB - less}MiB")
            assert not replayer.run(smaller).ok
        else:
            assert not replayer.on_card(found.card_bytes - less * MIB).run(mr).ok
    compile("\n".join(found.setup), mr, "exec")


def test_a_gap_that_cannot_be_reused_makes_the_pool_larger_than_the_peak():
    story = PlainRmm()
    story.malloc(5 * MIB)
    first = story.allocate(4 * MIB)
    story.allocate(MIB)
    story.deallocate(first)
    story.allocate(6 * MIB)
    replayer = Replayer(story.trace(), "model")
    found = fit(replayer, parse_spec("pool"))
    assert (found.pool_bytes, found.card_bytes) == (11 * MIB, 16 * MIB)
    assert "initial_pool_size=11 << 20, maximum_pool_size=11 << 20" in "".join(found.setup)
    assert fit(replayer, parse_spec("cuda")).card_bytes == 12 * MIB


def test_an_allocator_that_never_fits_says_why():
    found = fit(Replayer(random_requests(1, count=50), "model"), parse_spec("fixed"))
    assert (found.ok, found.card_bytes) == (False, None)
    assert "fixed block size" in found.error


def test_the_answer_carries_the_races_of_that_allocator():
    found = fit(Replayer(safe_until_pooled()[0].trace(), "model"), parse_spec("pool"))
    assert found.findings[0].kind == "free-race"


def test_threads_find_the_same_answers_in_the_same_order():
    replayer, done = Replayer(random_requests(7, count=60, largest=8 * MIB), "model"), []
    specs = [parse_spec(mr) for mr in ("pool", "fixed", "torch", "cuda")]
    fits = fit_each(replayer, specs, threads=3, progress=done.append)
    assert [each.to_json() for each in fits] == [fit(replayer, spec).to_json() for spec in specs]
    assert ([each.ok for each in fits], done) == ([True, False, True, True], [0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize("seed", range(40))
def test_no_size_that_was_tried_contradicts_the_search(seed):
    rng = random.Random(seed)
    low, tried = rng.randrange(1, 5000), {}
    edge = low + rng.randrange(2 * low)

    def fits(size):
        assert size not in tried
        tried[size] = size >= edge + rng.randrange(edge // 15 + 1)
        return tried[size]

    found = search(fits, low, 1 << 30, budget=16)
    assert found.smallest == min(size for size in tried if tried[size])
    assert tried[found.steady] and all(tried[size] for size in tried if size >= found.steady)
    assert all(size in tried for size in range(low, found.smallest) if size % found.step == 0)
    assert found.smallest == low or found.smallest - 1 in tried
