"""`export` to a PyTorch snapshot."""

import io
import json
import pickle
import pickletools

import pytest
from paths import TESTS
from story import Story
from workers import save, worker

from allotrace.analysis import Analysis
from allotrace.export.torch_snapshot import write_snapshot
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Flag, Op, Result
from allotrace.units import MIB

NAMES = ["clean_torch_training-ok", "torch_compile-ok", "shared_rmm-ok", "oom_pending_frees-bug", "oom_idle_pool-bug"]
PATHS = [TESTS / f"data/recordings/default/{name}.arrow" for name in NAMES] + [TESTS / "data/profiles/rank0.html"]
# Those that the unpickler of memory_viz's page knows.
OPCODES = {
    *(
        "PROTO",
        "FRAME",
        "STOP",
        "MARK",
        "MEMOIZE",
        "BINGET",
        "LONG_BINGET",
        "EMPTY_DICT",
        "EMPTY_LIST",
        "APPEND",
        "APPENDS",
    ),
    *("SETITEM", "SETITEMS", "TUPLE2", "BININT", "BININT1", "BININT2"),
    *("LONG1", "SHORT_BINUNICODE", "BINUNICODE", "NEWTRUE", "NEWFALSE"),
}


def exported(trace):
    write_snapshot(Analysis(trace), file := io.BytesIO())
    return file.getvalue()


def figures(trace):
    analysis = Analysis(trace)
    live, reserved = analysis.accounts.live(), analysis.accounts.reserved()
    return live.peak, live.final, reserved.peak, reserved.final, len(analysis.failures.seen)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_round_trip_keeps_the_figures(path, tmp_path):
    (tmp_path / "out.pickle").write_bytes(data := exported(trace := load_trace(path)))
    assert figures(again := load_trace(tmp_path / "out.pickle")) == figures(trace) and not again.meta.notices
    assert {opcode.name for opcode, _, _ in pickletools.genops(data)} <= OPCODES
    for segment in pickle.loads(data)["segments"]:
        at = segment["address"]
        for block in segment["blocks"]:
            assert block["address"] == at and block["requested_size"] <= block["size"]
            at += block["size"]
        assert at == segment["address"] + segment["total_size"]


def expandable():
    story = Story()
    pool, side = story.builder.pool("torch", "device"), story.stream()
    first = story.malloc(2 * MIB, within=pool, flags=Flag.VIRTUAL)
    story.malloc(2 * MIB, at=first + 2 * MIB, within=pool, flags=Flag.VIRTUAL)
    story.take(first, 3 * MIB - 100, side, pool=pool, label="(0, 3)")
    waiting = story.take(first + 3 * MIB, 512, side, pool=pool)
    story.free(waiting, pool=pool, flags=Flag.DEFERRED, size=512)
    story.add(Op.ALLOC, size=9 * MIB, pool=pool, result=Result.OUT_OF_MEMORY, value=MIB)
    return story.trace()


def test_an_expandable_segment_is_listed_whole_with_its_blocks():
    snapshot = pickle.loads(exported(expandable()))
    (segment,), (entries,) = snapshot["segments"], snapshot["device_traces"]
    assert (segment["total_size"], segment["is_expandable"], segment["stream"]) == (4 * MIB, True, 0x1001)
    assert segment["segment_pool_id"] == (0, 3)
    assert [(block["state"], block["size"], block["requested_size"]) for block in segment["blocks"]] == [
        ("active_allocated", 3 * MIB, 3 * MIB - 100),
        ("active_pending_free", 512, 512),
        ("inactive", MIB - 512, 0),
    ]
    assert [entry["action"] for entry in entries] == [*["segment_map"] * 2, "alloc", "alloc", "free_requested", "oom"]
    assert (entries[-1]["device_free"], entries[2]["frames"][0]["name"]) == (MIB, "expandable")


def test_pytorch_reads_it():
    viz = pytest.importorskip("torch.cuda._memory_viz")
    snapshot = pickle.loads(exported(expandable()))
    assert "total_reserved: 4.0MiB" in viz.segsum(snapshot) and "OutOfMemoryError" in viz.trace(snapshot)


def test_a_run_gives_a_snapshot_for_each_process(allotrace, tmp_path):
    stories = [worker(0), worker(1)]
    for size, story in enumerate(stories, 1):
        story.malloc(size * MIB)
    save(tmp_path / "run", *stories)
    (tmp_path / "out").mkdir()
    assert allotrace("export", "run", "-o", "out/memory.pickle").returncode == 0
    processes = json.loads(allotrace("summary", "out", "--json", "-j1").stdout)["processes"]
    peaks = {process["name"]: process["peak_live_bytes"] for process in processes}
    assert peaks == {"memory.worker-0.pickle": MIB, "memory.worker-1.pickle": 2 * MIB}
