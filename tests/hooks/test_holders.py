"""The walk of Python's objects, in a program whose `rmm` is a stand-in with buffers of the fake driver's."""

import textwrap

import pytest
from buffers import BUFFERS

from allotrace.analysis import Analysis

pytestmark = pytest.mark.usefixtures("finished_here")


def record(program, source, **env):
    done = program.run(BUFFERS + textwrap.dedent(source), ALLOTRACE="pools", **env)
    assert done.returncode == 0 and "could not" not in done.stderr, done.stderr
    return Analysis(program.trace())


def paths(analysis):
    return {int(size): analysis.holders.path[block] for block, size in enumerate(analysis.blocks.size)}


def test_each_kind_of_holder_is_named_and_no_code_or_value_of_the_programs_is_touched(program):
    source = """
        class Meta(type):
            def __getattribute__(cls, name): os._exit(7)
            def __hash__(cls): os._exit(7)
        class Touchy(metaclass=Meta):
            def __init__(self): object.__setattr__(self, "kept", DeviceBuffer(1))
            def __getattribute__(self, name): os._exit(7)
            __dict__ = __class__ = property(lambda self: os._exit(7))
        class Box:
            __slots__ = ("cache",)
            shared = [DeviceBuffer(2)]
        touchy, box = Touchy(), Box()
        box.cache = {"k": [0, 1, 2, DeviceBuffer(3)], "my secret": DeviceBuffer(4), 31337: DeviceBuffer(5)}
        def fail():
            batch = DeviceBuffer(6)
            raise ValueError("my secret")
        try:
            fail()
        except ValueError as error:
            errors = [error]
        def chunks():
            chunk = DeviceBuffer(7)
            yield
        next(reader := chunks())
        types._cache = {"plan": DeviceBuffer(8 << 20)}
        def step():
            local = DeviceBuffer(9)
            allotrace.record_holders()
            return weakref.ref(local)
        gc.disable()
        assert step()() is None
    """
    analysis = record(program, source, ALLOTRACE_HOLDERS="60")
    assert paths(analysis) == {
        1: "touchy.kept",
        2: "Box.shared[0]",
        3: "box.cache['k'][3]",
        4: "box.cache[<str>]",
        5: "box.cache[<int>]",
        6: "errors[0].__traceback__ → fail(): batch",
        7: "reader → chunks(): chunk",
        8 << 20: "types._cache['plan']",
        9: "step(): local",
    }
    assert not [text for text in analysis.trace.texts if "secret" in text or "31337" in text]


FAILURE = """
    def evaluate():
        results = [DeviceBuffer(1 << 20) for _ in range(3)]
        recorder.allotrace_pool_alloc(pool, 0, 1 << 40, -1, 2)
        len(results)
    evaluate()
"""


def test_a_failed_request_names_its_holders_unless_the_walk_is_off(program):
    assert "3 MiB in 3 blocks is held by `evaluate(): results[*]`" in record(program, FAILURE).findings[0].details
    assert not len(record(program, FAILURE, ALLOTRACE_HOLDERS="0").trace.table("walks"))


def test_a_walk_that_runs_out_of_time_says_so(program):
    assert any(
        "ran out of time" in line for line in record(program, FAILURE, ALLOTRACE_HOLDERS="1e-9").findings[0].details
    )


def test_a_cycle_is_named_though_the_collector_has_freed_it(program):
    source = """
        class Node:
            def __init__(self):
                self.children, self.payload = [self], DeviceBuffer(8 << 20)
        gc.disable()
        for _ in range(3):
            for _ in range(10):
                Node()
            gc.collect()
    """
    (leak,) = record(program, source, ALLOTRACE_HOLDERS="60").findings
    assert leak.severity == "warning" and "30 blocks" in leak.message and "72 MiB" in leak.message
    assert "`Node.payload`" in leak.details[0] and "`Node.children[*]` leads back" in leak.details[0]
