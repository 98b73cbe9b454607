import gzip
import random
import re

import numpy as np
import pytest
from paths import TESTS

from allotrace.analysis import Analysis, Severity
from allotrace.analysis.memory.summary import MemorySummary, Totals
from allotrace.errors import TraceError
from allotrace.trace.events import COLUMNS
from allotrace.trace.importers import csv_table
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Flag, Op

TRAINING = TESTS / "data" / "rmm_training.dev0.csv"
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
LOG = HEADER + (
    "41,09:15:02.000417,allocate,0x7f10a0000000,1048576,0\n"
    "42,09:15:02.000500,allocate,0x7f10a0100000,2000,0x55d0c0\n"
    "42,09:15:02.000933,allocate failure,(nil),90000000000,0x55d0c0\n"
    "41,09:15:03.001204,free,0x7f10a0000000,1048576,0\n"
)
TOTALS = Totals(4, 2, 1, 1050576, 2000, True)
OLD_HEADER = (
    "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,"
    "Current Allocs,Start,End,Elapsed,Location\n"
)


@pytest.fixture
def load(tmp_path):
    def load(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_trace(tmp_path / name)

    return load


def totals(trace):
    return MemorySummary(Analysis(trace)).totals


def cells(change):
    return "".join(change(line.split(",")) + "\n" for line in LOG.splitlines())


def assert_same(trace, other):
    assert trace.meta == other.meta
    for column in COLUMNS:
        np.testing.assert_array_equal(getattr(trace.events, column), getattr(other.events, column), column)


def test_the_training_log():
    trace = load_trace(TRAINING)
    assert totals(trace) == Totals(8668, 4335, 1, 1_470_903_192, 65 << 20, True)
    assert [(f.kind, f.cause) for f in Analysis(trace).findings] == [("out-of-memory", "capacity")]


def test_batches_join_up(monkeypatch):
    whole = load_trace(TRAINING)
    monkeypatch.setattr(csv_table, "BATCH_CHARACTERS", 30_000)
    assert_same(load_trace(TRAINING), whole)


DECIMAL_STREAMS = LOG.replace("0x55d0c0", str(0x55D0C0)).replace("(nil)", "0").replace(".00", ":00")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(re.sub(r"(?m)^\w+,", "", DECIMAL_STREAMS), id="0.13"),
        pytest.param(DECIMAL_STREAMS, id="0.15"),
        pytest.param(LOG.replace(",0\n", ",0x0\n").replace("(nil)", "0x0").replace(".00", ":00"), id="0.17"),
        pytest.param(LOG.replace(",0\n", ",0x0\n").replace("(nil)", "0x0"), id="22.04"),
        pytest.param(LOG, id="24.12"),
    ],
)
def test_every_layout_of_the_adaptor(load, text):
    trace = load(text)
    assert totals(trace) == TOTALS
    assert trace.events.time[-1] == 1_000_787_000
    assert [stream.handle for stream in Analysis(trace).streams.values()] == [0, 0x55D0C0]


def test_the_old_logger(load):
    trace = load(
        OLD_HEADER + "Alloc,1,0x1000,0,500,9000,16000,1,0.5,0.6,0.1,/src/join.cu:12\n"
        "Realloc,1,0x1000,0,800,0,0,1,0.7,0.8,0.1,/src/join.cu:14\n"
        "Alloc,1,0,0x77,90000,8000,16000,1,1e0,1.1,0.1,/src/a,b.cu:15\n"
        "Free,1,0x1000,0,0,0,0,0,1.5,1.6,0.1,/src/join.cu:20\n"
    )
    assert totals(trace) == Totals(5, 2, 1, 800, 0, True)
    assert trace.events.size[trace.events.where(Op.FREE)].tolist() == [500, 800]
    assert (trace.stack(len(trace) - 1)[0][:2], trace.events.time[-1]) == (("/src/join.cu", 20), 10**9)
    assert (set(trace.events.device), trace.meta.device(1).total_bytes) == ({1}, 16000)


