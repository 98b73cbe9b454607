"""What real libraries do that looks like a bug, each beside the bug that it looks like."""

from dataclasses import replace

import pytest
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.report.text.findings import render_report
from allotrace.trace.schema import Flag, Op
from allotrace.trace.stacks import Frame

MIB = 1 << 20


@pytest.fixture
def story():
    return Story()


def graded(story):
    return [(finding.kind, finding.severity) for finding in story.findings() if finding.kind != "leak"]


def python(package, function="call"):
    return [Frame(f"/env/site-packages/{package}/core.py", 7, function)]


def binary(path, function):
    return [Frame(f"/env/site-packages/{path}", 0, function, f"/env/site-packages/{path}")]


@pytest.mark.parametrize(("filled", "severity"), [(512, "warning"), (256, "warning"), (128, "warning"), (384, "note")])
def test_a_memset_of_a_count_of_elements(story, filled, severity):
    story.memset(block := story.malloc(1024), story.default, filled)
    story.copy(HOST, block)
    assert graded(story) == [("uninitialized-read", severity)]


@pytest.mark.parametrize("how", ["upload", "part read", "kept on the device"])
def test_other_half_filled_blocks_stay_notes(story, how):
    block = story.malloc(1024)
    story.copy(block, HOST, size=512) if how == "upload" else story.memset(block, story.default, 512)
    story.copy(story.malloc() if how == "kept on the device" else HOST, block, size=768 if how == "part read" else 1024)
    assert graded(story) == [("uninitialized-read", "note")]


@pytest.mark.parametrize(
    ("allocator", "copier", "severity"),
    [
        (python("cupy", "empty"), python("cupy"), "warning"),
        (python("cudf"), python("rmm"), "note"),
        (python("rmm"), python("cudf"), "note"),
    ],
)
def test_a_library_may_download_what_it_never_wrote(story, allocator, copier, severity):
    block = story.malloc(frames=allocator)
    story.copy(HOST, block, frames=copier)
    assert graded(story) == [("uninitialized-read", severity)]


@pytest.mark.parametrize(("entry", "severity"), [("THPVariable_linalg_eig", "note"), ("THPVariable_empty", "warning")])
def test_an_operator_may_download_its_own_unset_output(story, entry, severity):
    story.copy(HOST, story.malloc(frames=binary("torch/lib/libtorch_python.so", entry)))
    assert graded(story) == [("uninitialized-read", severity)]


@pytest.mark.parametrize(
    ("between", "severity"),
    [("read(float**)", "warning"), ("look(float const* const*)", "warning"), ("repoint(float**)", "note")],
)
def test_another_kernel_may_repoint_an_uploaded_table(story, between, severity):
    slab = story.pool()
    block, table = story.take(slab, stream=story.default), story.take(slab + 4096, stream=story.default)
    story.launch(story.default, table, kernel="before_the_upload(float**)")
    story.copy(table, HOST, story.default, pointers=[(block.address, 0, 0, 8, block.memory, 0)])
    story.launch(story.default, table, kernel=between)
    story.free(block)
    story.launch(story.default, table, kernel="read(float**)")
    assert graded(story) == [("use-after-free", severity)]


@pytest.mark.parametrize(("size", "expected"), [(MIB, []), (1024, ["invalid-free"])])
def test_an_arena_returns_its_slab_from_where_its_first_block_lay(story, size, expected):
    story.free(block := story.take(story.pool(kind="arena", size=MIB), stream=story.default))
    story.free(replace(block, pool=story.builder.pool("rmm", "cuda"), size=size))
    assert story.alarms() == expected


@pytest.mark.parametrize(("has_graph", "expected"), [(False, ["use-after-free"]), (True, [])])
def test_a_released_recorder_s_private_pool_is_a_graph_s_only_if_there_is_one(story, has_graph, expected):
    if has_graph:
        with story.capture(story.stream()):
            pass
    story.free(block := story.take(story.pool("torch", "device"), stream=story.default, flags=Flag.GRAPH_POOL))
    story.launch(story.default, block)
    assert story.alarms() == expected


class SleepingPool:
    def __init__(self, story):
        self.story, self.slab = story, story.malloc(2 * MIB, flags=Flag.VIRTUAL)
        inside = replace(self.slab, pool=story.builder.pool("torch", "device"))
        self.first, self.second = (story.take(inside + at, stream=story.default) for at in (0, 1024))

    def sleep(self):
        self.story.copy(HOST, self.slab)
        self.story.add(Op.FREE, "cuMemUnmap", address=self.slab.address, size=self.slab.size, flags=Flag.VIRTUAL)

    def wake(self):
        self.story.malloc(2 * MIB, at=self.slab, flags=Flag.VIRTUAL)
        self.story.copy(self.slab, HOST)


def test_tensors_live_through_their_pool_s_sleep(story):
    pool = SleepingPool(story)
    for _ in range(2):
        pool.sleep()
        pool.wake()
        story.copy(HOST, pool.second)
    accounts = Analysis(story.trace()).accounts
    assert graded(story) == []
    assert (accounts.live().peak, accounts.live().at(len(story.trace()) - 1)) == (2048, 2048)
    story.free(pool.second)
    story.launch(story.default, pool.second)
    assert story.alarms() == ["use-after-free"]


@pytest.mark.parametrize("sleeps_before", [0, 1])
def test_a_tensor_is_used_while_its_pool_sleeps(story, sleeps_before):
    pool = SleepingPool(story)
    for _ in range(sleeps_before):
        pool.sleep()
        pool.wake()
    pool.sleep()
    unmap = len(story.trace()) - 1
    use = story.launch(story.default, pool.second)
    assert [[op.event for op in f.ops[:2]] for f in story.findings() if f.severity == "error"] == [[use, unmap]]


def test_unchecked_tensors_are_said_before_any_finding():
    story = Story(versions={"torch": "3.0"}, notices=["cannot see inside the device allocator of torch 3.0 (why)."])
    story.copy(HOST, story.malloc())
    analysis = Analysis(story.trace())
    assert analysis.findings and analysis.limits[:1] == analysis.unchecked_pools
    assert render_report(analysis.findings, analysis.limits).plain.startswith("The tensors of PyTorch 3.0 were not")
