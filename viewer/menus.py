"""The menus. Every move has an entry here, and so a key."""

from collections.abc import Callable
from functools import partial
from typing import Final

from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QDialog, QMenu

from allotrace.terminal import printable
from allotrace.version import __version__
from allotrace.viewer.plots.stack import column
from allotrace.viewer.session import navigation
from allotrace.viewer.widgets.rich_text import Document
from allotrace.viewer.workspace import Workspace

MOUSE: Final = {
    "Wheel, double click": "Zoom the time axis",
    "Drag, Shift+wheel": "Pan",
    "Shift+drag, right drag": "Measure a range, and filter every pane by it",
    "Ctrl+wheel": "Zoom the address map, or scroll the lanes",
    "Hover": "Preview",
    "Click": "Select",
}


class Menus:
    def __init__(self, window: Workspace) -> None:
        self._window = window
        self.actions: dict[str, QAction] = {}
        bar = window.menuBar()
        self._file(bar.addMenu("&File"))
        self._view(bar.addMenu("&View"))
        self._go(bar.addMenu("&Go"))
        self._panes(bar.addMenu("&Window"))
        self._add(bar.addMenu("&Help"), "Mouse and keys", self._show_keys, "F1")

    def _add(self, menu: QMenu, text: str, act: Callable[[], object], *keys: str) -> QAction:
        action = self.actions[text.rstrip("…")] = menu.addAction(text)
        action.setShortcuts([QKeySequence(key) for key in keys])
        action.triggered.connect(lambda: act())
        return action

    def _file(self, menu: QMenu) -> None:
        window = self._window
        self._add(menu, "Open…", window.ask_to_open, "Ctrl+O")
        self._add(menu, "Open a run's folder…", partial(window.ask_to_open, folder=True), "Ctrl+Shift+O")
        self.recent = menu.addMenu("Open recent")
        self.recent.aboutToShow.connect(self._list_recent)
        self._add(menu, "Reload", window.reload, "F5")
        menu.addSeparator()
        self._add(menu, "Compare with an earlier trace…", window.ask_to_compare)
        self._add(menu, "Compare with an earlier run's folder…", partial(window.ask_to_compare, folder=True))
        menu.addSeparator()
        self._add(menu, "Source root…", window.sources.ask_for_root)
        self._add(menu, "Editor…", window.sources.ask_for_editor)
        menu.addSeparator()
        self._add(menu, "Export the window as PNG…", partial(window.ask_to_export, window), "Ctrl+E")
        self._add(menu, "Export the plots as PNG…", partial(window.ask_to_export, window.plots), "Ctrl+Shift+E")
        menu.addSeparator()
        self._add(menu, "Quit", window.close, "Ctrl+Q")

    def _list_recent(self) -> None:
        self.recent.clear()
        for path in (paths := self._window.recent_files()):
            action = self.recent.addAction(printable(str(path)).replace("&", "&&"))
            action.triggered.connect(lambda _=False, path=path: self._window.open(path))
        if not paths:
            self.recent.addAction("No files yet").setEnabled(False)

    def _view(self, menu: QMenu) -> None:
        window, session, addresses = self._window, self._window.session, self._window.plots.addresses

        def show_all() -> None:
            navigation.zoom_out_fully(session)
            addresses.show_all()

        self._add(menu, "Zoom in", partial(session.zoom, 0.6), "W", "+", "=")
        self._add(menu, "Zoom out", partial(session.zoom, 1 / 0.6), "S", "-")
        self._add(menu, "Pan left", partial(session.pan, -0.15), "A")
        self._add(menu, "Pan right", partial(session.pan, 0.15), "D")
        self._add(menu, "Show all", show_all, "0", "Home")
        self._add(menu, "Zoom to selection", partial(navigation.zoom_to_selection, session), "Z")
        self._add(menu, "Zoom to the block's life", partial(navigation.zoom_to_life, session), "L")
        self._add(menu, "Back", session.go_back, "Backspace", "Alt+Left")
        menu.addSeparator()
        self._add(menu, "Zoom in on addresses", partial(addresses.zoom_addresses, 0.5), "Shift+W")
        self._add(menu, "Zoom out of addresses", partial(addresses.zoom_addresses, 2), "Shift+S")
        self._add(menu, "Higher addresses", partial(addresses.scroll_by, 40), "Shift+D")
        self._add(menu, "Lower addresses", partial(addresses.scroll_by, -40), "Shift+A")
        self._add(menu, "Scroll the lanes up", partial(window.plots.lanes.scroll_by, 40), "Ctrl+Up")
        self._add(menu, "Scroll the lanes down", partial(window.plots.lanes.scroll_by, -40), "Ctrl+Down")
        menu.addSeparator()
        self._add(menu, "Scale memory to live or to reserved", window.plots.memory.toggle_scale, "R")
        self._add(menu, "Colour and group by the next thing", window.bar.next_grouping, "G")
        self._add(menu, "Next device or pool", window.bar.next_scope, "M")
        self._add(menu, "Next process of the run", window.bar.processes.next_process, "Shift+M")
        self._add(menu, "Overlay the other processes", window.bar.processes.overlay.toggle, "O")
        self._add(menu, "Switch between time and event order", window.bar.next_axis, "T")
        menu.addSeparator()
        themes = QActionGroup(menu)
        for name, text in (("system", "The desktop's theme"), ("light", "Light theme"), ("dark", "Dark theme")):
            action = themes.addAction(self._add(menu, text, partial(window.choose_theme, name)))
            action.setCheckable(True)
            action.setChecked(name == window.theme_name)

    def _go(self, menu: QMenu) -> None:
        session = self._window.session
        for what, move, later, earlier in (
            ("finding", navigation.step_finding, "N", "Shift+N"),
            ("event", navigation.step_event, "Right", "Left"),
            ("event in the lane", navigation.step_in_lane, "Shift+Right", "Shift+Left"),
            ("event of the block", navigation.step_in_life, "Ctrl+Right", "Ctrl+Left"),
        ):
            self._add(menu, f"Next {what}", partial(move, session, 1), later)
            self._add(menu, f"Previous {what}", partial(move, session, -1), earlier)
        self._add(menu, "Peak", partial(navigation.show_peak, session), "P")
        self._add(menu, "Search", self._window.start_search, "Ctrl+F", "/")
        self._add(menu, "Open the call site in the editor", self._window.sources.edit_selection, "E")
        menu.addSeparator()
        self._add(menu, "Start the range at the selected event", partial(navigation.bound_range, session, False), "[")
        self._add(menu, "End the range at the selected event", partial(navigation.bound_range, session, True), "]")
        self._add(menu, "Cancel loading, or clear the range or the selection", self._window.escape, "Esc")

    def _panes(self, menu: QMenu) -> None:
        window = self._window
        for number, name in enumerate(window.docks, 1):
            self._add(menu, name, partial(window.bring_up, name), f"Ctrl+{number % 10}" if number <= 10 else "Ctrl+B")
        menu.addSeparator()
        for number, (name, titled) in enumerate(window.plots.titled.items(), 1):
            action = self._add(menu, name, lambda: None, f"Alt+{number}")
            action.setCheckable(True)
            action.setChecked(True)
            action.toggled.connect(titled.setVisible)
            action.toggled.connect(window.plots.lanes.refresh)
        menu.addSeparator()
        self._add(menu, "Reset the layout", window.reset_layout)

    def _show_keys(self) -> None:
        dialog = QDialog(self._window)
        dialog.setWindowTitle(f"allotrace {__version__}: mouse and keys")
        keys = {", ".join(key.toString() for key in act.shortcuts()): text for text, act in self.actions.items()}
        column(dialog, _Keys(self._window, {"Mouse": MOUSE, "Keys": keys}))
        dialog.resize(560, 700)
        dialog.finished.connect(dialog.deleteLater)
        dialog.show()


class _Keys(Document):
    def __init__(self, window: Workspace, sections: dict[str, dict[str, str]]) -> None:
        super().__init__(window.session, "Mouse and keys")
        self._sections = sections
        self.rewrite()

    def write(self) -> None:
        for title, lines in self._sections.items():
            self.heading(title)
            for keys, text in lines.items():
                if keys:
                    self.line(gap=2).add(f"{keys:24}", self.session.theme.link, fixed=True).add(text)
