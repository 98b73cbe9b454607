"""Snapshots as JSON and as pages, folders of them, and the files that are only mistaken for ours."""

import gzip
import json
import pickle

import pytest
from paths import TESTS

from allotrace.analysis import Analysis
from allotrace.errors import TraceError
from allotrace.trace.discovery import find_run
from allotrace.trace.importers import json_file
from allotrace.trace.loading import load_trace
from allotrace.units import GIB, MIB

PROFILES = TESTS / "data" / "profiles"
PAGE = (PROFILES / "rank0.html").read_bytes()


def snapshot(size=20 * MIB, device=0):
    frames = [{"filename": "/app/caf\udce9\U0001f400.py", "line": 3, "name": "step"}]
    block = {"address": 1 << 40, "size": size, "requested_size": size, "state": "active_allocated", "frames": frames}
    segment = {"device": device, "address": 1 << 40, "total_size": size, "stream": 0, "blocks": [block]}
    return {"segments": [segment], "device_traces": []}


@pytest.fixture
def opened(tmp_path):
    def load(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return Analysis(load_trace(tmp_path / "file"))

    return load


@pytest.mark.parametrize("document", [snapshot(), snapshot()["segments"]], ids=["whole", "segments"])
@pytest.mark.parametrize(
    "pack", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))], ids=["plain", "packed"]
)
def test_a_snapshot_as_json(opened, document, pack):
    assert opened(pack("\n " + json.dumps(document))).accounts.live().peak == 20 * MIB


def test_a_page_of_trace_plot(opened):
    counted, accounts = json.loads((PROFILES / "rank0.truth.json").read_text()), opened(PAGE).accounts
    assert (accounts.live().peak, accounts.reserved().peak) == (counted["peak_requested"], counted["peak_reserved"])


def test_a_log_may_have_a_title_that_looks_like_another_format(opened):
    log = "Thread,Time,Action,Pointer,Size,Stream\n1,10:00:00.000001,allocate,0x1000,512,0\n"
    for title in ('{"job": 7}', "<!-- run 7 -->", "NVIDIA-SMI 580"):
        assert opened(f"{title}\n{log}").accounts.live().peak == 512


REFUSED = {
    "Nsight Systems report": b"NVIDIA Tegra Profiler Report 2025@1@1",
    "Nsight Compute report": b"NVR\0\x08\0\0\0",
    "Nsight Systems and nvprof": b"SQLite format 3\0\x10\0",
    "memray capture": b"\x04\x22\x4d\x18\x40\x40\xc0\x78\x01\0\0\xfa\x04memray\0",
    "pprof profile": gzip.compress(b"\x0a\x04\x08\x01\x10\x02\x0a\x04\x08\x03\x10\x04"),
    "XPlane profile": b"\x0a\xe1\x07\x08\x01\x12\x09/host:CPU",
    "RMM's debug log": "[ 1][10:00:00:000001][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
    "memory_summary": "|====|\n|   PyTorch CUDA memory summary, device ID 0   |\n",
    "nvidia-smi": "timestamp, memory.used [MiB]\n",
    "memory timeline, which": "[[-1, 1, 20971520, 7]]",
    "picture of": "<html>\n<head><title>GPU Memory Timeline HTML</title></head>",
    "holds no PyTorch snapshot": "<!DOCTYPE html><title>allotrace</title>",
    "holds 2 snapshots": PAGE + PAGE,
    "snapshot in .* cut short": PAGE[:9000],
    "would run code": '<script>local_files = [{"base64": "gARjb3MKc3lzdGVtCi4="}]',
    "Chrome or Perfetto trace": '{"traceEvents": [{"ph": "X", "name": "a"}]}',
    "only `allotrace diff`": '{"events": 1, "peak_live_bytes": 0}',
    "a command's results": '{"findings": []}',
    "neither a torch.profiler": '{"model_type": "llama"}',
    "is cut short": '{"traceEvents": [{"ph": "X",',
    "not valid JSON": '{"traceEvents": [}',
    "segments are not a list": '{"segments": 3}',
    "empty or nested containers": '{"segments": [' + "[]," * 5000 + "[]]}",
    "nests far deeper": '{"segments": ' + "[         " * 200_000,
    "out of range": '{"segments": [{"address": 1' + "0" * 5000 + "}]}",
    "200 times its size": gzip.compress(b'{"segments": [' + b" " * (32 * MIB), 6),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause(opened, cause):
    with pytest.raises(TraceError, match=cause):
        opened(REFUSED[cause])


@pytest.mark.parametrize("start", [b'{"segments": ', b"<html>"])
def test_a_file_over_the_limit_is_refused_unread(tmp_path, start):
    with (tmp_path / "file").open("wb") as file:
        file.write(start + b" " * 4096)
        file.truncate(json_file.MAX_BYTES + GIB)
    with pytest.raises(TraceError, match="larger than 4 GiB"):
        load_trace(tmp_path / "file")


def save_ranks(folder, *names):
    for number, name in enumerate(names):
        (folder / name).write_bytes(pickle.dumps(snapshot(20 * MIB * (number + 1), number)))


def test_a_folder_of_snapshots_is_one_run(allotrace, tmp_path):
    save_ranks(tmp_path, "rank2_memory.pickle", "rank10_memory.pickle")
    (tmp_path / "rank2_memory.pickle.gz").write_bytes(gzip.compress((tmp_path / "rank2_memory.pickle").read_bytes()))
    (tmp_path / "rank2.html").write_bytes(PAGE)
    (tmp_path / "optimizer.pickle").write_bytes(pickle.dumps({"state": {}}))
    (tmp_path / "config.json").write_text('{"segments": 4}')
    summary = json.loads(allotrace("summary", ".", "--json", "-j1").stdout)
    peaks = [(process["name"], process["peak_live_bytes"]) for process in summary["processes"]]
    assert (peaks, summary["peak_live_bytes"]) == ([("rank 2", 20 * MIB), ("rank 10", 40 * MIB)], 40 * MIB)


def test_a_rank_that_left_an_empty_file_is_missed_aloud(allotrace, tmp_path):
    save_ranks(tmp_path, "rank0.pickle")
    (tmp_path / "rank1.pickle").touch()
    done = allotrace("check", ".", "-j1")
    assert done.returncode == 2 and "Left out: rank1.pickle is empty" in done.stdout


def test_files_that_share_a_rank_go_by_their_names(tmp_path):
    save_ranks(tmp_path, *(names := ["rank0_step1.pickle", "rank0_step2.pickle"]))
    assert [process.name for process in find_run(tmp_path).processes] == names


def test_profiles_say_their_own_ranks(tmp_path):
    for name, rank in (("node_77.pt.trace.json", 1), ("node_78.pt.trace.json", 0)):
        (tmp_path / name).write_text(json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": []}))
    found = [(process.name, process.path.name) for process in find_run(tmp_path).processes]
    assert found == [("rank 0", "node_78.pt.trace.json"), ("rank 1", "node_77.pt.trace.json")]
