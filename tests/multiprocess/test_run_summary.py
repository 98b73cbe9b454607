"""One report for many processes."""

import json

import pytest
from paths import TESTS
from workers import EPOCH, at, fail, save, worker

from allotrace.cli._runs import summarize_run
from allotrace.multiprocess.merge_findings import run_findings
from allotrace.trace.discovery import find_run
from allotrace.trace.schema import Memory, Op
from allotrace.units import GIB, MIB


def whole(folder):
    return summarize_run(find_run(folder), None, None, findings=True)


def alarms(folder):
    return [finding for finding in run_findings(whole(folder)) if finding.severity != "note"]


def busy(number, size=MIB, double_frees=0):
    story = worker(number)
    story.add(Op.MARK_BEGIN, label="task join", value=1)
    block = story.malloc(size, **at(3))
    story.free(block, **at(4))
    for _ in range(double_frees):
        story.free(block, result=1, **at(5))
    return story


@pytest.mark.parametrize(
    ("having", "line"),
    [
        (range(8), "in all 8 processes; shown for worker 0, where it came first"),
        ([5], "only in worker 5, of 8 processes"),
        (range(1, 8), "in 7 of 8 processes: all but worker 0; shown for worker 1, where it came first"),
        ([1, 2, 3, 6], "in 4 of 8 processes: workers 1-3, 6; shown for worker 1, where it came first"),
    ],
)
def test_a_shared_finding_appears_once_and_says_who_has_it(tmp_path, having, line):
    save(tmp_path, *(busy(number, double_frees=number in having) for number in range(8)))
    (finding,) = [finding for finding in alarms(tmp_path) if finding.kind == "invalid-free"]
    assert (finding.count, finding.details[:2]) == (len(having), (line, "during task join"))
    assert finding.to_json()["trace"] == str(tmp_path / f"trace.{100 + min(having)}.arrow")


def test_a_process_that_has_a_finding_far_more_often_is_named(tmp_path):
    save(tmp_path, *(busy(number, double_frees=30 if number == 2 else 1) for number in range(3)))
    assert "worker 2 stands out: it has this 30 times, and the others' median is 1" in alarms(tmp_path)[0].details


@pytest.mark.parametrize(
    ("peaks", "unusual"),
    [
        ([100, 100, 400, 110], ["worker 2"]),
        ([100, 10, 100, 110], ["worker 1"]),
        ([100, 120, 90, 110], []),
        ([0, 100, 100], []),
        ([1, 4, 16, 64, 256], ["worker 4"]),
    ],
)
def test_the_process_that_differs_stands_out(tmp_path, peaks, unusual):
    save(tmp_path, *(busy(number, peak * MIB) for number, peak in enumerate(peaks)))
    assert list(whole(tmp_path).outliers) == unusual


def test_summary_is_one_short_report(allotrace, tmp_path):
    save(tmp_path, *(busy(number, (40 if number == 11 else 10) * MIB) for number in range(16)))
    lines = [" ".join(line.split()) for line in allotrace("summary", ".").stdout.splitlines()]
    assert lines[0] == "A run of 16 processes" and len(lines) < 30
    assert "worker 11 40 MiB 40 MiB 0 B 1 0 <- 4.0 times the others' median peak" in lines
    assert {"40 MiB 10 MiB task join", "40 MiB 10 MiB job.py:3 in main"} <= set(lines)


@pytest.mark.parametrize(
    ("neighbour", "cause"),
    [
        ({}, "other-process"),
        ({"card": "another"}, "capacity"),
        ({"ended": EPOCH + 500}, "capacity"),
        ({"started": EPOCH + 2000}, "capacity"),
        ({"memory": Memory.MANAGED}, "capacity"),
    ],
)
def test_a_neighbour_is_to_blame_only_if_it_held_that_card_then(tmp_path, neighbour, cause):
    """The driver did not say how much was free, so one trace alone could not tell."""
    meta = {"card": "shared", "ended": EPOCH + 5000, **neighbour}
    memory = meta.pop("memory", Memory.DEVICE)
    hog, victim = worker(0, **meta), worker(1, "shared")
    hog.malloc(12 * GIB, memory, time=10)
    victim.malloc(2 * GIB, time=900)
    fail(victim, 4 * GIB, free=0, time=1000)
    assert [finding.cause for finding in victim.findings() if finding.cause] == ["capacity"]
    (finding,) = alarms(save(tmp_path, hog, victim))
    assert finding.cause == cause
    assert ("12 GiB of the card is held by worker 0" in finding.message) == (cause == "other-process")


