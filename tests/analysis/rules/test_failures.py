"""Calls that fail, and kernels that fault."""

import pytest
from story import HOST, Story

from allotrace.trace.metadata import Device
from allotrace.trace.schema import PENDING, Flag, Memory, Op
from allotrace.trace.stacks import Frame


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize(
    ("size", "memory", "words"),
    [(0, Memory.MANAGED, "an empty block"), (64, Memory.DEVICE, "device memory, which is not managed")],
)
def test_a_refused_prefetch_says_why(story, size, memory, words):
    block = story.malloc(memory=memory)
    story.add(Op.PREFETCH, address=block.address, size=size, memory=memory, stream=story.default, result=1)
    assert story.alarms() == ["invalid-prefetch"]
    assert words in story.findings()[0].message


def test_a_device_that_cannot_prefetch():
    story = Story(devices=[Device(concurrent_managed_access=False)])
    block = story.malloc(memory=Memory.MANAGED)
    story.add(Op.PREFETCH, address=block.address, size=64, memory=block.memory, stream=story.default, result=101)
    assert "does not support prefetching" in story.findings()[0].message


@pytest.mark.parametrize("result", [0, 400, PENDING])
def test_a_destroyed_event_whatever_cuda_makes_of_it(story, result):
    destroy = story.add(Op.EVENT_DESTROY, cuda_event=(event := story.event()), thread=2)
    story.record(story.default, event, result=result)
    (finding,) = story.findings()
    assert (finding.kind, finding.ops[1].event) == ("invalid-handle", destroy)


def test_a_pool_may_name_a_destroyed_stream_so_long_as_it_makes_no_call_on_it(story):
    stream = story.stream()
    block = story.take(story.pool("torch", "device"), stream=stream)
    story.add(Op.STREAM_DESTROY, stream=stream)
    story.free(block)
    assert story.alarms() == []


def test_an_event_of_another_device(story):
    story.record(story.default, story.event(device=1), result=400)
    assert "an event of device 1 and a stream of device 0" in story.findings()[0].message


def failed_copy(story, **fields):
    return story.copy(story.malloc(), HOST, story.default, result=12, flags=Flag.ASYNC | Flag.RUNTIME, **fields)


def test_a_stale_error_names_the_call_that_took_the_blame(story):
    failure = failed_copy(story)
    victim = story.launch(story.default)
    collector = story.add(Op.LAST_ERROR, value=12)
    (finding,) = story.findings()
    assert (finding.kind, finding.severity) == ("ignored-error", "error")
    assert [op.event for op in finding.ops] == [failure, victim, collector]


def test_an_error_that_is_collected_at_once_was_handled(story):
    failed_copy(story)
    story.add(Op.LAST_ERROR, value=12)
    story.launch(story.default)
    assert story.findings() == []


@pytest.mark.parametrize(("package", "expected"), [("cuda/bindings", ["ignored-error"]), ("cupy_backends/cuda", [])])
def test_an_error_that_is_never_collected_matters_where_no_library_raised_it(story, package, expected):
    module = f"/env/lib/python3.12/site-packages/{package}/runtime.so"
    failed_copy(story, frames=[Frame(module, 0, "+0x10", module)])
    story.launch(story.default)
    assert story.alarms() == expected


def test_probes_that_fail_are_no_finding(story):
    story.add(Op.CALL, "cudaFuncGetAttributes", result=209, flags=Flag.RUNTIME)
    story.add(Op.CALL, "cudaDeviceEnablePeerAccess", result=704, flags=Flag.RUNTIME)
    story.launch(story.default)
    assert story.findings() == []


@pytest.mark.parametrize(
    ("result", "expected"), [(700, ["host-pointer", "device-fault"]), (0, []), (None, ["host-pointer"])]
)
def test_a_host_pointer_is_a_bug_unless_the_kernel_finished(story, result, expected):
    story.launch(story.default, HOST)
    if result is not None:
        story.sync(result=result)
    assert story.alarms() == expected


def test_a_device_that_reaches_host_memory_may_be_given_it():
    story = Story(devices=[Device(pageable_memory_access=True)])
    story.launch(story.default, HOST)
    assert story.findings() == []


@pytest.mark.parametrize(("kernel", "doubts"), [("mine(Arguments)", 1), ("void at::native::normal<F>(F)", 0)])
def test_a_fault_does_not_blame_the_padding_of_pytorchs_structs(story, kernel, doubts):
    story.launch(story.default, HOST, kernel=kernel, parameter_size=24)
    story.sync(result=700)
    (finding,) = (each for each in story.findings() if each.kind == "device-fault")
    assert len(finding.details) == doubts


def test_a_fault_lists_the_launches_in_flight_once(story):
    story.launch(story.default, kernel="finished")
    story.sync()
    story.free(block := story.take(story.pool(), stream=story.default))
    flying = [story.launch(story.default, kernel="innocent"), story.launch(story.default, block, kernel="guilty")]
    fault = story.sync(result=700)
    story.free(story.malloc(), result=700)
    (finding,) = [finding for finding in story.findings() if finding.kind != "use-after-free"]
    assert [op.event for op in finding.ops] == [fault, *flying]
    assert finding.details[0].startswith("Argument 1 of guilty") and "was freed" in finding.details[0]
