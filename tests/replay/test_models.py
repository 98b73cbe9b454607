"""The models against what the real allocators did; see real_results.py."""

import numpy as np
import pytest
import real_results
from programs import SPECS, random_requests

from allotrace.analysis import Analysis
from allotrace.replay import parse_spec, replay
from allotrace.replay.models.backend import simulate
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
