"""The plots, driven by mouse and keys and judged by their pixels."""

import numpy as np
import pytest
from story import Story

from allotrace.trace.schema import NONE, Memory, Op, Result
from allotrace.units import MIB


@pytest.fixture
def qt_core(qt):
    from PySide6 import QtCore

    return QtCore


def test_the_wheel_zooms_every_plot_around_the_mouse_and_a_drag_pans(viewer, training):
    viewer.open(training)
    plots, point = viewer.plots, viewer.point(viewer.plots.memory, 300, 80)
    (low, high), under = viewer.session.view, plots.memory.place_at(300)
    viewer.wheel(plots.memory, point, 4)
    assert np.ptp(viewer.session.view) < (high - low) / 3
    assert plots.memory.place_at(300) == pytest.approx(under)

    viewer.drag(plots.lanes, point, viewer.point(plots.lanes, 200, 80))
    assert plots.memory.place_at(200) == pytest.approx(under)
    assert all(np.array_equal(pane.edges, plots.memory.edges) for pane in (plots.lanes, plots.addresses, plots.ruler))

    viewer.click(plots.overview, viewer.point(plots.overview, plots.overview.area.width() / 2, 20))
    assert sum(viewer.session.view) == pytest.approx(low + high, rel=0.01)


def test_keys_make_the_same_moves(viewer, training):
    viewer.open(training)
    session, whole = viewer.session, viewer.session.view
    viewer.press("W", "W")
    zoomed = session.view
    assert np.ptp(zoomed) == pytest.approx(np.ptp(whole) * 0.36)
    viewer.press("D")
    assert session.view[0] > zoomed[0]
    viewer.press("A", "0")
    assert session.view == whole
    viewer.press("Backspace")
    assert session.view == pytest.approx(zoomed)

    peak = viewer.parts.accounts.live().peak_row
    viewer.press("P")
    life = session.selection.life
    assert (session.selection.row, life.alloc) == (peak, peak)
    viewer.press("Ctrl+Right", "Ctrl+Right")
    assert session.selection.row == life.free
    viewer.press("Left")
    assert session.selection.row == life.free - 1
    streams, row = viewer.parts.analysis.events.stream, life.free + 1
    viewer.press("Right", "Right", "Shift+Right")
    assert session.selection.row == row + 1 + np.argmax(streams[row + 1 :] == streams[row])
    viewer.press("Z")
    assert np.ptp(viewer.plots.lanes.edges) < 40
    viewer.press("Esc")
    assert session.selection.row == NONE


def test_every_key_has_one_meaning(viewer):
    keys = [key.toString() for action in viewer.window.menus.actions.values() for key in action.shortcuts()]
    assert "" not in keys
    assert len(keys) == len(set(keys))