MANGLED = {
    "semicolons and decimal commas": LOG.replace(",", ";").replace(".", ","),
    "tabs": LOG.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + LOG.replace("\n", "\r\n"),
    "CR": LOG.replace("\n", "\r"),
    "UTF-16": LOG.encode("utf-16"),
    "UTF-16 with no BOM": LOG.encode("utf-16-le"),
    "big-endian UTF-16": ("\ufeff" + LOG).encode("utf-16-be"),
    "big-endian UTF-16 with no BOM": LOG.encode("utf-16-be"),
    "UTF-32": LOG.encode("utf-32"),
    "gzip in tiny members": b"".join(gzip.compress(bytes([byte])) for byte in LOG.encode("utf-16")),
    "upper case": LOG.upper(),
    "titles": b"sep=,\nJournal m\xe9moire,,\n\n" + LOG.encode(),
    "blank rows": LOG.replace("\n", "\n\n,,,,,\n"),
    "pasted with comments": f"```csv\n{LOG}# the end, at last\n```\n",
    "no last newline": LOG.rstrip(),
    "zeros after a crash": LOG + "\0" * 100_000,
    "quotes": cells(lambda row: ",".join(f'"{cell}"' for cell in row)),
    "spaces": cells(" , ".join),
    "columns moved and added": cells(lambda row: ",".join(["x", *row[::-1], ""])),
    "thousands": LOG.replace("1048576", '"1,048,576"').replace(",2000", ",2.000"),
    "decimals": re.sub(r",(\d{4,}),", r",\1.000,", LOG),
    "exact exponent": LOG.replace("1048576", "1.048576E+06"),
    "the header again": LOG.replace("41,09:15:03", HEADER + "41,09:15:03"),
    "twelve-hour clock": re.sub(r",09:([\d:.]+)", r",9:\1 AM", LOG),
    "gzip": gzip.compress(LOG.encode()),
}


@pytest.mark.parametrize("name", MANGLED)
def test_a_mangled_log_gives_the_same_trace(load, name):
    assert_same(load(MANGLED[name]), load(LOG))


def test_times_that_a_spreadsheet_cut_down_cost_only_the_times(load):
    trace = load(re.sub(r"09:(15:0\d\.\d)\d+", r"\1", LOG))
    assert (totals(trace), "line 2" in trace.meta.notices[0]) == (TOTALS, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOG.replace("90000000000", "9E+10"), r"line 4: its size '9E\+10' was rounded by a spreadsheet"),
        ("title\n\n" + LOG.replace("2000", "-5"), "line 5: its size '-5' is not a whole number"),
        (LOG.replace("\n42", "\n#N/A"), "line 3: its thread '#N/A'"),
        (LOG.replace("2000", "2.5"), "line 3: its size '2.5'"),
        (LOG.replace("2000", "2,000"), "line 3: it has 7 fields"),
        (LOG.replace(",2000", ""), "line 3: it has 5 of the header's 6 fields"),
        (LOG.replace("2000", str(1 << 60)), "line 3: .* too large"),
        (LOG.replace("free", "drop").replace("2000", ""), "line 3: its size is empty"),
        (LOG.replace("free", "drop"), "line 5: its action 'drop'"),
        (LOG.replace("Size", "Bytes"), "line 1: the header has no size column"),
        (LOG.removeprefix(HEADER), "line 1: the log's header is missing"),
        (HEADER + "x" * 100_000 + "\n", "line 2: it is longer than"),
        ("name,age\nAda,36\n", "is not a trace, an RMM log or a PyTorch snapshot"),
        (b"PK\x03\x04 a workbook", "Save a log as CSV"),
        (gzip.compress(gzip.compress(LOG.encode())), "gzipped twice"),
        (gzip.compress(LOG.encode())[:-8] + bytes(8), "corrupt gzip"),
        (gzip.compress(LOG.encode() + b"\n" * (40 << 20)), "unpacks to over 200 times"),
    ],
    ids=range(17),
)
def test_what_cannot_be_read_for_certain_is_refused(load, text, message):
    with pytest.raises(TraceError, match=message):
        load(text)


