import pytest

from allotrace.analysis import Analysis, Severity

pytestmark = pytest.mark.gpu


def test_a_capped_run_keeps_its_first_blocks_and_shows_its_last_race(program):
    source = """
        import cupy, torch
        weights, table = torch.ones(123_456, device="cuda"), cupy.ones(654_321, "u1")
        side, data = torch.cuda.Stream(), torch.ones(4096, device="cuda")
        for _ in range(10_000):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                result = data + weights[:4096]
            torch.cuda.current_stream().wait_stream(side)
            table + table
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = data + 1
        del data
        tenant = torch.zeros(4096, device="cuda")
    """
    trace = program.record(source, ALLOTRACE_MAX_SIZE="2MiB")
    analysis = Analysis(trace)
    assert trace.meta.is_cut and trace.meta.complete and len(trace) < 20_000
    assert {4 * 123_456, 654_321} <= set(analysis.blocks.size[analysis.blocks.free == -1].tolist())
    (finding,) = [finding for finding in analysis.findings if finding.severity != Severity.NOTE]
    lines = [next(frame.line for frame in op.stack if frame.file.endswith("app.py")) for op in finding.ops]
    assert (finding.kind, lines[:2], lines[-1]) == ("free-race", [13, 14], 4)
