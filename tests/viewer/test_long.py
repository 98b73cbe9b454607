"""Traces that are too long to hold, with every threshold made tiny."""

import threading

import numpy as np
import pytest
from story import Story

from allotrace.analysis import Analysis
from allotrace.analysis.windows import long_trace
from allotrace.trace.arrow import writer
from allotrace.trace.loading import load_trace
from allotrace.trace.outline import outliner
from allotrace.trace.outlined_trace import OutlinedTrace
from allotrace.trace.schema import Memory

KEPT, SPIKE = 5000, 1 << 20
STEPS = 600


@pytest.fixture(autouse=True)
def tiny(qt, monkeypatch):
    from allotrace.viewer.loading import long_loader, preview

    monkeypatch.setattr(writer, "BATCH_ROWS", 200)
    monkeypatch.setattr(outliner, "STRETCH", 8)
    monkeypatch.setattr(preview, "LONG_EVENTS", 1000)
    monkeypatch.setattr(long_trace, "WINDOW_EVENTS", 1000)
    monkeypatch.setattr(long_loader, "MOST_IN_VIEW", 300)
    monkeypatch.setattr(long_loader, "LEAST_MARGIN", 10)
    monkeypatch.setattr(long_loader, "STILL_SECONDS", 0)


@pytest.fixture(scope="module")
def story():
    """A block that lasts, one spike, a race late on, and at the end the use of a block that was freed at the start."""
    story = Story()
    slab, side = story.pool(), story.stream()
    story.malloc(300, Memory.PINNED)
    story.take(slab, KEPT, story.default)
    story.free(gone := story.take(slab + (1 << 22), 64, story.default))
    for step in range(STEPS):
        block = story.take(slab + (1 << 16), SPIKE if step == 200 else 1000 + step, story.default)
        story.memset(block, side if step == 450 else story.default)
        story.free(block)
        story.sync()
    story.memset(gone, story.default)
    return story


@pytest.fixture
def whole(viewer, story):
    """Opens the story, and gives the analysis of all of it."""
    return Analysis(load_trace(viewer.tell(story)))


def look_at(viewer, start, stop):
    viewer.session.set_view(*viewer.parts.axis.place_of(np.array([start, stop])))
    viewer.settle()


def selected(viewer):
    return viewer.parts.analysis.trace.number(viewer.session.selection.row)


