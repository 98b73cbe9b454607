"""`allotrace export`. Each format is held to what its reader requires."""

import csv
import gzip
import json
from collections import defaultdict
from decimal import Decimal

import duckdb
import pytest
from paths import TESTS
from story import Story
from workers import at, save, worker

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Memory, Op

LOG = TESTS / "data/rmm_training.dev0.csv"


def told(story):
    side, pool = story.stream(time=100), story.pool(size=4096)
    story.add(Op.MARK_BEGIN, label='step "1"\n', value=1, time=5000)
    block = story.take(pool, 300, side, time=6000, duration=5000, **at(3))
    story.launch(side, block, kernel="void fill<float>(float*)", time=7001, duration=20)
    story.free(block, size=0, time=8000, **at(5))
    story.add(Op.MARK_END, value=1, time=9000)
    story.malloc(64, Memory.PINNED)
    story.take(pool, 0)
    story.add(Op.ALLOC, "allocate", size=1 << 40, result=2, pool=pool.pool)
    return story


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_perfetto_follows_the_trace_event_format(allotrace, tmp_path):
    save(tmp_path / "run", told(worker(0)), told(worker(1, started=10**18 + 2_000_000)))
    assert allotrace("export", "run", "-o", "out.json.gz").returncode == 0
    events = json.loads(gzip.decompress((tmp_path / "out.json.gz").read_bytes()), parse_float=Decimal)["traceEvents"]
    by_phase = defaultdict(list)
    for event in events:
        by_phase[event["ph"]].append(event)
        assert {"name", "pid"} <= event.keys() and (event["ph"] == "M" or event["ts"] >= 0)
    assert by_phase.keys() == set("MXCbei")
    names = {event["pid"]: event["args"]["name"] for event in by_phase["M"] if event["name"] == "process_name"}
    assert names == {1: "worker 0", 2: "worker 1"}

    ends = defaultdict(int)
    for event in by_phase["X"]:
        assert event["ts"] >= ends[event["tid"]], "slices of one thread overlap"
        ends[event["tid"]] = event["ts"] + event["dur"]
    kernels = [(str(event["ts"]), str(event["dur"])) for event in by_phase["X"] if event["name"] == "fill"]
    assert kernels == [("7.001", "0.020"), ("2007.001", "0.020")]
    live = [(e["ts"], e["args"]["bytes"]) for e in by_phase["C"] if (e["pid"], e["name"]) == (1, "device 0 live")]
    assert live == [(6, 300), (8, 0)]
    marks = [(e["name"], e["id2"], e["ts"]) for e in by_phase["b"] + by_phase["e"] if e["pid"] == 1]
    assert marks == [('step "1"\n', {"local": "0x0"}, 5), ('step "1"\n', {"local": "0x0"}, 9)]
    assert "error: out-of-memory" in {event["name"] for event in by_phase["i"]}


def test_parquet_answers_a_query_over_a_whole_run(allotrace, tmp_path):
    save(tmp_path / "run", told(worker(0)), told(worker(1)))
    allotrace("export", "run", "-o", "events.parquet")
    allotrace("export", "run", "-o", "blocks.pq", "--table", "blocks")
    query = f"SELECT process, op, size FROM '{tmp_path}/events.parquet' WHERE file = '/app/job.py' AND line = 3"
    assert duckdb.sql(query).fetchall() == [("worker 0", "alloc", 300), ("worker 1", "alloc", 300)]
    query = f"SELECT sum(size) FROM read_parquet('{tmp_path}/blocks.pq') WHERE is_slab"
    assert duckdb.sql(query).fetchall() == [(8192,)]


def test_a_log_has_the_programs_device_blocks_and_each_free_its_size(allotrace, tmp_path):
    write_trace(told(Story()).trace(), tmp_path / "trace.arrow")
    allotrace("export", "trace.arrow", "--format", "rmm-csv")
    rows = rows_of(tmp_path / "trace.csv")
    assert list(rows[0].items()) == [
        *{"Thread": "1", "Time": "00:00:00.000006", "Action": "allocate"}.items(),
        *{"Pointer": "0x7f0000000000", "Size": "300", "Stream": "0x1001"}.items(),
    ]
    assert [(row["Action"], int(row["Size"])) for row in rows[1:]] == [
        ("free", 300),
        ("allocate", 0),
        ("free", 0),
        ("allocate failure", 1 << 40),
    ]
    assert rows[-1]["Pointer"] == "(nil)"


def test_a_real_log_comes_back_as_it_went_in(allotrace, tmp_path):
    allotrace("export", LOG, "-o", "again.csv")
    before, after = (
        [(r["Thread"], r["Action"], r["Pointer"], r["Size"], r["Stream"]) for r in rows_of(path)]
        for path in (LOG, tmp_path / "again.csv")
    )
    assert before == after
    assert MemorySummary(Analysis(load_trace(tmp_path / "again.csv"))).totals.peak_live_bytes == 1_470_903_192


def test_each_device_and_process_gets_its_own_log(allotrace, tmp_path):
    two = worker(1)
    two.malloc(1, device=0), two.malloc(2, device=1)
    save(tmp_path / "run", told(worker(0)), two)
    allotrace("export", "run", "-o", "log.csv")
    logs = {path.name: rows_of(path)[0]["Size"] for path in tmp_path.glob("*.csv")}
    assert logs == {"log.worker-0.csv": "300", "log.worker-1.dev0.csv": "1", "log.worker-1.dev1.csv": "2"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["log.csv"], "say what to write"),
        (["log.csv", "-o", "log.csv", "--force"], "is the input"),
        (["log.csv", "-o", "taken.json"], "taken.json exists"),
        (["log.csv", "-o", "no/such.json"], "cannot write no/such.json"),
        (["taken.json", "-o", "new.parquet"], "taken.json"),
    ],
)
def test_mistakes_get_one_line_and_lose_nothing(allotrace, tmp_path, arguments, words):
    files = {"log.csv": LOG.read_text()[:1000], "taken.json": "precious"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    done = allotrace("export", *arguments)
    assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (2, True, 1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
