"""Races that involve kernels and pools, and the look-alikes that must stay quiet."""

from dataclasses import replace

import pytest
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.analysis.access.kernel_signatures import slot_of
from allotrace.trace.schema import NONE, Flag, Memory, Op, PointerFlag
from allotrace.trace.stacks import Frame

ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, F, std::array<char*, 2ul> >(int, F, std::array<char*, 2ul>)"
)
both = pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])


@pytest.fixture
def story():
    return Story()


@pytest.fixture
def streams(story):
    return story.stream(), story.stream()


def graded(story):
    return [(finding.kind, finding.severity) for finding in story.findings() if finding.kind != "leak"]


def words(*places, flags=0):
    return [(block.address, offset, parameter, size, block.memory, flags) for block, parameter, offset, size in places]


def elementwise(story, stream, out, source):
    return story.launch(stream, kernel=ELEMENTWISE, pointers=words((out, 2, 0, 16), (source, 2, 8, 16)))


def ready(story, block=None):
    """A block that was filled long ago."""
    story.memset(block := block or story.malloc(), story.default)
    story.sync()
    return block


@both
def test_a_download_races_with_the_first_kernel_to_touch_a_block(story, streams, fixed):
    block = story.malloc()
    story.launch(streams[0], block, ready(story))
    if fixed:
        story.follow(streams[1], streams[0])
    story.copy(HOST, block, streams[1])
    assert story.alarms() == ([] if fixed else ["data-race"])


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [("f(float*, float const*)", ["data-race"]), ("f(float const*, float*)", []), ("f(float*, float*)", []), ("f", [])],
)
def test_a_kernel_writes_its_only_writable_pointer(story, streams, kernel, expected):
    block, other = ready(story), ready(story)
    story.launch(streams[0], block, other, kernel=kernel)
    story.copy(HOST, block, streams[1])
    assert story.alarms() == expected


def test_a_first_toucher_may_be_a_reader_if_the_writer_was_unseen(story, streams):
    block, out = story.malloc(), story.malloc()
    story.launch(streams[0], story.malloc(memory=Memory.MANAGED))
    story.sync()
    story.launch(streams[0], out, block)
    story.copy(HOST, block, streams[1])
    assert story.alarms() == []


def test_streams_may_share_what_they_only_read(story, streams):
    weights = ready(story)
    for stream in streams:
        elementwise(story, stream, story.malloc(), weights)
        story.copy(story.malloc(), weights, stream)
    assert graded(story) == []


@both
def test_a_framework_s_convention_shows_a_race_between_kernels(story, streams, fixed):
    values = ready(story)
    elementwise(story, streams[0], values, values)
    if fixed:
        story.follow(streams[1], streams[0])
    elementwise(story, streams[1], story.malloc(), values)
    assert story.alarms() == ([] if fixed else ["data-race"])


@pytest.mark.parametrize(
    ("second", "count", "expected"), [("move", 256, ["data-race"]), ("move", 128, []), ("fill", 256, [])]
)
def test_plain_kernels_race_when_each_covers_the_block(story, streams, second, count, expected):
    block = story.malloc(1024)
    story.launch(streams[0], block, kernel="fill", value=count, size=count)
    story.launch(streams[1], story.malloc(), block, kernel=second, value=count, size=count)
    assert story.alarms() == expected


@pytest.mark.parametrize("style", ["slices", "base and offset", "begin and end"])
def test_chunks_of_one_block_do_not_race(story, streams, style):
    block = story.malloc(2048)
    for index, stream in enumerate(streams):
        chunk = block + 1024 * index
        arguments = {"slices": [chunk], "base and offset": [block], "begin and end": [chunk, chunk + 1024]}
        story.copy(chunk, HOST, stream, 1024)
        story.launch(stream, *arguments[style])
    assert graded(story) == []


def test_a_chunk_on_the_wrong_stream_does(story, streams):
    block = story.malloc(2048)
    story.copy(block + 1024, HOST, streams[0], 1024)
    story.launch(streams[1], block + 1024)
    assert story.alarms() == ["data-race"]


