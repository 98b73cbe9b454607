"""Painting in pixels. Text goes through QPainter, which knows no markup."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyqtgraph.Qt.internals import PrimitiveArray
from PySide6.QtCore import QPointF, QRectF, QSizeF, Qt
from PySide6.QtGui import QColor, QFontMetrics, QPainter, QPen, QPolygonF

from allotrace.arrays import append
from allotrace.terminal import printable
from allotrace.viewer.theme import Theme, faded, ink_on

Pixels = NDArray[Any]
Colour = QColor | str

_SITE = re.compile(r"(.+?)(:\d+)(?= |$)")


def fill_boxes(painter: QPainter, colour: Colour, left: Pixels, top: Any, right: Any, bottom: Any) -> None:
    """Many rectangles in one call. All but `left` may be one number for all."""
    if not len(left):
        return
    boxes = PrimitiveArray(QRectF, 4)
    boxes.resize(len(left))
    table = boxes.ndarray()
    table[:, 0], table[:, 1], table[:, 2], table[:, 3] = left, top, right - left, bottom - top
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(QColor(colour))
    painter.drawRects(*boxes.drawargs())


def fill_columns(painter: QPainter, colour: Colour, top: Pixels, bottom: Pixels) -> None:
    """Fill each column of pixels from its top to its bottom. Equal neighbours become one rectangle."""
    starts = np.flatnonzero(append(True, (top[1:] != top[:-1]) | (bottom[1:] != bottom[:-1])))
    ends = append(starts[1:], len(top))
    shown = top[starts] < bottom[starts]
    starts = starts[shown]
    fill_boxes(painter, colour, starts, top[starts], ends[shown], bottom[starts])


def fill_curve(painter: QPainter, colour: Colour, box: QRectF, values: Pixels, highest: int) -> None:
    """Evenly spread values, as an area that fills the box at `highest`. Each column shows the most of its values."""
    if (width := int(box.width())) > 0:
        most = np.maximum.reduceat(values, np.arange(width) * len(values) // width)
        heights, floor = np.ceil(most / max(highest, 1) * box.height()), np.full(width, round(box.height()))
        painter.translate(corner := box.topLeft().toPoint())
        fill_columns(painter, colour, floor - heights, floor)
        painter.translate(-corner)


def draw_steps(painter: QPainter, colour: Colour, heights: Pixels, thickness: int = 1) -> None:
    """A stepped line through one height for each column."""
    before = append(heights[:1], heights[:-1])
    fill_columns(painter, colour, np.minimum(heights, before) - thickness, np.maximum(heights, before))


def pen(colour: Colour, width: float = 1, dashed: bool = False) -> QPen:
    return QPen(QColor(colour), width, Qt.PenStyle.DashLine if dashed else Qt.PenStyle.SolidLine)


def draw_upright(painter: QPainter, line: QPen, x: float, top: float, bottom: float) -> None:
    painter.setPen(line)
    painter.drawLine(QPointF(math.floor(x), top), QPointF(math.floor(x), bottom))


def draw_outline(painter: QPainter, line: QPen, box: QRectF) -> None:
    painter.setPen(line)
    painter.setBrush(Qt.BrushStyle.NoBrush)
    painter.drawRect(box)


def fit_text(metrics: QFontMetrics, text: str, width: int, mode: Qt.TextElideMode = Qt.TextElideMode.ElideRight) -> str:
    """Cut short to fit. A call site gives up its function and then part of its file's name, but never its line."""
    if not (site := _SITE.match(text)):
        return metrics.elidedText(text, mode, width)
    if metrics.horizontalAdvance(site[0] + " in m…") <= width or metrics.horizontalAdvance(text) <= width:
        return metrics.elidedText(text, Qt.TextElideMode.ElideRight, width)
    room = width - metrics.horizontalAdvance(site[2])
    return metrics.elidedText(site[1], Qt.TextElideMode.ElideMiddle, room) + site[2] if room >= 0 else ""


