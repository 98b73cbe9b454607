import json

import pytest
from programs import RMM_LOG, pipeline, safe_until_pooled

from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.loading import load_trace
from allotrace.units import GIB

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def traces(tmp_path):
    write_trace(safe_until_pooled()[0].trace(), tmp_path / "bug.arrow")
    write_trace(pipeline().trace(), tmp_path / "clean.arrow")


def test_replay_prints_the_contracts_json(allotrace):
    done = allotrace("replay", RMM_LOG, "--mr", "pool,initial=256MiB,max=8GiB", "--mr", "cuda", "--json", **NO_GPU)
    pool, cuda = json.loads(done.stdout)["results"]
    assert done.returncode == 1
    assert (pool["mr"], pool["backend"], pool["ok"]) == ("pool,initial=256MiB,max=8GiB", "model", False)
    assert pool["peak_reserved_bytes"] == 4.125 * GIB
    assert pool["findings"][0]["ops"][0]["event"] == pool["failed_event"]
    assert (cuda["ok"], cuda["failed_event"], cuda["findings"]) == (True, None, [])


def test_replay_compares_allocators_in_one_table_and_saves_each(allotrace, tmp_path):
    done = allotrace("replay", "bug.arrow", "--mr", "cuda", "--mr", "pool,initial=1MiB", "-o", "out.arrow", **NO_GPU)
    rows = [line.split() for line in done.stdout.splitlines() if " fits " in line]
    assert [" ".join(row) for row in rows] == [
        "cuda model fits ~16 GiB 512 KiB - 0% 5 2 no findings",
        "pool,initial=1MiB model fits ~16 GiB 1 MiB 512 KiB 0% 1 0 1 error",
    ]
    assert "ran on a model" in done.stdout
    assert "story.launch(reader, result, data" in done.stdout
    assert done.returncode == 1
    assert load_trace(tmp_path / "out-1.arrow").meta.settings["replay.mr"] == "cuda"
    assert "free-race" in allotrace("check", "out-2.arrow").stdout


def test_replay_defaults_to_the_recorded_allocator(allotrace):
    done = allotrace("replay", "clean.arrow", "--backend", "model", "--json")
    assert (done.returncode, json.loads(done.stdout)["results"][0]["mr"]) == (0, "pool,initial=64MiB")


def test_fit_prints_the_lines_to_use(allotrace):
    done = allotrace("fit", "clean.arrow")
    assert done.returncode == 0
    assert "PoolMemoryResource(mr, initial_pool_size=2 << 20, maximum_pool_size=2 << 20)" in done.stdout
    fits = json.loads(allotrace("fit", "clean.arrow", "--mr", "torch", "--json").stdout)["fits"]
    assert [(found["mr"], found["ok"], found["card_bytes"]) for found in fits] == [("torch", True, 2 << 20)]


def test_shrink_never_overwrites_unasked(allotrace, tmp_path):
    (tmp_path / "reproducer.py").write_text("mine")
    done = allotrace("shrink", "bug.arrow", "--mr", "pool", "--finding", "free-race", "--save-trace", "small.arrow")
    assert done.returncode == 0
    assert (tmp_path / "reproducer.py").read_text() == "mine"
    assert "PoolMemoryResource" in (tmp_path / "reproducer-2.py").read_text()
    assert "free-race" in allotrace("check", "small.arrow").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["replay", "bug.arrow", "--mr", "pol"], "Did you mean pool"),
        (["replay", "bug.arrow", "--backend", "cpu"], "no backend named"),
        (["replay", "bug.arrow", "--backend", "gpu"], "cannot replay on a GPU"),
        (["replay", "bug.arrow", "--confirm"], "cannot confirm races"),
        (["replay", "bug.arrow", "--device-memory", "0"], "above 0"),
        (["replay", "bug.arrow", "-o", "bug.arrow"], "is the input"),
        (["replay", "bug.arrow", "-o", "nowhere/out.arrow"], "folder that exists"),
        (["shrink", "clean.arrow"], "give --mr"),
        (["shrink", "bug.arrow", "--mr", "pool", "--finding", "9"], "1 (free-race)"),
        (["shrink", "bug.arrow", "-o", "bug.arrow"], "is the input"),
    ],
)
def test_wrong_usage_gets_one_line(allotrace, arguments, cause):
    done = allotrace(*arguments, **NO_GPU)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
