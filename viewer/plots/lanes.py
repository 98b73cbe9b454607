"""A lane for each stream and host thread."""

from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF, Qt
from PySide6.QtGui import QColor, QPainter, QPen, QResizeEvent
from PySide6.QtWidgets import QScrollBar

from allotrace.analysis import Finding
from allotrace.analysis.describe import call_name, kernel_name
from allotrace.arrays import append
from allotrace.terminal import plural, printable
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.ops import Family
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.lanes import Lane, kinds_of
from allotrace.viewer.plots.base import LEAST_HEIGHT, MARGIN, Pane
from allotrace.viewer.plots.legend import Entry
from allotrace.viewer.session.session import Session
from allotrace.viewer.theme import ink_on
from allotrace.viewer.widgets.drawing import (
    Pixels,
    draw_arrow,
    draw_outline,
    draw_text,
    fill_boxes,
    fill_tag,
    pen,
    place_tag,
    tag_size,
)

MOST_ARROWS: Final = 80
PIXELS_PER_BOX: Final = 7
"""A lane with less room than this for each event is drawn as stripes, one for each kind."""


class Tag(NamedTuple):
    text: str
    box: QRectF
    about: QPointF  # a line leads here if the box had to step aside


def _short_name(trace: Trace, row: Row) -> str:
    if trace.events.op[row] == Op.LAUNCH and trace.label(row):
        return _short_kernel_name(trace.label(row))
    return trace.label(row) or call_name(trace, row)


@lru_cache(4096)
def _short_kernel_name(label: str) -> str:
    return kernel_name(label).rpartition("::")[2]