def test_a_small_neighbour_does_not_take_the_blame_for_a_stranger_or_for_a_pools_own_limit(tmp_path):
    small, starved, capped = worker(0, "shared", ended=EPOCH + 5000), worker(1, "shared"), worker(2, "shared")
    small.malloc(GIB, time=10)
    fail(starved, 4 * GIB, free=GIB, time=1000)
    pool = capped.pool(size=256 * MIB)
    capped.take(pool, 250 * MIB)
    fail(capped, 100 * MIB, free=GIB, pool=pool.pool, time=2000, **at(20))
    first, second = alarms(save(tmp_path, small, starved, capped))
    assert (first.cause, "outside this trace" in first.message) == ("other-process", True)
    assert first.details[-1].startswith("held on this card by the run's other processes: worker 0 1 GiB")
    assert second.cause == "capacity"


def test_an_unreadable_trace_loses_nothing_else_and_does_not_pass(allotrace, tmp_path):
    save(tmp_path, busy(0), busy(1))
    (tmp_path / "trace.5.arrow").write_bytes((tmp_path / "trace.100.arrow").read_bytes()[:-100])
    check, summary = allotrace("check", "."), allotrace("summary", ".", "--json")
    assert (check.returncode, "Left out: trace.5.arrow is cut short" in check.stdout) == (2, True)
    report = json.loads(summary.stdout)
    assert (summary.returncode, report["allocations"], report["complete"], len(report["unreadable"])) == (
        0,
        2,
        False,
        1,
    )


def test_suppressions_and_fail_on_apply_to_a_folder(allotrace, tmp_path):
    save(tmp_path, busy(0, double_frees=1), busy(1, double_frees=1))
    assert [allotrace("check", ".", *flags).returncode for flags in ([], ["--fail-on", "never"])] == [1, 0]
    (tmp_path / "hide.toml").write_text('[[suppress]]\nstack = "job.py:5"')
    done = allotrace("check", ".", "--suppressions", "hide.toml")
    assert (done.returncode, "no findings (1 suppressed)" in done.stdout) == (0, True)


def test_one_trace_mentions_the_others_and_keeps_its_json_clean(allotrace, tmp_path):
    save(tmp_path, *map(busy, range(3)))
    done = allotrace("check", "trace.101.arrow", "--json")
    assert json.loads(done.stdout)["findings"] == []
    assert done.stderr == "This is worker 1. Its run also has workers 0, 2. For all 3: allotrace check .\n"


@pytest.mark.parametrize(("same_task", "severity"), [(False, "error"), (True, "note")])
def test_the_next_tasks_success_is_no_recovery(same_task, severity):
    story = worker(0)
    pool = story.pool(size=256 * MIB)
    story.add(Op.MARK_BEGIN, label="task join", value=1)
    fail(story, 300 * MIB, free=GIB, pool=pool.pool)
    if not same_task:
        story.add(Op.MARK_END, value=1), story.add(Op.MARK_BEGIN, label="task join", value=2)
    story.launch(story.default, story.take(pool, 100 * MIB, **at(9)), **at(9))
    assert [finding.severity for finding in story.findings() if finding.cause] == [severity]


@pytest.mark.parametrize(("a_task_each", "severities"), [(True, ["note"]), (False, ["warning"])])
def test_results_that_a_worker_keeps_are_not_called_a_leak(a_task_each, severities):
    story = worker(0, from_start=False)
    for step in range(200):
        if a_task_each or step == 0:
            story.add(Op.MARK_END, value=step - 1), story.add(Op.MARK_BEGIN, label="task load", value=step)
        scratch = story.malloc(MIB, **at(2))
        story.launch(story.default, story.malloc(MIB, **at(3)), scratch, **at(4))
        story.free(scratch)
    assert [finding.severity for finding in story.findings()] == severities


def test_a_real_cluster_in_which_one_worker_ran_out_of_memory(allotrace):
    """Four of the 16 traces of docs/examples/dask_join.py --skew, from an H100."""
    folder = TESTS / "data/dask_skew"
    (finding,) = run_findings(whole(folder))
    assert (finding.severity, finding.cause, finding.processes) == ("error", "capacity", ("worker 11",))
    text = allotrace("check", folder).stdout
    assert "during task join" in text and "dask_join.py:29 in join" in text and "worker 11 stands out" in text
    (card,) = json.loads(allotrace("summary", folder, "--json").stdout)["cards"]
    assert (len(card["processes"]), card["peak_reserved_bytes"]) == (4, None)
