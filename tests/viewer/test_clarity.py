"""What the window shows is true, and can be read: each figure once, each colour with one meaning, no label covered."""

import subprocess
from itertools import combinations

import numpy as np
import pytest
from paths import ROOT
from story import Story
from workers import at

from allotrace.trace.ops import Family
from allotrace.trace.schema import Flag
from allotrace.units import KIB, MIB
from allotrace.viewer.missing_libraries import debian_package, why_no_window

RECORDINGS = ROOT / "tests/data/recordings/default"


def test_every_pane_gives_one_figure_for_a_sites_share_of_a_ranges_peak(viewer):
    story = Story()
    story.malloc(90 * MIB, **at(3))
    start = story.sync()
    story.free(story.malloc(10 * MIB, **at(3)))
    end = story.sync()
    story.malloc(500 * MIB, **at(4))
    viewer.tell(story)
    viewer.session.set_range(tuple(viewer.parts.axis.start(np.array([start, end]))))
    window = viewer.window
    viewer.press("Ctrl+6")
    assert "100 MiB 100%, 2 blocks" in window.summary.toPlainText()
    figures = [
        viewer.cells(window.groups, title) for title in ("Live at the peak", "Live at the end", "Allocated in all")
    ]
    assert figures == [["100 MiB"], ["90 MiB"], ["10 MiB"]]
    viewer.press("Ctrl+7")
    assert window.flame.caption.text() == "Live at the peak of the selected range: 100 MiB in 2 blocks"


def test_a_click_on_a_band_selects_a_block_of_that_band(viewer):
    story = Story()
    for line in range(1, 9):
        story.malloc((100 - line) * MIB, **at(line))
    story.malloc(2 * KIB, **at(20))
    last = story.sync()
    viewer.tell(story)
    memory, holdings = viewer.plots.memory, viewer.parts.holdings
    for band, colour in enumerate(viewer.session.theme.bands[:7]):
        x = int(memory.x_of_row(viewer.parts, last)) + 4
        viewer.click(memory, viewer.point(memory, x, np.median(np.flatnonzero(viewer.painted(memory, colour)[:, x]))))
        block = viewer.session.selection.block
        assert holdings.colour[block] == band and viewer.parts.analysis.blocks.size[block] > 90 * MIB
        viewer.press("Esc")


