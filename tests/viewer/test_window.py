"""Opening, cancelling, bad files, and what is remembered."""

import threading
import weakref

import numpy as np
import pytest
from paths import ROOT
from story import Story

from allotrace.analysis import Analysis
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.schema import Op
from allotrace.trace.stacks import Frame
from allotrace.units import MIB

SAMPLES = ROOT.parent / "shared/samples"


def small():
    story = Story()
    story.free(story.malloc(3 * MIB))
    return story


def visit_everything(viewer):
    viewer.press("N", "Z", "P", "Ctrl+Right", "Shift+Right", "Right", "L", "[", "T", "W", "Shift+W", "M", "]")
    viewer.press(*(f"Ctrl+{number}" for number in (2, 1, 6, 7, 8, 9, 0, 5)), "Ctrl+B", "Esc", "0")
    for pane in (viewer.plots.memory, viewer.plots.lanes, viewer.plots.addresses):
        for x in (0, 300, pane.area.width() - 1):
            viewer.move(pane, viewer.point(pane, x, pane.height() / 2))
            pane.grab()
            viewer.click(pane, viewer.point(pane, x, pane.height() / 2))
    assert viewer.complaint() is None
    assert not viewer.parts or viewer.parts.stopped == ""


def test_it_opens_on_a_summary(viewer):
    assert "File > Open" in viewer.window.summary.toPlainText()
    visit_everything(viewer)
    viewer.press("Ctrl+2")
    viewer.tell(small())
    assert not viewer.window.summary.viewport().visibleRegion().isEmpty()
    assert "Peak live: 3 MiB (3,145,728 bytes)" in viewer.window.summary.toPlainText()
    assert viewer.window.windowTitle() == "story.arrow - allotrace"


def test_on_a_small_screen_details_share_a_column_and_come_forward(viewer):
    viewer.window.resize(1200, 720)
    viewer.window.reset_layout()
    viewer.tell(small())
    assert viewer.window.size().toTuple() == (1200, 720)
    assert viewer.plots.memory.area.width() > 650
    assert viewer.window.details.viewport().visibleRegion().isEmpty()
    viewer.follow(viewer.window.summary, "test_window.py")
    assert not viewer.window.details.viewport().visibleRegion().isEmpty()


def test_pictures_come_before_findings_and_cancel_keeps_them(viewer, qtbot, training, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Analysis, "findings", property(lambda _: release.wait(60) and []))
    viewer.window.open(training)
    status = viewer.window.status
    qtbot.waitUntil(lambda: "Checking" in status.text.text(), timeout=60_000)
    assert viewer.plots.memory.live.max() == viewer.parts.holdings.peak > 0
    assert status.progress.isVisible()
    viewer.click(status.cancel, status.cancel.rect().center())
    release.set()
    assert "cancelled" in viewer.window.findings.toPlainText()
    assert (viewer.plots.memory.notice, status.progress.isVisible()) == ("", False)
    viewer.press("F5")
    assert viewer.parts.findings == []


def test_cancel_stops_the_reading_and_keeps_the_open_trace(viewer, qtbot, monkeypatch):
    path, ended = viewer.tell(small()), threading.Event()

    def endless(_, progress, part):
        try:
            while not ended.wait(0.01):
                progress(0.4)
        finally:
            ended.set()

    monkeypatch.setattr("allotrace.viewer.loading.preview.load_trace", endless)
    viewer.window.open(path.with_name("huge.arrow"))
    qtbot.waitUntil(lambda: viewer.window.status.progress.value() == 40)
    viewer.press("Esc")
    assert ended.wait(30)
    assert (viewer.session.path, viewer.parts.stopped, viewer.complaint()) == (path, "", None)


def test_a_large_file_shows_its_start_first_and_the_user_keeps_their_place(viewer, qtbot, training, monkeypatch):
    from allotrace.viewer.loading import preview

    release, load = threading.Event(), preview.load_trace
    monkeypatch.setattr(preview, "LARGE_BATCHES", 2)
    monkeypatch.setattr(preview, "HEAD_BATCHES", 1)
    monkeypatch.setattr(preview, "load_trace", lambda *arguments: release.wait(60) and load(*arguments))
    viewer.window.open(training)
    qtbot.waitUntil(lambda: viewer.parts is not None, timeout=60_000)
    assert viewer.window.bar.range.text() == "Showing only the first 131,072 events"
    assert viewer.plots.memory.live.any()
    viewer.session.select(block=5000)
    viewer.session.zoom(0.01)
    view = viewer.session.view
    release.set()
    viewer.settle()
    assert len(viewer.parts.analysis.events) >= 200_000
    assert (viewer.session.view, viewer.session.selection.block, viewer.window.bar.range.text()) == (view, 5000, "")


