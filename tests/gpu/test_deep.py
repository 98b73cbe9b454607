import pytest

from allotrace.analysis import Analysis
from allotrace.trace.schema import Op

pytestmark = pytest.mark.gpu


def test_unwritten_bytes_are_given_exactly_inside_a_pool(program):
    source = """
        import cupy as cp
        cp.ones(1 << 20)
        values = cp.empty(1000, cp.float32)
        values[:600] = 1
        values.get()
    """
    findings = Analysis(program.record(source, ALLOTRACE="deep")).findings
    (finding,) = [finding for finding in findings if finding.kind == "uninitialized-read"]
    assert (finding.severity, finding.details) == ("note", ("Unwritten bytes: 2,400 to 4,000.",))


def test_faults_and_migrations_are_tied_to_their_block(program):
    source = """
        from kit import *
        block = rt.mallocManaged(8 * BYTES)
        host_view(block, 8 * N)[:] = 1
        fill(block, 2, None, 8 * N)
        rt.deviceSynchronize()
        assert host_view(block, 8 * N).sum() == 16 * N
        rt.free(block)
    """
    trace = program.record(source, ALLOTRACE="deep")
    if any("unified-memory" in notice for notice in trace.meta.notices):
        pytest.skip(trace.meta.notices[0])
    events, moves = trace.events, trace.events.where(Op.MIGRATION)
    assert set(Analysis(trace).blocks.target[events.where(Op.PAGE_FAULT, Op.MIGRATION)].tolist()) == {0}
    assert [events.size[moves[events.value[moves] == side]].sum() for side in (0, -1)] == [2 << 20] * 2
    assert moves[events.value[moves] == 0].min() > events.where(Op.LAUNCH)[0] and moves.max() < events.where(Op.FREE)[0]