def test_a_spike_of_one_event_is_drawn_at_every_zoom_and_a_click_finds_it(viewer):
    story = Story()
    pool = story.pool(size=64 * MIB)
    for turn in range(6000):
        story.free(story.take(pool, 60 * MIB if turn == 4321 else MIB))
    viewer.tell(story)
    memory, addresses, blue = viewer.plots.memory, viewer.plots.addresses, viewer.session.theme.bands[0]
    spike = viewer.parts.accounts.live().peak_row
    # The peak's own dashed line covers half of its pixels.
    for _ in range(8):
        assert memory.live.max() == 60 * MIB
        assert viewer.painted(memory, blue)[: int(memory.y_of(50 * MIB))].any()
        assert viewer.painted(addresses, blue)[: addresses.height() // 4].any()
        viewer.session.zoom(0.3, float(viewer.parts.axis.start(spike)))
    viewer.press("0")
    viewer.click(memory, viewer.at_row(memory, spike, memory.height() - 20))
    assert viewer.session.selection.row == spike


def test_lanes_show_calls_and_waits_and_a_click_selects(viewer):
    from allotrace.trace.ops import Family

    story = Story()
    a, b = story.stream(), story.stream()
    block = story.malloc()
    launch = story.launch(a, block, kernel="produce")
    wait = story.follow(b, a)
    story.launch(b, block)
    viewer.tell(story)
    lanes = viewer.plots.lanes
    names = [lane.name.partition(" made at ")[0] for lane in viewer.parts.lanes]
    assert names == ["1st stream", "2nd stream", "thread 1"]
    assert any("host's calls" in entry.text for entry in viewer.plots.titled["Streams and threads"].legend.entries)
    assert list(viewer.parts.waits.wait[lanes.arrows]) == [wait]
    point = viewer.in_lane(launch)
    assert viewer.painted(lanes, viewer.session.theme.kind(Family.LAUNCH))[point.y(), point.x() - lanes.gutter]

    before = lanes.grab().toImage()
    viewer.move(lanes, point)
    assert lanes.grab().toImage() != before
    assert viewer.session.selection.row == NONE
    viewer.click(lanes, point)
    assert (viewer.session.selection.row, viewer.session.selection.block) == (launch, 0)
    assert viewer.window.events.table.currentIndex().row() == launch
    viewer.click(lanes, viewer.in_lane(wait))
    viewer.follow(viewer.window.details, "cudaEventRecord")
    assert viewer.session.selection.row == wait - 1


def test_a_lone_failure_shows_in_a_crowded_lane(viewer):
    story = Story()
    for turn in range(5000):
        story.launch(0, result=Result.INVALID_VALUE if turn == 777 else 0)
    viewer.tell(story)
    lanes = viewer.plots.lanes
    assert "merged" in lanes.remark
    (y, *_), (x, *_) = np.nonzero(viewer.painted(lanes, viewer.session.theme.error))
    viewer.click(lanes, viewer.point(lanes, x, y + 2))
    assert viewer.session.selection.row == 778


def test_many_lanes_scroll_to_the_selection(viewer):
    story = Story()
    last = [story.launch(story.stream()) for _ in range(300)][-1]
    viewer.tell(story)
    assert len(viewer.plots.lanes.shown) < 30
    viewer.search(f"#{last}")
    assert 299 in viewer.plots.lanes.shown


def test_the_address_map_shows_holes_and_reuse(viewer, qt_core):
    story = Story()
    pool = story.pool(size=8 * MIB)
    first = story.take(pool, 2 * MIB)
    story.take(pool + 6 * MIB, 2 * MIB)
    story.free(first)
    story.take(pool, MIB)
    last = story.sync()
    viewer.tell(story)
    pane, height = viewer.plots.addresses, viewer.plots.addresses.height()
    for row, eighths, block in ((2, 1, 1), (last, 7, 2), (last, 0.5, 3), (last, 1.5, 0), (last, 4, 0)):
        point = viewer.at_row(pane, row, height * (1 - eighths / 8)) + qt_core.QPoint(2, 0)
        viewer.press("Esc")
        colour = viewer.session.theme.bands[viewer.parts.holdings.colour[block]]
        assert viewer.painted(pane, colour)[point.y() - 9 : point.y() + 10, point.x() - pane.gutter].any(), block
        viewer.click(pane, point)
        assert viewer.session.selection.block == block
    viewer.wheel(pane, viewer.point(pane, 100, height - 1), 3, qt_core.Qt.KeyboardModifier.ControlModifier)
    assert pane.positions[1] < 3 * MIB
    viewer.press("0")
    assert pane.positions == (0, 8 * MIB)


def test_a_crowded_address_map_is_the_same_picture_from_another_thread(viewer, training, monkeypatch):
    viewer.open(training)
    viewer.press("W")
    pane, colour = viewer.plots.addresses, viewer.session.theme.bands[2]
    threaded = viewer.painted(pane, colour)[:-30]
    assert "merged" in pane.remark
    monkeypatch.setattr("allotrace.viewer.plots.address_map.MOST_AT_ONCE", 10**9)
    pane.refresh()
    assert threaded.any()
    assert np.array_equal(threaded, viewer.painted(pane, colour)[:-30])
    assert pane.remark == ""


def test_a_range_filters_the_other_panes_says_so_and_clears(viewer, qt_core):
    story = Story()
    story.free(story.malloc(9 * MIB))
    start = story.add(Op.MARK_BEGIN, label="epoch 1")
    story.free(story.malloc(2 * MIB))
    end = story.add(Op.MARK_END, label="epoch 1")
    story.malloc(4 * MIB)
    viewer.tell(story)
    window, memory = viewer.window, viewer.plots.memory
    shift, back = qt_core.Qt.KeyboardModifier.ShiftModifier, qt_core.QPoint(5, 0)
    viewer.press("Ctrl+6")

    def check():
        assert list(window.events.table.content.items) == list(range(start, end + 1))
        assert viewer.cells(window.groups, "Allocated in all") == ["2 MiB"]
        assert "Peak live: 2 MiB" in window.summary.toPlainText()
        assert "4 events" in window.bar.range.text()

    viewer.drag(memory, viewer.at_row(memory, start, 90) - back, viewer.at_row(memory, end, 90) + back, shift)
    check()
    viewer.press("T")
    assert not viewer.parts.axis.by_time
    check()
    viewer.press("Esc")
    assert sorted(viewer.cells(window.groups, "Allocated in all")) == ["2 MiB", "4 MiB", "9 MiB"]
    assert window.bar.range.text() == ""
    viewer.click(memory, viewer.at_row(memory, start + 1, 6))  # the marked range
    check()


def test_a_run_that_is_mostly_idle_opens_in_event_order(viewer):
    story = Story()
    story.malloc(time=10**7)
    for _ in range(50):
        story.launch(0)
    viewer.tell(story)
    assert viewer.window.bar.axis.currentText() == "Event order"
    assert viewer.parts.axis.text(20, 10) == "#20 · 10.0000190 s"
    viewer.press("T")
    assert np.ptp(viewer.session.view) > 10**10


def test_a_huge_pool_does_not_flatten_its_blocks(viewer):
    story = Story()
    story.take(story.pool(size=8192 * MIB), MIB)
    story.sync()
    viewer.tell(story)
    memory, blue = viewer.plots.memory, viewer.session.theme.bands[0]
    assert "Off the scale (R): reserved, 8 GiB" in memory.remark
    for pane in (memory, viewer.plots.addresses):
        assert viewer.painted(pane, blue).any(axis=1).mean() > 0.5
    viewer.press("R")
    assert (memory.remark, viewer.painted(memory, blue).any(axis=1).mean() < 0.1) == ("", True)


def test_each_device_and_pool_has_its_own_curve(viewer):
    story = Story()
    story.take(story.pool(size=16 * MIB), 5 * MIB)
    story.malloc(MIB)
    story.malloc(3 * MIB, device=1)
    story.malloc(2 * MIB, Memory.PINNED)
    viewer.tell(story)
    seen = {}
    for _ in range(5):
        memory = viewer.plots.memory
        seen[viewer.window.bar.scope.currentText()] = (memory.live.max() // MIB, memory.reserved.max() // MIB)
        viewer.press("M")
    assert seen == {
        "Device 0 (Test card)": (6, 17),
        "Device 0 (Test card): outside pools": (1, 1),
        "Device 0 (Test card): rmm pool": (5, 16),
        "Device 1": (3, 3),
        "Pinned host memory": (2, 2),
    }
