"""The tool bar and the status bar."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel, QProgressBar, QPushButton, QSizePolicy, QStatusBar, QToolBar, QWidget

from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.terminal import plural, printable
from allotrace.viewer.model.scope import Scope
from allotrace.viewer.panels.processes import Processes
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import choose_next, chooser, label


class ToolBar(QToolBar):
    def __init__(self, session: Session) -> None:
        super().__init__("Tool bar", movable=False)
        self.setObjectName("tool bar")
        self._session = session
        self._scopes: list[Scope] = []
        self.scope, self.axis = chooser("Device or pool"), chooser("Axis")
        self.grouping = chooser("Colour and group by")
        self.grouping.addItems([noun.capitalize() for noun in GROUPINGS.values()])
        self.axis.addItems(["Time", "Event order"])
        self.range, self.clear_range = label(), QPushButton("Clear (Esc)")
        self.processes = Processes(session)
        spacer = QWidget()
        spacer.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
        choices = (label("Memory"), self.scope, label("  by"), self.grouping, label("  Axis"), self.axis)
        for widget in (*choices, self.processes, spacer, self.range):
            self.addWidget(widget)
        self._clear = self.addWidget(self.clear_range)
        self.scope.activated.connect(lambda index: session.set_scope(self._scopes[index]))
        self.grouping.activated.connect(lambda index: session.set_grouping(list(GROUPINGS)[index]))
        self.axis.activated.connect(lambda index: session.set_by_time(index == 0))
        self.clear_range.clicked.connect(lambda: session.set_range(None))
        session.filled.connect(self._refresh)
        session.ranged.connect(self._refresh)

    def next_scope(self) -> None:
        choose_next(self.scope)

    def next_grouping(self) -> None:
        choose_next(self.grouping)

    def next_axis(self) -> None:
        choose_next(self.axis)

    def _refresh(self) -> None:
        session, parts = self._session, self._session.parts
        scopes = (parts and parts.scopes) or {}
        names = [printable(name[:80]) for name in scopes.values()]
        if names != [self.scope.itemText(index) for index in range(self.scope.count())]:
            self.scope.clear()
            self.scope.addItems(names)
        self._scopes = list(scopes)
        self.scope.setEnabled(bool(scopes))
        if long := session.long:
            self.scope.setCurrentIndex(self._scopes.index(long.whole.scope))
            grouping = session.loader.grouping or (long.holdings.grouping if long.holdings else "site")
            self.grouping.setCurrentIndex(list(GROUPINGS).index(grouping))
        elif parts and parts.holdings and not session.background.is_running("scope"):
            self.scope.setCurrentIndex(self._scopes.index(parts.holdings.scope))
            self.grouping.setCurrentIndex(list(GROUPINGS).index(parts.holdings.grouping))
        self.grouping.setEnabled(bool(scopes))
        self.axis.setEnabled(bool(parts and parts.axis.has_times))
        self.axis.setCurrentIndex(int(bool(parts and not parts.axis.by_time)))
        self._clear.setVisible(bool(session.range))
        self.range.clear()
        if parts and parts.is_head:
            self.range.setText(f"Showing only the first {plural(len(parts.analysis.events), 'event')}")
        if long and long.holdings:
            self.range.setText(f"Loaded: events {long.axis.loaded[0]:,} to {long.axis.loaded[1] - 1:,}")
        if parts and session.range:
            start, stop = session.range_events
            about = "about " * (parts.axis.by_time and not session.is_loaded(session.range))
            length = f"{parts.axis.length_text(session.range[1] - session.range[0])}, " * parts.axis.by_time
            self.range.setText(f"Filtered to a range of {length}{about}{plural(stop - start, 'event')}")


class StatusBar(QStatusBar):
    def __init__(self, session: Session) -> None:
        super().__init__(sizeGripEnabled=False)
        self._session = session
        self.text = QLabel(textFormat=Qt.TextFormat.PlainText, indent=4)
        self.text.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.progress = QProgressBar(textVisible=False)
        self.progress.setMaximumSize(220, 14)
        self.cancel = QPushButton("Cancel")
        self.cancel.clicked.connect(session.cancel)
        self.addWidget(self.text, 1)
        self.addPermanentWidget(self.progress)
        self.addPermanentWidget(self.cancel)
        self.setFixedHeight(self.cancel.sizeHint().height() + 5)
        session.background.progressed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        title, fraction = self._session.background.status()
        hint = "Wheel zooms, drag pans, Shift+drag selects a range. T switches the axis. F1 lists all keys."
        self.text.setText(printable(f"{title}…") if title else hint)
        self.progress.setVisible(bool(title))
        self.cancel.setVisible(bool(title))
        self.progress.setMaximum(0 if fraction is None else 100)
        self.progress.setValue(round(100 * (fraction or 0)))
