"""Calls that break a stream capture. The results are those that an H100 gave for the same calls."""

import pytest
from story import Story

from allotrace.trace.schema import Flag, Memory, Op, Result


@pytest.fixture
def story():
    return Story()


def begin(story, stream):
    return story.add(Op.CAPTURE_BEGIN, "cudaStreamBeginCapture", stream=stream)


def end(story, stream, result):
    return story.add(Op.CAPTURE_END, "cudaStreamEndCapture", stream=stream, result=result)


@pytest.mark.parametrize(
    ("op", "fields", "advice"),
    [
        (Op.DEVICE_SYNC, {}, "move the wait"),
        (Op.ALLOC, {"size": 8, "memory": Memory.DEVICE}, "allocate before"),
        (Op.ALLOC, {"size": 8, "memory": Memory.PINNED, "thread": 2}, "thread-local"),
        (Op.GRAPH_DESTROY, {"graph": 7}, "gc.collect"),
        (Op.PREFETCH, {"stream": 1}, "before the capture begins"),
        (Op.MEMSET, {"stream": 0, "result": Result.CAPTURE_IMPLICIT}, "default stream"),
        (Op.LAUNCH, {"stream": 1, "result": Result.INVALID_VALUE}, "mend"),
    ],
)
def test_the_call_that_broke_a_capture_is_named_and_not_its_victims(story, op, fields, advice):
    stream = story.stream()
    began = begin(story, stream)
    culprit = story.add(op, "call", **{"result": Result.CAPTURE_UNSUPPORTED, **fields})
    victim = story.launch(stream, result=Result.CAPTURE_INVALIDATED)
    end(story, stream, Result.CAPTURE_INVALIDATED)
    (finding,) = story.findings()
    assert (finding.kind, finding.severity) == ("invalid-capture", "error")
    assert [op.event for op in finding.ops] == [culprit, began, victim] and advice in finding.fix


def test_a_program_that_dies_in_its_capture_is_told_why(story):
    begin(story, stream := story.stream())
    story.sync(stream, result=Result.CAPTURE_UNSUPPORTED)
    assert story.alarms() == ["invalid-capture"]


def test_a_capture_that_survives_another_s_failure_is_not_blamed(story):
    good, bad = story.stream(), story.stream()
    begin(story, good)
    began = begin(story, bad)
    story.sync(bad, result=Result.CAPTURE_UNSUPPORTED)
    end(story, bad, Result.CAPTURE_INVALIDATED)
    end(story, good, 0)
    assert [finding.ops[1].event for finding in story.findings()] == [began]


def test_an_unseen_cause_is_not_guessed(story):
    begin(story, stream := story.stream())
    end(story, stream, Result.CAPTURE_INVALIDATED)
    assert ["not in the trace" in finding.message for finding in story.findings()] == [True]


def test_unjoined_work_is_that_after_its_stream_s_last_join(story):
    origin, left, right = story.stream(), story.stream(), story.stream()
    begin(story, origin)
    story.follow(left, origin)
    story.follow(right, left)
    joined = story.record(left)
    unjoined = story.launch(left)
    story.launch(right)
    story.wait(right, joined)
    story.follow(origin, right)
    end(story, origin, Result.CAPTURE_UNJOINED)
    assert [finding.ops[0].event for finding in story.findings()] == [unjoined]


@pytest.mark.parametrize(
    ("between", "severity"), [("nothing", "error"), ("value", None), ("unseen value", "note"), ("nodes", "note")]
)
def test_order_inside_a_capture_that_no_event_gives(story, between, severity):
    origin, side, block, flag = story.stream(), story.stream(), story.malloc(), story.malloc()
    with story.capture(origin):
        story.follow(side, origin)
        story.memset(block, origin)
        if between == "value":
            story.add(Op.WRITE_VALUE, stream=origin, address=flag.address, size=4, value=1)
        if "value" in between:
            story.add(Op.WAIT_VALUE, stream=side, address=flag.address, size=4, value=1)
        if between == "nodes":
            story.add(Op.CALL, "cudaStreamUpdateCaptureDependencies", stream=side, flags=Flag.TRUNCATED)
        story.memset(block, side)
        story.follow(origin, side)
    assert [f.severity for f in story.findings() if f.kind == "data-race"] == ([severity] if severity else [])
