"""The two thin panes: the overview of the whole run, and the ruler."""

import numpy as np
from PySide6.QtCore import QPointF, QRectF
from PySide6.QtGui import QPainter, QWheelEvent

from allotrace.viewer.model.document import Parts
from allotrace.viewer.plots.base import Pane
from allotrace.viewer.session.session import Session
from allotrace.viewer.theme import faded
from allotrace.viewer.widgets.drawing import draw_outline, draw_tag, fill_boxes, fill_columns, pen


class Overview(Pane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Overview")
        self.setFixedHeight(2 * self.fontMetrics().height())
        # Its picture does not depend on the view.
        session.moved.disconnect(self.refresh)
        session.moved.connect(self.viewport().update)

    @property
    def span(self) -> tuple[float, float]:
        return self.session.parts.axis.whole if self.session.parts else (0, 1)

    def prepare(self, parts: Parts) -> None:
        self.set_ticks([(self.height() / 2, "whole run")])

    def paint_picture(self, painter: QPainter, parts: Parts) -> None:
        theme, height = self.session.theme, self.height()
        floor = np.full(len(self.edges) - 1, height)
        if long := self.session.long:
            _, live, reserved = long.whole.columns(long.axis.edges, self.place_at(np.arange(len(self.edges))))
            layers = [(theme.grid, reserved), (theme.dim, live)]
        elif holdings := parts.holdings:
            layers = [
                (theme.grid, holdings.reserved.highest(self.edges)[1]),
                (theme.dim, holdings.live.highest(self.edges)[1]),
            ]
        else:
            layers = [(theme.other, np.diff(self.edges).astype(np.int64))]
        top = max(1, *(int(values.max()) for _, values in layers))
        for colour, values in layers:
            fill_columns(painter, colour, np.floor(height - values / top * (height - 8)), floor)
        for finding in reversed(parts.findings or []):
            x = np.floor(self.x_of(parts.axis.place_of(np.array([op.event for op in finding.ops[:1]], np.int64))))
            fill_boxes(painter, theme.severity(finding.severity), x - 2, 0, x + 3, 7)

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        left, right = self.x_of(self.session.view).tolist()
        box = QRectF(min(left, (left + right) / 2 - 2), 1, max(right - left, 4), self.height() - 2)
        if self.session.view != parts.axis.whole:
            painter.fillRect(box, faded(self.session.theme.link, 0.2))
            draw_outline(painter, pen(self.session.theme.link, 2), box)

    def pick(self, parts: Parts, point: QPointF) -> None:
        place, half = self.place_at(point.x()), (self.session.view[1] - self.session.view[0]) / 2
        self.session.set_view(place - half, place + half)

    def drag(self, point: QPointF, by: QPointF) -> None:
        if self.session.parts:
            self.pick(self.session.parts, point)

    def wheelEvent(self, event: QWheelEvent) -> None:
        self.session.zoom(0.75 ** (event.angleDelta().y() / 120), sum(self.session.view) / 2)


class Ruler(Pane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Time axis", "bottom")
        self.setFixedHeight(self.fontMetrics().height() + 10)

    def place_scale(self) -> None:
        self.scale_item.setHeight(self.height())
        self.scale_item.setGeometry(self.area.translated(self.gutter, 0))
        self.scale_item.setRange(0, self.area.width())

    def prepare(self, parts: Parts) -> None:
        low, high = self.span
        room = self.fontMetrics().horizontalAdvance(parts.axis.text(low + (high - low) * 0.8, (high - low) / 10)) + 24
        ticks = parts.axis.ticks(low, high, self.area.width() / room)
        self.set_ticks([(float(self.x_of(place)), text) for place, text in ticks])

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        session, middle = self.session, self.height() / 2
        if session.range:
            at = QPointF(float(self.x_of(sum(session.range) / 2)), middle)
            draw_tag(painter, session.theme.link, at, parts.axis.length_text(np.ptp(session.range)), self.area, [])
        elif session.hover is not None:
            text = parts.axis.text(session.hover, self.place_at(1) - self.place_at(0))
            draw_tag(painter, session.theme.dim, QPointF(float(self.x_of(session.hover)), middle), text, self.area, [])
