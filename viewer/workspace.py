"""The main window: where the panes sit, files in and out, and what is remembered."""

import os
from pathlib import Path
from typing import Final

from PySide6.QtCore import QByteArray, QSettings, Qt, QTimer
from PySide6.QtGui import QAction, QCloseEvent, QDragEnterEvent, QDropEvent, QGuiApplication, QShowEvent
from PySide6.QtWidgets import (
    QApplication,
    QComboBox,
    QDockWidget,
    QFileDialog,
    QLineEdit,
    QMainWindow,
    QMessageBox,
    QTabBar,
    QTabWidget,
    QWidget,
)

from allotrace.errors import UserError
from allotrace.output import IfExists, Output
from allotrace.terminal import printable
from allotrace.trace.schema import NONE
from allotrace.viewer.loading.preview import Reading
from allotrace.viewer.panels.blocks import LiveBlocks
from allotrace.viewer.panels.bottom_up import BottomUp
from allotrace.viewer.panels.compare import Compare
from allotrace.viewer.panels.details import Details
from allotrace.viewer.panels.events import Events
from allotrace.viewer.panels.findings import Findings
from allotrace.viewer.panels.flame_graph import FlamePage
from allotrace.viewer.panels.groups import Groups
from allotrace.viewer.panels.page import Page
from allotrace.viewer.panels.run import RunPage
from allotrace.viewer.panels.summary import Summary
from allotrace.viewer.panels.toolbars import StatusBar, ToolBar
from allotrace.viewer.panels.what_if import WhatIf
from allotrace.viewer.plots.stack import Plots
from allotrace.viewer.png import render_png
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Selection, Session
from allotrace.viewer.sources import Sources
from allotrace.viewer.theme import DARK, LIGHT, THEMES

SIZE: Final = (1600, 1000)
ROOM_FOR_TWO_SIDES: Final = 1550
WIDEST_SHARED: Final = 2400
"""What a window has beyond this width goes to the plots."""
TABLE_LINES: Final = 15
"""The least height of the panes below the plots."""
LEFT, RIGHT = ("Summary", "Findings"), ("Details",)
BELOW: Final = ("Events", "Live blocks", "Groups", "Flame graph", "Bottom up", "What if", "Run", "Compare")
LAYOUT_VERSION: Final = 1
"""A saved layout with other panes than today's is not restored."""
RECENT_FILES: Final = 10
FILE_TYPES: Final = "Traces, RMM logs and PyTorch snapshots (*.arrow *.csv *.pickle *.pkl *.gz);;All files (*)"