@pytest.mark.parametrize(("cut", "cause"), [(0, "is empty"), (300, "cut short"), (None, "No such file")])
def test_a_bad_file_gets_a_dialog_and_loses_nothing(viewer, cut, cause):
    from PySide6.QtCore import Qt

    good = viewer.tell(small())
    bad = good.with_name("<b>bad.arrow")
    if cut is not None:
        bad.write_bytes(good.read_bytes()[:cut])
    viewer.open(bad)
    box = viewer.complaint()
    assert cause in box.text() and "<b>bad.arrow" in box.text()
    assert box.textFormat() == Qt.TextFormat.PlainText
    assert (viewer.session.path, viewer.window.recent_files()) == (good, [good])


def test_text_from_a_trace_is_never_markup(viewer):
    from PySide6.QtCore import Qt
    from PySide6.QtWidgets import QLabel

    markup = "<img src='x.png'><a href='y'>z</a>"
    story = Story(command=[markup], notices=[markup + "\x1b[2J"])
    story.add(Op.MARK_BEGIN, label=markup)
    story.add(Op.ALLOC, markup, address=4096, size=MIB, frames=[Frame("a.py", 1, markup)])
    viewer.tell(story, "a&b.arrow")
    viewer.press("P")
    window = viewer.window
    for page in (window.summary, window.details):
        assert markup in page.toPlainText()
        assert "<img" not in page.toHtml()
    assert markup + "\\x1b[2J" in window.summary.toPlainText()
    cell = window.events.table.content.index(2, 2)
    assert cell.data().startswith(markup)
    assert "<img" not in cell.data(Qt.ItemDataRole.ToolTipRole)
    assert all(label.textFormat() == Qt.TextFormat.PlainText for label in window.findChildren(QLabel))
    window.menus.recent.aboutToShow.emit()
    assert window.menus.recent.actions()[0].text().endswith("a&&b.arrow")


def test_a_closed_trace_is_let_go(viewer, training):
    viewer.open(training)
    old = [weakref.ref(part) for part in (viewer.parts.analysis.events.time, viewer.parts.holdings)]
    visit_everything(viewer)
    viewer.press("P")
    viewer.tell(small())
    assert [reference() for reference in old] == [None, None]


def test_empty_panes_say_why(viewer, tmp_path):
    write_trace(TraceBuilder().build(), tmp_path / "nothing.arrow")
    viewer.open(tmp_path / "nothing.arrow")
    assert viewer.plots.lanes.notice == "This trace has no events."
    visit_everything(viewer)

    story = Story(complete=False)
    story.launch(0)
    viewer.tell(story)
    assert viewer.plots.memory.notice == viewer.plots.addresses.notice == "This trace has no allocations."
    assert "Incomplete" in viewer.window.summary.toPlainText()
    visit_everything(viewer)


def test_absurd_values_do_not_stop_it(viewer):
    story = Story()
    story.add(Op.ALLOC, address=2**64 - 256, size=2**64 - 1, stream=2**31 - 3, thread=-(2**31), device=1023)
    story.add(Op.ALLOC, address=0, size=0, device=-1)
    story.add(Op.ALLOC, size=2**64 - 1, result=2, device=1023)
    story.add(Op.MARK_END, label="never begun", time=2**51)
    viewer.tell(story)
    visit_everything(viewer)


