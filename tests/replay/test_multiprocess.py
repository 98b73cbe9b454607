"""`replay` and `fit` on a whole run."""

import json
import pickle

import pytest
from workers import EPOCH, at, save, worker

from allotrace.analysis.findings.suppressions import Policy
from allotrace.replay.multiprocess import _fit
from allotrace.replay.opening import Settings
from allotrace.units import MIB


def holding(number, *sizes, card=None, **meta):
    story = worker(number, card, **{"ended": EPOCH + 10**6, **meta})
    blocks = [story.malloc(size * MIB, time=100 + index, **at(3)) for index, size in enumerate(sizes)]
    for block in blocks:
        story.free(block, time=5000)
    return story


def answer(allotrace, *arguments):
    done = allotrace(*arguments, "--backend", "model", "--json")
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_an_allocator_fits_only_if_it_fits_every_process(allotrace, tmp_path):
    save(tmp_path, holding(0, 10), holding(1, 10, 90), holding(2, 20), worker(3))
    status, report = answer(allotrace, "replay", ".", "--mr", "pool,initial=64MiB,max=64MiB", "--mr", "cuda")
    small, plain = report["results"]
    assert (status, small["ok"], plain["ok"], plain["peak_live_bytes"]) == (1, False, True, 100 * MIB)
    assert small["error"].endswith("(only in worker 1, of 3 processes)") and small["failed_event"] == 2
    assert [process["ok"] for process in small["processes"]] == [True, False, True]
    assert [(f["kind"], f["processes"]) for f in small["findings"]] == [("out-of-memory", ["worker 1"])]


def test_a_race_that_every_process_would_have_appears_once(allotrace, tmp_path):
    stories = [worker(number) for number in range(3)]
    for story in stories:
        side, block = story.stream(), story.malloc(MIB, **at(3))
        story.launch(side, block, **at(4))
        story.free(block, **at(5))
        story.memset(story.malloc(MIB, **at(6)), story.default, **at(7))
    save(tmp_path, *stories)
    (result,) = answer(allotrace, "replay", ".", "--mr", "pool")[1]["results"]
    races = [finding for finding in result["findings"] if finding["kind"] == "free-race"]
    assert [(race["count"], len(race["processes"])) for race in races] == [(3, 3)]


@pytest.mark.parametrize(("second", "ok"), [({}, False), ({"started": EPOCH + 10**7}, True), ({"card": "other"}, True)])
def test_processes_on_one_card_at_one_time_are_added_up(allotrace, tmp_path, second, ok):
    save(tmp_path, holding(0, 60, card="shared"), holding(1, 60, **{"card": "shared", **second}))
    (result,) = answer(allotrace, "replay", ".", "--mr", "cuda", "--device-memory", "100MiB")[1]["results"]
    assert (result["ok"], result["peak_reserved_bytes"]) == (ok, (60 if ok else 120) * MIB)


@pytest.mark.parametrize(("mr", "card", "outcome"), [("cuda", "100MiB", "fails"), ("managed", "50MiB", "refused")])
def test_the_table_tells_a_crowded_card_from_a_refusal(allotrace, tmp_path, mr, card, outcome):
    save(tmp_path, holding(0, 60, card="shared"), holding(1, 60, card="shared"))
    report = allotrace("replay", ".", "--backend", "model", "--mr", mr, "--device-memory", card).stdout
    assert [mr, "model", outcome] in [line.split()[:3] for line in report.splitlines()]


def test_fit_gives_one_pool_for_all_and_a_card_for_those_that_share_it(allotrace, tmp_path):
    save(tmp_path, holding(0, 10, card="shared"), holding(1, 10, 30, card="shared"), holding(2, 20), worker(3))
    status, report = answer(allotrace, "fit", ".", "--mr", "pool", "--mr", "cuda")
    pool, plain = report["fits"]
    assert (status, pool["pool_bytes"], pool["card_bytes"], plain["card_bytes"]) == (0, 40 * MIB, 80 * MIB, 50 * MIB)
    assert answer(allotrace, "replay", ".", "--mr", pool["mr"])[1]["results"][0]["ok"]
    assert any("needs most is worker 1" in notice for notice in report["notices"])


@pytest.mark.parametrize("command", ["replay", "fit"])
def test_a_sweep_of_one_trace_is_the_same_in_several_processes(allotrace, tmp_path, command):
    save(tmp_path, holding(0, 10, 5))
    serial, spread = (answer(allotrace, command, ".", "--mr", "pool", "--mr", "torch", "-j", jobs) for jobs in "12")
    assert serial == spread


def test_the_only_process_sends_back_nothing_that_grows_with_its_trace():
    def sent(blocks):
        answers = _fit(holding(0, *[1] * blocks).trace(), ["cuda"], Settings("model", Policy()), is_alone=True)
        return len(pickle.dumps(answers))

    assert sent(1000) < sent(10) + 100


def test_an_unreadable_trace_is_named_and_does_not_pass(allotrace, tmp_path):
    save(tmp_path, holding(0, 10))
    (tmp_path / "trace.5.arrow").write_text("ARROW1")
    status, report = answer(allotrace, "replay", ".", "--mr", "cuda")
    assert status == 2 and "Left out: trace.5.arrow" in report["results"][0]["notices"][-1]
