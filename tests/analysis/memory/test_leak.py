"""Each program is a function of a Program, which stands for a framework's tensors."""

from collections import deque

import numpy as np
import pytest
from paths import TESTS
from story import HOST, Story

from allotrace.analysis import Analysis, Severity
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.analysis.rules import leak
from allotrace.trace.arrow.reader import read_trace
from allotrace.trace.schema import Flag, Memory, Op
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, KIB


class Program(Story):
    def __init__(self, pooled=True, **meta):
        super().__init__(**meta)
        self.slab = self.pool("torch", "device", 8 * GIB) if pooled else None
        self.used = 0
        self.weights = self.tensor(1)

    def tensor(self, line, *inputs, size=256 * KIB, fill=True, inner=(), stream=None):
        """A new block, written by a kernel that reads `inputs`."""
        where = [*inner, Frame("/app/train.py", line, "main"), Frame("/app/train.py", 99, "<module>")]
        stack = self.builder.stack(where)
        stream = self.default if stream is None else stream
        if self.slab:
            block = self.take(self.slab + self.used, size, stream, stack=stack)
            self.used += -(-size // 512) * 512
        else:
            block = self.malloc(size, stack=stack)
        if fill and self.builder.meta.ordered:
            self.launch(stream, block, *inputs, stack=stack)
        return block

    def step(self, *inputs):
        self.free(self.tensor(2, self.weights, *inputs))

    def leaks(self):
        return [finding for finding in self.findings() if finding.kind == "leak"]

    def warned_lines(self):
        return [leak.ops[0].stack[0].line for leak in self.leaks() if leak.severity != Severity.NOTE]


def keeps_one_each_step(p, steps=200, **options):
    kept = []
    for _ in range(steps):
        kept.append(p.tensor(7, p.weights, **options))
        p.step(kept[-1])
    return kept


def leaks_with_nothing_else_going_on(p):
    for _ in range(50):
        p.tensor(7, fill=False)


def leaks_on_some_steps(p):
    for step in range(300):
        block = p.tensor(7)
        if step % 10:
            p.free(block)


def leaks_blocks_of_every_size(p):
    for step in range(100):
        p.step(p.tensor(7, size=4096 + step * 7919 % 100_000))


def leaks_a_state_that_the_next_step_reads(p):
    state = p.weights
    for _ in range(100):
        state = p.tensor(7, state)


def leaks_after_a_long_set_up_and_before_an_evaluation(p):
    layers = [p.tensor(3) for _ in range(300)]
    for _ in range(40):
        p.step(p.tensor(7, *layers[:20]))
        p.launch(p.default, *layers)
    for _ in range(60):
        p.free(p.tensor(9, *layers[:5]))


def leaks_on_every_thread(p):
    for step in range(200):
        with p.on(thread=step % 8):
            p.step(p.tensor(7))


def leaks_in_a_loop_with_no_kernels(p):
    for _ in range(100):
        p.tensor(7, fill=False)
        p.free(p.tensor(8, fill=False))
    p.step()


def leaks_until_it_runs_out(p):
    kept = keeps_one_each_step(p, 10, size=GIB // 4)
    p.add(Op.ALLOC, size=GIB // 4, result=2)
    for block in kept:
        p.free(block)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize(
    "program",
    [
        keeps_one_each_step,
        leaks_with_nothing_else_going_on,
        leaks_on_some_steps,
        leaks_blocks_of_every_size,
        leaks_a_state_that_the_next_step_reads,
        leaks_after_a_long_set_up_and_before_an_evaluation,
        leaks_on_every_thread,
        leaks_in_a_loop_with_no_kernels,
        leaks_until_it_runs_out,
    ],
)
def test_a_leak_is_found(program, pooled):
    p = Program(pooled)
    program(p)
    assert p.warned_lines() == [7]


def test_a_leak_that_goes_only_when_main_returns():
    p = Program()
    kept = keeps_one_each_step(p)
    caller = p.builder.stack(p.trace().stack(len(p.builder) - 2)[1:])
    for block in kept:
        p.free(block, stack=caller)
    assert p.warned_lines() == [7]


def builds_a_deep_model_and_runs_it_once(p):
    layers = [p.tensor(7) for _ in range(100)]
    for layer in layers:
        p.step(layer)


def builds_a_model_and_stops(p):
    for _ in range(100):
        p.tensor(7, inner=[Frame("/env/site-packages/torch/nn/modules/linear.py", 100, "__init__")])


def keeps_activations_and_gradients_of_one_pass(p):
    layers = [p.tensor(3) for _ in range(100)]
    for layer in layers:
        p.step(p.tensor(7, layer))


def loads_a_data_set(p):
    for _ in range(200):
        p.copy(p.tensor(7, fill=False), HOST)


def makes_a_data_set_and_samples_a_little(p):
    items = [p.tensor(7) for _ in range(500)]
    for item in items[::50]:
        p.step(item)


def sets_up_buffers_behind_a_table(p):
    for _ in range(500):
        p.tensor(7, fill=False)
    p.launch(p.default, p.weights)


def warms_up(p):
    for step in range(200):
        if step < 120:
            p.tensor(7)
        p.step()


def keeps_the_latest(p, count=100):
    window = deque()
    for _ in range(200):
        window.append(p.tensor(7))
        if len(window) > count:
            p.free(window.popleft())


def keeps_nearly_all_the_latest(p):
    keeps_the_latest(p, 190)


def clears_a_list_each_epoch(p):
    kept = []
    for _ in range(3):
        for block in kept:
            p.free(block)
        kept = keeps_one_each_step(p, 50)


def grows_a_kv_cache_by_appending(p):
    cache = []
    for _ in range(60):
        cache.append(p.tensor(7))
        p.step(*cache)


def grows_a_kv_cache_by_concatenating(p):
    cache = [p.tensor(3) for _ in range(32)]
    for token in range(20):
        for layer, old in enumerate(cache):
            cache[layer] = p.tensor(7, old, size=(token + 1) * 64 * KIB)
            p.free(old)


def takes_a_workspace_for_each_stream(p):
    for _ in range(32):
        p.tensor(7, stream=p.stream())


def takes_a_handle_for_each_thread(p):
    for thread in range(16):
        with p.on(thread=thread):
            keeps_one_each_step(p, 3)


def connects_to_its_peers(p):
    keeps_one_each_step(p, inner=[Frame("libnccl.so.2", 0, "ncclCommInitRank", "/usr/lib/libnccl.so.2")])


def collects_results_and_joins_them(p):
    p.tensor(9, *keeps_one_each_step(p))


def collects_results_and_frees_them(p):
    for block in keeps_one_each_step(p):
        p.free(block)


def keeps_each_steps_loss(p):
    keeps_one_each_step(p, 1000, size=4)


def fills_a_small_plan_cache(p):
    keeps_one_each_step(p, 16)


@pytest.mark.parametrize(
    "program",
    [
        builds_a_deep_model_and_runs_it_once,
        builds_a_model_and_stops,
        keeps_activations_and_gradients_of_one_pass,
        loads_a_data_set,
        makes_a_data_set_and_samples_a_little,
        sets_up_buffers_behind_a_table,
        warms_up,
        keeps_the_latest,
        keeps_nearly_all_the_latest,
        clears_a_list_each_epoch,
        grows_a_kv_cache_by_appending,
        grows_a_kv_cache_by_concatenating,
        takes_a_workspace_for_each_stream,
        takes_a_handle_for_each_thread,
        connects_to_its_peers,
        collects_results_and_joins_them,
        collects_results_and_frees_them,
        keeps_each_steps_loss,
        fills_a_small_plan_cache,
    ],
)
def test_a_correct_program_draws_no_warning(program):
    p = Program()
    program(p)
    assert p.warned_lines() == []


def test_blocks_alive_at_exit_are_one_note():
    p = Program()
    p.tensor(5, size=GIB)
    [note] = p.leaks()
    assert (note.severity, note.ops[0].stack[0].line) == (Severity.NOTE, 5)
    assert Program(complete=False).leaks() == []


def keeps_a_pinned_buffer(p):
    p.malloc(512 * KIB, Memory.PINNED)


def frees_all_but_a_pinned_buffer(p):
    p.free(p.weights)
    keeps_a_pinned_buffer(p)


def began_with_a_block(p):
    p.malloc(GIB, flags=Flag.IMPLICIT)


@pytest.mark.parametrize(
    ("program", "start", "in_summary"),
    [
        (lambda p: None, "256 KiB in 1 block", 256 * KIB),
        (keeps_a_pinned_buffer, "768 KiB in 2 blocks (512 KiB of it pinned)", 256 * KIB),
        (frees_all_but_a_pinned_buffer, "512 KiB in 1 block (all pinned)", 0),
        (keeps_one_each_step, "256 KiB in 1 block, besides those that piled up,", 201 * 256 * KIB),
        (began_with_a_block, "256 KiB in 1 block, besides those that are older than the trace,", GIB + 256 * KIB),
    ],
)
def test_the_note_at_exit_says_why_its_figure_is_not_the_summarys(program, start, in_summary):
    p = Program()
    program(p)
    assert p.leaks()[-1].message == f"{start} was still live at exit"
    assert MemorySummary(Analysis(p.trace())).to_json()["live_at_exit_bytes"] == in_summary


@pytest.mark.parametrize(("steps", "lines"), [(100, []), (200, [7])])
def test_without_uses_it_takes_more_blocks_than_a_model_has_layers(steps, lines):
    p = Program(ordered=False)
    keeps_one_each_step(p, steps)
    assert p.warned_lines() == lines


def test_without_uses_optimizer_state_is_known_by_its_sizes():
    p = Program(ordered=False)
    sizes = [(k % 5 + 1) * 64 * KIB for k in range(200)]
    for size in sizes:
        p.tensor(3, size=size)
    for size in sizes:
        p.tensor(7, size=size)
        for _ in range(8):
            p.step()
    assert p.warned_lines() == []


def test_a_kept_graph_makes_few_findings():
    p = Program()
    for _ in range(30):
        for line in range(10, 40):
            p.tensor(line, p.weights, size=line * 4 * KIB)
    assert sorted(p.warned_lines()) == [37, 38, 39]


@pytest.mark.parametrize("name", ["roles_training-ok", "roles_fsdp-ok", "torch_ddp-ok", "transformers_model-ok"])
def test_a_correct_training_run_that_is_killed_at_any_point_has_no_leak(name):
    whole = read_trace(TESTS / f"data/recordings/default/{name}.arrow")
    whole.meta.complete = False
    for count in np.linspace(0, len(whole), 16, dtype=int)[1:-1]:
        found = leak.find(Analysis(whole.take(np.arange(count))))
        assert [finding.message for finding in found if finding.severity != Severity.NOTE] == []
