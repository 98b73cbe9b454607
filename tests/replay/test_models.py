"""The models against what the real allocators did; see real_results.py."""

import numpy as np
import pytest
import real_results
from programs import SPECS, random_requests

from allotrace.analysis import Analysis
from allotrace.replay import Replayer, parse_spec, replay
from allotrace.replay.models.backend import UNSET, Simulation, simulate
from allotrace.replay.requests import REQUEST, Kind
from allotrace.units import MIB

RUNS = real_results.load()


def tolerance(run):
    """A capped pool that several streams fill fails at different points in two real runs, whose peaks were 6% apart."""
    return 0.07 if run.streams > 1 and run.mr.startswith("pool") and run.real.failures and "max=" in run.mr else 0.02


@pytest.mark.parametrize("run", [run for run in RUNS if run.mr != "async"], ids=str)
def test_a_model_places_blocks_as_the_real_allocator_did(run):
    model = run.modelled()
    assert (model.peak, model.failures) == (run.real.peak, run.real.failures)
    # A real arena passes from a dead stream to the next one with its handle, which the fixtures do not hold.
    if run.streams == 1 or not run.mr.startswith("arena"):
        assert model.offsets == run.real.offsets


def test_a_real_address_only_settles_a_tie():
    sizes = [2048, 512, 1024, 512, 1024, 512]
    requests = np.zeros(12, REQUEST)
    requests["kind"] = [Kind.ALLOCATE, Kind.RELEASE, *[Kind.ALLOCATE] * 6, *[Kind.RELEASE] * 3, Kind.ALLOCATE]
    requests["size"] = [sum(sizes), sum(sizes), *sizes, 2048, 1024, 1024, 1024]
    requests["partner"] = [-1, 0, *[-1] * 6, 2, 4, 6, -1]
    large, first, second = simulate(requests, parse_spec("cupy"), None, 0).addresses[[2, 4, 6]].tolist()
    taken = [
        simulate(requests, parse_spec("cupy"), None, 0, block_addresses=[0] * 11 + [hint]).addresses[-1]
        for hint in (0, second, large)
    ]
    assert taken == [first, second, first]


@pytest.mark.parametrize("run", [run for run in RUNS if run.mr != "async"], ids=str)
def test_the_peak_hardly_depends_on_how_ties_fall(run):
    assert run.modelled(with_real_ties=False).peak == pytest.approx(run.real.peak, rel=tolerance(run))


@pytest.mark.parametrize("run", [run for run in RUNS if run.mr == "async"], ids=str)
def test_the_estimate_for_cudas_pool_is_near(run):
    assert run.modelled().peak == pytest.approx(run.real.peak, rel=0.2)


@pytest.mark.parametrize("mr", [*SPECS, "torch,max=160MiB,max_split=21MiB", "arena,size=52MiB", "cupy,max=48MiB"])
def test_live_blocks_never_overlap_and_lie_inside_their_slabs(mr):
    result = replay(random_requests(11, streams=3, largest=4 * MIB), mr, "model")
    blocks = Analysis(result.trace).blocks
    served = np.flatnonzero(~blocks.is_slab)
    assert result.ok
    assert len(served) == 600
    # The block pass ends a block early, and not by a call, when another is laid over it.
    assert (blocks.freed_by_call[served] | (blocks.free[served] == -1)).all()
    assert (blocks.parent[served] != -1).all()
    if "expandable" not in mr:
        ends = blocks.address.astype(np.int64) + blocks.size
        assert (ends[served] <= ends[blocks.parent[served]]).all()


def requests_of(seed, **options):
    return Replayer(random_requests(seed, **options), "model").plan.requests


