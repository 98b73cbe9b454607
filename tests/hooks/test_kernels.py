"""Kernels mode, from the patches to the findings. The device's code runs on the host, in the stand-in driver."""

import ast
import hashlib
import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from paths import TESTS
from program import Program

from allotrace.analysis import Analysis
from allotrace.replay import replay
from allotrace.trace.schema import Footprint, Op

SOURCE = Path(__file__).with_name("watched_programs.py")
EXPECTED = {
    node.name: ast.get_docstring(node)
    for node in ast.parse(SOURCE.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.count("_") > 1
}
CUBIN = TESTS / "data" / "lines.cubin"
LINES = {0x10: 10, 0x60: 6, 0x80: 12, 0x90: 6, 0xA0: 12, 0x1000: 0}
"""By offset in the kernel `a`, as `nvdisasm -gi` gives them."""
PRELUDE = "import os, time; import fake_cuda as cu; from fake_cuda.watched import *"


def watching(folder, driver):
    settings = {"ALLOTRACE": "kernels", "ALLOTRACE_CUPTI": str(driver), "ALLOTRACE_SANITIZER": str(driver)}
    return Program(folder, settings | {"PYTHONPATH": str(TESTS / "support")}, PRELUDE)


@pytest.fixture
def watched(tmp_path, fake_driver):
    return watching(tmp_path, fake_driver)


@pytest.fixture(scope="module")
def analysis(tmp_path_factory, fake_driver):
    program = watching(tmp_path_factory.mktemp("watched"), fake_driver)
    done = program.execute(sys.executable, SOURCE)
    assert done.returncode == 0, done.stderr
    return Analysis(program.trace())


def alarms(analysis):
    return [finding for finding in analysis.findings if finding.severity != "note"]


def text_of(finding):
    return " ".join([f"{finding.severity} {finding.kind}: {finding.message}.", *finding.details])


@pytest.mark.parametrize("name", EXPECTED)
def test_a_small_program_draws_just_the_alarm_that_it_names(analysis, name):
    found = [text_of(each) for each in alarms(analysis) if any(f.function == name for f in each.ops[0].stack)]
    if EXPECTED[name] is None:
        assert found == []
    else:
        start, words = EXPECTED[name].split(": ", 1)
        assert len(found) == 1 and re.match(f"{start}: .*{words}", found[0]), found


def test_a_replay_does_not_take_the_recordings_addresses_for_its_own(analysis):
    assert not any("Thread" in text_of(each) for each in replay(analysis, "cuda", backend="model").findings)


def test_a_launch_adds_a_few_records_however_many_accesses_it_makes(watched):
    trace = watched.record("""
        a, b, c = (cu.malloc(1 << 20) for _ in range(3))
        scattered = [write(c + 8 * n * n) for n in range(300)]
        Kernel("k")(0, [a, b, c], read(a, 1 << 18), write(b + 8, 1 << 14, 12, 64), *scattered)
    """)
    table = trace.table("footprints")
    rows = zip(
        table["start"] - table["block"], table["end"] - table["block"], table["width"], table["pitch"], strict=True
    )
    assert list(rows) == [
        (0, 1 << 20, 0, 0),
        (8, (1 << 20) - 44, 12, 64),
        *[(0, 4, 0, 0), (8, 12, 0, 0), (32, 36, 0, 0)],
        (72, 8 * 299**2 + 4, 0, 0),
    ]
    assert (table["flags"] & Footprint.EXACT != 0).tolist() == [True] * 5 + [False]


def test_footprints_hold_just_the_bytes_that_random_kernels_touched(watched):
    launches, choose = [], random.Random(7).choice
    for _ in range(150):
        sizes = [choose([64, 100, 1000, 4096]) for _ in range(choose([1, 2, 4]))]
        accesses = []
        for _ in range(choose([1, 2, 5])):
            block, size = choose(range(len(sizes))), choose([1, 2, 4, 16, 48])
            start, step = choose(range(0, sizes[block] - size, size)), size * choose([0, 1, 1, 2, 5])
            threads = min(choose([1, 3, 70, 5000]), (sizes[block] - start - size) // step + 1 if step else 9)
            accesses.append((choose(range(3)), block, start, size, threads, step))
        launches.append((sizes, accesses))
    trace = watched.record(f"""
        kernel = Kernel("cupy_random")
        for sizes, accesses in {launches}:
            blocks = [cu.malloc(size) for size in sizes]
            kinds = read, write, atomic
            kernel(0, blocks, *(kinds[k](blocks[b] + at, n, size, step) for k, b, at, size, n, step in accesses))
    """)
    analysis = Analysis(trace)
    seen, first_block = analysis.footprints, 0
    for row, (sizes, accesses) in zip(trace.events.where(Op.LAUNCH), launches, strict=True):
        truth = {(block, writes): set() for block in range(len(sizes)) for writes in (False, True)}
        for kind, block, start, size, threads, step in accesses:
            touched = {start + step * thread + byte for thread in range(threads) for byte in range(size)}
            truth[block, False] |= touched - truth[block, True] if kind != 1 else set()
            truth[block, True] |= touched if kind else set()
        for (block, writes), touched in truth.items():
            sure, possible = set(), set()
            for i in np.flatnonzero(
                (seen.row == row) & (seen.block == first_block + block) & (seen.has(Footprint.WRITE) == writes)
            ):
                possible |= (some := {byte for span in seen.spans(i).tolist() for byte in range(*span)})
                sure |= some if seen.has(Footprint.EXACT)[i] else {min(some), max(some)}
            assert sure <= touched <= possible
        first_block += len(sizes)
    assert seen.has(Footprint.EXACT).mean() > 0.9 and seen.table["pitch"].any()


def test_an_access_that_faults_is_named_with_its_thread_and_line(watched):
    trace = watched.record(f"""
        kernel, out = Kernel("a", open({str(CUBIN)!r}, "rb").read()), cu.malloc(4096)
        kernel(0, [out], write(out, 70, pc=0x60), write(out - (1 << 31), pc=0x60), faults=True)
        cu.call("cuCtxSynchronize", result=700)
    """)
    (finding,) = (each for each in Analysis(trace).findings if each.kind == "out-of-bounds")
    assert "2 GiB before the start" in finding.message and "offset -2,147,483,648" in finding.details[0]
    assert [
        (Path(frame.file).name, frame.line) for frame in finding.ops[0].stack if frame.function in ("a", "<module>")
    ] == [
        ("lines.cu", LINES[0x60]),
        ("app.py", 3),
    ]


def test_a_fault_is_not_blamed_on_a_launch_that_was_seen_to_end(watched):
    trace = watched.record("""
        innocent, guilty, out = Kernel("innocent"), Kernel("guilty"), cu.malloc(4096)
        innocent(0, [out], write(out))
        guilty(0, [out], write(out - (1 << 31)), faults=True)
        cu.call("cuCtxSynchronize", result=700)
    """)
    (finding,) = (each for each in Analysis(trace).findings if each.kind == "device-fault")
    assert [trace.label(op.event) for op in finding.ops if op.role == "in flight"] == ["guilty"]


def test_an_unload_waits_for_another_threads_capture(watched):
    done = watched.run("""
        import threading
        Kernel("first")(0, [cu.malloc(4096)])
        unload = threading.Thread(target=cu.call, args=("cuModuleUnload", 1))
        with capture(cu.stream()):
            cu.call("cuModuleUnload", 2)  # this thread's own cannot wait
            unload.start()
            unload.join(0.3)
            print(unload.is_alive())
        unload.join(5)
        print(unload.is_alive())
    """)
    assert done.stdout.split() == ["True", "False"], done.stderr


def test_inlined_code_has_its_own_line_unless_it_is_a_headers_and_a_damaged_cubin_does_no_harm(watched):
    trace = watched.record(f"""
        cubin, out = open({str(CUBIN)!r}, "rb").read(), cu.malloc(4096)
        kernel = Kernel("a", cubin)
        for pc in {list(LINES)}:
            kernel(0, [out], write(out, pc=pc))
        kept = [Kernel("a", cubin[:at] + b"\\xff" + cubin[at + 1 :]) for at in range(0, len(cubin), 3)]
        kept += [Kernel("a", cubin[:size]) for size in range(0, len(cubin), 61)]
    """)
    assert trace.table("footprints")["line"].tolist() == list(LINES.values())


def test_a_long_program_is_sampled_with_new_shapes_and_its_own_kernels_first(watched):
    trace = watched.record("""
        own, library, a, b = Kernel("own"), Kernel("cupy_add"), cu.malloc(4096), cu.malloc(8192)
        for kernel in (own, library, own):
            kernel(0, [a], write(a))
        library(0, [a], write(a), seconds=5)  # which uses up the time for watching it whole
        for _ in range(20):
            library(0, [a], write(a))
            own(0, [a], write(a))
        assert not own.is_patched and not library.is_patched
        library(0, [b], write(b))
        own(0, [b], write(b))
        assert own.is_patched
        time.sleep(1.2)
        library(0, [a], write(a))
    """)
    watched_rows = trace.table("watches")["row"] - trace.table("watches")["row"][0]
    assert watched_rows.tolist()[:4] == [0, 1, 2, 3] and watched_rows.tolist()[-2:] == [45, 46]
    assert re.match(r"Loads and stores were watched in \d+ of 47 launches", Analysis(trace).limits[-2])


def test_a_pattern_chooses_the_kernels_and_has_no_budget(watched):
    source = """
        wanted, unwanted, a = Kernel("_Z9attentionPf"), Kernel("other"), cu.malloc(4096)
        for _ in range(3):
            wanted(0, [a], write(a), seconds=100)
            unwanted(0, [a], write(a, 2000))
        assert wanted.is_patched and not unwanted.is_patched
    """
    watched.record(source, ALLOTRACE_KERNELS="softmax,atten*(float")
    report = json.loads(watched.execute(sys.executable, "-m", "allotrace", "check", "trace.arrow", "--json").stdout)
    assert "3 of 6 launches (50%), and in 1 of 2 kernels. Never watched: other." in report["limits"][0]
    assert "tensor maps" in report["limits"][1]


def test_an_unwatched_kernel_may_have_written_anything_that_it_was_given(watched):
    source = """
        reader, writer, a, b = Kernel("reader"), Kernel("writer"), cu.malloc(4096), cu.malloc(8192)
        writer(0, [a], write(a, 1024))
        reader(0, [a], read(a, 1024))
        reader(0, [b], read(b, 1024))
    """
    (alarm,) = alarms(Analysis(watched.record(source, ALLOTRACE_KERNELS="reader")))
    assert "reads 4 KiB of an 8 KiB" in alarm.message


@pytest.mark.parametrize(
    "runner", [(), (sys.executable, "-m", "allotrace", "record", "--kernels", "--", sys.executable)]
)
def test_a_machine_that_refuses_is_told_so_once_and_recorded_as_usual(watched, fake_driver, runner):
    del watched.env["ALLOTRACE_SANITIZER"]
    refusing = {"FAKE_SANITIZER_REFUSES": "1", "LD_LIBRARY_PATH": str(fake_driver.parent)}
    (folder := watched.folder / "nvidia" / "cu13" / "lib").mkdir(parents=True)
    (folder / "libsanitizer-public.so").symlink_to(fake_driver)
    watched.env["PYTHONPATH"] += f":{watched.folder}"
    source = """
        import subprocess, sys
        subprocess.run([sys.executable, "-c", ""])
        a = cu.malloc(4096)
        Kernel("k")(0, [a], write(a, 2000))
    """
    done = watched.run(source, runner=runner, **refusing, **({"ALLOTRACE": "0"} if runner else {}))
    assert done.returncode == 0 and done.stderr.count("kernels are not watched") == 1, done.stderr
    analysis = Analysis(watched.trace())
    assert analysis.trace.meta.ordered and len(analysis.arguments) == 1 and not analysis.trace.meta.kernels
    assert "the Sanitizer API refused to start" in analysis.limits[0]


def test_recordings_of_a_part_watch_kernels_if_the_first_comes_before_cuda(watched):
    source = """
        import allotrace
        cu.library()
        with allotrace.record("first.arrow", kernels=True):
            kernel = Kernel("k")
        for name, kernels in (("plain.arrow", False), ("watched.arrow", True)):
            with allotrace.record(name, kernels=kernels):
                a = cu.malloc(4000)
                kernel(0, [a], write(a, 1001))
    """
    assert watched.run(source, ALLOTRACE="0").stderr == ""
    plain, seen = (Analysis(watched.trace(name)) for name in ("plain.arrow", "watched.arrow"))
    assert len(plain.arguments) == 1 and alarms(plain) == []
    assert [finding.kind for finding in alarms(seen)] == ["out-of-bounds"]


def test_a_recording_that_begins_after_cuda_says_that_it_is_too_late(watched):
    source = """
        import allotrace
        cu.init()
        with allotrace.record("trace.arrow", kernels=True):
            cu.malloc(4000)
    """
    assert "CUDA was started before the recording" in watched.run(source, ALLOTRACE="0").stderr
    assert watched.trace().meta.ordered and not watched.trace().meta.kernels


def test_pytest_fails_the_test_whose_kernel_overruns_though_a_conftest_started_cuda(watched):
    (watched.folder / "conftest.py").write_text("import fake_cuda; fake_cuda.init()")
    (watched.folder / "test_it.py").write_text(
        f"{PRELUDE}; import pytest; kernel = Kernel('k')\n"
        "@pytest.mark.parametrize('n', [1000, 1001])\n"
        "def test_fill(n): a = cu.malloc(4000); kernel(0, [a], write(a, n))"
    )
    (watched.folder / "driver.py").write_text("import fake_cuda; fake_cuda.library()")
    watched.env |= {"ALLOTRACE": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = watched.execute(
        sys.executable, "-m", "pytest", "-pdriver", "-pallotrace.pytest_plugin", "--allotrace-kernels"
    )
    assert "1 failed, 1 passed" in done.stdout and "test_fill[1001]" in done.stdout and "out-of-bounds" in done.stdout


def test_the_patches_were_built_from_these_sources():
    folder = TESTS.parent / "allotrace/native/recorder/kernels/device"
    built = {name: digest for digest, name in map(str.split, (folder / "sources.sha256").read_text().splitlines())}
    sources = (path for path in folder.iterdir() if path.suffix in (".cu", ".hpp"))
    assert built == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in sources}, "run `make patches`"