def test_a_runs_processes_are_switched_and_overlaid_on_one_clock(viewer, tmp_path):
    def worker(rank, size, started, run="job"):
        story = Story(run=run, pid=100 + rank, started=started, settings={"RANK": str(rank)})
        story.free(story.malloc(size * MIB, time=40), time=60)
        story.sync(time=100)
        return viewer.tell(story, f"trace.{rank}.arrow")

    worker(7, 64, 1, run="an earlier job")
    assert not viewer.window.bar.processes.choice.isVisible()
    paths = [worker(0, 2, 10**9), worker(1, 8, 10**9 + 30_000), worker(10, 4, 10**9)]
    viewer.open(tmp_path)
    choice, memory = viewer.window.bar.processes.choice, viewer.plots.memory
    assert viewer.session.path in paths
    assert [choice.itemText(index) for index in range(choice.count())] == ["rank 0", "rank 1", "rank 10"]

    viewer.open(paths[0])
    viewer.press("O")
    assert list(memory.overlays) == ["rank 1", "rank 10"]
    at = [int(memory.x_of(time)) for time in (50_000, 80_000)]
    assert (list(memory.live[at]), list(memory.overlays["rank 1"][at])) == ([2 * MIB, 0], [0, 8 * MIB])

    viewer.press("Shift+M")
    assert (viewer.session.path, choice.currentText(), memory.live.max()) == (paths[1], "rank 1", 8 * MIB)
    assert sorted(memory.overlays) == ["rank 0", "rank 10"]
    paths[2].write_bytes(b"")
    viewer.press("F5")
    assert list(memory.overlays) == ["rank 0"]
    assert "is empty" in viewer.window.summary.toPlainText()
    viewer.press("O")
    assert memory.overlays == {}


def test_a_folder_of_rmm_logs_is_a_run(viewer, tmp_path):
    for device, size in enumerate((4096, 256)):
        rows = f"Thread,Time,Action,Pointer,Size,Stream\n1,09:15:02.000417,allocate,0x7f10a0000000,{size},0\n"
        (tmp_path / f"log.dev{device}.csv").write_text(rows)
    viewer.open(tmp_path)
    for peak in (4096, 256, 4096):
        assert viewer.parts.holdings.peak == peak
        viewer.press("Shift+M")


def test_what_a_killed_run_lost_is_in_the_summary(viewer, tmp_path):
    write_trace(Story(complete=False, notices=["The last 3 events were lost."]).trace(), tmp_path / "killed.arrow")
    viewer.open(tmp_path / "killed.arrow")
    assert "The last 3 events were lost." in viewer.window.summary.toPlainText()


def test_an_rmm_log(viewer):
    viewer.open(ROOT / "tests/data/rmm_training.dev0.csv")
    assert viewer.plots.memory.live.max() == 1_470_903_192
    assert "no call stacks" in viewer.window.flame.graph.notice
    visit_everything(viewer)


@pytest.mark.parametrize(
    ("name", "peak"),
    [("torch_training", 24_207_167_496), ("torch_one_event", 16_380_108_168), ("torch_state_only", 11_840_159_744)],
)
def test_a_pytorch_snapshot(viewer, name, peak):
    if not SAMPLES.is_dir():
        pytest.skip("the sample snapshots are not here")
    viewer.open(SAMPLES / f"{name}.pickle")
    assert viewer.plots.memory.live.max() == peak
    visit_everything(viewer)


@pytest.mark.filterwarnings("ignore:.*QDragEnterEvent:DeprecationWarning")
def test_a_dropped_file_opens(viewer, training):
    from PySide6.QtCore import QMimeData, QPoint, Qt, QUrl
    from PySide6.QtGui import QDragEnterEvent, QDropEvent
    from PySide6.QtWidgets import QApplication

    def drop(url, widget):
        data = QMimeData()
        data.setUrls([url])
        where = widget.mapTo(viewer.window, QPoint(50, 20))
        for kind in (QDragEnterEvent, QDropEvent):
            event = kind(where, Qt.DropAction.CopyAction, data, Qt.MouseButton.LeftButton, Qt.KeyboardModifier(0))
            QApplication.sendEvent(viewer.window.windowHandle(), event)
        viewer.settle()

    drop(QUrl("about:blank"), viewer.plots.memory)
    assert viewer.parts is None
    for widget in (viewer.plots.memory, viewer.window.summary):
        before = viewer.parts
        drop(QUrl.fromLocalFile(str(training)), widget)
        assert viewer.parts is not before and viewer.session.path == training


def test_export(viewer, tmp_path, monkeypatch):
    from PySide6.QtGui import QImage
    from PySide6.QtWidgets import QFileDialog

    viewer.tell(small())
    names = [tmp_path / "missing/a.png", tmp_path / "plots.png", tmp_path / "window.png"]
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(names.pop()), ""))
    viewer.press("Ctrl+E", "Ctrl+Shift+E", "Ctrl+E")
    assert QImage(str(tmp_path / "window.png")).size() == viewer.window.size()
    assert QImage(str(tmp_path / "plots.png")).size() == viewer.plots.size()
    assert "No such file or directory" in viewer.complaint().text()


