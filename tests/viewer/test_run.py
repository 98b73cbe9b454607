"""Whole runs, two runs side by side, and what the command line asks to see."""

import numpy as np
import pytest
from paths import ROOT
from workers import at, fail, save, worker

from allotrace.units import GIB, MIB

DASK = ROOT / "tests/data/dask_skew"


def on_show(page):
    return not page.visibleRegion().isEmpty()


def test_a_run_opens_on_its_overview_with_the_failed_process_selected(viewer):
    viewer.open(DASK)
    window, session, table = viewer.window, viewer.session, viewer.window.run.table
    assert (
        on_show(table.viewport())
        and viewer.cells(table, "Process")[0] == "worker 11"
        and table.currentIndex().row() == 0
    )
    assert viewer.cells(table, "Findings, worst first") == ["error: out-of-memory", *["no findings"] * 3]
    assert (session.path.name, session.selection.finding.kind) == ("trace.worker-11.arrow", "out-of-memory")

    viewer.click(table, table.visualRect(table.content.index(2, 0)).center())
    assert session.run.names[session.path] == viewer.cells(table, "Process")[2]
    assert "worker 11: error: out-of-memory" in window.summary.toPlainText()
    viewer.press("O")
    colours = session.overlay_colours()
    assert colours.pop("worker 11") == session.theme.error and set(colours.values()) == {session.theme.dim}
    assert viewer.painted(viewer.plots.memory, session.theme.error).any()


def test_one_trace_of_a_run_says_so_and_leads_to_the_others(viewer):
    viewer.open(DASK / "trace.worker-0.arrow")
    summary = viewer.window.summary
    assert "This is worker 0, of 4 processes" in summary.toPlainText() and not viewer.session.run.overview
    viewer.follow(summary, "Check the others")
    assert on_show(viewer.window.run)
    viewer.follow(summary, "worker 11")
    assert viewer.session.selection.finding.kind == "out-of-memory"


def test_256_processes(viewer, tmp_path):
    stories = [worker(number) for number in range(256)]
    for number, story in enumerate(stories):
        block = story.malloc(12 * GIB if number in (7, 200) else GIB + number * MIB, **at(3))
        if number in (90, 200):
            fail(story, 20 * GIB, GIB, time=1000 - 2 * number)
        story.free(block, **at(4))
    viewer.open(save(tmp_path / "run", *stories))
    page, table = viewer.window.run, viewer.window.run.table
    names = viewer.cells(table, "Process")
    assert len(names) == 256 and names[:4] == ["worker 200", "worker 90", "worker 7", "worker 255"]
    viewer.press("O")
    legend = [entry.text for entry in viewer.plots.titled["Memory over time"].legend.entries if entry.is_line]
    assert legend[1:] == ["worker 90, live", "worker 7, live", "workers 246-255, live"]

    viewer.sort(table, "Process")
    assert viewer.cells(table, "Process")[:3] == ["worker 0", "worker 1", "worker 2"]
    assert table.viewport().rect().intersects(table.visualRect(table.currentIndex()))
    page.query.setText("out-of-memory")
    assert viewer.cells(table, "Process") == ["worker 90", "worker 200"]
    viewer.click(table, table.visualRect(table.content.index(0, 0)).center())
    assert (viewer.parts.holdings.peak, viewer.session.selection.finding.kind) == (GIB + 90 * MIB, "out-of-memory")


def program(size, double_free=False, **meta):
    story = worker(0, **meta)
    blocks = [story.malloc(10 * MIB, **at(3)), story.malloc(size * MIB, **at(4))]
    for block in blocks:
        story.free(block, **at(9))
    if double_free:
        story.free(blocks[0], result=1, **at(10))
    return story


def test_two_runs_side_by_side(viewer, tmp_path):
    from PySide6.QtGui import QColor, QImage

    before = save(tmp_path / "before", program(20, complete=False))
    viewer.tell(program(50, double_free=True))
    page, theme = viewer.window.compare, viewer.session.theme
    viewer.window.compare_with(before)
    viewer.settle()
    assert page.caption.text() == (
        "Before: before is incomplete. Peak live: 30 MiB → 60 MiB (+30 MiB). Findings: 1 new (invalid-free), 0 fixed."
    )
    assert [viewer.cells(page.table, title) for title in ("Call site", "Change")] == [["job.py:4 in main"], ["+30 MiB"]]
    image = page.curves.grab().toImage().convertToFormat(QImage.Format.Format_RGB32)
    pixels = np.frombuffer(image.constBits(), np.uint32).reshape(image.height(), -1)
    low, high = ((pixels[36:] == QColor(colour).rgb()).sum(axis=0).max() for colour in (theme.other, theme.dim))
    assert high == pytest.approx(2 * low, abs=3) and low > 20
    viewer.click(page.table, page.table.visualRect(page.table.content.index(0, 0)).center())
    assert viewer.session.selection.block == 1

    viewer.window.compare_with(tmp_path / "absent.arrow")
    viewer.settle()
    assert "No such file" in page.problem and page.comparison is None


def start(viewer, **wishes):
    from allotrace.viewer.start import Start

    for _ in Start(**wishes).steps(viewer.window, is_picture=True):
        viewer.settle()


def test_a_finding_is_numbered_as_in_check_and_shown_in_its_own_process(viewer, tmp_path):
    from allotrace.cli.view import PANES

    first, second = worker(0), worker(1)
    fail(first, 20 * GIB, GIB)
    block = second.malloc(MIB, time=50)
    second.free(block), second.free(block, result=1)
    viewer.open(save(tmp_path / "run", first, second))
    start(viewer, finding="2", pane="live-blocks")
    assert (viewer.session.run.names[viewer.session.path], viewer.session.selection.finding.kind) == (
        "worker 1",
        "invalid-free",
    )
    assert on_show(viewer.window.blocks)
    assert list(PANES) == [name.lower().replace(" ", "-") for name in viewer.window.docks]


@pytest.mark.usefixtures("qt")
def test_a_screenshot_takes_a_finding_a_pane_and_a_range(allotrace, tmp_path):
    from PySide6.QtGui import QColor, QImage

    from allotrace.viewer.theme import LIGHT, ORANGE

    story = worker(0)
    story.free(story.malloc(GIB, **at(3)))
    block = story.malloc(MIB, **at(4))
    story.free(block), story.free(block, result=1)
    save(tmp_path / "run", story)
    wishes = ["--finding", "invalid-free", "--pane", "flame-graph", "--events", "3:"]
    done = allotrace("view", "run", "--screenshot", "shot.png", *wishes)
    assert (done.returncode, done.stderr) == (0, "")
    image = QImage(str(tmp_path / "shot.png")).convertToFormat(QImage.Format.Format_RGB32)
    pixels = np.frombuffer(image.constBits(), np.uint32).reshape(image.height(), -1)
    # The finding is lit, the range has one call site, and there are no events' rows where the flame graph is.
    assert (pixels == QColor(LIGHT.error).rgb()).any() and not (pixels == QColor(ORANGE).rgb()).any()
    assert (pixels[-200:] == QColor(LIGHT.stripe).rgb()).mean() < 0.01
