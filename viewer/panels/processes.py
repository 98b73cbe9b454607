"""Switches between the processes of one run, and draws their curves over each other."""

from typing import Final

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QHBoxLayout, QWidget

from allotrace.terminal import printable
from allotrace.viewer.model.overlays import Overlay
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import choose_next, chooser, label

MOST_OVERLAID: Final = 12


class Processes(QWidget):
    """Empty unless the open trace has others of its run beside it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.choice, self.overlay = chooser("Process"), QCheckBox()
        self.overlay.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self._controls = (label("  Process"), self.choice, self.overlay)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for control in self._controls:
            layout.addWidget(control)
        self._list()
        self.choice.activated.connect(lambda index: session.open_process(list(session.run.names)[index]))
        self.overlay.toggled.connect(self._draw_others)
        for signal in (session.run.changed, session.opened, session.loader.refused):
            signal.connect(self._list)

    def next_process(self) -> None:
        choose_next(self.choice)

    def _list(self) -> None:
        names, path = self._session.run.names, self._session.path
        self.choice.clear()
        self.choice.addItems([printable(name[:80]) for name in names.values()])
        self.overlay.setText(f"Overlay the {f'{MOST_OVERLAID} worst' if len(names) > MOST_OVERLAID + 1 else 'others'}")
        for control in self._controls:
            control.setVisible(bool(names))
        if path in names:
            self.choice.setCurrentIndex(list(names).index(path))
        self._draw_others()

    def _draw_others(self) -> None:
        session, overlays = self._session, {}
        if (parts := session.parts) and self.overlay.isChecked():
            session.run.ask_for_overview()
            rows = session.run.overview.rows if session.run.overview else []
            started = parts.analysis.trace.meta.started
            for row in [row for row in rows if row.process.path != parts.path and row.live][:MOST_OVERLAID]:
                overlays[row.process.name] = Overlay.of_process(row, started)
        replays = {name: each for name, each in session.overlays.items() if not each.standing}
        if overlays or len(replays) < len(session.overlays):
            session.overlays = replays | overlays
            session.filled.emit()
