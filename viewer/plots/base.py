"""What the plots on the time axis have in common: geometry, the mouse, and the lines that cross them all."""

from typing import Any, Final

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QEvent, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPixmap, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QFrame, QGraphicsScene, QGraphicsView

from allotrace.analysis.describe import describe_event
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row, SiteId
from allotrace.trace.schema import NONE
from allotrace.viewer.model.document import Parts
from allotrace.viewer.plots.legend import Entry
from allotrace.viewer.session.session import Session
from allotrace.viewer.theme import faded
from allotrace.viewer.widgets.drawing import Pixels, draw_notice, draw_preview, draw_upright, pen

MARGIN: Final = 16
LEAST_HEIGHT: Final = 50
FAR: Final = 1e6
"""Pixels. Qt's coordinates overflow not far beyond this."""


class Pane(QGraphicsView):
    """pyqtgraph draws the scale. The picture is painted in pixels, and kept until the view or the data change."""

    described = Signal()

    def __init__(self, session: Session, name: str, scale_side: str = "left") -> None:
        super().__init__()
        self.session = session
        self.setAccessibleName(name)
        self.setScene(QGraphicsScene(self))
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setViewportUpdateMode(QGraphicsView.ViewportUpdateMode.FullViewportUpdate)
        self.setAcceptDrops(False)  # the window takes them
        self.viewport().setAcceptDrops(False)
        self.setMouseTracking(True)
        self.setMinimumHeight(LEAST_HEIGHT)
        self.scale_item = pg.AxisItem(scale_side, maxTickLength=3)
        self.scene().addItem(self.scale_item)
        self.gutter = self.fontMetrics().horizontalAdvance("0x7f0000000000") + 14
        self.area = QRectF(0, 0, 2, 2)
        self.notice = ""
        self.remark = ""
        """Says what the picture merges or leaves out. It is shown in the legend, where it covers nothing."""
        self.edges: Rows = np.zeros(2, np.int32)
        """The first row of each column of pixels, and the one after the last column."""
        self._picture: QPixmap | None = None
        self._ticks: object = None
        self._scale_colours: object = None
        self._mouse: QPointF | None = None
        self._pressed: QPointF | None = None
        self._dragged: QPointF | None = None
        session.filled.connect(self._restyle)
        session.moved.connect(self.refresh)
        for signal in (session.selected, session.hovered, session.ranged):
            signal.connect(self.viewport().update)

    # What a plot provides. Points are in pixels from the corner of `area`.

    def why_empty(self, parts: Parts) -> str:
        return ""

    def prepare(self, parts: Parts) -> None:
        """Work out what is in view, and set the ticks."""

    def paint_picture(self, painter: QPainter, parts: Parts) -> None:
        pass

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        pass

    def preview(self, parts: Parts, point: QPointF) -> list[str]:
        return []

    def pick(self, parts: Parts, point: QPointF) -> None:
        pass

    def legend(self, parts: Parts) -> list[Entry]:
        return []

    def useful_height(self, parts: Parts) -> int | None:
        """The height beyond which the plot would be blank."""
        return None

    def _has_too_many(self) -> bool:
        """Whether the view holds more events of a long trace than will be loaded."""
        return self.session.is_too_wide(self.span) and not self.session.is_loaded(self.span)

    def scroll_by(self, pixels: float) -> None:
        """Move the picture down."""

    def wheel_upright(self, notches: float, point: QPointF) -> None:
        """The wheel, with Ctrl or over the scale."""

    # Geometry.

    @property
    def span(self) -> tuple[float, float]:
        return self.session.view

    def x_of(self, places: Any) -> Pixels:
        low, high = self.span
        return np.asarray(
            np.minimum(np.maximum(np.subtract(places, low) * (self.area.width() / (high - low)), -FAR), FAR)
        )

    def x_of_row(self, parts: Parts, row: int) -> float:
        return float(self.x_of(parts.axis.start(row)))

    def place_at(self, x: Any) -> Any:
        low, high = self.span
        return low + x * ((high - low) / self.area.width())

    def set_ticks(self, ticks: list[tuple[float, str]]) -> None:
        """Labels for the scale, each at a pixel."""
        if ticks != self._ticks:
            self._ticks = ticks
            self.scale_item.setTicks([ticks, []])

    def place_scale(self) -> None:
        self.scale_item.setWidth(self.gutter)
        self.scale_item.setGeometry(QRectF(0, 0, self.gutter, self.height()))
        self.scale_item.setRange(self.height(), 0)

    def refresh(self) -> None:
        if not self.isVisible():
            self.notice = "Hidden"  # what was prepared is stale, and must not be used until the pane is shown
            return
        parts = self.session.parts
        self.notice = self.why_empty(parts) if parts else self.session.why_missing()
        if parts and not self.notice:
            self.edges = parts.axis.rows(self.place_at(np.arange(self.area.width() + 1)))
            self.prepare(parts)
        self.scale_item.setVisible(not self.notice)
        self.redraw()
        self.described.emit()

    def redraw(self) -> None:
        self._picture = None
        self.viewport().update()

    def _restyle(self) -> None:
        # pyqtgraph lays the scale out again for each pen that it is given.
        if (colours := (self.session.theme.grid, self.session.theme.dim)) != self._scale_colours:
            self._scale_colours = colours
            self.scale_item.setPen(colours[0])
            self.scale_item.setTextPen(colours[1])
        self.refresh()

    def describe_row(self, parts: Parts, row: Row) -> list[str]:
        analysis = parts.analysis
        # A page fault has no stack of its own, so it is put down to where its block was allocated.
        block = int(analysis.blocks.target[row]) if analysis.events.stack[row] < 0 else -1
        site = SiteId(analysis.sites.site[analysis.events.stack[analysis.blocks.alloc[block] if block >= 0 else row]])
        lines = [
            describe_event(analysis.trace, row),
            f"event {analysis.trace.number(row):,}, {analysis.streams.name(analysis.events.stream[row])}",
        ]
        return [*lines, analysis.sites.name(site)] if site >= 0 else lines

    # Painting.

    def drawBackground(self, painter: QPainter, rect: QRectF | QRect) -> None:
        parts, theme, area = self.session.parts, self.session.theme, self.area
        painter.fillRect(rect, QColor(theme.base))
        if self.notice or not parts:
            draw_notice(painter, theme, QRectF(self.rect()), self.notice if self.height() >= LEAST_HEIGHT else "")
            return
        ratio = self.devicePixelRatioF()
        if self._picture is None or self._picture.devicePixelRatio() != ratio:
            self._picture = QPixmap((area.size() * ratio).toSize())
            self._picture.setDevicePixelRatio(ratio)
            self._picture.fill(QColor(theme.base))
            with QPainter(self._picture) as inner:
                inner.setFont(self.font())
                self.paint_picture(inner, parts)
        painter.drawPixmap(self.gutter, 0, self._picture)

    def drawForeground(self, painter: QPainter, rect: QRectF | QRect) -> None:
        session, theme, area = self.session, self.session.theme, self.area
        if self.notice or not (parts := session.parts):
            return
        painter.save()
        painter.translate(self.gutter, 0)
        painter.setClipRect(area)
        painter.setFont(self.font())
        if session.range:
            left, right = self.x_of(session.range).tolist()
            for outside in (QRectF(-FAR, 0, left + FAR, area.height()), QRectF(right, 0, FAR, area.height())):
                painter.fillRect(outside.intersected(area), faded(theme.window, 0.65))
            for x in (left, right):
                draw_upright(painter, pen(theme.link), x, 0, area.height())
        if session.hover is not None:
            draw_upright(painter, pen(faded(theme.text, 0.3)), float(self.x_of(session.hover)), 0, area.height())
        if session.selection.row != NONE:
            draw_upright(painter, pen(theme.text), self.x_of_row(parts, session.selection.row), 0, area.height())
        self.paint_selection(painter, parts)
        if self._mouse is not None and self._pressed is None and (lines := self.preview(parts, self._mouse)):
            draw_preview(painter, theme, self._mouse, lines, area)
        painter.restore()

    # Qt's events.

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.area = QRectF(0, 0, max(self.width() - self.gutter - MARGIN, 2), self.height())
        self.setSceneRect(QRectF(self.rect()))
        self.place_scale()
        self.refresh()

    def showEvent(self, event: QEvent) -> None:
        self._restyle()

    def _point(self, event: QMouseEvent | QWheelEvent) -> QPointF:
        return event.position() - QPointF(self.gutter, 0)

    def wheelEvent(self, event: QWheelEvent) -> None:
        point, notches = self._point(event), event.angleDelta().y() / 120
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier or point.x() < 0:
            self.wheel_upright(notches, point)
        elif abs(event.angleDelta().x()) > abs(event.angleDelta().y()):
            self.session.pan(-event.angleDelta().x() / 1200)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.session.pan(-notches / 10)
        else:
            self.session.zoom(0.75**notches, self.place_at(point.x()))
        event.accept()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._pressed, self._dragged = self._point(event), None

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        point = self._point(event)
        self._mouse = point if self.area.contains(point) else None
        if self._pressed is not None and (self._dragged is not None or (point - self._pressed).manhattanLength() > 4):
            if event.buttons() & Qt.MouseButton.RightButton or event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
                self.session.set_range((self.place_at(self._pressed.x()), self.place_at(point.x())))
            else:
                self.drag(point, point - (self._pressed if self._dragged is None else self._dragged))
            self._dragged = point
        self.session.set_hover(None if self._mouse is None else self.place_at(point.x()))

    def drag(self, point: QPointF, by: QPointF) -> None:
        self.scroll_by(by.y())
        self.session.pan(-by.x() / self.area.width())

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        clicked = self._pressed is not None and self._dragged is None and event.button() == Qt.MouseButton.LeftButton
        self._pressed = self._dragged = None
        if clicked and self.session.parts and not self.notice and self.area.contains(self._point(event)):
            self.pick(self.session.parts, self._point(event))

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.session.zoom(0.2, self.place_at(self._point(event).x()))

    def leaveEvent(self, event: QEvent) -> None:
        self._mouse = None
        self.session.set_hover(None)
