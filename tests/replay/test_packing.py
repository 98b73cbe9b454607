import numpy as np
import pytest
from programs import random_requests, safe_until_pooled

from allotrace.analysis.findings.suppressions import Policy
from allotrace.replay import Replayer, packing
from allotrace.replay.opening import Settings
from allotrace.replay.packing import column_of, pack
from allotrace.trace.events import COLUMNS, Events


@pytest.fixture(autouse=True)
def packs_short_arrays(monkeypatch):
    monkeypatch.setattr(packing, "LEAST_PACKED", 1)


@pytest.mark.parametrize("shape", ["constant", "small", "rising", "any"])
def test_packed_columns_come_back_as_they_were(shape):
    random, columns = np.random.default_rng(5), {}
    for name, dtype in COLUMNS.items():
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        low, high = {"constant": (high, high), "small": (max(low, -100), 200)}.get(shape, (low, high))
        values = random.integers(low, high, 1000, dtype, endpoint=True)
        columns[name] = np.sort(values) if shape == "rising" else values
    events = Events(**columns)
    pack(events)
    assert not vars(events).keys() & COLUMNS.keys()
    for name, column in columns.items():
        assert column_of(events, name).dtype == column.dtype
        assert column_of(events, name).tolist() == column.tolist()
    assert name not in vars(events)
    events.size[3] = 7
    assert (len(events), events[np.array([3])].size.tolist()) == (1000, [7])


def test_a_packed_trace_keeps_its_numbers_and_pointers():
    trace = safe_until_pooled()[0].trace()
    trace.numbers, pointers = np.arange(len(trace)) + 50, trace.pointers.tolist()
    pack(trace)
    assert "pointers" not in vars(trace)
    assert (trace.number(2), trace.pointers.tolist()) == (52, pointers)


@pytest.mark.parametrize("mr", [None, "pool", "torch,max=4MiB"])
@pytest.mark.parametrize("make", [lambda: safe_until_pooled()[0].trace(), lambda: random_requests(3, count=60)])
def test_a_replay_is_the_same_from_a_packed_recording(make, mr):
    replayer = Settings("model", Policy()).replayer(make())
    assert "address" not in vars(replayer.plan.trace.events)
    packed, plain = replayer.run(mr), Replayer(make(), "model").run(mr)
    assert packed.to_json() == plain.to_json()
    for name in COLUMNS:
        assert getattr(packed.trace.events, name).tolist() == getattr(plain.trace.events, name).tolist()
