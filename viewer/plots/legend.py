"""The strip above a plot: its title, then what its colours mean. The colours wrap, so none is cut off."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QFont, QFontMetrics, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QWidget

from allotrace.terminal import printable
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.drawing import draw_outline, draw_text, pen
from allotrace.viewer.widgets.rich_text import tooltip

REMARKS_ROOM: Final = 22
"""Characters. Remarks get what the colours leave, so that the strip keeps its height as they come and go."""


@dataclass(frozen=True)
class Entry:
    text: str
    colour: str = ""  # without one, the text is a remark
    is_line: bool = False
    action: Callable[[], object] | None = field(default=None, compare=False)


class Legend(QWidget):
    def __init__(self, session: Session, title: str) -> None:
        super().__init__()
        self._session, self._title = session, title
        self.entries: list[Entry] = []
        self._boxes: list[QRectF] = []
        self._remarks_box = QRectF()
        self._bold = QFont(self.font())
        self._bold.setBold(True)

    def set_entries(self, entries: list[Entry]) -> None:
        changed, self.entries = entries != self.entries, entries
        if changed:
            self._flow()

    def _keys(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.colour]

    def _remarks(self) -> str:
        return " ".join(entry.text for entry in self.entries if entry.text and not entry.colour)

    def _flow(self) -> None:
        metrics, line = self.fontMetrics(), self.fontMetrics().height() + 2
        x, y = QFontMetrics(self._bold).horizontalAdvance(self._title) + 22, 3
        self._boxes = []
        for entry in self._keys():
            width = min(metrics.horizontalAdvance(printable(entry.text[:300])) + 2, 200) + 15
            if x + width > self.width() - 4:
                x, y = 8, y + line
            self._boxes.append(QRectF(x, y, width, line))
            x += width + 11
        if self._remarks() and x + REMARKS_ROOM * metrics.averageCharWidth() > self.width():
            x, y = 8, y + line
        self._remarks_box = QRectF(x, y, self.width() - x - 4, line)
        self.setToolTip(tooltip(self._remarks()) if self._remarks() else "")
        self.setFixedHeight(y + line + 3)
        self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._flow()

    def paintEvent(self, event: QPaintEvent) -> None:
        theme = self._session.theme
        with QPainter(self) as painter:
            for entry, box in zip(self._keys(), self._boxes, strict=True):
                height = 3 if entry.is_line else 10
                swatch = QRectF(box.left(), round(box.center().y()) - height // 2, 10, height)
                painter.fillRect(swatch, QColor(entry.colour))
                if entry.colour == theme.slab:
                    draw_outline(painter, pen(theme.other), swatch)
                draw_text(painter, theme.text, box.adjusted(15, 0, 0, 0), entry.text)
            draw_text(painter, theme.dim, self._remarks_box, self._remarks())
            painter.setFont(self._bold)
            draw_text(painter, theme.text, QRectF(8, 3, self.width(), self.fontMetrics().height() + 2), self._title)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        for entry, box in zip(self._keys(), self._boxes, strict=True):
            if entry.action and box.contains(event.position()):
                entry.action()
                return