class Workspace(QMainWindow):
    def __init__(self, settings: QSettings | None = None) -> None:
        """Without settings, nothing is remembered."""
        super().__init__()
        self._settings = settings
        self.session = session = Session(self)
        self.theme_name = str(self._recall("theme") or "system")
        self.plots, self.bar, self.status = Plots(session), ToolBar(session), StatusBar(session)
        self.summary, self.findings, self.what_if = Summary(session), Findings(session), WhatIf(session)
        self.details, self.events = Details(session), Events(session)
        self.groups, self.flame = Groups(session), FlamePage(session)
        self.blocks, self.bottom_up = LiveBlocks(session), BottomUp(session)
        self.run, self.compare = RunPage(session), Compare(session)
        self.sources = Sources(self, session, settings)
        self.docks = {
            name: self._dock(name, widget)
            for name, widget in {
                "Summary": self.summary,
                "Findings": self.findings,
                "What if": self.what_if,
                "Details": self.details,
                "Events": self.events,
                "Groups": self.groups,
                "Flame graph": self.flame,
                "Live blocks": self.blocks,
                "Run": self.run,
                "Compare": self.compare,
                "Bottom up": self.bottom_up,
            }.items()
        }
        self.menu_actions = self.add_menus()
        self.setWindowTitle("allotrace")
        self.setCentralWidget(self.plots)
        self.addToolBar(self.bar)
        self.bar.toggleViewAction().setVisible(False)
        self.setStatusBar(self.status)
        self.setAcceptDrops(True)
        self.setAnimated(False)
        self.setCorner(Qt.Corner.BottomRightCorner, Qt.DockWidgetArea.RightDockWidgetArea)
        self.setTabPosition(Qt.DockWidgetArea.AllDockWidgetAreas, QTabWidget.TabPosition.South)

        session.opened.connect(self._opened)
        session.selected.connect(self._selected)
        session.loader.read.connect(self._read)
        self.summary.run_requested.connect(lambda: self.bring_up("Run"))
        self.compare.choose.clicked.connect(lambda: self.ask_to_compare())
        self.sources.failed.connect(lambda why: self.complain("The source cannot be opened.", why))
        session.loader.refused.connect(lambda why: self.complain("This file cannot be opened.", why))
        session.background.failed.connect(lambda why: self.complain("Something could not be shown.", why))
        QGuiApplication.styleHints().colorSchemeChanged.connect(self._apply_theme)
        self._restore()
        self._apply_theme()
        self.plots.lanes.setFocus()

    def _dock(self, name: str, widget: QWidget) -> QDockWidget:
        dock = QDockWidget(name, self)
        dock.setObjectName(name)
        dock.setWidget(widget)
        # A floating pane would be a window of its own, out of the keys' reach.
        dock.setFeatures(
            QDockWidget.DockWidgetFeature.DockWidgetMovable | QDockWidget.DockWidgetFeature.DockWidgetClosable
        )
        if isinstance(widget, Page | Groups):
            # Qt calls a widget behind another tab visible, and these are costly to keep up to date.
            dock.visibilityChanged.connect(widget.set_on_show)
        dock.dockLocationChanged.connect(lambda area: self._place_title(dock, area))
        return dock

    def _place_title(self, dock: QDockWidget, area: Qt.DockWidgetArea) -> None:
        """Below the plots, a title at the side leaves a table one more row."""
        sideways = QDockWidget.DockWidgetFeature.DockWidgetVerticalTitleBar
        is_low = area == Qt.DockWidgetArea.BottomDockWidgetArea
        dock.setFeatures(dock.features() | sideways if is_low else dock.features() & ~sideways)

    def reset_layout(self) -> None:
        area, docks = Qt.DockWidgetArea, list(self.docks.values())
        for dock in docks:
            self.removeDockWidget(dock)
        left, right, below = ([self.docks[name] for name in names] for names in (LEFT, RIGHT, BELOW))
        groups, shares = {area.LeftDockWidgetArea: left, area.RightDockWidgetArea: right}, [0.18, 0.25]
        if self.width() < ROOM_FOR_TWO_SIDES:
            groups, shares = {area.RightDockWidgetArea: left + right}, [0.29]
        for side, (first, *others) in {**groups, area.BottomDockWidgetArea: below}.items():
            self.addDockWidget(side, first)
            for dock in others:
                self.tabifyDockWidget(first, dock)
            for dock in (first, *others):
                dock.setVisible(True)
            self._raise(first.objectName())
        widths = [round(min(self.width(), WIDEST_SHARED) * share) for share in shares]
        self.resizeDocks([group[0] for group in groups.values()], widths, Qt.Orientation.Horizontal)
        self.resizeDocks(
            below[:1], [max(self.height() // 4, TABLE_LINES * self.fontMetrics().height())], Qt.Orientation.Vertical
        )
        for name in self.plots.titled:
            self.menu_actions[name].setChecked(True)
        self.plots.reset()
        QTimer.singleShot(0, self, self._tidy_tabs)

    def add_menus(self) -> dict[str, QAction]:
        """By their text. Each plot has one of its name, which shows or hides it."""
        raise NotImplementedError

    def _tidy_tabs(self) -> None:
        """When Qt rearranges docks it leaves old tab bars on show, and may leave one that it reuses hidden."""
        shown = [dock.geometry() for dock in self.docks.values() if dock.isVisible()]
        for bar in self.findChildren(QTabBar):
            offsets = (
                (bar.pos() - box.bottomLeft()).manhattanLength() + abs(bar.width() - box.width()) for box in shown
            )
            bar.setVisible(bar.count() > 0 and any(offset < 10 for offset in offsets))

    def showEvent(self, event: QShowEvent) -> None:
        QTimer.singleShot(0, self, self._tidy_tabs)

    def _raise(self, name: str) -> None:
        # QWidget.raise_ does nothing for a dock that was raised last, whichever tab has been clicked since.
        for bar in self.findChildren(QTabBar):
            for tab in range(bar.count()):
                if bar.tabText(tab) == name:
                    bar.setCurrentIndex(tab)

    def bring_up(self, name: str) -> None:
        self.docks[name].setVisible(True)
        self._raise(name)
        if widget := self.docks[name].widget():
            widget.setFocus()
        if field := self._focused_field():
            field.selectAll()

    def _focused_field(self) -> QLineEdit | None:
        widget = self.focusWidget()
        return widget.lineEdit() if isinstance(widget, QComboBox) else widget if isinstance(widget, QLineEdit) else None

    def _selected(self) -> None:
        if self.session.selection.row != NONE:
            self._raise("Details")

    def start_search(self) -> None:
        page = next((page for page in (self.blocks, self.run) if not page.visibleRegion().isEmpty()), self.events)
        if page is self.events:
            self.bring_up("Events")
        page.query.setFocus()
        page.query.selectAll()

    def escape(self) -> None:
        session = self.session
        # A long trace is in use for minutes while it is checked, and Esc is then meant for what the user is doing.
        is_at_work = session.long and (session.range or session.selection != Selection() or self._focused_field())
        if session.background.status()[0] and not is_at_work:
            self.session.cancel()
        elif field := self._focused_field():
            if field.isClearButtonEnabled():
                field.clear()
            self.plots.lanes.setFocus()
        else:
            navigation.clear(self.session)

    # What is remembered.

    def _recall(self, key: str) -> object:
        return self._settings.value(key) if self._settings else None

    def _remember(self, key: str, value: object) -> None:
        if self._settings:
            self._settings.setValue(key, value)

    def _recall_list(self, key: str) -> list[str]:
        # A settings file gives a list of one back as a string.
        value = self._recall(key)
        return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str) and item]

    def _restore(self) -> None:
        self.resize(*SIZE)
        if self._settings:
            self.resize(self.size().boundedTo(self.screen().availableSize() * 0.95))
        if isinstance(geometry := self._recall("geometry"), QByteArray):
            self.restoreGeometry(geometry)
        self.reset_layout()
        for key, restore in (
            ("docks", lambda state: self.restoreState(state, LAYOUT_VERSION)),
            ("plots", self.plots.splitter.restoreState),
        ):
            if isinstance(state := self._recall(key), QByteArray):
                restore(state)
        for name in self.plots.titled.keys() & self._recall_list("hidden"):
            self.menu_actions[name].setChecked(False)

    def closeEvent(self, event: QCloseEvent) -> None:
        self.session.background.cancel_all()
        self._remember("geometry", self.saveGeometry())
        self._remember("docks", self.saveState(LAYOUT_VERSION))
        self._remember("plots", self.plots.splitter.saveState())
        self._remember("hidden", [name for name, titled in self.plots.titled.items() if titled.isHidden()])
        if self._settings:
            self._settings.sync()

    def choose_theme(self, name: str) -> None:
        self.theme_name = name
        self._remember("theme", name)
        self._apply_theme()

    def _apply_theme(self) -> None:
        dark = QGuiApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark
        self.session.theme = THEMES.get(self.theme_name, DARK if dark else LIGHT)
        QApplication.setPalette(self.session.theme.palette())
        self.session.filled.emit()

    def recent_files(self) -> list[Path]:
        return [Path(name) for name in self._recall_list("recent") if os.path.exists(name)]

    # Files.

    def open(self, path: Path) -> None:
        self.session.loader.open(Reading(path))

    def reload(self) -> None:
        if self.session.path:
            self.session.run.forget_overview()
            self.session.loader.open(self.session.run.read(self.session.path))

    def _read(self, reading: Reading) -> None:
        """A run opens on its overview, with the worst process's worst finding selected."""
        if reading.overview:
            self.bring_up("Run")
            if finding := navigation.worst_finding(reading.overview.rows[0]):
                self.session.when_drawn(reading.path, lambda: navigation.show_finding(self.session, finding))

    def _opened(self) -> None:
        if path := self.session.path:
            self.setWindowTitle(f"{printable(self.session.title)} - allotrace")
            paths = dict.fromkeys([path.absolute(), *self.recent_files()])
            self._remember("recent", [str(each) for each in paths][:RECENT_FILES])
        self._raise("Summary")

    def _folder(self) -> Path:
        return self.session.path.parent if self.session.path else Path()

    def _ask_for_run(self, folder: bool) -> Path | None:
        if folder:
            name = QFileDialog.getExistingDirectory(self, "Open a run's folder", str(self._folder()))
        else:
            name, _ = QFileDialog.getOpenFileName(self, "Open a trace", str(self._folder()), FILE_TYPES)
        return Path(name) if name else None

    def ask_to_open(self, folder: bool = False) -> None:
        if path := self._ask_for_run(folder):
            self.open(path)

    def ask_to_compare(self, folder: bool = False) -> None:
        if path := self._ask_for_run(folder):
            self.compare_with(path)

    def compare_with(self, other: Path) -> None:
        self.bring_up("Compare")
        self.compare.compare_with(other)

    def ask_to_export(self, widget: QWidget) -> None:
        suggestion = self._folder() / f"{self.session.path.stem if self.session.path else 'allotrace'}.png"
        if name := QFileDialog.getSaveFileName(self, "Export as PNG", str(suggestion), "PNG images (*.png)")[0]:
            try:
                inputs = [self.session.path] if self.session.path else []
                # The dialog has asked before replacing a file.
                Output(Path(name), inputs, IfExists.REPLACE).write(render_png(widget))
            except UserError as error:
                self.complain("The picture was not saved.", str(error))

    def complain(self, headline: str, cause: str) -> None:
        self.session.filled.emit()
        box = QMessageBox(QMessageBox.Icon.Warning, "allotrace", "", QMessageBox.StandardButton.Ok, self)
        # The cause goes in the main text: the informative text does not obey the format on every platform.
        box.setTextFormat(Qt.TextFormat.PlainText)
        box.setText(f"{headline}\n\n{printable(cause)}")
        box.finished.connect(box.deleteLater)
        box.open()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if any(url.isLocalFile() for url in event.mimeData().urls()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        if local := [url.toLocalFile() for url in event.mimeData().urls() if url.isLocalFile()]:
            event.acceptProposedAction()
            self.open(Path(local[0]))
