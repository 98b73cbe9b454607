"""The page of a trace that is read a window at a time must show what that of the whole would."""

from functools import partial

import numpy as np
import pytest
from in_windows import long_trace
from paths import TESTS
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.memory.groupings import group_blocks
from allotrace.analysis.windows import long_trace as windows
from allotrace.analysis.windows.opening import open_analysis
from allotrace.report.html import races
from allotrace.report.html.pictures import gather_pictures, summarize_with_pictures
from allotrace.trace.arrow import writer
from allotrace.trace.loading import load_trace

POINTS = 37


def test_each_point_of_the_chart_is_the_highest_moment_of_its_stretch():
    whole = Analysis(load_trace(TESTS / "data/recordings/default/roles_training-ok.arrow"))
    last = long_trace(whole.trace, len(whole.trace) // 4).analyse(partial(gather_pictures, points=POINTS))
    mine, right = (summarize_with_pictures(each, POINTS)[1] for each in (last, whole))
    assert mine.flame == right.flame and mine.memory["bands"].keys() == right.memory["bands"].keys()

    edges, live, reserved = (np.cumsum(mine.memory[name]) for name in ("edges", "live", "reserved"))
    assert edges[-1] == len(whole.trace) and len(live) <= POINTS
    assert np.array_equal(live, whole.accounts.live().envelope(edges)[1])
    assert np.array_equal(reserved, whole.accounts.reserved().envelope(edges)[1])
    for point in np.flatnonzero(live):
        rows = np.arange(*edges[point : point + 2])
        blocks = whole.accounts.live_at(rows[whole.accounts.live().sample(rows).argmax()])
        groups = {group.name: group.bytes for group in group_blocks(whole, blocks, "site")}
        for band in mine.memory["bands"]["site"]:
            assert sum(band["steps"][: point + 1]) == groups.get(band["name"], 0)
    assert [band["name"] for band in mine.memory["bands"]["role"]] == [b["name"] for b in right.memory["bands"]["role"]]


@pytest.fixture
def racy(tmp_path, monkeypatch):
    """A race in the middle of many waits, on a block that was made at the start."""
    monkeypatch.setenv("ALLOTRACE_WHOLE_EVENTS", "100")
    monkeypatch.setattr(writer, "BATCH_ROWS", 100)
    monkeypatch.setattr(windows, "WINDOW_EVENTS", 100)
    story = Story()
    slab, side = story.pool(), story.stream()
    block = story.take(slab, stream=story.default)
    for step in range(100):
        story.follow(side, story.default)
        story.free(story.malloc(1000 + step)) if step < 50 else story.sync()
        if step == 60:
            story.memset(block, side)
            story.free(block)
    writer.write_trace(story.trace(), tmp_path / "racy.arrow")
    return tmp_path / "racy.arrow"


def test_a_race_is_drawn_with_the_waits_around_it(racy, monkeypatch):
    right = summarize_with_pictures(load_trace(racy), POINTS)[1].races
    with open_analysis(racy, partial(gather_pictures, points=POINTS)) as last:
        assert not last.past.is_whole and summarize_with_pictures(last, POINTS)[1].races == right
        monkeypatch.setattr(races, "NEAR_EVENTS", 20)
        [near], [far] = summarize_with_pictures(last, POINTS)[1].races.values(), right.values()
    assert near.calls == far.calls and near.is_partial and not far.is_partial


@pytest.mark.parametrize("part", [(), ("--events", "250:400")])
def test_the_command_names_the_same_events_either_way(racy, allotrace, monkeypatch, part):
    def page(whole_events):
        monkeypatch.setenv("ALLOTRACE_WHOLE_EVENTS", whole_events)
        assert allotrace("report", racy, "-o", racy.with_name("page.html"), *part).returncode == 0
        return racy.with_name("page.html").read_text()

    long, whole = page("100"), page("1000000")
    assert "missing wait" in long
    assert (
        long.partition("<article")[2].partition("</article")[0]
        == whole.partition("<article")[2].partition("</article")[0]
        != ""
    )
    assert not part or long.partition('"edges":')[2][:100] == whole.partition('"edges":')[2][:100] != ""
