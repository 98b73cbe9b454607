"""Each source of order, as a race and then as the same story with that order added."""

import pytest
from story import HOST, Story

from allotrace.analysis import Analysis
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result

RACE = ["data-race"]


@pytest.fixture
def story():
    return Story()


def between(story, first, second, order):
    """Two writes of one block, with `order` in between."""
    block = story.malloc()
    story.memset(block, first)
    order()
    story.memset(block, second)
    return story.alarms()


def test_one_stream_is_in_order_whichever_thread_submits(story):
    stream = story.stream()
    assert between(story, stream, stream, lambda: story.defaults.update(thread=2)) == []


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("legacy", "blocking", []),
        ("blocking", "legacy", []),
        ("legacy", "per-thread", []),
        ("per-thread", "legacy", []),
        ("legacy", "non-blocking", RACE),
        ("non-blocking", "legacy", RACE),
        ("blocking", "per-thread", RACE),
        ("legacy", "other device", RACE),
    ],
)
def test_the_legacy_stream_orders_blocking_streams_of_its_device(story, first, second, expected):
    streams = {
        "legacy": story.default,
        "blocking": story.stream(0),
        "per-thread": story.stream(Flag.PER_THREAD),
        "non-blocking": story.stream(),
        "other device": story.stream(0, device=1),
    }
    assert between(story, streams[first], streams[second], lambda: None) == expected


def test_a_legacy_action_between_two_blocking_streams_orders_them(story):
    assert between(story, story.stream(0), story.stream(0), lambda: story.record(story.default)) == []


ORDERS = {
    "event": (lambda s, a, b: s.follow(b, a), []),
    "event the wrong way": (lambda s, a, b: s.follow(a, b), RACE),
    "event never recorded": (lambda s, a, b: s.wait(b, s.event()), RACE),
    "event recorded again": (lambda s, a, b: s.wait(b, s.record(s.stream(), s.record(a))), RACE),
    "through a third stream": (lambda s, a, b: (s.follow(c := s.stream(), a), s.follow(b, c)), []),
    "stream sync": (lambda s, a, b: s.sync(a), []),
    "sync of the other stream": (lambda s, a, b: s.sync(b), RACE),
    "sync of the legacy stream": (lambda s, a, b: s.sync(s.default), RACE),
    "stream query": (lambda s, a, b: s.add(Op.STREAM_QUERY, stream=a), []),
    "event sync": (lambda s, a, b: s.add(Op.EVENT_SYNC, cuda_event=s.record(a)), []),
    "event query": (lambda s, a, b: s.add(Op.EVENT_QUERY, cuda_event=s.record(a)), []),
    "not ready": (lambda s, a, b: s.add(Op.EVENT_QUERY, cuda_event=s.record(a), result=Result.NOT_READY), RACE),
    "device sync": (lambda s, a, b: s.sync(), []),
    "sync of another device": (lambda s, a, b: s.sync(device=1), RACE),
    "context event": (lambda s, a, b: s.wait(b, s.record(NONE)), []),
    "context wait": (lambda s, a, b: s.wait(NONE, s.record(a)), []),
    "host function": (lambda s, a, b: s.add(Op.HOST_FUNCTION, stream=a), []),
    "cudaFree": (lambda s, a, b: s.free(s.malloc()), []),
    "cudaFreeHost": (lambda s, a, b: s.free(s.malloc(memory=Memory.PINNED)), []),
    "cudaFree of a stream-ordered block": (lambda s, a, b: s.free(s.malloc(stream=b)), RACE),
    "cudaMalloc": (lambda s, a, b: s.malloc(), RACE),
    "stream destroy": (lambda s, a, b: s.add(Op.STREAM_DESTROY, stream=a), RACE),
    "peer copy": (lambda s, a, b: s.copy(s.malloc(), filled(s), flags=Flag.PEER), []),
    "written value": (lambda s, a, b: (value(s, Op.WRITE_VALUE, a, 3), value(s, Op.WAIT_VALUE, b, 2)), []),
}


def filled(story):
    story.memset(block := story.malloc(), story.default)
    return block


def value(story, op, stream, number):
    return story.add(op, stream=stream, address=0x9000, size=4, value=number)


@pytest.mark.parametrize("name", ORDERS)
def test_sources_of_order(story, name):
    order, expected = ORDERS[name]
    first, second = story.stream(), story.stream()
    assert between(story, first, second, lambda: order(story, first, second)) == expected


