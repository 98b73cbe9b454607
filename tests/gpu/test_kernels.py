import runpy
import sys

import pytest
from paths import TESTS

from allotrace.analysis import Analysis, Severity

pytestmark = pytest.mark.gpu

CASES = TESTS / "cases"
SCORE = runpy.run_path(str(CASES / "score.py"))
FILL = """
    import triton, triton.language as tl, torch

    @triton.jit
    def fill(out, value, BLOCK: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), value)

    def filled(count):
        out = torch.empty(count, device="cuda")
        fill[(triton.cdiv(count, 128),)](out, 1.0, 128)
        return out
"""


def alarms(analysis):
    return [finding for finding in analysis.findings if finding.severity != Severity.NOTE]


def test_every_twin_is_quiet_and_every_bug_that_needs_no_deep_recording_is_found(tmp_path):
    def passes(case):
        row = SCORE["judge"](case, tmp_path, "kernels")
        return row["passed"] or (SCORE["header"](case).get("mode") == "deep" and row.get("false_alarms") == []) or row

    rows = SCORE["each_case"](passes, SCORE["find_cases"]([CASES / "bugs", CASES / "clean"]))
    assert [row for row in rows if row is not True] == []


@pytest.mark.parametrize("case", ["transformers_model", "torch_compile", "cupy_libraries", "attention_backends"])
def test_libraries_are_quiet_with_every_launch_watched(program, case):
    program.env |= {"ALLOTRACE": "kernels", "ALLOTRACE_KERNELS": "all"}
    done = program.execute(sys.executable, CASES / "clean" / f"{case}.py")
    assert done.returncode == 0 and "WRONG" not in done.stdout, done.stderr
    analysis = Analysis(program.trace())
    assert alarms(analysis) == []
    assert analysis.coverage.watched > 0.9 * analysis.coverage.launches


def test_another_threads_unload_leaves_a_capture_valid(program):
    source = """
        import ctypes, cupy
        stream, cuda, module = cupy.cuda.Stream(non_blocking=True), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        code = b".version 8.0\\n.target sm_75\\n.address_size 64\\n.visible .entry k() { ret; }"
        assert not cuda.cuModuleLoadData(ctypes.byref(module), code)
        unload = threading.Thread(target=lambda: (cupy.cuda.runtime.setDevice(0), print(cuda.cuModuleUnload(module))))
        stream.begin_capture()
        unload.start()
        unload.join(0.3)
        stream.end_capture()
    """
    done = program.run(source, ALLOTRACE="kernels")
    assert (done.returncode, done.stdout) == (0, "0\n") and program.trace().meta.kernels, done.stderr


def test_a_new_shape_is_watched_late_in_a_long_run(program):
    source = """
    import time
    data, began = torch.ones(1 << 26, device="cuda"), time.monotonic()
    while time.monotonic() - began < 12:
        filled(4096)
        data.cos().sum().item()
    filled(4000)
    """
    analysis = Analysis(program.record(FILL + source, ALLOTRACE="kernels"))
    assert [finding.kind for finding in alarms(analysis)] == ["out-of-bounds"]
    assert analysis.coverage.watched < analysis.coverage.launches / 2


def test_pytest_fails_the_test_whose_kernel_overruns(program):
    program.write(FILL + "\n    def test_whole(): filled(4096)\n    def test_ragged(): filled(4000)\n")
    del program.env["ALLOTRACE"]
    done = program.execute(sys.executable, "-m", "pytest", "--allotrace-kernels", "app.py")
    assert "1 failed, 1 passed" in done.stdout and "FAILED app.py::test_ragged" in done.stdout, done.stdout
    assert "384 B past the end" in done.stdout
