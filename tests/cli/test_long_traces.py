"""Each command prints the same of a trace that it reads a window at a time."""

import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from paths import TESTS
from typer.testing import CliRunner

from allotrace.analysis.windows import long_trace
from allotrace.analysis.windows.opening import WHOLE_SETTING
from allotrace.cli import make_app
from allotrace.trace.arrow import writer
from allotrace.trace.arrow.reader import read_trace

RECORDINGS = TESTS / "data/recordings/default"


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    """Saves a recording as trace.arrow, and gives what a command made of it whole and then in windows."""
    monkeypatch.chdir(tmp_path)
    closed, close = [], long_trace.close_window
    monkeypatch.setattr(long_trace, "close_window", lambda window: closed.append(1) or close(window))

    def run(name, *arguments, read=lambda done: (done.exit_code, done.stdout)):
        trace = read_trace(RECORDINGS / f"{name}.arrow")
        monkeypatch.setattr(writer, "BATCH_ROWS", len(trace) // 4)
        monkeypatch.setattr(long_trace, "WINDOW_EVENTS", len(trace) // 4)
        writer.write_trace(trace, "trace.arrow")
        results = []
        for most in (len(trace), len(trace) - 1):
            assert not closed
            done = CliRunner().invoke(make_app(arguments[0]), arguments, env={WHOLE_SETTING: str(most)})
            assert done.exit_code < 2, done.output
            results.append(read(done))
        assert closed
        return results

    return run


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("torch_missing_record_stream-bug", "check trace.arrow"),
        ("cupy_missing_wait-bug", "check trace.arrow --json --max-peak 1KiB"),
        ("oom_fragmented-bug", "check trace.arrow --json"),
        ("oom_idle_pool-bug", "summary trace.arrow --at failure"),
        ("leak_each_step-bug", "summary trace.arrow"),
        ("leak_each_step-bug", "diff trace.arrow trace.arrow --json"),
        ("torch_missing_record_stream-bug", "check trace.arrow --json --events -20:"),
        ("leak_each_step-bug", "check trace.arrow --events -200:-100"),
        ("leak_each_step-bug", "summary trace.arrow --events -200:-100"),
        ("leak_each_step-bug", "summary trace.arrow --json --time -0.001s:"),
    ],
)
def test_reports(both_ways, name, arguments):
    whole, in_windows = both_ways(name, *arguments.split())
    assert in_windows == whole


def test_perfetto(both_ways, tmp_path):
    def read(_):
        records = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
        threads = {each["tid"]: each["args"]["name"] for each in records if each["name"] == "thread_name"}
        return sorted(json.dumps(each | {"tid": each["ph"] == "X" and threads[each["tid"]]}) for each in records)

    whole, in_windows = both_ways("roles_training-ok", "export", "trace.arrow", "-o", "out.json", "--force", read=read)
    assert in_windows == whole


@pytest.mark.parametrize(("table", "key"), [("events", "event"), ("blocks", "block")])
def test_parquet(both_ways, table, key):
    arguments = "export", "trace.arrow", "-o", "out.parquet", "--table", table, "--force"
    whole, in_windows = both_ways("roles_training-ok", *arguments, read=lambda _: pq.read_table("out.parquet"))
    assert in_windows.schema == whole.schema
    assert sorted(in_windows.to_pylist(), key=lambda row: row[key]) == whole.to_pylist()


def test_rmm_log(both_ways, tmp_path):
    arguments = "export", "trace.arrow", "-o", "out.csv", "--force"
    whole, in_windows = both_ways("oom_fragmented-bug", *arguments, read=lambda _: (tmp_path / "out.csv").read_text())
    assert in_windows == whole and "allocate failure" in whole


def test_a_shared_cards_peak_is_called_an_estimate(both_ways, tmp_path):
    other = read_trace(RECORDINGS / "leak_each_step-bug.arrow")
    writer.write_trace(replace(other, meta=replace(other.meta, pid=1)), tmp_path / "trace.1.arrow")
    whole, in_windows = both_ways("leak_each_step-bug", "summary", ".", "--jobs", "1")
    assert "is an estimate" in in_windows[1] and "is an estimate" not in whole[1]


def test_the_setting_must_be_a_number(allotrace):
    done = allotrace("check", RECORDINGS / "leak_each_step-bug.arrow", **{WHOLE_SETTING: "many"})
    assert done.returncode == 2 and f"{WHOLE_SETTING} is 'many'" in done.stderr
