"""What is known of an operation, a library or an allocator stands in one table each, and no entry may be missing."""

import numpy as np
import pytest

from allotrace.analysis.model.libraries import LIBRARIES
from allotrace.replay import parse_spec
from allotrace.replay.allocators import ALLOCATORS
from allotrace.replay.libraries import binding_of
from allotrace.replay.models.backend import simulate
from allotrace.replay.requests import REQUEST, Kind
from allotrace.trace.ops import OPS
from allotrace.trace.schema import NONE, Op
from allotrace.units import GIB


def test_every_operation_has_its_traits():
    assert list(OPS) == list(Op)


@pytest.mark.parametrize("name", ALLOCATORS)
def test_every_allocator_has_a_model_a_library_and_its_code(name):
    spec = parse_spec(name).sized(GIB, 256)
    requests = np.array([(0, Kind.ALLOCATE, False, 0, 0, NONE, 256)], REQUEST)
    assert simulate(requests, spec, GIB, 0).addresses.all()
    assert spec.pool.library in LIBRARIES
    binding = binding_of(spec)
    lines = [*binding.construction(spec, "mr", GIB), *binding.allocation("mr", "block1", "256", "0")]
    compile("\n".join([*lines, binding.release("mr", "block1", "256", "0")]), name, "exec")
