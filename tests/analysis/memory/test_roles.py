"""Roles, modules, steps and holders, on recordings made on an H100 and on stories."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import allotrace as package
from allotrace.analysis import Analysis
from allotrace.analysis.memory.moments import Moment, find_moment
from allotrace.analysis.memory.savings import savings
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.errors import UserError
from allotrace.report.text.summary import render_summary
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Flag, Op
from allotrace.trace.stacks import Frame
from allotrace.units import MIB
from tests.support.story import Story

RECORDINGS = Path(__file__).parents[2] / "data" / "recordings" / "default"
SITE = "/venv/lib/python3.12/site-packages"
CALL = Frame(f"{SITE}/torch/nn/modules/module.py", 1, "Module._call_impl")
STEP = Frame(f"{SITE}/torch/optim/optimizer.py", 1, "Optimizer.profile_hook_step.<locals>.wrapper")
ENGINE = Frame("libtorch_cpu.so", 0, "torch::autograd::Engine::thread_init()", f"{SITE}/torch/lib/libtorch_cpu.so")


def recorded(name):
    return Analysis(load_trace(RECORDINGS / f"{name}.arrow"))


# What each program printed of its parameters, gradients and optimizer state.
OWN_COUNTS = {
    "roles_training": (50438144, 50438144, 100876288),
    "roles_transformers": (72103936, 55326720, 110653440),
    "roles_resnet": (46758048, 46758048, 46758048),
    "roles_fsdp": (37828608, 37828608, 75657216),
    "roles_compile": (25196544, 25196544, 50393088),
}


@pytest.mark.parametrize("name", OWN_COUNTS)
def test_roles_are_the_programs_own_count(name):
    summary = MemorySummary(recorded(f"{name}-ok")).to_json()
    roles = summary["peak_by_role"]
    assert (roles["parameters"], roles["gradients"], roles["optimizer"]) == OWN_COUNTS[name]
    assert sum(roles.values()) == summary["peak_live_bytes"] > 100 * roles["other"]
    assert (summary["steps"], summary["peak"]["when"]) == (3, "in backward of step 2")


@pytest.mark.parametrize(
    ("name", "saved"), [("roles_training", 629932032), ("roles_transformers", 527564852), ("roles_resnet", 709959940)]
)
def test_activations_are_what_saved_tensor_hooks_count(name, saved):
    """The hooks counted in a run of their own, at the start of backward."""
    analysis = recorded(f"{name}-ok")
    start = analysis.steps.first[analysis.steps.step == 3][1]
    assert Moment(analysis, start).by_role["activations"] == pytest.approx(saved, rel=0.002)


def test_layers_are_folded_and_backward_is_charged_to_its_forward_line():
    analysis = recorded("roles_transformers-ok")
    peak = find_moment(analysis, "peak")
    assert "model.model.layers.*.mlp.up_proj" in [group.name for group in peak.by("module")]
    row = analysis.blocks.alloc[largest := peak.blocks[analysis.blocks.size[peak.blocks] == 128 * MIB][-1]]
    assert analysis.steps.describe(row) == "in backward of step 2"
    assert analysis.accounts.frame_of(largest).line == 15
    assert (analysis.tensors.module[largest], analysis.tensors.shape[largest]) == ("model", "float32[4096, 8192]")
    assert analysis.operation("", row).stack[-1].line == 15
    logits, layers = savings(peak)
    assert logits.bytes == 3 * 4096 * 8192 * 4 and "chunks" in logits.change
    assert "3 layers model.model.layers.*" in layers.change and layers.bytes < peak.by_role["activations"]


def test_a_released_trace_names_its_workspace_and_says_that_the_rest_is_judged():
    summary = MemorySummary(recorded("transformers_model-ok"))
    text = render_summary(summary).plain
    assert re.search(r"193.3 MiB +64% .* workspace +cuBLAS 193.3 MiB", text) and "judged from stacks" in text
    assert summary.peak.by_role["parameters"] == 15783936
    assert text.index("by role") < text.index("by call site")


def test_findings_name_the_variable_and_the_cycle():
    failure = recorded("logits_pile_up-bug").findings[0]
    assert "390.6 MiB in 1 block is held by `evaluate(): predictions`" in failure.details
    leak = recorded("output_kept_on_ctx-bug").findings[0]
    assert "`Tensor.grad_fn.out` leads back" in leak.details[0] and "save_for_backward" in leak.fix


def training(steps=3):
    story = Story()
    pool = story.pool("torch", "device", 1 << 30)
    data = story.take(pool + 500 * MIB, 50 * MIB)
    weight = story.take(pool, MIB)
    story.builder.add_record("roles", len(story.builder) - 1, role="parameters", address=weight.address)
    for step in range(steps):
        kept = story.take(pool + 10 * MIB, 8 * MIB, frames=[CALL])
        for block in (kept, data, weight):
            story.builder.add_record("saved", len(story.builder) - 1, address=block.address)
        with story.on(thread=2):
            gradient = story.take(pool + 2 * MIB, MIB, frames=[ENGINE])
            story.free(story.take(pool + 30 * MIB, 2 * MIB))
            story.free(kept)
        if not step:
            story.take(pool + 4 * MIB, 3 * MIB, frames=[STEP])
        scratch = [story.take(pool + (100 + 8 * k) * MIB, (step + 2) * MIB, frames=[STEP]) for k in range(3)]
        for block in scratch:
            story.free(block, frames=[STEP])
        story.free(gradient)
    return Analysis(story.trace())


def test_a_data_set_that_is_saved_is_no_activation_and_an_optimizers_temporaries_are_sized():
    analysis = training()
    sizes = {role: size // MIB for role, size in find_moment(analysis, "step:1").by_role.items() if size}
    assert sizes == {"parameters": 1, "gradients": 1, "activations": 8, "temporaries": 2, "other": 50}
    peak = find_moment(analysis, "peak")
    assert (peak.when, peak.by_role["optimizer"]) == ("in the optimizer of step 3", 3 * MIB)
    assert [(size, "fused=True" in change) for size, change in savings(peak)] == [(12 * MIB, True)]


@pytest.mark.parametrize("moment", ["step:4", "99999", "9s", "failure", "noon"])
def test_a_moment_that_is_not_there_is_refused(moment):
    with pytest.raises(UserError):
        find_moment(training(), moment)


def test_the_command_shows_any_moment_by_any_grouping(allotrace):
    path = RECORDINGS / "logits_pile_up-bug.arrow"
    at = json.loads(allotrace("summary", path, "--at", "failure", "--by", "shape", "--json").stdout)["at"]
    assert at["by_shape"][0] == {"name": "float32[3200, 32000]", "bytes": 3200 * 32000 * 4, "blocks": 1}
    assert "evaluate(): predictions" in allotrace("summary", path, "--at", "end", "--by", "holder,stack").stdout
    refused = allotrace("summary", path, "--by", "colour")
    assert refused.returncode == 2 and "Choose from role" in refused.stderr


def test_a_librarys_ranges_have_their_own_peaks_and_do_not_bury_the_users():
    story = Story()
    story.malloc(MIB)
    for number, (domain, label) in enumerate([("", "job"), ("cudf_python", "merge"), ("libcudf", "gather")]):
        row = story.add(Op.MARK_BEGIN, label=label, value=number)
        if domain:
            story.builder.add_record("domains", row, name=domain)
        story.malloc(2 * MIB)
    story.free(story.malloc(8 * MIB))
    for number in (2, 1, 0):
        story.add(Op.MARK_END, value=number)
    summary = MemorySummary(analysis := Analysis(story.trace()))
    rises = [(each.name, each.rise // MIB, each.peak // MIB) for each in summary.ranges]
    assert rises == [("job", 14, 15), ("cudf_python: merge", 12, 15), ("libcudf: gather", 10, 15)]
    assert next((g.name, g.bytes // MIB) for g in summary.peak.by("mark")) == ("job", 14)
    assert next((g.name, g.bytes // MIB) for g in summary.peak.by("operation")) == ("cudf_python: merge", 12)
    assert find_moment(analysis, "gather").when == "during cudf_python: merge"


@pytest.mark.parametrize(
    ("streams", "found"), [(2, []), (12, ["cuBLAS's workspace piled up to 384 MiB, in 12 blocks"])]
)
def test_workspace_for_many_streams_is_a_note(streams, found):
    story = Story()
    pool, handle = story.pool("torch", "device", 1 << 30), ENGINE._replace(function="at::cuda::setWorkspaceForHandle()")
    for k in range(streams):
        story.take(pool + k * 32 * MIB, 32 * MIB, story.stream(), frames=[handle])
    assert [f.message for f in story.findings() if "workspace" in f.message] == found and not story.alarms()


@pytest.mark.parametrize("is_in_use", [False, True])
def test_garbage_is_a_leak_only_if_it_lay_unused(is_in_use):
    story, blocks = Story(), []
    for _ in range(10):
        blocks.append(story.malloc(8 * MIB))
    if is_in_use:
        story.launch(story.default, *blocks)
    for block in blocks:
        story.builder.add_record("collected", story.free(block))
    assert story.alarms() == ([] if is_in_use else ["leak"])


def test_private_pools_and_devices_are_named():
    story = Story()
    pool = story.take(story.pool("torch", "device", 100 * MIB), 40 * MIB).pool
    story.free(
        story.take(
            replace(story.malloc(800 * MIB, within=pool), pool=pool), 700 * MIB, label="(0, 1)", flags=Flag.GRAPH_POOL
        )
    )
    story.malloc(50 * MIB, device=1)
    text = render_summary(MemorySummary(Analysis(story.trace()))).plain
    assert re.search(r"default pool +40 MiB +100 MiB", text) and re.search(r"private pool \(0, 1\) +700 MiB +800", text)
    assert re.search(r"Live at the end +50 MiB +on device 1", text) and "The peak of device 0 by" in text


def test_the_python_api_gives_what_the_commands_do(allotrace):
    path = RECORDINGS / "logits_pile_up-ok.arrow"
    trace = package.open(path)
    assert trace.summary() == json.loads(allotrace("summary", path, "--json").stdout)
    assert {row["name"]: row["bytes"] for row in trace.peak().to_pylist()}["parameters"] == 65 * 32000 * 4
    weight = next(row for row in trace.blocks.to_pylist() if row["size"] == 64 * 32000 * 4)
    assert (weight["role"], weight["module"], weight["holder"]) == ("parameters", "head", "head.weight")
    assert (weight["function"], weight["freed_time"]) == ("<module>", None) and weight["allocated_time"] > 0
    assert trace.blocks["role"].null_count == np.count_nonzero(trace.blocks["is_slab"])
    assert "&lt;module&gt;" in trace._repr_html_() and "<module>" in str(trace.summary())
    change = trace.diff(RECORDINGS / "logits_pile_up-bug.arrow")
    assert "out-of-memory" in str(change) and "out-of-memory" in json.dumps(change)
    assert trace.fit("torch")["fits"] == json.loads(allotrace("fit", path, "--mr", "torch", "--json").stdout)["fits"]