def test_the_whole_run_is_drawn_before_any_event_is_read(viewer, story, monkeypatch, qtbot):
    from allotrace.trace.arrow.trace_file import TraceFile

    release, piece = threading.Event(), TraceFile.piece
    monkeypatch.setattr(TraceFile, "piece", lambda *arguments: release.wait(60) and piece(*arguments))
    monkeypatch.setattr(viewer, "settle", lambda: qtbot.waitUntil(lambda: viewer.parts is not None))
    viewer.tell(story)
    try:
        memory, text = viewer.plots.memory, viewer.window.summary.toPlainText()
        assert memory.live.max() == KEPT + SPIKE and memory.least[len(memory.least) // 2] == KEPT
        assert viewer.painted(memory, viewer.session.theme.dim).sum() > 0
        assert f"{len(story.trace()):,} events" in text and f"({KEPT + SPIKE:,}" in text
        assert "Zoom in to 300 or fewer" in viewer.plots.lanes.notice == viewer.plots.addresses.notice
    finally:
        release.set()


@pytest.mark.parametrize("by_time", [True, False])
def test_the_part_in_view_is_drawn_as_the_whole_trace_would_be(viewer, whole, by_time):
    viewer.session.set_by_time(by_time)
    memory = viewer.plots.memory
    for start in (1500, 1590, 30, len(whole.trace) - 101):
        look_at(viewer, start, start + 100)
        trace = viewer.parts.analysis.trace
        assert len(trace) < 450 and not viewer.plots.lanes.notice and not viewer.plots.addresses.notice
        numbers = trace.numbers[memory.rows]
        assert abs(numbers[0] - start) <= 4 and np.array_equal(memory.live, whole.accounts.live().sample(numbers))
        assert f"{start:,}" in viewer.cells(viewer.window.events.table, "Event")
    viewer.press("0")
    assert memory.least is not None and memory.live.max() == KEPT + SPIKE


def test_the_peak_is_loaded_first_and_is_never_confused_with_that_of_another_part(viewer, whole):
    summary, blocks, peak = viewer.window.summary, viewer.window.blocks, whole.accounts.live().peak_row
    viewer.window.bring_up("Live blocks")
    viewer.settle()
    assert "Held at the peak, by call site" in summary.toPlainText()
    assert viewer.cells(blocks.table, "Made") == [f"{peak:,}", "4"]
    assert blocks.caption.text().startswith("Live at the peak: ")

    look_at(viewer, 2000, 2100)
    assert blocks.caption.text().startswith("Live at the peak of the loaded part: ")
    assert f"({KEPT + SPIKE:,}" in summary.toPlainText() and "by call site" not in summary.toPlainText()
    assert viewer.cells(blocks.table, "Freed")[0] == "not yet"
    viewer.follow(summary, "Go to it")
    assert selected(viewer) == peak and f"Event {peak:,}" in viewer.window.details.toPlainText()


def test_a_click_on_the_outline_or_an_events_number_loads_that_event(viewer, whole):
    memory, peak = viewer.plots.memory, whole.accounts.live().peak_row
    assert len(viewer.search("#2,001")) == 1 and selected(viewer) == 2001
    viewer.click(memory, viewer.point(memory, memory.live.argmax(), memory.height() - 10))
    assert selected(viewer) == peak
    viewer.press("Z", "Right")
    assert selected(viewer) == peak + 1 and not viewer.plots.lanes.notice


def test_the_selection_and_the_colours_stay_when_another_part_is_loaded(viewer, whole):
    look_at(viewer, 1450, 1550)
    before = viewer.parts
    viewer.session.select(block=before.holdings.live_at(before.row_of(1500))[0])
    assert "Uses before the loaded part are not listed" in viewer.window.details.toPlainText()
    look_at(viewer, 750, 850)
    assert viewer.parts is not before and selected(viewer) == 4
    assert viewer.parts.analysis.blocks.size[viewer.session.selection.block] == KEPT
    colours = [{band.name: band.colour for band in parts.holdings.bands} for parts in (before, viewer.parts)]
    assert colours[0] == colours[1]
    viewer.follow(viewer.window.details, "allocate of")
    assert viewer.parts.axis.loaded[0] == 0 and selected(viewer) == 4


def test_a_range_that_is_not_loaded_says_which_events_its_figures_are_for(viewer, whole):
    viewer.session.set_range(viewer.parts.axis.place_of(np.array([1003, 2003])).tolist())
    viewer.settle()
    text, most = viewer.window.summary.toPlainText(), whole.accounts.live().envelope(np.array([1000, 2008]))[1][0]
    assert "Memory in events 1,000 to 2,007" in text and f"({most:,}" in text
    assert viewer.window.events.count.text().endswith("in the loaded part of the selected range")
    viewer.session.set_range(viewer.parts.axis.place_of(np.array([103, 203])).tolist())
    viewer.settle()
    assert "Memory in the selected range" in viewer.window.summary.toPlainText()
    assert viewer.window.events.count.text() == "100 events in the selected range"


def test_another_device_and_grouping_are_followed(viewer, whole):
    viewer.press("M", "G")
    assert viewer.plots.memory.live.max() == viewer.parts.holdings.peak == 300
    assert viewer.parts.holdings.grouping == "stream"


def test_a_file_with_no_outline_fills_in(viewer, story, monkeypatch, qtbot):
    from allotrace.trace import outlined_trace

    release, sections, settle = threading.Event(), OutlinedTrace._sections, viewer.settle

    def halting(*arguments):
        for section in sections(*arguments):
            yield section
            if section.stop == 600:
                release.wait(60)

    monkeypatch.setattr(writer, "outline_of", lambda *_: None)
    monkeypatch.setattr(outlined_trace, "PUBLISHING_SECONDS", 0)
    monkeypatch.setattr(OutlinedTrace, "_sections", halting)
    monkeypatch.setattr(viewer, "settle", lambda: qtbot.waitUntil(lambda: bool(viewer.plots.memory.live.any())))
    viewer.tell(story)
    try:
        qtbot.waitUntil(lambda: "Memory in events 0 to 599" in viewer.window.summary.toPlainText())
        assert "may change" in viewer.window.summary.toPlainText() and viewer.plots.memory.live.max() < SPIKE
        look_at(viewer, 300, 400)
        qtbot.waitUntil(lambda: not viewer.plots.lanes.notice)
        viewer.session.set_view(2000, 2100)
        assert viewer.plots.lanes.notice == "The file has not been read this far yet."
    finally:
        release.set()
    settle()
    assert not viewer.plots.lanes.notice and f"({KEPT + SPIKE:,}" in viewer.window.summary.toPlainText()
    assert viewer.window.bar.axis.isEnabled()


def test_a_damaged_batch_gets_a_sentence_in_place_of_its_events(viewer, story, monkeypatch):
    from allotrace.errors import TraceError
    from allotrace.trace.arrow.trace_file import TraceFile

    def piece(file, index, real=TraceFile.piece):
        if index == 10:
            raise TraceError("story.arrow is corrupt")
        return real(file, index)

    monkeypatch.setattr(TraceFile, "piece", piece)
    viewer.tell(story)
    look_at(viewer, 2050, 2100)
    assert viewer.plots.lanes.notice == "story.arrow is corrupt"
    look_at(viewer, 300, 400)
    assert not viewer.plots.lanes.notice


def test_the_findings_are_the_whole_traces_and_each_loads_its_part(viewer, whole):
    assert viewer.parts.findings == whole.findings
    late_use, race = viewer.parts.findings[:2]
    lanes, details = viewer.plots.lanes, viewer.window.details
    viewer.press("N", "N")
    assert selected(viewer) == race.ops[0].event and not lanes.notice
    assert {"1. use", "2. free", "missing wait"} <= {tag.text for tag in lanes.tags}
    assert viewer.parts.analysis.blocks.size[viewer.session.selection.block] == 1450
    table = viewer.window.events.table
    assert table.viewport().rect().intersects(table.visualRect(table.currentIndex()))

    # Its free lies at the other end of the trace.
    viewer.press("Shift+N")
    use, free = late_use.ops[:2]
    assert selected(viewer) == use.event and [tag.text for tag in lanes.tags] == ["1. use"]
    assert f"test_long.py:{free.stack[0].line} in story" in details.toPlainText()
    viewer.follow(details, "deallocate")
    assert selected(viewer) == free.event and viewer.session.selection.finding is late_use


def test_a_part_that_is_asked_for_is_cut_without_the_rest_and_can_be_replayed(viewer, whole, monkeypatch):
    from allotrace.analysis.model.part import Part
    from allotrace.viewer.loading.preview import Reading

    viewer.window.bring_up("What if")
    assert "too long to replay" in viewer.window.what_if.table._notice
    monkeypatch.setenv("ALLOTRACE_WHOLE_EVENTS", "1000")
    monkeypatch.setattr(long_trace, "WINDOW_EVENTS", 200)
    viewer.window.bring_up("Events")
    viewer.session.loader.open(Reading(viewer.session.path, Part(events=(1700, 1900))))
    viewer.settle()
    assert not viewer.session.long and len(viewer.parts.analysis.events) < 600
    assert viewer.cells(viewer.window.events.table, "Event")[::199] == ["1,700", "1,899"]
    viewer.session.set_by_time(False)
    viewer.press("N")
    race = whole.findings[1]
    assert selected(viewer) == race.ops[0].event and viewer.session.view[0] < race.ops[0].event < viewer.session.view[1]

    monkeypatch.setattr("allotrace.viewer.panels.what_if.MOST_EVENTS_UNASKED", 0)
    viewer.window.bring_up("What if")
    viewer.window.what_if._try("pool")
    viewer.settle()
    assert viewer.window.what_if.trials["pool"].result.findings[0].ops[0].event == race.ops[0].event
