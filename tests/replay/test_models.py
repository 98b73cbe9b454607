"""The models against what the real allocators did; see real_results.py."""

import numpy as np
import pytest
import real_results
from programs import SPECS, random_requests

from allotrace.analysis import Analysis
from allotrace.replay import replay
from allotrace.units import MIB

RUNS = real_results.load()


def tolerance(run):
    """A capped pool that several streams fill fails at different points in two real runs, whose peaks were 6% apart."""
    return 0.07 if run.streams > 1 and run.mr.startswith("pool") and run.real.failures and "max=" in run.mr else 0.02


@pytest.mark.parametrize("run", [run for run in RUNS if not run.mr.startswith(("async", "cupy"))], ids=str)
def test_a_model_places_blocks_as_the_real_allocator_did(run):
    model = run.modelled()
    if run.streams == 1 or run.mr.startswith("torch"):
        assert (model.offsets, model.peak, model.failures) == (run.real.offsets, run.real.peak, run.real.failures)
    else:
        assert model.peak == pytest.approx(run.real.peak, rel=tolerance(run))


@pytest.mark.parametrize("run", [run for run in RUNS if not run.mr.startswith("async")], ids=str)
def test_the_peak_hardly_depends_on_where_the_driver_puts_slabs(run):
    assert run.modelled(with_real_slabs=False).peak == pytest.approx(run.real.peak, rel=tolerance(run))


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
