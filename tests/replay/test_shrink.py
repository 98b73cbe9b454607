import ast
import runpy
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from paths import TESTS
from programs import RMM_LOG, PlainRmm, early_async_free, pipeline, recorded_stream_use, safe_until_pooled
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.replay import parse_spec
from allotrace.replay.shrink import minimize
from allotrace.replay.shrink.minimize import Setting, shrink
from allotrace.replay.shrink.reproducer import write_reproducer
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Memory, Op, Result
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, KIB, MIB


def shrunk_and_code(trace, mr=None):
    analysis = Analysis(trace.trace() if isinstance(trace, Story) else trace)
    shrunk = shrink(analysis, Setting(mr and parse_spec(mr)), lambda findings: findings[0])
    return shrunk, write_reproducer(shrunk, analysis)


def race_in_a_long_run(**fields):
    story = pipeline()
    owner, reader = story.stream(), story.stream()
    data = story.take(slab := story.pool(), 256 * KIB, owner)
    story.launch(owner, data)
    story.follow(reader, owner)
    story.launch(reader, data, **fields)
    story.free(data)
    story.launch(owner, story.take(slab, 256 * KIB, owner))
    return story


def fragmented():
    story = Story()
    slab = story.pool("torch", "device", 600 * MIB)
    for _ in range(20):
        story.free(story.take(slab, 600 * MIB, story.default))
    story.take(slab, 16 * MIB, story.default)
    story.add(Op.ALLOC, "allocate", size=700 * MIB, pool=slab.pool, stream=story.default, result=Result.OUT_OF_MEMORY)
    return story


def overrun():
    story = pipeline()
    story.copy(HOST, story.take(story.pool(), 1000, story.default), size=4000)
    return story


def destroyed_event():
    story = pipeline()
    story.add(Op.EVENT_DESTROY, "cudaEventDestroy", cuda_event=(event := story.event()))
    story.record(story.default, event, result=Result.INVALID_HANDLE)
    return story


def prefetched_device_memory():
    story = pipeline()
    block = story.malloc()
    fields = {"address": block.address, "size": block.size, "memory": Memory.DEVICE, "result": Result.INVALID_VALUE}
    story.add(Op.PREFETCH, "cudaMemPrefetchAsync", stream=story.default, **fields)
    return story


def graph_on_freed_block():
    story = PlainRmm()
    stream, block = story.stream(), story.allocate(MIB)
    with story.capture(stream) as graph:
        story.launch(stream, block)
    story.deallocate(block)
    story.launch_graph(graph, stream)
    return story


