"""`shrink` and `allotrace.open` on a run of several processes."""

import json

import pytest
from workers import at, save, worker

import allotrace as api
from allotrace.errors import UserError
from allotrace.units import MIB


@pytest.fixture(autouse=True)
def run(tmp_path):
    """Worker 1 frees twice. Worker 2 overruns a block, and would race under a pool."""
    stories = [worker(number) for number in range(3)]
    blocks = [story.malloc(MIB, **at(3)) for story in stories]
    side = stories[2].stream()
    stories[2].memset(blocks[2], side, size=2 * MIB, **at(4))
    stories[2].launch(side, blocks[2], **at(5))
    for story, block in zip(stories, blocks, strict=True):
        story.free(block, **at(6))
    stories[1].free(blocks[1], result=1, **at(7))
    stories[2].memset(stories[2].malloc(MIB, **at(8)), stories[2].default, **at(9))
    return save(tmp_path / "run", *stories)


@pytest.mark.parametrize("replay", [[], ["--mr", "pool"]])
def test_shrink_numbers_findings_as_the_report_on_the_folder_does(allotrace, replay):
    command = ["replay", "--backend", "model"] if replay else ["check"]
    report = json.loads(allotrace(*command, "run", "--json", *replay).stdout)
    findings = (report["results"][0] if replay else report)["findings"]
    assert len(findings) >= 2
    for number, finding in enumerate(findings, 1):
        shrunk = json.loads(allotrace("shrink", "run", "--json", "--finding", number, *replay).stdout)
        assert (shrunk["trace"], shrunk["finding"]["ops"]) == (finding["trace"], finding["ops"])


def test_shrink_names_the_process(allotrace):
    assert "events of worker 1 still show it" in allotrace("shrink", "run", "--finding", "invalid-free").stdout


def test_open_gives_the_runs_findings_and_report(allotrace, run, monkeypatch):
    monkeypatch.chdir(run.parent)  # a report gives paths from the current folder
    (run / "trace.5.arrow").write_text("ARROW1")
    opened = api.open(run)
    assert [f.to_json() for f in opened.findings] == json.loads(allotrace("check", run, "--json").stdout)["findings"]
    assert opened.report() + "\n" == allotrace("check", run).stdout
    assert "trace.5.arrow" in opened.limits[-1]


def test_open_gives_each_process(run):
    opened = api.open(run)
    assert list(opened.processes) == ["worker 0", "worker 1", "worker 2"]
    assert (opened.meta.worker, opened.processes["worker 1"].meta.worker) == ("0", "1")
    assert opened.processes["worker 0"].findings == []
    assert opened.blocks["process"].to_pylist() == ["worker 0", "worker 1", "worker 2", "worker 2"]
    failed = [row for row in opened.events.to_pylist() if row["result"]]
    assert [(row["process"], row["event"]) for row in failed] == [("worker 1", 3)]
    assert opened.stack(3, "worker 1")[0].line == 7
    with pytest.raises(UserError, match="workers 0-2"):
        opened.stack(3)