@both
def test_a_pool_block_is_freed_while_another_stream_uses_it(story, streams, fixed):
    owner, reader = streams
    slab = story.pool()
    block = story.take(slab, stream=owner)
    use = story.launch(reader, block)
    if fixed:
        story.follow(owner, reader)
    free = story.free(block)
    story.launch(owner, story.take(slab, stream=owner))
    assert graded(story) == ([] if fixed else [("free-race", "error")])
    if not fixed:
        finding = story.findings()[0]
        assert [op.role for op in finding.ops] == ["use", "free", "next tenant", "allocation"]
        assert finding.missing_wait == (use, free)


@pytest.mark.parametrize(("allocates", "severity"), [(True, "warning"), (False, "note")])
def test_pytorch_s_free_is_safe_until_its_stream_allocates(story, streams, allocates, severity):
    owner, side = streams
    slab = story.pool("torch", "device")
    story.launch(side, block := story.take(slab, stream=owner))
    story.free(block)
    if allocates:
        story.take(slab + 4096, stream=owner)
    story.follow(owner, side)
    story.launch(owner, story.take(slab, stream=owner))
    assert graded(story) == [("free-race", severity)]
    assert "record_stream" in story.findings()[0].fix


@both
def test_record_stream_covers_only_the_stream_it_names(story, streams, fixed):
    slab, forgotten = story.pool("torch", "device"), story.stream()
    block = story.take(slab, stream=streams[0])
    for stream in [streams[1]] if fixed else [streams[1], forgotten]:
        story.launch(stream, block, kernel="f(float const*)")
    story.free(block, flags=Flag.DEFERRED)
    story.add(Op.EVENT_QUERY, cuda_event=story.record(streams[1]), within=slab.pool)
    story.add(Op.RECLAIM, address=block.address, pool=slab.pool, stream=streams[0])
    story.launch(streams[0], story.take(slab, stream=streams[0]))
    assert story.alarms() == ([] if fixed else ["free-race"])


def test_a_resource_whose_free_waits_for_the_device_is_safe(story, streams):
    slab = story.pool("rmm", "cuda", 1024)
    story.launch(streams[1], block := story.take(slab, stream=streams[0]))
    story.free(block, duration=5)
    story.add(Op.FREE, "cudaFree", address=slab.address, within=slab.pool)
    assert graded(story) == []


@both
def test_a_pool_that_hands_a_block_over_without_waiting(story, streams, fixed):
    slab = story.pool()
    story.launch(streams[0], block := story.take(slab, stream=streams[0]))
    story.free(block)
    if fixed:
        with story.on(within=slab.pool):
            story.follow(streams[1], streams[0])
    story.launch(streams[1], story.take(slab, stream=streams[1]))
    assert story.alarms() == ([] if fixed else ["free-race"])


@both
def test_a_pinned_block_is_given_out_while_its_upload_is_queued(story, streams, fixed):
    slab = story.pool("cupy", "pinned", memory=Memory.PINNED)
    story.copy(story.malloc(), staging := story.take(slab), streams[0])
    story.free(staging)
    if fixed:
        story.sync(streams[0])
    story.take(slab)
    assert story.alarms() == ([] if fixed else ["free-race"])


@pytest.mark.parametrize(
    ("allocation", "free", "expected"),
    [
        ("async", "async", ["free-race"]),
        ("async", "plain", ["free-race"]),
        ("plain", "async", ["free-race"]),
        ("plain", "plain", []),
    ],
)
def test_only_cuda_free_of_a_plain_block_waits(story, streams, allocation, free, expected):
    block = story.malloc(stream=streams[0] if allocation == "async" else NONE)
    story.follow(streams[1], streams[0])
    story.launch(streams[1], block)
    story.free(block, streams[0] if free == "async" else None)
    assert story.alarms() == expected


@both
def test_a_stream_ordered_block_is_used_before_it_is_there(story, streams, fixed):
    block = story.malloc(stream=streams[0])
    if fixed:
        story.follow(streams[1], streams[0])
    story.launch(streams[1], block)
    assert story.alarms() == ([] if fixed else ["alloc-race"])