class LanesPane(Pane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Streams and threads")
        self.bar = QScrollBar(Qt.Orientation.Vertical, self)
        self.bar.hide()
        self.bar.valueChanged.connect(self.refresh)
        self._line = self.fontMetrics().height()
        self._pitch, self._box_height = self._line + 8, self._line + 2
        self._widest_pitch = 3 * self._line + 14
        self.shown: dict[int, Rows | None] = {}
        """The lanes in view, each with its events in view; None where they are too many to draw one by one."""
        self.arrows: Rows = np.zeros(0, np.int32)
        self.tags: list[Tag] = []
        """The selected finding's labels."""
        self.names: list[QRectF] = []
        """Where calls' names were written."""
        self._partners: list[int] = []
        session.selected.connect(self._reveal)
        session.opened.connect(lambda: self.bar.setValue(0))
        session.renumbered.connect(self._find_partners)

    def why_empty(self, parts: Parts) -> str:
        if why := self.session.why_not_loaded():
            return why
        if parts.lanes is None:
            return self.session.why_missing()
        if not parts.axis.has_history:
            return "This file holds only the final state, and no calls."
        return "" if parts.lanes else "This trace has no events."

    def useful_height(self, parts: Parts) -> int | None:
        if not parts.axis.has_history or self._has_too_many():
            return LEAST_HEIGHT
        return max(len(parts.lanes), 2) * self._widest_pitch if parts.lanes else None

    def resizeEvent(self, event: QResizeEvent) -> None:
        self.bar.setGeometry(self.width() - MARGIN + 2, 0, MARGIN - 2, self.height())
        super().resizeEvent(event)

    def scroll_by(self, pixels: float) -> None:
        self.bar.setValue(self.bar.value() - round(pixels))

    def wheel_upright(self, notches: float, point: QPointF) -> None:
        self.scroll_by(notches * self._pitch)

    def _find_partners(self) -> None:
        parts, row = self.session.parts, self.session.selection.row
        self._partners = parts.waits.partners(row)[:MOST_ARROWS].tolist() if parts and parts.waits else []

    def _reveal(self) -> None:
        parts, selection = self.session.parts, self.session.selection
        self._find_partners()
        if parts and parts.lanes and selection.row != NONE:
            rows = [row for place, row in selection.located.rows.items() if place <= 2]
            for row in [*rows, selection.row]:
                top = parts.lanes.of(row) * self._pitch
                self.bar.setValue(min(max(self.bar.value(), top + self._pitch - self.height()), top))
        if self.tags or selection.finding:
            self.refresh()

    def middle_of(self, lane: Any) -> Any:
        return (lane + 0.5) * self._pitch - self.bar.value()

    def prepare(self, parts: Parts) -> None:
        assert parts.lanes
        lanes = parts.lanes
        self._pitch = min(max(self.height() // len(lanes), self._line + 6), self._widest_pitch)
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
        wanted, merged = len(self.arrows), {number for number, rows in self.shown.items() if rows is None}
        if not parts.waits or wanted > MOST_ARROWS:
            self.arrows = self.arrows[:0]
        else:
            self.arrows = self.arrows[[lanes.of(row) not in merged for row in parts.waits.wait[self.arrows].tolist()]]
        remarks = ["calls merged"] * bool(merged) + ["waits' arrows hidden"] * (len(self.arrows) < wanted)
        self.remark = f"{', '.join(remarks).capitalize()}: zoom in." if remarks else ""
        if self.edges[0] == self.edges[-1]:
            self.remark = "No call began here: Right goes to the next."
        self.tags = self._lay_out_tags(parts, finding) if (finding := self.session.selection.finding) else []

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
        theme, area, self.names = self.session.theme, self.area, []
        for number in self.shown:
            top = self.middle_of(number) - self._pitch / 2
            if number % 2:
                painter.fillRect(QRectF(0, top, area.width(), self._pitch), QColor(theme.stripe))
            if number and number == len(parts.lanes.streams):
                painter.fillRect(QRectF(0, top, area.width(), 1), QColor(theme.other))
        self._paint_stripes(painter, parts, [number for number, rows in self.shown.items() if rows is None])
        self._paint_boxes(painter, parts, {number: rows for number, rows in self.shown.items() if rows is not None})
        if parts.waits and len(self.arrows):
            ends = (self.boxes_of(parts, rows[self.arrows]) for rows in (parts.waits.record, parts.waits.wait))
            for record, wait in zip(*ends, strict=True):
                self._paint_arrow(painter, pen(theme.dim), record, wait)

    def _paint_stripes(self, painter: QPainter, parts: Parts, numbers: list[int]) -> None:
        assert parts.lanes
        edges = append(self.edges[:-1:2], self.edges[-1])
        places = self.place_at(np.arange(len(edges) - 1) * 2)
        share = (self._pitch - 4) / len(parts.lanes.kinds)
        for stripe, kind in enumerate(parts.lanes.kinds):
            if not (having := [number for number in numbers if kind in parts.lanes[number].rows]):
                continue
            latest = np.array([parts.lanes[number].latest(kind, edges) for number in having])
            busy = np.zeros((len(having), len(edges) + 1), bool)
            busy[:, 1:-1] = latest >= edges[:-1]
            # A column in which no call began may lie within a long one.
            lane, column = np.nonzero(~busy[:, 1:-1] & (latest != NONE))
            busy[lane, column + 1] = parts.axis.end(latest[lane, column]) > places[column]
            lane, turns = np.nonzero(busy[:, 1:] != busy[:, :-1])
            top = self.middle_of(np.array(having))[lane[::2]] - self._pitch / 2 + 2 + stripe * share
            colour = self.session.theme.kind(kind)
            fill_boxes(painter, colour, turns[::2] * 2, top.round(), turns[1::2] * 2, (top + share).round())

    def _extents(self, parts: Parts, rows: Rows) -> tuple[Pixels, Pixels]:
        left = np.floor(self.x_of(parts.axis.start(rows)))
        return left, np.maximum(np.floor(self.x_of(parts.axis.end(rows))) - 1, left + 3)

    def _top_of(self, lane: Any) -> Any:
        return np.round(self.middle_of(lane) - self._box_height / 2)

    def _paint_boxes(self, painter: QPainter, parts: Parts, lanes: dict[int, Rows]) -> None:
        if not lanes:
            return
        theme, trace, width = self.session.theme, parts.analysis.trace, self.area.width()
        rows = np.concatenate(list(lanes.values()))
        lane = np.repeat(list(lanes), [len(some) for some in lanes.values()])
        left, right = self._extents(parts, rows)
        if not (seen := right > 0).any():
            return
        rows, lane, left, right = rows[seen], lane[seen], left[seen].clip(-1), right[seen].clip(max=width)
        kinds, top = kinds_of(trace.events, rows), self._top_of(lane)
        # A pool's own CUDA calls lie inside the call that caused them, and are drawn over it at half height.
        apart = lane * 2 * width
        nested = left + apart < append(-np.inf, np.maximum.accumulate(right + apart - 3)[:-1])
        for layer in sorted(set((layers := nested * len(Family) + kinds).tolist())):
            some, (inner, kind) = layers == layer, divmod(layer, len(Family))
            bottom = top[some] + self._box_height
            fill_boxes(
                painter, theme.kind(kind), left[some], top[some] + inner * self._box_height // 2, right[some], bottom
            )
        limit = append(np.where(lane[1:] == lane[:-1], left[1:], width), width)
        inside, beside = np.minimum(right, limit) - left, limit - right
        for k in np.flatnonzero(np.maximum(inside, beside) > 36).tolist():
            name = _short_name(trace, Row(rows[k]))
            if inside[k] >= min(beside[k], 90, painter.fontMetrics().horizontalAdvance(name[:300]) + 6):
                colour, start, room = ink_on(theme.kind(kinds[k])), left[k], inside[k]
            else:
                colour, start, room = theme.dim, right[k], beside[k]
            box = QRectF(start + 3, top[k], room - 4, self._box_height)
            for tag in self.tags:
                if box.intersects(tag.box):
                    box.setRight(max(tag.box.left() - 2, box.left()))
            if box.width() > 20:
                self.names.append(box)
                draw_text(painter, colour, box, name)

    def boxes_of(self, parts: Parts, rows: Rows | list[int]) -> list[QRectF]:
        assert parts.lanes
        rows = np.asarray(rows, np.int32)
        left, right = self._extents(parts, rows)
        top = self._top_of(np.array([parts.lanes.of(row) for row in rows.tolist()]))
        return [
            QRectF(x, y, width, self._box_height) for x, y, width in np.column_stack([left, top, right - left]).tolist()
        ]

    def _paint_arrow(self, painter: QPainter, line: QPen, first: QRectF, second: QRectF) -> None:
        arrow = self.arrow_between(first, second)
        draw_arrow(painter, line, arrow.p1(), arrow.p2())

    def arrow_between(self, first: QRectF, second: QRectF) -> QLineF:
        """From the end of one call to the start of another."""
        down = np.sign(second.top() - first.top()) * first.height() / 2
        tail = QPointF(min(first.right(), second.left()), first.center().y() + down)
        head = QPointF(second.left(), second.center().y() - down)
        if (run := head.x() - tail.x()) > 0:
            # Qt would lay dashes along all the part that is out of view.
            along = head - tail
            tail, head = (tail + along * min(max((x - tail.x()) / run, 0), 1) for x in (-20, self.area.width() + 20))
        return QLineF(tail, head)

    def _lay_out_tags(self, parts: Parts, finding: Finding) -> list[Tag]:
        metrics, area, tags, located = self.fontMetrics(), self.area, [], self.session.selection.located
        boxes = self.boxes_of(parts, list(located.rows.values()))
        taken = list(boxes)
        if located.missing_wait:
            arrow = self.arrow_between(*self.boxes_of(parts, list(located.missing_wait)))
            size, room = tag_size(metrics, "missing wait"), QRectF(arrow.p1(), arrow.p2()).normalized()
            if area.contains(middle := arrow.center()):
                # A long arrow can carry its label. A shorter one has it in a free corner, or beside it.
                corner = QPointF(size.width() / 2 + 6, np.copysign(size.height() / 2 - 2, -arrow.dy()))
                aside = QPointF((size.width() + room.width()) / 2 + 5, 0)
                spots = [middle + aside, middle - aside]
                if room.width() > 2 * size.width():
                    spots = [middle]
                elif room.width() > size.width() / 2:
                    spots = [middle + corner, middle - corner, *spots]
                else:
                    taken.append(room.adjusted(-4, 0, 4, 0))
                tags.append(Tag("missing wait", place_tag(size, spots, area, taken), middle))
        # Labels go on the outer side of their lanes, which leaves the space between to the arrow.
        lowest = max((box.top() for box in boxes), default=0)
        for number, box in zip(located.rows, boxes, strict=True):
            op = finding.ops[number - 1]
            text = f"{'← ' * (box.right() < 0)}{number}. {op.role}{' →' * (box.left() > area.width())}"
            middle = QPointF(min(max((box.intersected(area) or box).center().x(), 0), area.width()), box.center().y())
            down = QPointF(0, (self._line + 4) * (-1 if self._line < box.top() < lowest else 1))
            place = place_tag(tag_size(metrics, text), [middle + down, middle - down], area, taken)
            tags.append(Tag(text, place, QPointF(middle.x(), box.top() if place.top() < box.top() else box.bottom())))
        return tags

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        assert parts.lanes
        selection, theme, area = self.session.selection, self.session.theme, self.area
        bounds, finding = area.adjusted(-5, -5, 5, 5), selection.finding
        if life := selection.life:
            rows = life.rows
            rows = rows[slice(*rows.searchsorted(self.edges[[0, -1]]))]
            for box in self.boxes_of(parts, rows if len(rows) <= 60 else []):
                draw_outline(painter, pen(theme.text), box.intersected(bounds).adjusted(-1, -1, 0, 0))
        if selection.row != NONE:
            draw_outline(painter, pen(theme.text, 2), self.boxes_of(parts, [selection.row])[0].intersected(bounds))
            for other in self._partners:
                self._paint_arrow(painter, pen(theme.text, 1.5), *self.boxes_of(parts, sorted((selection.row, other))))
        if not finding:
            return
        colour = theme.severity(finding.severity)
        for box in self.boxes_of(parts, list(selection.located.rows.values())):
            draw_outline(painter, pen(colour, 2), box.intersected(bounds).adjusted(-2, -1, 2, 1))
        if wait := selection.located.missing_wait:
            self._paint_arrow(painter, pen(colour, 2, dashed=True), *self.boxes_of(parts, list(wait)))
        painter.setPen(pen(colour))
        for _, box, about in self.tags:
            x, y = min(max(about.x(), box.left()), box.right()), min(max(about.y(), box.top()), box.bottom())
            painter.drawLine(about, QPointF(x, y))
        for tag in self.tags:
            fill_tag(painter, colour, tag.box, tag.text)

    def row_at(self, parts: Parts, point: QPointF) -> Row:
        assert parts.lanes
        number = int((point.y() + self.bar.value()) // self._pitch)
        if number not in self.shown:
            return NONE
        if (rows := self.shown[number]) is None:
            lane, edge = parts.lanes[number], parts.axis.rows(self.place_at(point.x()))
            share = (point.y() - self.middle_of(number)) / (self._pitch - 4) + 0.5
            kind: Family = parts.lanes.kinds[
                min(max(int(share * len(parts.lanes.kinds)), 0), len(parts.lanes.kinds) - 1)
            ]
            stripes = [lane.rows[kind]] if kind in lane.rows else lane.rows.values()
            rows = np.concatenate([some[max(int(some.searchsorted(edge)) - 1, 0) :][:2] for some in stripes])
        if not len(rows):
            return NONE
        left, right = self._extents(parts, rows)
        distance = np.maximum(np.maximum(left - point.x(), point.x() - right), 0)[::-1]  # the innermost call wins a tie
        return Row(rows[::-1][distance.argmin()]) if distance.min() <= 5 else NONE

    def preview(self, parts: Parts, point: QPointF) -> list[str]:
        row = self.row_at(parts, point)
        return self.describe_row(parts, row) if row != NONE else []

    def pick(self, parts: Parts, point: QPointF) -> None:
        self.session.select(self.row_at(parts, point))
