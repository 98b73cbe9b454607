"""The plots on the time axis, one above the other."""

from typing import Final

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QSplitter, QVBoxLayout, QWidget

from allotrace.viewer.plots.address_map import AddressPane
from allotrace.viewer.plots.base import Pane
from allotrace.viewer.plots.lanes import LanesPane
from allotrace.viewer.plots.legend import Entry, Legend
from allotrace.viewer.plots.memory import MemoryPane
from allotrace.viewer.plots.overview import Overview, Ruler
from allotrace.viewer.session.session import Session

_UNLIMITED: Final = (1 << 24) - 1


def column(holder: QWidget, *widgets: QWidget) -> QVBoxLayout:
    layout = QVBoxLayout(holder)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(0)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


class Titled(QWidget):
    def __init__(self, pane: Pane) -> None:
        super().__init__()
        self._pane = pane
        self.legend = Legend(pane.session, pane.accessibleName())
        column(self, self.legend, pane)
        pane.described.connect(self._describe)

    def has_company(self) -> bool:
        """Whether another plot can take the room that this one gives up."""
        return any(other is not self and not other.isHidden() for other in self.window().findChildren(Titled))

    def _describe(self) -> None:
        parts = self._pane.session.parts
        shown = parts and not self._pane.notice
        self.legend.set_entries([Entry(self._pane.remark), *self._pane.legend(parts)] if parts and shown else [])
        useful = parts and self._pane.useful_height(parts)
        self.setMaximumHeight(useful + self.legend.height() if useful and self.has_company() else _UNLIMITED)


class Plots(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.overview, self.ruler = Overview(session), Ruler(session)
        self.memory, self.lanes, self.addresses = MemoryPane(session), LanesPane(session), AddressPane(session)
        self.splitter = QSplitter(Qt.Orientation.Vertical, childrenCollapsible=False, handleWidth=3)
        self.titled = {pane.accessibleName(): Titled(pane) for pane in (self.memory, self.lanes, self.addresses)}
        for titled in self.titled.values():
            self.splitter.addWidget(titled)
        column(self, self.overview, self.splitter, self.ruler).setStretch(1, 1)
        self.setMinimumWidth(380)
        self.reset()

    def reset(self) -> None:
        self.splitter.setSizes([3500, 3400, 3100])
