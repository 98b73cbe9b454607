"""Reports speak of the program's own lines, streams and variables."""

import os
from pathlib import Path

import pytest

from allotrace.analysis import Analysis
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.analysis.model.sources import EDITED, ROOT_SETTING
from allotrace.report.text.findings import render_report
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.loading import load_trace
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import Memory, Op
from allotrace.trace.source_files import line_checksums
from allotrace.trace.stacks import Frame
from allotrace.units import MIB
from tests.support.story import Story

TESTS = Path(__file__).parents[1]
SITE = "/venv/lib/python3.12/site-packages"


def findings_of(name):
    return Analysis(load_trace(TESTS / "data" / "recordings" / "default" / f"{name}.arrow")).findings


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("torch_missing_record_stream", ["`data.record_stream(side)`", "first used at torch_missing", "kernel fill"]),
        ("torch_kernels_without_wait", ["`side.wait_stream(torch.cuda.default_stream())`", "kernel mul", "kernel add"]),
        ("cached_block_event_race", ["`second.wait_event(first.record())`", "event 9) before it was recorded"]),
        ("async_free_too_early", ["cudaEventRecord(event, worker)", "the stream made at async_free_too_early.cu:11"]),
    ],
)
def test_a_race_is_told_in_the_programs_words(name, words, monkeypatch):
    monkeypatch.setenv(ROOT_SETTING, str(TESTS / "cases" / "bugs"))
    text = render_report(findings_of(f"{name}-bug")).plain
    assert [word for word in words if word not in text] == [], text


def test_a_correct_programs_check_is_two_lines_and_its_json_is_whole():
    (note,) = findings = findings_of("roles_training-ok")
    assert render_report(findings).plain.split("\n") == [f"note[leak]: {note.message}", "1 note"]
    assert note.to_json()["ops"] and "None is needed" in render_report(findings, all_frames=True).plain


def test_nvtx_names_the_stream_that_has_the_handle_then():
    story = Story()
    first = story.stream(address=0x77)
    story.builder.add_record("handle_names", len(story.builder) - 1, name="upload", handle=0x77)
    second = story.stream(address=0x77)
    streams = Analysis(story.trace()).streams
    assert streams.name(first) == 'the stream "upload"' and streams.name(second).startswith("the stream made at test_")


def test_only_generic_kernels_are_renamed():
    assert (
        kernel_name("void at::native::reduce_kernel<512, at::native::ReduceOp<at::native::MeanOps<float> > >()")
        == "mean"
    )
    assert kernel_name("void mine::apply<mine::FillFunctor<float> >(int)") == "mine::apply"


def test_cubs_kernels_are_named_without_its_version():
    label = "void cub::CUB_300102_SM_750_800_860_890_900_1000_1200::detail::reduce::DeviceReduceKernel<int>(int*)"
    assert kernel_name(label) == "cub::DeviceReduceKernel"


def trace_of(stacks, **meta):
    """A block of 14 MiB stays for each stack, and one of 12 MiB comes and goes before it."""
    builder = TraceBuilder(Meta(**{"ordered": False, "source": "torch-snapshot", **meta}))
    for k, (passing, kept) in enumerate(stacks, 1):
        block = {"memory": Memory.DEVICE, "pool": builder.pool("torch", "device")}
        for op in (Op.ALLOC, Op.FREE):
            builder.add(op, address=1 << 30, size=12 * MIB, stack=builder.stack(passing), **block)
        builder.add(Op.ALLOC, address=(1 << 30) + k * 16 * MIB, size=14 * MIB, stack=builder.stack(kept), **block)
    return builder.build()


WINDOWS = [
    Frame(r"C:\venv\lib\site-packages\torch\nn\modules\module.py", 20, "_apply"),
    Frame(r"C:\app\train.py", 7, "main"),
]
INSTALLED = [
    Frame(f"{SITE}/torch/nn/modules/linear.py", 134, "forward"),
    Frame(f"{SITE}/trainer/model.py", 10, "forward"),
    Frame("/venv/bin/trainer", 8, "<module>"),
]
THREAD = [
    Frame("libtorch", 0, "torch::autograd::generated::ConvolutionBackward0::apply()", "libtorch"),
    Frame(*[start := "/build/libstdc++-v3/src/c++11/thread.cc", 82, "execute_native_thread_routine", start]),
]


@pytest.mark.parametrize(
    ("stack", "site"),
    [(WINDOWS, "train.py:7 in main"), (INSTALLED, "model.py:10 in forward"), (THREAD, "ConvolutionBackward0::apply")],
)
def test_a_site_is_the_programs_own_code(stack, site):
    peak = MemorySummary(Analysis(trace_of([(stack, stack)]))).at_peak
    assert peak["site"][0].name.startswith(site) and peak["library"][0].name == "torch"


@pytest.mark.parametrize("passes", [1, 12])
def test_one_pass_through_many_layers_is_no_leak(passes):
    call, main = Frame(f"{SITE}/torch/nn/modules/module.py", 1, "_call_impl"), Frame("/app/train.py", 9, "main")
    kept = [Frame("/app/model.py", 11, "forward"), call, Frame("/app/model.py", 50, "forward"), call, main]
    passing = [kept[0]._replace(line=10), *kept[1:]] if passes == 1 else [main._replace(line=8)]
    assert len(Analysis(trace_of([(passing, kept)] * 12)).findings) == (passes > 1)


def test_a_line_is_quoted_only_as_it_was_recorded(tmp_path, monkeypatch):
    (file := tmp_path / "old" / "app.py").parent.mkdir()
    file.write_text("import torch\nx = torch.ones(3)\n")
    frame = Frame(str(file), 2, "<module>")
    trace = trace_of([([frame], [frame])])
    trace.meta.source_checksums = line_checksums(trace.stacks, file.stat().st_mtime_ns)
    file.write_text("import os\nimport torch\nx = torch.ones(3)\n")
    assert Analysis(trace).sources.line(frame) == "x = torch.ones(3)"
    file.parent.rename(tmp_path / "new")
    assert Analysis(trace).sources.line(frame) == ""
    monkeypatch.setenv(ROOT_SETTING, str(tmp_path / "new"))
    assert Analysis(trace).sources.line(frame) == "x = torch.ones(3)"
    (file := tmp_path / "new" / "app.py").write_text("import torch\nx = torch.ones(4)\n")
    os.utime(file, ns=(1, 1))
    assert Analysis(trace).sources.line(frame) == EDITED
