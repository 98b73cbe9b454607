"""`allotrace top` on real programs that run under the recorder."""

import asyncio
import os
import pty
import select
import subprocess
import sys

import pytest
from in_windows import Pieces
from paths import TESTS
from story import Story

from allotrace.analysis import Analysis, Severity
from allotrace.analysis.findings.suppressions import Policy
from allotrace.errors import TraceError
from allotrace.live import live_analysis
from allotrace.live.app import Top
from allotrace.live.growth import SECOND, Growth
from allotrace.live.live_analysis import LiveAnalysis
from allotrace.live.status import DeviceStatus, Status
from allotrace.live.text import render_once
from allotrace.live.watch import Watch
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.arrow.reader import read_trace
from allotrace.trace.discovery import find_run
from allotrace.trace.schema import PENDING
from allotrace.units import GIB, MIB

RECORDINGS = TESTS / "data/recordings/default"
SET_UP = "block, one, other = cu.malloc(4096), cu.stream(), cu.stream()"
RACE = "[cu.call('cuMemsetD8Async', block, 0, 4096, stream) for stream in (one, other)]"


def watching(folder):
    return Watch(folder, find_run(folder), Policy())


def alarms(findings):
    return [finding.kind for finding in findings if finding.severity != Severity.NOTE]


def test_a_race_and_a_leak_appear_while_the_program_runs(program, obedient, monkeypatch):
    monkeypatch.setattr(live_analysis, "LEAST_LEAK_NS", 0)
    (process := obedient()).do(SET_UP)
    watch = watching(program.folder)
    (status,) = watch.refresh()
    assert status.is_running and not status.findings and status.devices[0].live == 4096

    process.do(RACE)
    assert alarms(watch.refresh()[0].findings) == ["data-race"]
    for _ in range(2):
        process.do("for _ in range(20): cu.malloc(1 << 20); cu.call('cuMemsetD8Async', block, 0, 4096, other)")
        (status,) = watch.refresh()
    assert alarms(status.findings) == ["data-race", "leak"] and status.devices[0].live == 4096 + 40 * MIB

    process.communicate()
    (status,) = watch.refresh()
    wanted = Analysis(program.trace()).findings
    assert not status.is_running and status.events == len(program.trace())
    assert [each.to_json() for each in status.findings] == [each.to_json() for each in wanted]


def test_it_goes_on_after_the_size_cap_has_dropped_what_it_had_not_read(program, obedient):
    (process := obedient(ALLOTRACE_MAX_SIZE="2MiB")).do(SET_UP)
    (watch := watching(program.folder)).refresh()
    process.do(f"cu.steps(1, 50_000); {RACE}")
    (status,) = watch.refresh()
    assert alarms(status.findings) == ["data-race"] and "size cap" in status.notices[0]
    assert status.devices[0].live >= 4096


def test_once_prints_a_running_program_and_leaves(program, obedient, allotrace):
    obedient().do(f"{SET_UP}; {RACE}")
    done = allotrace("top", program.folder / "trace.arrow", "--once")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[1].split()[:2] == ["trace.arrow", "running"]
    assert "4 KiB" in done.stdout and "error[data-race]" in done.stdout


def test_a_finished_run_leads_with_its_worst_process():
    text = render_once(watching(TESTS / "data/dask_skew").refresh(), 3).plain
    assert text.split("\n\n")[1] == "worker 11" and "error[out-of-memory]" in text


def test_an_empty_folder_is_one_line(allotrace):
    done = allotrace("top")
    assert done.returncode == 2 and "holds no trace" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize("name", ["order_idioms-ok", "torch_ddp-ok", "oom_fragmented-ok", "cupy_missing_wait-bug"])