@pytest.mark.parametrize("had_tenant", [True, False])
def test_a_pool_block_is_there_at_once_unless_its_last_tenant_is_busy(story, streams, had_tenant):
    slab = story.pool("torch", "device")
    if had_tenant:
        story.launch(streams[0], old := story.take(slab, stream=streams[0]))
        story.free(old)
    story.launch(streams[1], story.take(slab, stream=streams[0]))
    assert story.alarms() == (["alloc-race"] if had_tenant else [])


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ({"kernel": "fill_range"}, []),
        ({"kernel": "fill_range(float*, float*)"}, []),
        ({"kernel": "move", "value": 256}, ["free-race"]),
        ({"kernel": "move(float*, float const*)"}, ["free-race"]),
    ],
)
def test_one_block_s_end_is_its_neighbour_s_start(story, streams, launch, expected):
    slab = story.pool()
    left, right = story.take(slab, stream=streams[1]), story.take(slab + 1024, stream=streams[0])
    story.launch(streams[1], left, right, **launch)
    story.free(right)
    assert story.alarms() == expected


@pytest.mark.parametrize(
    ("kernel", "place", "flags", "expected"),
    [
        ("gemm", (0, 48, 736), 0, ["free-race"]),
        ("gemm", (0, 48, 736), PointerFlag.NOISY_SLOT, []),
        ("void at::native::reduce_kernel<512>(R)", (0, 984, 1048), 0, ["free-race"]),
        ("void at::native::reduce_kernel<512>(R)", (0, 400, 1048), 0, []),
        ("void at::native::multi_tensor_apply_kernel<M>(M)", (0, 80, 3000), 0, []),
        (ELEMENTWISE, (1, 0, 8), 0, []),
        ("cupy_add__float32", (0, 0, 32), 0, ["free-race"]),
        ("cupy_add__float32", (0, 16, 32), 0, []),
        ("ncclDevKernel_AllReduce", (0, 0, 8), 0, []),
    ],
)
def test_a_word_in_a_struct_counts_as_far_as_its_place_vouches_for_it(story, streams, kernel, place, flags, expected):
    block = story.take(story.pool(), stream=streams[0])
    story.launch(streams[1], kernel=kernel, pointers=words((block, *place), flags=flags))
    story.free(block)
    assert story.alarms() == expected


@pytest.mark.parametrize(("kernel", "expected"), [("sm90_xmma_gemm", ["free-race"]), ("getrf_pivot", [])])
def test_a_solver_s_stray_address_may_hit_the_start_of_any_block(story, streams, kernel, expected):
    block = story.take(story.pool(), stream=streams[0])
    story.launch(streams[1], block, kernel=kernel, flags=Flag.VENDOR)
    story.free(block)
    assert story.alarms() == expected


def test_pytorch_s_own_generator_state_is_not_the_user_s_race(story, streams):
    state = story.take(
        story.pool("torch", "device"), 8, streams[0], frames=[Frame("graphs.py", 1, "CUDAGraph.capture_begin")]
    )
    for stream in streams:
        elementwise(story, stream, state, state)
    assert graded(story) == []


def test_where_is_not_taken_to_read_the_first_byte_of_each_operand():
    where = ELEMENTWISE.replace("F,", "at::native::where_kernel_impl(at::TensorIterator&)::F,")
    exact = [slot_of(label, 2, offset, 32, True).is_exact for label in (ELEMENTWISE, where) for offset in (0, 16)]
    assert exact == [True, True, True, False]


def test_a_pool_with_no_adaptor_is_left_alone_and_named(story, streams):

    plugin = "/env/lib/python3.12/site-packages/jax_plugins/xla_cuda13/xla_cuda_plugin.so"
    slab = story.malloc(1 << 20, frames=[Frame(plugin, 0, "Allocate", plugin)])
    for stream in streams:
        story.memset(slab, stream)
    assert graded(story) == []
    assert "The tensors of JAX were not checked" in Analysis(story.trace()).limits[0]


def test_repeats_of_one_bug_fold_into_one_finding(story, streams):
    slab = story.pool()
    for _ in range(5):
        story.launch(streams[1], block := story.take(slab, stream=streams[0]))
        story.free(block)
        story.sync()
    assert [(finding.kind, finding.count) for finding in story.findings()] == [("free-race", 5)]


def test_cuda_s_own_pool_moves_blocks_between_streams_by_hidden_waits(story, streams):
    resource, slab = story.builder.pool("rmm", "async"), None
    for stream in streams:
        slab = story.malloc(1000, stream=stream, at=slab, within=resource)
        story.launch(stream, block := story.take(replace(slab, pool=resource), 1000, stream))
        story.free(block, duration=2)
        story.free(slab, stream, within=resource)
    assert graded(story) == []