def test_a_wait_keeps_the_record_that_it_saw(story):
    first, second = story.stream(), story.stream()
    event = story.record(first)
    story.wait(second, event)
    assert between(story, first, second, lambda: story.record(first, event)) == RACE


def test_a_sync_counts_only_once_it_has_returned(story):
    first, second = story.stream(), story.stream()
    assert between(story, first, second, lambda: story.sync(first, thread=2, duration=1000)) == RACE


@pytest.mark.parametrize("unknown", ["value", "event"])
def test_order_through_memory_or_another_process_leaves_a_note(story, unknown):
    first, second = story.stream(), story.stream()
    waits = {
        "value": lambda: value(story, Op.WAIT_VALUE, second, 1),
        "event": lambda: story.wait(second, story.event(flags=Flag.EXTERNAL)),
    }
    assert between(story, first, second, waits[unknown]) == []
    assert [finding.kind for finding in story.findings()] == RACE


@pytest.mark.parametrize(
    ("target", "source", "is_async", "covers_earlier", "covers_itself"),
    [
        (Memory.DEVICE, Memory.PAGEABLE, False, True, False),
        (Memory.DEVICE, Memory.PINNED, False, True, True),
        (Memory.PAGEABLE, Memory.DEVICE, False, True, True),
        (Memory.DEVICE, Memory.DEVICE, False, False, False),
        (Memory.MANAGED, Memory.DEVICE, False, True, True),
        (Memory.PINNED, Memory.PINNED, True, True, True),
        (Memory.PINNED, Memory.DEVICE, True, False, False),
        (Memory.DEVICE, Memory.PAGEABLE, True, False, False),
        (Memory.PAGEABLE, Memory.DEVICE, True, True, True),
    ],
)
def test_what_the_host_knows_when_a_copy_returns(story, target, source, is_async, covers_earlier, covers_itself):
    sides = [HOST if memory == Memory.PAGEABLE else story.malloc(memory=memory) for memory in (target, source)]
    earlier = story.launch(story.default)
    copy = story.copy(*sides, story.default if is_async else None, size=64)
    done = Analysis(story.trace()).order.done
    assert (done[earlier] != NONE, done[copy] != NONE) == (covers_earlier, covers_itself)


@pytest.mark.parametrize("syncs", [False, True])
def test_order_that_cuda_does_not_promise_is_a_note(story, syncs):
    first, second = story.stream(), story.stream()
    story.memset(block := story.malloc(), first)
    story.copy(HOST, block, first)
    if syncs:
        story.sync(first)
    story.memset(block, second)
    assert {(finding.kind, finding.severity) for finding in story.findings()} == (
        set() if syncs else {("data-race", "note")}
    )


@pytest.mark.parametrize("waits", [False, True])
def test_captured_work_runs_at_each_launch(story, waits):
    capturing, launching, other, block = story.stream(), story.stream(), story.stream(), story.malloc()
    with story.capture(capturing) as graph:
        story.memset(block, capturing)
    story.memset(block, other)
    if waits:
        story.follow(launching, other)
    story.launch_graph(graph, launching)
    assert story.alarms() == ([] if waits else RACE)


def test_launches_of_one_graph_follow_each_other(story):
    stream, block = story.stream(), story.malloc()
    with story.capture(stream) as graph:
        story.memset(block, stream)
    story.launch_graph(graph, story.stream())
    story.launch_graph(graph, story.stream())
    assert story.alarms() == []


@pytest.mark.parametrize("has_edge", [False, True])
def test_inside_a_graph_only_its_edges_count(story, has_edge):
    stream, branch, block = story.stream(), story.stream(), story.malloc()
    with story.capture(stream) as graph:
        story.follow(branch, stream)
        story.memset(block, branch)
        if has_edge:
            story.follow(stream, branch)
        story.memset(block, stream)
    story.launch_graph(graph, stream)
    story.follow(branch, stream)
    story.memset(block, branch)
    assert story.alarms() == ([] if has_edge else RACE)


def test_a_graph_can_record_an_event_for_the_world_outside(story):
    stream, other, block, event = story.stream(), story.stream(), story.malloc(), story.event()
    with story.capture(stream) as graph:
        story.memset(block, stream)
        story.record(stream, event, flags=Flag.EXTERNAL)
    story.launch_graph(graph, stream)
    story.wait(other, event)
    story.memset(block, other)
    assert story.alarms() == []


def test_a_trace_without_order_claims_no_race():
    story = Story(ordered=False)
    assert between(story, story.stream(), story.stream(), lambda: None) == []
