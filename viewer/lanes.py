"""A lane for each stream and host thread."""

from typing import Final

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen, QResizeEvent
from PySide6.QtWidgets import QScrollBar

from allotrace.analysis.lanes import Kind, Lane, kinds_of
from allotrace.analysis.wording import call_name, kernel_name
from allotrace.report.terminal import plural, printable
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Op
from allotrace.viewer.drawing import Pixels, draw_arrow, draw_outline, draw_tag, draw_text, fill_boxes, pen
from allotrace.viewer.legend import Entry
from allotrace.viewer.pane import MARGIN, Pane
from allotrace.viewer.session import Parts, Session
from allotrace.viewer.theme import faded, ink_on

MOST_ARROWS: Final = 80
PIXELS_PER_BOX: Final = 7
"""A lane with less room than this for each event is drawn as stripes, one for each kind."""


class LanesPane(Pane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Streams and threads")
        self.bar = QScrollBar(Qt.Orientation.Vertical, self)
        self.bar.valueChanged.connect(self.refresh)
        self._line = self.fontMetrics().height()
        self._pitch = self._line + 8
        self.shown: dict[int, Rows | None] = {}
        """The lanes in view, each with its events in view; None where they are too many to draw one by one."""
        self.arrows: Rows = np.zeros(0, np.int32)
        self._arrows_hidden = False
        session.selected.connect(self._reveal)
        session.opened.connect(lambda: self.bar.setValue(0))

    def why_empty(self, parts: Parts) -> str:
        if parts.lanes is None:
            return self.session.why_missing()
        return "" if parts.lanes else "This trace has no events."

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.bar.setGeometry(self.width() - MARGIN + 2, 0, MARGIN - 2, self.height())
        super().resizeEvent(event)

    def scroll_by(self, pixels: float) -> None:
        self.bar.setValue(self.bar.value() - round(pixels))

    def wheel_upright(self, notches: float, point: QPointF) -> None:
        self.scroll_by(notches * self._pitch)

    def _reveal(self) -> None:
        parts, selection = self.session.parts, self.session.selection
        if parts and parts.lanes and selection.row != NONE:
            rows = [op.event for op in selection.finding.ops[:2]] if selection.finding else []
            for row in [*rows, selection.row]:
                top = parts.lanes.of(row) * self._pitch
                self.bar.setValue(min(max(self.bar.value(), top + self._pitch - self.height()), top))

    def middle_of(self, lane: int) -> float:
        return (lane + 0.5) * self._pitch - self.bar.value()

    def prepare(self, parts: Parts) -> None:
        assert parts.lanes
        lanes = parts.lanes
        self._pitch = min(max(self.height() // len(lanes), self._line + 6), 3 * self._line + 14)
        self.bar.setRange(0, max(len(lanes) * self._pitch - self.height(), 0))
        self.bar.setPageStep(self.height())
        self.bar.setSingleStep(self._pitch)
        self.bar.setVisible(self.bar.maximum() > 0)
        first, last = self.bar.value() // self._pitch, (self.bar.value() + self.height() - 1) // self._pitch
        self.shown = {number: self._in_view(lanes[number]) for number in range(first, min(last + 1, len(lanes)))}
        names = (printable(lanes[number].name) for number in self.shown)
        fitted = (self.fontMetrics().elidedText(name, Qt.TextElideMode.ElideMiddle, self.gutter - 8) for name in names)
        self.set_ticks(list(zip(map(self.middle_of, self.shown), fitted, strict=True)))
        self.arrows = parts.waits.crossing(int(self.edges[0]), int(self.edges[-1])) if parts.waits else self.arrows[:0]
        self._arrows_hidden = len(self.arrows) > MOST_ARROWS
        if self._arrows_hidden:
            self.arrows = self.arrows[:0]

    def _in_view(self, lane: Lane) -> Rows | None:
        ends = self.edges[[0, -1]]
        spans = [(rows, *rows.searchsorted(ends).tolist()) for rows in lane.rows.values()]
        if sum(stop - start for _, start, stop in spans) * PIXELS_PER_BOX > self.area.width():
            return None
        # One call of each kind from before the view, since it may not have returned yet.
        return np.sort(np.concatenate([rows[max(start - 1, 0) : stop] for rows, start, stop in spans]))

    def legend(self, parts: Parts) -> list[Entry]:
        assert parts.lanes
        entries = [Entry(kind.name.lower(), self.session.theme.kind(kind)) for kind in parts.lanes.kinds]
        if parts.analysis.trace.meta.ordered:
            entries.append(Entry("Times are of the host's calls, not of the GPU's work."))
        else:
            entries.append(Entry("Times are of the host's calls. This file has no launches, copies or syncs."))
        if parts.lanes.idle_streams:
            entries.append(Entry(f"{plural(parts.lanes.idle_streams, 'idle stream')} hidden."))
        return entries

    def paint_picture(self, painter: QPainter, parts: Parts) -> None:
        assert parts.lanes
        theme, area = self.session.theme, self.area
        for number, rows in self.shown.items():
            top = self.middle_of(number) - self._pitch / 2
            if number % 2:
                painter.fillRect(QRectF(0, top, area.width(), self._pitch), QColor(theme.stripe))
            if number and number == len(parts.lanes.streams):
                painter.fillRect(QRectF(0, top, area.width(), 1), QColor(theme.other))
            if rows is None:
                self._paint_stripes(painter, parts, parts.lanes[number], top + 2)
            else:
                self._paint_boxes(painter, parts, rows, number)
        for pair in self.arrows.tolist():
            assert parts.waits
            self._paint_arrow(
                painter, parts, pen(theme.dim), int(parts.waits.record[pair]), int(parts.waits.wait[pair])
            )
        remarks = ["calls merged"] * any(rows is None for rows in self.shown.values())
        if remarks := remarks + ["waits' arrows hidden"] * self._arrows_hidden:
            text = f"{', '.join(remarks)}: zoom in"
            draw_tag(painter, theme.window, area.bottomRight(), text, area, [])

    def _paint_stripes(self, painter: QPainter, parts: Parts, lane: Lane, top: float) -> None:
        assert parts.lanes
        kinds = parts.lanes.kinds
        heights = np.round(top + np.arange(len(kinds) + 1) * (self._pitch - 4) / len(kinds))
        edges = np.append(self.edges[:-1:2], self.edges[-1])
        places = self.place_at(np.arange(len(edges) - 1) * 2)
        for kind, rows in lane.rows.items():
            counts = rows.searchsorted(edges)
            busy = counts[1:] > counts[:-1]
            if len(quiet := np.flatnonzero(~busy & (counts[:-1] > 0))):
                busy[quiet] = parts.axis.end(rows[counts[quiet] - 1]) > places[quiet]
            turns = np.flatnonzero(np.diff(busy, prepend=False, append=False)) * 2
            stripe = kinds.index(kind)
            fill_boxes(
                painter, self.session.theme.kind(kind), turns[::2], heights[stripe], turns[1::2], heights[stripe + 1]
            )

    def _extents(self, parts: Parts, rows: Rows) -> tuple[Pixels, Pixels]:
        left = np.floor(self.x_of(parts.axis.start(rows)))
        return left, np.maximum(np.floor(self.x_of(parts.axis.end(rows))) - 1, left + 3)

    def _box(self, left: float, right: float, lane: int) -> QRectF:
        height = self._line + 2
        left, right = max(left, -5), min(right, self.area.width() + 5)
        return QRectF(left, round(self.middle_of(lane) - height / 2), right - left, height)

    def _paint_boxes(self, painter: QPainter, parts: Parts, rows: Rows, lane: int) -> None:
        theme, trace = self.session.theme, parts.analysis.trace
        left, right = self._extents(parts, rows)
        rows, left, right = rows[right > 0], left[right > 0].clip(-1), right[right > 0].clip(max=self.area.width())
        kinds, box = kinds_of(trace.events, rows), self._box(0, 0, lane)
        # A pool's own CUDA calls lie inside the call that caused them, and are drawn over it at half height.
        nested = left < np.append(-np.inf, np.maximum.accumulate(right - 3)[:-1])[: len(rows)]
        for inner in (False, True):
            for kind in sorted(set(kinds[nested == inner].tolist())):
                some = (kinds == kind) & (nested == inner)
                top = box.top() + inner * (box.height() // 2)
                fill_boxes(painter, theme.kind(kind), left[some], top, right[some], box.bottom())
        limit = np.append(left[1:], self.area.width())[: len(rows)]
        inside, beside = np.minimum(right, limit) - left, limit - right
        for k in np.flatnonzero(np.maximum(inside, beside) > 36).tolist():
            row = int(rows[k])
            is_kernel = trace.events.op[row] == Op.LAUNCH and trace.label(row)
            name = (
                kernel_name(trace.label(row)).rpartition("::")[2]
                if is_kernel
                else trace.label(row) or call_name(trace, row)
            )
            if inside[k] >= min(beside[k], painter.fontMetrics().horizontalAdvance(name[:300]) + 6):
                draw_text(
                    painter, ink_on(theme.kind(kinds[k])), self._box(left[k] + 3, left[k] + inside[k] - 1, lane), name
                )
            else:
                draw_text(painter, theme.dim, self._box(right[k] + 3, limit[k] - 2, lane), name)

    def box_of(self, parts: Parts, row: int) -> QRectF:
        assert parts.lanes
        left, right = self._extents(parts, np.array([row]))
        box = self._box(0, 0, parts.lanes.of(row))
        return QRectF(left[0], box.top(), right[0] - left[0], box.height())

    def _paint_arrow(self, painter: QPainter, parts: Parts, line: QPen, earlier: int, later: int) -> QPointF:
        """From the end of one call to the start of another. Returns the arrow's middle."""
        first, second = self.box_of(parts, earlier), self.box_of(parts, later)
        down = np.sign(second.top() - first.top()) * first.height() / 2
        tail = QPointF(min(first.right(), second.left()), first.center().y() + down)
        head = QPointF(second.left(), second.center().y() - down)
        if (run := head.x() - tail.x()) > 0:
            # Qt would lay dashes along all the part that is out of view.
            along = head - tail
            tail, head = (tail + along * min(max((x - tail.x()) / run, 0), 1) for x in (-20, self.area.width() + 20))
        draw_arrow(painter, line, tail, head)
        return (tail + head) / 2

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        assert parts.lanes
        selection, theme, area = self.session.selection, self.session.theme, self.area
        bounds, finding = area.adjusted(-5, -5, 5, 5), selection.finding
        if life := selection.life:
            rows = life.rows
            rows = rows[slice(*rows.searchsorted(self.edges[[0, -1]]))]
            for row in rows.tolist() if len(rows) <= 60 else ():
                draw_outline(
                    painter, pen(theme.text), self.box_of(parts, row).intersected(bounds).adjusted(-1, -1, 0, 0)
                )
        if selection.row != NONE:
            draw_outline(painter, pen(theme.text, 2), self.box_of(parts, selection.row).intersected(bounds))
            for other in parts.waits.partners(selection.row)[:MOST_ARROWS].tolist() if parts.waits else ():
                self._paint_arrow(painter, parts, pen(theme.text, 1.5), *sorted((selection.row, other)))
        if not finding:
            return
        colour = theme.severity(finding.severity)
        boxes = [self.box_of(parts, op.event) for op in finding.ops]
        taken = list(boxes)
        for box in boxes:
            painter.fillRect(box.intersected(bounds).adjusted(-4, -3, 4, 3), faded(colour, 0.25))
            draw_outline(painter, pen(colour, 2), box.intersected(bounds).adjusted(-2, -1, 2, 1))
        if finding.missing_wait:
            middle = self._paint_arrow(painter, parts, pen(colour, 2, dashed=True), *finding.missing_wait)
            if area.contains(middle):
                draw_tag(painter, colour, middle, "missing wait", area, taken)
        for number, (op, box) in enumerate(zip(finding.ops, boxes, strict=True), 1):
            text = f"{'← ' * (box.right() < 0)}{number} {op.role}{' →' * (box.left() > area.width())}"
            above = box.top() == min(other.top() for other in boxes[:2]) and box.top() > self._line + 3
            at = QPointF(box.left(), box.center().y() + (self._line + 5) * (-1 if above else 1))
            draw_tag(painter, colour, at, text, area, taken)

    def row_at(self, parts: Parts, point: QPointF) -> int:
        assert parts.lanes
        number = int((point.y() + self.bar.value()) // self._pitch)
        if number not in self.shown:
            return NONE
        if (rows := self.shown[number]) is None:
            lane, edge = parts.lanes[number], parts.axis.rows(self.place_at(point.x()))
            share = (point.y() - self.middle_of(number)) / (self._pitch - 4) + 0.5
            kind: Kind = parts.lanes.kinds[min(max(int(share * len(parts.lanes.kinds)), 0), len(parts.lanes.kinds) - 1)]
            stripes = [lane.rows[kind]] if kind in lane.rows else lane.rows.values()
            rows = np.concatenate([some[max(int(some.searchsorted(edge)) - 1, 0) :][:2] for some in stripes])
        if not len(rows):
            return NONE
        left, right = self._extents(parts, rows)
        distance = np.maximum(np.maximum(left - point.x(), point.x() - right), 0)[::-1]  # the innermost call wins a tie
        return int(rows[::-1][distance.argmin()]) if distance.min() <= 5 else NONE

    def preview(self, parts: Parts, point: QPointF) -> list[str]:
        row = self.row_at(parts, point)
        return self.describe_row(parts, row) if row != NONE else []

    def pick(self, parts: Parts, point: QPointF) -> None:
        self.session.select(self.row_at(parts, point))