def test_theme_layout_and_recent_files_are_remembered(new_viewer):
    from PySide6.QtWidgets import QTabBar

    from allotrace.viewer.theme import DARK

    def tab_bars(window):
        return sorted(bar.tabText(0) for bar in window.findChildren(QTabBar) if bar.isVisible())

    first = new_viewer()
    first.settle()
    assert tab_bars(first.window) == ["Events", "Summary"]
    paths = [first.tell(small(), name) for name in ("a.arrow", "b.arrow")]
    assert not first.painted(first.plots.memory, DARK.base).any()
    first.window.menus.actions["Dark theme"].trigger()
    assert first.painted(first.plots.memory, DARK.base).any()
    first.window.docks["Details"].close()
    first.press("Alt+3")
    first.window.close()

    second = new_viewer()
    second.settle()
    window = second.window
    assert second.session.theme is DARK
    assert tab_bars(window) == ["Events", "Summary"]
    assert not window.details.isVisible() and not second.plots.addresses.isVisible()
    window.menus.recent.aboutToShow.emit()
    assert [action.text() for action in window.menus.recent.actions()] == [str(path) for path in paths[::-1]]
    window.menus.recent.actions()[1].trigger()
    second.settle()
    assert second.session.path == paths[0]
    window.menus.actions["Reset the layout"].trigger()
    second.settle()
    assert window.details.isVisible() and second.plots.addresses.isVisible()
    assert window.docks["Findings"] in window.tabifiedDockWidgets(window.docks["Summary"])
    assert tab_bars(window) == ["Events", "Summary"]
    for size in ((1700, 800), (3840, 2160)):
        window.resize(*size)
        window.reset_layout()
        second.settle()
        assert tab_bars(window) == ["Events", "Summary"]


def test_a_damaged_settings_file_is_ignored(new_viewer, tmp_path):
    (tmp_path / "viewer.ini").write_text(
        "[General]\ntheme=plaid\ndocks=@ByteArray(junk)\ngeometry=7\nrecent=@Size(1 2)\n"
    )
    viewer = new_viewer()
    assert (viewer.window.recent_files(), viewer.window.details.isVisible()) == ([], True)


@pytest.mark.usefixtures("qt")
class TestCommand:
    @pytest.fixture
    def trace(self, tmp_path):
        write_trace(small().trace(), tmp_path / "trace.arrow")
        return "trace.arrow"

    NO_DISPLAY = dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"), "")

    def test_a_screenshot_needs_no_display_and_leaves_no_settings(self, allotrace, trace, tmp_path):
        from PySide6.QtGui import QColor, QImage

        from allotrace.viewer.theme import BLUE

        done = allotrace("view", trace, "--screenshot", "shot.png", **self.NO_DISPLAY)
        assert (done.returncode, done.stderr) == (0, "")
        image = QImage(str(tmp_path / "shot.png")).convertToFormat(QImage.Format.Format_RGB32)
        assert (np.frombuffer(image.constBits(), np.uint32) == QColor(BLUE).rgb()).mean() > 0.02
        assert not (tmp_path / "config").exists()

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            (["trace.arrow"], "no display"),
            (["--screenshot", "a.png"], "needs a TRACE"),
            (["trace.arrow", "--screenshot", "trace.arrow"], "must end in .png"),
            (["trace.arrow", "--screenshot", "missing/a.png"], "cannot write"),
            (["absent.arrow", "--screenshot", "a.png"], "No such file"),
            (["trace.arrow", "--screenshot", "a.png", "--finding", "2"], "no finding '2'. The trace has none"),
            (["trace.arrow", "--pane", "pain"], "one of summary, findings"),
            (["trace.arrow", "--follow", "--screenshot", "a.png"], "goes with none of"),
            (["trace.arrow", "--source-root", "absent"], "not a folder"),
            ([__file__, "--screenshot", "a.png"], "not a"),
        ],
    )
    def test_mistakes_get_one_line(self, allotrace, trace, arguments, words):
        done = allotrace("view", *arguments, **self.NO_DISPLAY)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
        assert words in done.stderr

    def test_a_platform_that_cannot_start(self, allotrace, trace):
        done = allotrace("view", trace, QT_QPA_PLATFORM="absent")
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
        assert "--screenshot" in done.stderr

    def test_without_the_extra(self, allotrace, trace, tmp_path):
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['PySide6'] = None")
        done = allotrace("view", trace, PYTHONPATH=str(tmp_path))
        assert done.returncode == 2
        assert "pip install 'allotrace[viewer]'" in done.stderr
