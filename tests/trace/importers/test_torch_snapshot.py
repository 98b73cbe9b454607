import gzip
import os
import pickle
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import SAMPLES

from allotrace.analysis import Analysis, Severity
from allotrace.analysis.memory.summary import MemorySummary, Totals
from allotrace.errors import TraceError
from allotrace.trace.importers.safe_pickle import load_plain
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Flag, Op
from allotrace.units import MIB

BASE = 0x7F00_0000_0000


def frames(line):
    return [
        {"filename": "??", "line": 0, "name": "torch::unwind::unwind()"},
        {"filename": "Linear.cpp", "line": 80, "name": "at::native::linear(at::Tensor const&)"},
        {"filename": "/build/ceval.c", "line": 578, "name": "PyEval_EvalCode"},
        {"filename": "/app/train.py", "line": line, "name": "step"},
    ]


def entry(action, offset, size, **more):
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, **more}


def freed(offset, size, **more):
    return [entry("free_requested", offset, size, **more), entry("free_completed", offset, size, **more)]


def block(offset, size, state="active_allocated", **more):
    return {"address": BASE + offset, "size": -(-size // 512) * 512, "requested_size": size, "state": state, **more}


def segment(*blocks, offset=0, size=20 * MIB, **more):
    return {"device": 0, "address": BASE + offset, "total_size": size, "stream": 0, "blocks": list(blocks), **more}


def snapshot(segments, *traces, **more):
    return {"segments": segments, "device_traces": list(traces), **more}


MID_RUN = snapshot(
    [segment(block(0, 1000, frames=frames(3)), block(4096, 30, frames=frames(9)))],
    [
        entry("alloc", 8192, 500, frames=frames(8), time_us=10**15),
        *freed(4096, 2000, frames=frames(4), time_us=10**15 + 5),
        entry("alloc", 4096, 30, frames=frames(9), time_us=10**15 + 20),
        *freed(8192, 500, frames=frames(10), time_us=10**15 + 30),
    ],
    external_annotations=[
        {"stage": "START", "name": "update", "time_us": 10**15 + 10},
        {"stage": "END", "name": "update", "time_us": 10**15 + 25},
    ],
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "snapshot").write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return MemorySummary(Analysis(load_trace(tmp_path / "snapshot")))

    return load


def alarms(overview):
    return [(f.kind, f.cause) for f in overview.analysis.findings if f.severity != Severity.NOTE]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="these snapshots are not ours to ship")
@pytest.mark.parametrize(
    ("name", "peak", "allocations"),
    [
        ("small", 13_923_997_700, 1721),
        ("training", 24_207_167_496, 7591),
        ("many_segments", 43_754_773_506, 4138),
        ("one_event", 16_380_108_168, 0),
        ("state_only", 11_840_159_744, 0),
    ],
)
def test_real_snapshots(name, peak, allocations):
    overview = MemorySummary(Analysis(load_trace(SAMPLES / f"torch_{name}.pickle")))
    assert (overview.totals.peak_live_bytes, overview.totals.allocations, alarms(overview)) == (peak, allocations, [])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_starting_state_is_worked_out_backwards(load, protocol, pack):
    overview = load(pack(pickle.dumps(MID_RUN, protocol)))
    assert (overview.totals, alarms(overview)) == (Totals(6, 2, 0, 3500, 1030, True), [])
    sites = [(group.name, group.bytes) for group in overview.at_peak["site"]]
    assert sites == [("(older than the trace)", 2000), ("train.py:3 in step", 1000), ("train.py:8 in step", 500)]
    accounts = overview.accounts
    assert [(g.name, g.bytes) for g in accounts.by_mark(accounts.live_at(99))][1:] == [("update", 30)]
    assert (accounts.reserved().peak, overview.analysis.events.time[-1]) == (20 * MIB, 30_000)


def test_a_free_that_waits_for_another_stream(load):
    history = [
        entry("segment_alloc", 0, 20 * MIB),
        entry("alloc", 0, 20 * MIB),
        entry("free_requested", 0, 20 * MIB),
        {"action": "oom", "size": 20 * MIB, "stream": 0, "device_free": MIB},
        entry("free_completed", 0, 20 * MIB),
        entry("segment_free", 0, 20 * MIB),
    ]
    overview = load(snapshot([], history))
    assert (overview.totals, alarms(overview)) == (
        Totals(6, 1, 1, 20 * MIB, 0, True),
        [("out-of-memory", "pending-frees")],
    )
    events = overview.analysis.events
    assert events.op[events.has(Flag.DEFERRED)].tolist() == [Op.FREE]


@pytest.mark.parametrize("state", ["active_pending_free", "active_awaiting_free"])
def test_a_pending_block_is_not_live(load, state):
    assert load(snapshot([segment(block(0, 700), block(1024, 90, state))], [])).totals.peak_live_bytes == 700


def test_an_expandable_segment_is_unmapped_in_parts(load):
    history = [
        entry("segment_map", 20 * MIB, 60 * MIB),
        entry("alloc", 10 * MIB, 25 * MIB),
        entry("segment_unmap", 40 * MIB, 20 * MIB),
    ]
    kept = segment(block(10 * MIB, 25 * MIB), size=40 * MIB, is_expandable=True)
    overview = load(snapshot([kept, segment(offset=60 * MIB, is_expandable=True)], history))
    reserved = overview.accounts.reserved()
    assert (reserved.at(0), reserved.peak, reserved.final) == (20 * MIB, 80 * MIB, 60 * MIB)
    assert (overview.totals.live_at_exit_bytes, overview.analysis.trace.meta.notices) == (25 * MIB, [])


@pytest.mark.parametrize(
    "skipped", [(), ("free_requested",), ("free_completed",), ("free_requested", "free_completed"), ("alloc",)]
)
def test_skipped_actions_draw_no_alarm(load, skipped):
    history = [entry("alloc", 0, 800), *freed(0, 800), entry("alloc", 0, 600), *freed(0, 600), entry("alloc", 4096, 50)]
    overview = load(snapshot([segment(block(4096, 50))], [e for e in history if e["action"] not in skipped]))
    assert (overview.totals.live_at_exit_bytes, alarms(overview)) == (50, [])
    has_gaps = skipped == ("alloc",) or len(skipped) == 2
    assert bool(overview.analysis.trace.meta.notices) == has_gaps
    assert has_gaps or overview.totals.peak_live_bytes == 800


def test_devices_are_kept_apart(load):
    segments = [segment(block(0, 100)), segment(block(1 << 30, 900), offset=1 << 30, device=2)]
    overview = load(snapshot(segments, [entry("alloc", 0, 100)], [], [entry("alloc", 1 << 30, 900)]))
    assert (overview.accounts.devices, overview.accounts.fullest, overview.totals.peak_live_bytes) == ([0, 2], 2, 900)


def test_an_old_list_of_segments(load):
    history = [{"addr": BASE + 512, "real_size": 1000, "frames": frames(5)}]
    blocks = [{"size": 512, "state": "inactive"}, {"size": 1024, "state": "active_allocated", "history": history}]
    overview = load([segment(*blocks)])
    [group] = overview.at_peak["site"]
    assert (group.name, group.bytes, overview.analysis.blocks.address[group.largest]) == (
        "train.py:5 in step",
        1000,
        BASE + 512,
    )


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_code_runs(load, tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(TraceError, match="would run code"):
        load(pickle.dumps({"segments": [Trap()]}, protocol))
    assert not (tmp_path / "ran").exists()


BAD = {
    "cut": (pickle.dumps(MID_RUN)[:-20], "cut short"),
    "other data": (pickle.dumps({"weights": [1.5]}), "not a PyTorch snapshot"),
    "a size that is text": (pickle.dumps(snapshot([segment(size="9")])), "'total_size'"),
    "a huge memo index": (b"\x80\x02Nr\xff\xff\xff\x7f.", "not a PyTorch snapshot"),
    "a huge length": (b"\x80\x04\x8e" + b"\xff" * 7 + b"\x7f.", "cut short"),
    "a deep tuple as a key": (b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.", "nested containers"),
    "a tuple that doubles, as a key": (b"\x80\x02})" + b"q\0h\0\x86" * 200 + b"Ns.", "not a PyTorch snapshot"),
    "deep marks": (b"\x80\x02" + b"(" * 500_000, "nests more than 100 deep"),
    "one list many times": (pickle.dumps(snapshot([segment(*[block(0, 8)] * 9000)] * 9000)), "far more blocks"),
    "a gzip bomb": (gzip.compress(b"\x80\x04" + bytes(40 * MIB)), "unpacks to over"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_pickles_are_refused(load, name):
    with pytest.raises(TraceError, match=BAD[name][1]):
        load(BAD[name][0])


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(PLAIN, st.integers(2, 5))
def test_plain_data_reads_as_the_standard_unpickler_reads_it(value, protocol):
    shared = [[k] for k in range(300)]
    whole = [value, value, shared, shared[::-1]]
    assert load_plain(pickle.dumps(whole, protocol)) == whole


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_snapshot_is_read_or_refused(load, seed):
    chance = random.Random(seed)
    outcomes = set()
    for _ in range(150):
        data = bytearray(pickle.dumps(MID_RUN, chance.choice([2, 4])))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(2, len(data))] = chance.randrange(256)
        try:
            overview = load(bytes(data))
            outcomes.add(overview.to_json()["allocations"] <= 4 and len(overview.analysis.findings) <= 6)
        except TraceError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