def draw_text(painter: QPainter, colour: Colour, box: QRectF, text: str) -> None:
    """One line, cut short to fit the box."""
    fitted = fit_text(painter.fontMetrics(), printable(text[:300]), int(box.width()))
    if len(fitted) > 3 or not fitted.endswith("…"):
        painter.setPen(QColor(colour))
        painter.drawText(box, Qt.AlignmentFlag.AlignVCenter | Qt.TextFlag.TextSingleLine, fitted)


def draw_notice(painter: QPainter, theme: Theme, box: QRectF, text: str) -> None:
    """Why a pane is empty."""
    painter.setPen(QColor(theme.dim))
    painter.drawText(
        box.adjusted(12, 0, -12, 0), Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap, printable(text)
    )


def tag_size(metrics: QFontMetrics, text: str) -> QSizeF:
    return QSizeF(metrics.horizontalAdvance(printable(text)) + 11, metrics.height() + 2)


def place_tag(size: QSizeF, spots: Sequence[QPointF], bounds: QRectF, taken: list[QRectF]) -> QRectF:
    """A box within bounds, on the first spot that is free, or else as near the first as can be. It joins `taken`."""
    width, line = min(size.width(), bounds.width()), size.height() + 1
    steps = [QPointF(across * width / 4, down * line) for down in (0, 1, -1, 2, -2) for across in range(-8, 9)]
    for spot in [*spots, *(spots[0] + step for step in sorted(steps, key=QPointF.manhattanLength)), spots[0]]:
        box = QRectF(0, 0, width, size.height())
        box.moveCenter(spot)
        box.moveLeft(round(max(min(box.left(), bounds.right() - box.width()), bounds.left())))
        box.moveTop(round(max(min(box.top(), bounds.bottom() - box.height()), bounds.top())))
        if not any(box.intersects(other) for other in taken):
            break
    taken.append(box)
    return box


def draw_tag(painter: QPainter, colour: str, at: QPointF, text: str, bounds: QRectF, taken: list[QRectF]) -> None:
    """A filled label centred on a point. It stays within bounds, and steps aside from those already placed."""
    fill_tag(painter, colour, place_tag(tag_size(painter.fontMetrics(), text), [at], bounds, taken), text)


def fill_tag(painter: QPainter, colour: str, box: QRectF, text: str) -> None:
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(QColor(colour))
    painter.drawRoundedRect(box, 3, 3)
    draw_text(painter, ink_on(colour), box.adjusted(5, 0, 0, 0), text)
    painter.restore()


def draw_arrow(painter: QPainter, line: QPen, tail: QPointF, head: QPointF) -> None:
    along = head - tail
    if (length := math.hypot(along.x(), along.y())) < 1:
        return
    along *= (4 + 2.5 * line.widthF()) / length
    across = QPointF(-along.y(), along.x()) * 0.45
    painter.save()
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(line)
    painter.drawLine(tail, head - along)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(line.color())
    painter.drawPolygon(QPolygonF([head, head - along + across, head - along - across]))
    painter.restore()


def draw_preview(painter: QPainter, theme: Theme, mouse: QPointF, lines: Sequence[str], bounds: QRectF) -> None:
    """A box of text beside the mouse, on whichever side has room."""
    metrics = painter.fontMetrics()
    width = min(max(metrics.horizontalAdvance(printable(line[:300])) for line in lines) + 14, 520, bounds.width())
    box = QRectF(mouse.x() + 14, mouse.y() + 12, width, metrics.height() * len(lines) + 8)
    if box.right() > bounds.right():
        box.moveLeft(max(mouse.x() - 10 - width, bounds.left()))
    box.moveTop(max(min(box.top(), bounds.bottom() - box.height() - 1), bounds.top()))
    painter.fillRect(box, faded(theme.window, 0.96))
    draw_outline(painter, pen(theme.other), box)
    for number, line in enumerate(lines):
        place = QRectF(box.left() + 6, box.top() + 4 + number * metrics.height(), width - 10, metrics.height())
        draw_text(painter, theme.dim if number else theme.text, place, line)