@pytest.mark.parametrize("mr", SPECS)
def test_batches_are_served_as_the_whole_is(mr):
    requests, spec = requests_of(3, streams=3, count=200, largest=4 * MIB), parse_spec(mr).sized(None, 0)
    whole, simulation, addresses, calls = simulate(requests, spec, None, 0), Simulation([spec], None, 0), (), []
    for start in range(0, len(requests), 7):
        last = simulation.serve(requests[start : start + 7], earlier=addresses)
        addresses, calls = last.addresses, calls + last.calls.tolist()
    assert (addresses.tolist(), calls) == (whole.addresses.tolist(), whole.calls.tolist())
    assert last.peak_reserved_bytes == whole.peak_reserved_bytes


def test_a_pool_takes_the_best_fit_among_few_gaps_and_many():
    chance, units, count = np.random.default_rng(5), 1 << 14, 900
    requests = np.zeros(2 * count, REQUEST)
    # Half of the first blocks are freed, which leaves gaps for as many new ones.
    requests["partner"], requests["size"] = -1, chance.integers(1, 4096, len(requests))
    frees, freed = requests[count : count + count // 2], chance.permutation(count)[: count // 2]
    requests["kind"], frees["kind"] = Kind.ALLOCATE, Kind.RELEASE
    frees["partner"], frees["size"] = freed, requests["size"][freed]
    addresses = simulate(requests, parse_spec(f"pool,initial={units * 256}"), None, 0).addresses
    places, is_free, counts = (addresses - addresses[0]) // 256, np.ones(units, bool), []
    for index, (partner, size) in enumerate(requests[["partner", "size"]].tolist()):
        place, length = int(places[index if partner == -1 else partner]), -(-size // 256)
        if partner == -1:
            gaps = np.flatnonzero(np.diff(is_free, prepend=False, append=False)).reshape(-1, 2).tolist()
            assert place == min((end - start, start) for start, end in gaps if end - start >= length)[1]
            counts.append(len(gaps))
        is_free[place : place + length] = partner != -1
    assert max(counts) > 128 and counts[-1] < 64  # both of the limits in free_list.hpp were passed


@pytest.mark.parametrize("mr", ["cuda", "async", "cupy", "torch", "torch,expandable=true", "pool,initial=1MiB"])
def test_the_leeway_is_just_the_cards_on_which_a_replay_goes_the_same_way(mr):
    requests = requests_of(9, streams=2, count=150)

    def steps(capacity):
        outcome = simulate(requests, parse_spec(mr), capacity, 0)
        return outcome.leeway, outcome.addresses.tolist(), outcome.calls[["op", "result"]].tolist()

    unbounded = steps(None)[0]
    assert unbounded.most_room == UNSET
    for capacity in range(unbounded.least_room - 1, unbounded.least_room // 2, -unbounded.least_room // 9):
        least, most, _ = (found := steps(capacity))[0]
        assert least <= capacity <= most
        assert steps(least) == found == steps(most)
        assert steps(least - 1) != found != steps(most + 1)


def test_every_arena_from_the_least_up_places_blocks_alike():
    requests = requests_of(9, streams=2, count=150)

    def offsets(size):
        outcome = simulate(requests, parse_spec(f"arena,size={size}"), None, 0)
        return outcome.leeway.least_arena, (outcome.addresses - outcome.addresses[0])[
            requests["partner"] == -1
        ].tolist()

    roomy = offsets(4096 * MIB)
    assert offsets(roomy[0]) == offsets(roomy[0] + 3 * MIB) == roomy
    assert offsets(roomy[0] - 256)[0] == UNSET


@pytest.mark.parametrize(("size", "spacing"), [(1, 256), (256, 256), (257, 512), (1024, 1024), (1025, 1280)])
def test_binning_gives_a_request_the_smallest_bin_that_holds_it_or_passes_it_on(size, spacing):
    requests = np.zeros(2, REQUEST)
    requests["size"], requests["partner"] = size, -1
    first, second = simulate(requests, parse_spec("binning,min=256,max=1KiB:pool,initial=8MiB"), None, 0).addresses
    assert second - first == spacing