def test_a_last_line_cut_anywhere_is_left_out(load):
    last = "41,09:15:04.000000,allocate,0x7f10b0000000,777,0x5"
    for length in [*range(1, len(last) - 2), len(last) - 1]:
        trace = load(LOG + last[:length])
        assert totals(trace) == Totals(4, 2, 1, 1050576, 2000, False)
        assert "line 6" in trace.meta.notices[0]


def test_a_cut_gzip_gives_what_came_before(load):
    found = totals(load(gzip.compress(TRAINING.read_bytes())[:30_000]))
    assert (found.complete, found.peak_live_bytes, 2000 < found.events < 8668) == (False, 1_470_903_192, True)


def test_a_header_alone(load):
    assert totals(load(HEADER)) == Totals(0, 0, 0, 0, 0, True)


def test_a_block_older_than_the_log_is_live_from_the_start_and_no_invalid_free(load):
    trace = load(LOG.replace("allocate failure,(nil),90000000000", "free,0x7f20a0000000,70000000"))
    assert totals(trace) == Totals(4, 2, 0, 71_050_576, 2000, True)
    assert [f for f in Analysis(trace).findings if f.severity != Severity.NOTE] == []


def test_empty_blocks_and_null_pointers(load):
    trace = load(HEADER + "1,01:00:00.0,allocate,(nil),0,0\n1,01:00:00.0,free,(nil),0,0\n" * 2)
    assert (totals(trace), Analysis(trace).findings) == (Totals(4, 2, 0, 0, 0, True), [])


def test_midnight_and_late_rows(load):
    times = ["23:59:59.999990", "00:00:00.000010", "23:59:59.999995", "00:00:00.000020"]
    trace = load(HEADER + "".join(f"1,{time},allocate,{k + 1}000,8,0\n" for k, time in enumerate(times)))
    assert (trace.events.time[1:].tolist(), trace.meta.notices) == ([0, 20_000, 20_000, 30_000], [])


def test_sorted_rows_draw_a_notice(load):
    rows = TRAINING.read_text().splitlines(keepends=True)
    by_action = load(HEADER + "".join(sorted(rows[1:], key=lambda row: row.split(",")[2])))
    assert "out of order" in by_action.meta.notices[0]
    assert "Time runs backwards" in load(HEADER + "".join(rows[:0:-1])).meta.notices[0]


def test_default_streams_and_the_device_in_the_name(load):
    uses = [(1, 0), (2, 1), (1, 2), (2, 2), (1, 2)]
    rows = "".join(f"{thread},01:00:00.0,allocate,{k + 1}000,8,{handle}\n" for k, (thread, handle) in enumerate(uses))
    trace = load(HEADER + rows, "run.dev3.csv")
    assert trace.events.stream[trace.events.where(Op.ALLOC)].tolist() == [0, 0, 1, 2, 1]
    assert trace.events.has(Flag.PER_THREAD, slice(3)).tolist() == [False, True, True]
    assert set(trace.events.device) == {3}


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_log_is_read_or_refused(load, seed):
    chance = random.Random(seed)
    outcomes = set()
    for _ in range(60):
        data = bytearray(chance.choice([LOG, OLD_HEADER + "Alloc,1,0x10,0,5,9,16,1,0.5,0.6,0.1,a.cu:1\n" * 3]).encode())
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 3)] = chance.choices(
                b'0123456789x,;"\n\r\0.:-e\xff ', k=chance.randint(0, 3)
            )
        try:
            analysis = Analysis(load(bytes(data)))
            outcomes.add(MemorySummary(analysis).to_json()["events"] >= len(analysis.findings))
        except TraceError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
