import pytest

from allotrace.analysis import Analysis, Severity
from allotrace.trace.schema import Op

pytestmark = pytest.mark.gpu

# The first profile starts before the program has used CUDA. Each holds the wait that orders its step, or lacks it.
SOURCE = """
    import time, torch

    def step(waits):
        data, side = torch.ones(4096, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cos(data)
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        del data
        torch.zeros(4096, device="cuda")
        torch.cuda.synchronize()

    for waits in (True, False):
        with torch.profiler.profile() as profile:
            step(waits)
        assert sum("cos_kernel" in event.name for event in profile.events()) == 1
        time.sleep(0.2)  # a teardown begins on another thread, and ends in the next call
        step(True)
"""


@pytest.mark.parametrize("teardown", ["0", "1"])
def test_the_profiler_gets_its_kernels_and_a_race_inside_it_is_found(program, teardown):
    trace = program.record(SOURCE, TEARDOWN_CUPTI=teardown)
    alarms = [(each.kind, each.count) for each in Analysis(trace).findings if each.severity != Severity.NOTE]
    assert (len(trace.events.where(Op.LAUNCH)), alarms, trace.meta.notices) == (12, [("free-race", 1)], [])