def test_a_recording_fed_in_pieces_ends_with_the_findings_of_the_whole(name):
    trace, live = read_trace(RECORDINGS / f"{name}.arrow"), LiveAnalysis()
    wanted, pieces = Analysis(trace).findings, list(Pieces(trace, len(trace) // 5).pieces())
    for piece in pieces:
        live.add([piece], lambda _: None, LateFacts(), is_last=piece is pieces[-1])
        assert set(alarms(live.findings)) <= set(alarms(wanted))
    assert [each.to_json() for each in live.findings] == [each.to_json() for each in wanted]


def test_a_wait_that_was_still_open_when_it_was_read_raises_no_alarm():
    story, live = Story(), LiveAnalysis()
    one, other, block = story.stream(), story.stream(), story.malloc()
    story.memset(block, one)
    story.sync(one, result=PENDING)
    story.memset(block, other)
    live.add([story.trace()], lambda _: None, LateFacts(), is_last=False)
    assert story.alarms() == ["data-race"] and not live.findings


def growth_of(leaking, seconds=40):
    """Ten steps a second, each with a large temporary. Those in `leaking` seconds also keep 1 MiB."""
    story, growth, live = Story(), Growth(0), LiveAnalysis()
    for step in range(10 * seconds):
        with story.on(time=(step + 1) * SECOND // 10):
            story.free(story.malloc(GIB))
            if step // 10 in leaking:
                story.malloc(MIB)
    for piece in Pieces(story.trace(), 150).pieces():
        live.add([piece], growth.add, LateFacts(), is_last=False)
    return growth.rise, live


def test_growth_is_that_of_what_stays_between_steps():
    rise, live = growth_of(range(40))
    assert (rise.bytes_a_second, rise.seconds) == (10 * MIB, 30)
    assert [name.rpartition(" ")[2] for name, _ in rise.sites] == ["growth_of"] and alarms(live.findings) == ["leak"]
    device = DeviceStatus(0, 0, 0, 0, rise.highest + 600 * MIB, [], [], "", rise)
    assert device.seconds_to_full == 60 and "+10 MiB/s" in render_once([Status("", devices=[device])], 3).plain


@pytest.mark.parametrize("leaking", [(), range(5), range(25)], ids=["never", "in set-up", "until a while ago"])
def test_memory_that_no_longer_grows_has_no_rate(leaking):
    assert growth_of(leaking)[0] is None


def test_a_leak_is_sought_in_the_recent_past_alone(monkeypatch):
    monkeypatch.setattr(live_analysis, "RECENT_EVENTS", 200)
    (finding,) = growth_of(range(40))[1].findings
    assert finding.kind == "leak" and int(finding.message.split()[0]) < 200 and "not counted" in finding.details[-1]


def test_the_screen_shows_the_process_under_the_cursor_and_keeps_its_text():
    statuses = [Status("[bold]one\x1b[2J", notices=["first"]), Status("other", problem="[red]cannot read[/]")]

    async def drive():
        async with (app := Top(lambda: statuses, 0.05, 8)).run_test() as pilot:
            while not app.query_one("DataTable").row_count:
                await pilot.pause()
            await pilot.press("down")
            await pilot.pause(0.15)
            return app.query_one("DataTable").get_row_at(0)[0].plain, str(app.query_one("Static").render())

    assert asyncio.run(drive()) == ("[bold]one\\x1b[2J", "[red]cannot read[/]")


def test_an_error_in_reading_ends_the_screen():
    def read():
        raise TraceError("gone")

    assert str(Top(read, 1, 8).run(headless=True)) == "gone"


def test_in_a_terminal_it_draws_and_quits_on_q():
    leader, follower = pty.openpty()
    command = [sys.executable, "-m", "allotrace", "top", RECORDINGS / "cupy_missing_wait-bug.arrow"]
    process = subprocess.Popen(
        command, stdin=follower, stdout=follower, stderr=follower, env=os.environ | {"LINES": "50"}
    )
    drawn = b""
    while b"data-race" not in drawn:
        assert process.poll() is None, drawn
        drawn += os.read(leader, 1 << 16) if select.select([leader], [], [], 0.1)[0] else b""
    os.write(leader, b"q")
    while process.poll() is None:
        select.select([leader], [], [], 0.1)[0] and os.read(leader, 1 << 16)
    assert process.returncode == 0
    os.close(leader), os.close(follower)