@pytest.mark.parametrize("blocks_a_pixel", [2, 3.7, 8])
def test_sites_of_equal_size_get_equal_shares_of_the_address_map(viewer, blocks_a_pixel):
    story, pane = Story(), viewer.plots.addresses
    count = int(pane.height() * blocks_a_pixel)
    pool = story.pool(size=count * MIB)
    for number in range(count):
        story.take(pool + number * MIB, MIB, **at(number % 2 + 1))
    last = story.sync(time=count * 11 // 10)
    viewer.tell(story)
    x = int(pane.x_of_row(viewer.parts, last))
    first, second = (viewer.painted(pane, colour)[:, x] for colour in viewer.session.theme.bands[:2])
    assert 0.4 < first.sum() / pane.height() < 0.6 and (first | second).all()
    for band, rows in enumerate((first, second)):
        viewer.click(pane, viewer.point(pane, x, np.flatnonzero(rows)[20]))
        assert viewer.parts.holdings.colour[viewer.session.selection.block] == band


def test_blocks_older_than_the_trace_are_a_state_and_no_ramp(viewer):
    story = Story(source="torch-snapshot", ordered=False, from_start=False)
    for _ in range(50):
        story.malloc(MIB, flags=Flag.IMPLICIT)
    viewer.tell(story)
    memory = viewer.plots.memory
    assert set(memory.live) == {0, 50 * MIB} and (memory.live > 0).mean() > 0.98
    assert "with no history" in viewer.window.summary.toPlainText() and "no calls" in viewer.plots.lanes.notice

    story.malloc(MIB)
    viewer.tell(story)
    viewer.press("T")
    assert set(memory.live) == {0, 50 * MIB, 51 * MIB}
    assert "snapshot, 1 event" in viewer.window.summary.toPlainText()


@pytest.mark.parametrize("size", [(1366, 768), (2560, 1440)])
def test_a_findings_labels_cover_nothing_and_the_missing_wait_is_at_its_arrow(viewer, size):
    viewer.window.resize(*size)
    viewer.window.reset_layout()
    lanes = viewer.plots.lanes
    for name in ("torch_missing_record_stream", "cupy_missing_wait", "cached_block_event_race"):
        viewer.open(RECORDINGS / f"{name}-bug.arrow")
        viewer.press("N")
        finding = viewer.session.selection.finding
        for _ in range(3):
            lanes.grab()
            tags, calls = (
                [tag.box for tag in lanes.tags],
                lanes.boxes_of(viewer.parts, [op.event for op in finding.ops]),
            )
            assert not any(a.intersects(b) for a, b in combinations(tags, 2))
            assert not any(tag.intersects(other) for tag in tags for other in [*calls, *lanes.names])
            arrow = lanes.arrow_between(*lanes.boxes_of(viewer.parts, list(finding.missing_wait)))
            (label,) = (tag for tag in lanes.tags if tag.text == "missing wait")
            assert label.about == arrow.center()
            assert label.box.adjusted(-100, -25, 100, 25).contains(label.about)
            viewer.session.zoom(2)


@pytest.mark.usefixtures("qt")
def test_no_colour_has_two_meanings():
    from allotrace.viewer.theme import THEMES

    for theme in THEMES.values():
        calls = [theme.kind(kind) for kind in Family if kind != Family.FAILED]
        colours = [*theme.bands, *calls, *theme.overlays, theme.error, theme.warning]
        assert len(set(colours)) == len(colours)


def test_a_small_screen_shows_enough_rows_and_every_line_number(viewer):
    from PySide6.QtWidgets import QStyleOptionViewItem

    viewer.window.resize(1366, 768)
    viewer.window.reset_layout()
    story = Story()
    story.malloc(**at(1234, "a_function_with_a_long_name", f"/app/{'a_long_name_' * 5}.py"))
    viewer.tell(story)
    for key, table, row, column in (
        ("Ctrl+5", viewer.window.events.table, 1, 4),
        ("Ctrl+6", viewer.window.groups, 0, 0),
    ):
        viewer.press(key)
        assert table.viewport().height() // table.rowHeight(0) >= 7 and not table.horizontalScrollBar().isVisible()
        option, cell = QStyleOptionViewItem(), table.content.index(row, column)
        option.rect = table.visualRect(cell)
        table.itemDelegateForColumn(column).initStyleOption(option, cell)
        assert option.text.endswith(".py:1234") and "…" in option.text
    assert viewer.window.size().toTuple() == (1366, 768)


def test_the_library_that_is_really_missing_is_named(tmp_path):
    absent, plugin = tmp_path / "libxcb-absent.so.4", tmp_path / "libqxcb.so"
    for output, flags in ((absent, [f"-Wl,-soname,{absent.name}"]), (plugin, ["-Wl,--no-as-needed", absent])):
        subprocess.run(["g++", "-shared", "-o", output, *flags, "-xc", "/dev/null"], check=True)
    messages = [
        "From 6.5.0, xcb-cursor0 or libxcb-cursor0 is needed to load the Qt xcb platform plugin.",
        'Could not load the Qt platform plugin "xcb" in "" even though it was found.',
    ]
    assert why_no_window(messages, tmp_path).endswith(
        "lacks libxcb-absent.so.4. On Debian or Ubuntu: apt install libxcb-absent4."
    )
    no_display = why_no_window([messages[0], "could not connect to display :7", messages[1]], tmp_path / "whole")
    assert no_display == "could not connect to display :7. Check the display."
    libraries = ("libxkbcommon-x11.so.0", "libEGL.so.1", "libglib-2.0.so.0")
    assert list(map(debian_package, libraries)) == ["libxkbcommon-x11-0", "libegl1", "libglib2.0-0"]