BUGS = {
    "race": (race_in_a_long_run, None, "free-race", "reproduced"),
    "pooled": (lambda: safe_until_pooled()[0], "pool", "free-race", "reproduced"),
    "cupy": (lambda: safe_until_pooled()[0], "cupy", "free-race", "reproduced"),
    "torch": (lambda: recorded_stream_use(tells_allocator=False), None, "free-race", "reproduced"),
    "async": (early_async_free, None, "free-race", "reproduced"),
    "fragmented": (fragmented, None, "out-of-memory", "OutOfMemoryError"),
    "overrun": (overrun, None, "out-of-bounds", ""),
    "prefetch": (prefetched_device_memory, None, "invalid-prefetch", "cudaMemPrefetchAsync failed"),
    "destroyed": (destroyed_event, None, "invalid-handle", ""),
    "graph": (graph_on_freed_block, None, "use-after-free", ""),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_few_events_still_show_the_finding(bug):
    program, mr, kind, _ = BUGS[bug]
    shrunk, code = shrunk_and_code(program(), mr)
    assert (shrunk.finding.kind, shrunk.small_finding.kind, shrunk.is_minimal) == (kind, kind, True)
    assert len(shrunk.rows) <= 14
    assert "left out" not in code
    ast.parse(code)


@pytest.mark.gpu
@pytest.mark.parametrize("bug", BUGS)
def test_the_reproducer_runs_and_draws_the_same_finding(bug, tmp_path, monkeypatch):
    program, mr, kind, sign = BUGS[bug]
    (tmp_path / "reproducer.py").write_text(shrunk_and_code(program(), mr)[1])
    monkeypatch.setenv("ALLOTRACE", "1")
    done = subprocess.run([sys.executable, "reproducer.py"], cwd=tmp_path, capture_output=True, text=True)
    assert sign in done.stdout + done.stderr
    assert "not reproduced" not in done.stdout
    assert kind in [finding.kind for finding in Analysis(load_trace(tmp_path / "trace.arrow")).findings], done


def test_the_cut_keeps_the_order_that_the_program_did_have():
    shrunk, _ = shrunk_and_code(early_async_free())
    assert len(shrunk.trace.events.where(Op.STREAM_WAIT)) == 1


def test_a_failure_is_shrunk_to_what_makes_it_fail():
    shrunk, code = shrunk_and_code(fragmented())
    requests = shrunk.trace.events[(shrunk.trace.events.op == Op.ALLOC) & (shrunk.trace.events.pool != 0)]
    assert (requests.size // MIB).tolist() == [600, 16, 700]
    assert shrunk.small_finding.cause == "fragmentation"
    assert "set_per_process_memory_fraction" in code


def test_a_pool_that_starves_another_is_set_up_though_nothing_uses_it():
    story = Story()
    story.pool(size=14 * GIB)
    cupy = story.builder.pool("cupy", "device")
    failed = {"size": 4 * GIB, "result": Result.OUT_OF_MEMORY, "value": 2 * GIB}
    story.add(Op.ALLOC, "cudaMalloc", within=cupy, **failed)
    story.add(Op.ALLOC, "allocate", pool=cupy, stream=story.default, **failed)
    shrunk, code = shrunk_and_code(story)
    assert shrunk.small_finding.cause == "idle-pool"
    assert "initial_pool_size=14 << 30" in code
    assert ".malloc(4 << 30)" in code


def test_the_rmm_logs_failure_needs_one_request():
    shrunk, code = shrunk_and_code(load_trace(RMM_LOG))
    assert code.count(".allocate(") == 1
    assert "allocate(16 << 30" in code
    assert len(shrunk.rows) <= 2


def test_a_traces_text_and_addresses_never_become_code():
    evil = 'x"""\nimport evil\r\x1b[2J\u2028#coding:utf-7'
    _, code = shrunk_and_code(race_in_a_long_run(kernel=evil, frames=[Frame(evil, 1, evil)]))
    assert "evil" in code
    assert code.replace("\n", "").isprintable()
    assert ast.dump(ast.parse(code)) == ast.dump(ast.parse(shrunk_and_code(race_in_a_long_run())[1]))
    assert str(HOST.address) not in shrunk_and_code(overrun())[1]


def test_a_leak_keeps_enough_steps_to_be_one():
    story = PlainRmm()
    for _ in range(60):
        story.allocate(4 * MIB)
        scratch = story.allocate(MIB)
        story.launch(story.default, scratch)
        story.deallocate(scratch)
    shrunk, _ = shrunk_and_code(story)
    assert [finding.kind for finding in Analysis(shrunk.trace).findings][:1] == ["leak"]
    assert shrunk.small_finding.severity == shrunk.finding.severity
    assert len(shrunk.rows) < len(story.trace()) / 2


@pytest.fixture
def trials(monkeypatch):
    """The length of each trace that is checked. Shrinking's clock advances by a millisecond for each event."""
    lengths, evaluate = [], Setting.evaluate

    def counted(self, analysis):
        lengths.append(len(analysis.trace))
        return evaluate(self, analysis)

    monkeypatch.setattr(Setting, "evaluate", counted)
    monkeypatch.setattr(minimize, "time", SimpleNamespace(monotonic=lambda: sum(lengths[1:]) / 1000))
    return lengths


@pytest.mark.parametrize(("wait", "kind"), [(-1, "free-race"), (-2, "alloc-race")])
def test_a_race_in_the_last_step_costs_little_however_long_the_run(trials, wait, kind):
    trace = runpy.run_path(TESTS.parent / "benchmarks" / "synthetic.py")["training_trace"](200_000)
    shrunk, _ = shrunk_and_code(trace.take(np.delete(np.arange(len(trace)), trace.events.where(Op.STREAM_WAIT)[wait])))
    assert (shrunk.finding.kind, shrunk.is_minimal) == (kind, True)
    assert len(shrunk.rows) < 50 and sum(trials[1:]) < 5000


def test_the_deadline_is_kept_and_progress_is_reported(trials):
    """Every block is needed to fill the card, so no cut succeeds."""
    story, fractions = Story(), []
    for _ in range(1000):
        story.malloc(2 * MIB)
    setting = Setting(parse_spec("cuda"), 1999 * MIB)
    shrunk = shrink(Analysis(story.trace()), setting, lambda findings: findings[0], fractions.append)
    assert (shrunk.small_finding.kind, shrunk.is_minimal) == ("out-of-memory", False)
    assert minimize.SECONDS / 2 < minimize.time.monotonic() < minimize.SECONDS
    assert fractions[0] < 0.1 and fractions[-1] > 0.5


def test_writing_the_reproducer_is_linear():
    def calls_to_write(steps):
        story, calls = race_in_a_long_run(), []
        for _ in range(steps):
            story.launch(story.default, story.malloc())
        analysis = Analysis(story.trace())
        whole = replace(shrink(analysis, Setting(), lambda findings: findings[0]), trace=analysis.trace)
        sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
        try:
            write_reproducer(replace(whole, small_finding=whole.finding), analysis)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_to_write(1600) < 4.5 * calls_to_write(400)


@pytest.mark.parametrize("name", ["kernels/unmasked_tail_store", "default/copy_overruns_pool_block"])
def test_a_program_that_lacks_the_guilty_kernel_says_so(name):
    _, code = shrunk_and_code(load_trace(TESTS / "data" / "recordings" / f"{name}-bug.arrow"))
    assert ("kernels are stand-ins" in code) == name.startswith("kernels")
