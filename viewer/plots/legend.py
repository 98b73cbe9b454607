"""The strip above a plot: its title, then what its colours mean. It wraps, so nothing is cut off."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PySide6.QtCore import QRectF
from PySide6.QtGui import QColor, QFont, QFontMetrics, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QWidget

from allotrace.terminal import printable
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.drawing import draw_outline, draw_text, pen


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
        self._bold = QFont(self.font())
        self._bold.setBold(True)

    def set_entries(self, entries: list[Entry]) -> None:
        changed, self.entries = entries != self.entries, entries
        if changed:
            self._flow()

    def _flow(self) -> None:
        metrics, line = self.fontMetrics(), self.fontMetrics().height() + 2
        x, y = QFontMetrics(self._bold).horizontalAdvance(self._title) + 22, 3
        self._boxes = []
        for entry in self.entries:
            width = metrics.horizontalAdvance(printable(entry.text[:300])) + 2
            width = min(width, 260) + 15 if entry.colour else min(width, self.width() - 16)
            if x + width > self.width() - 4:
                x, y = 8, y + line
            self._boxes.append(QRectF(x, y, width, line))
            x += width + 11
        self.setFixedHeight(y + line + 3)
        self.update()

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._flow()

    def paintEvent(self, event: QPaintEvent) -> None:
        theme = self._session.theme
        with QPainter(self) as painter:
            for entry, box in zip(self.entries, self._boxes, strict=True):
                if entry.colour:
                    height = 3 if entry.is_line else 10
                    swatch = QRectF(box.left(), round(box.center().y()) - height // 2, 10, height)
                    painter.fillRect(swatch, QColor(entry.colour))
                    if entry.colour == theme.slab:
                        draw_outline(painter, pen(theme.other), swatch)
                colour, indent = (theme.text, 15) if entry.colour else (theme.dim, 0)
                draw_text(painter, colour, box.adjusted(indent, 0, 0, 0), entry.text)
            painter.setFont(self._bold)
            draw_text(painter, theme.text, QRectF(8, 3, self.width(), self.fontMetrics().height() + 2), self._title)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        for entry, box in zip(self.entries, self._boxes, strict=True):
            if entry.action and box.contains(event.position()):
                entry.action()
                return
