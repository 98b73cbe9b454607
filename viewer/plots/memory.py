"""Memory over time."""

import re
from functools import partial
from typing import Any, Final

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRectF
from PySide6.QtGui import QColor, QPainter

from allotrace.analysis.memory.max_pyramid import MaxPyramid
from allotrace.analysis.model.marks import Marks
from allotrace.trace.discovery import list_names
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.outline_memory import OutlineMemory
from allotrace.viewer.model.overlays import Overlay
from allotrace.viewer.model.scope import OTHERS, ScopeMemory
from allotrace.viewer.plots.base import Pane
from allotrace.viewer.plots.legend import Entry
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.theme import faded
from allotrace.viewer.widgets.drawing import (
    Pixels,
    draw_notice,
    draw_steps,
    draw_tag,
    draw_text,
    draw_upright,
    fill_boxes,
    fill_columns,
    pen,
)

MARK_LEVELS: Final = 3
DWARFED: Final = 12
"""A pool this many times the live peak would flatten it, so the scale leaves the pool out."""


def why_no_blocks(session: Session) -> str:
    if not (parts := session.parts) or not parts.holdings:
        return session.why_no_part() if session.long else session.why_missing()
    if session.long:
        return "The program has no block here in the loaded part."
    return "The program got no block here." if len(parts.analysis.blocks) else "This trace has no allocations."


def _brief(name: str) -> str:
    """A call site without its function, a native function by its own name, and a module from its layers on."""
    return re.sub(r"(?<=\d) in .*|(?<=\w) \(lib.*|^[\w:]*::|^[\w.]+\.(?=\w+\.\*)", "", name)


class MemoryPane(Pane):
    """Each column of pixels shows the moment at which most was live in it, so no spike is lost.

    Where the events of a long trace are not loaded, the outline gives the least and the most, and no groups.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session, "Memory over time")
        self.rows: Rows = np.zeros(0, np.int32)
        self.live: Pixels = np.zeros(0)
        self.reserved: Pixels = np.zeros(0)
        self.overlays: dict[str, Pixels] = {}
        self.least: Pixels | None = None
        """The fewest live bytes in each column, while the picture is drawn from the outline."""
        self._bands: list[Pixels] = []
        self._line = self.fontMetrics().height() + 2
        self._top, self._levels, self._ceiling = 1.0, 0, 0
        self._grid: list[float] = []
        self._is_rescaled = False
        session.opened.connect(self._forget_scale)

    def _forget_scale(self) -> None:
        self._is_rescaled = False

    def toggle_scale(self) -> None:
        """Between the usual scale and the other: all curves if the usual one leaves any out, or else the live bytes."""
        self._is_rescaled = not self._is_rescaled
        self.refresh()

    def why_empty(self, parts: Parts) -> str:
        holdings = parts.holdings
        if long := self.session.long:
            return "" if long.whole.outline.stop else self.session.why_missing()
        return "" if holdings and (len(holdings.space) or len(holdings.failures)) else why_no_blocks(self.session)

    def y_of(self, values: Any) -> Pixels:
        floor = self.height() - 2
        return np.asarray(np.floor(floor - np.asarray(values) / self._top * max(floor - self._ceiling, 1)))

    def prepare(self, parts: Parts) -> None:
        holdings, long = self._memory(parts), self.session.long
        if long and not self.session.is_loaded(self.span):
            places = self.place_at(np.arange(len(self.edges)))
            self.least, self.live, reserved = long.whole.columns(long.axis.edges, places)
            self._bands, self._levels = [], 0
        else:
            assert parts.holdings and parts.accounts
            self.least, (self.rows, self.live) = None, parts.holdings.live.highest(self.edges)
            reserved = parts.holdings.reserved.highest(self.edges)[1]
            self._bands = [band.curve.sample(self.rows) for band in parts.holdings.bands]
            self._levels = min(int(parts.accounts.marks.depth.max(initial=-1)) + 1, MARK_LEVELS)
        self.reserved = reserved if holdings.knows_reserved else self.live
        self.overlays = {
            name: self._sample(parts, overlay, curve)
            for name, overlay in self.session.overlays.items()
            if (curve := overlay.curve_on(holdings.scope.device))
        }
        self._ceiling = (self._levels + 1) * self._line + 6
        curves = {"reserved": self.reserved, **self.overlays}
        highest = max([16, int(self.live.max()), *(int(curves[name].max()) for name in self._on_the_scale(parts))])
        off = {name: most for name, values in curves.items() if (most := int(values.max())) > highest}
        worst = max(off, key=off.__getitem__, default="")
        self.remark = f"Off the scale (R): {worst}, {format_bytes(off[worst])}." if off else ""
        self._top = float(holdings.capacity if highest < holdings.capacity < 1.5 * highest else highest)
        lines = max((self.height() - self._ceiling) / (1.2 * self._line), 1)
        step = 2 ** max(int(np.ceil(np.log2(self._top / lines))), 0)
        values = range(0, int(self._top) + 1, step)
        self._grid = [float(self.y_of(float(value))) for value in values]
        self.set_ticks([(y, format_bytes(value)) for y, value in zip(self._grid[1:], values[1:], strict=True)])

    def _memory(self, parts: Parts) -> ScopeMemory | OutlineMemory:
        """That of the whole trace."""
        memory = self.session.long.whole if self.session.long else parts.holdings
        assert memory
        return memory

    def _on_the_scale(self, parts: Parts) -> list[str]:
        """Which of the reserved bytes and the overlays the scale makes room for."""
        holdings = self._memory(parts)
        peaks = {"reserved": holdings.most_reserved if holdings.knows_reserved else 0}
        processes = [name for name in self.overlays if self.session.overlays[name].standing]
        for name in self.overlays.keys() - processes:
            peaks[name] = (
                curve.curve.peak if (curve := self.session.overlays[name].curve_on(holdings.scope.device)) else 0
            )
        # After a failure, what was reserved is the story.
        limit = max(DWARFED * holdings.peak, 2 * holdings.most_reserved if self._has_failed(parts) else 0)
        usual = [name for name, peak in peaks.items() if peak <= limit or not limit]
        return processes + (usual if not self._is_rescaled else list(peaks) if len(usual) < len(peaks) else [])

    def _has_failed(self, parts: Parts) -> bool:
        if self.session.long:
            return any(finding.kind == "out-of-memory" for finding in parts.findings or ())
        return bool(parts.holdings and len(parts.holdings.failures))

    def _sample(self, parts: Parts, overlay: Overlay, curve: MaxPyramid) -> Pixels:
        edges = self.edges
        if overlay.times is not None:
            edges = np.searchsorted(overlay.times, parts.axis.times_at(self.place_at(np.arange(len(edges)))))
        values = curve.highest(edges)[1]
        return values if overlay.failed_row == NONE else np.where(self.edges[:-1] > overlay.failed_row, 0, values)

    def _overlay_colours(self) -> dict[str, str]:
        return {name: colour for name, colour in self.session.overlay_colours().items() if name in self.overlays}

    def _groups(self, parts: Parts) -> list[Entry]:
        holdings, theme = parts.holdings, self.session.theme
        if self.least is not None or not holdings:
            return [Entry("most live", theme.other), Entry("least live", theme.dim), Entry("Zoom in for groups.")]
        entries = [
            Entry(
                _brief(band.name),
                theme.bands[band.colour],
                action=partial(navigation.show_block, self.session, band.largest),
            )
            for band in holdings.bands
        ]
        return [*entries, Entry("other", theme.other)] if holdings.has_others else entries

    def legend(self, parts: Parts) -> list[Entry]:
        holdings, theme, entries = self._memory(parts), self.session.theme, self._groups(parts)
        entries.append(
            Entry("reserved", theme.text, True, self.toggle_scale)
            if holdings.knows_reserved
            else Entry("Reserved bytes are not in this file.")
        )
        lines: dict[str, list[str]] = {}
        for name, colour in self._overlay_colours().items():
            lines.setdefault(colour, []).append(name)
        in_order = {name: place for place, name in enumerate(self.session.run.names.values())}
        for colour, names in lines.items():
            text = list_names(sorted(names, key=lambda name: in_order.get(name, 0)))
            entries.append(Entry(f"{text}, live" if names[0] in in_order else text, colour, True))
        return entries

    def paint_picture(self, painter: QPainter, parts: Parts) -> None:
        holdings, theme, area = self._memory(parts), self.session.theme, self.area
        bottom, live, reserved = self.y_of(0 * self.live), self.y_of(self.live), self.y_of(self.reserved)
        reserved = np.maximum(reserved, -2)
        fill_columns(painter, theme.slab, reserved, live)
        fill_boxes(
            painter,
            faded(theme.other, 0.25),
            np.zeros(len(self._grid)),
            self._grid,
            area.width(),
            np.add(self._grid, 1),
        )
        total = np.zeros_like(self.live)
        painter.setOpacity(0.35 if self.overlays else 1)
        bands = zip(self._bands, parts.holdings.bands if parts.holdings else (), strict=False)
        layers = [(theme.bands[band.colour], values) for values, band in bands]
        for colour, values in layers if self.least is None else [(theme.dim, self.least)]:
            total = total + values
            fill_columns(painter, colour, top := self.y_of(total), bottom)
            bottom = top
        fill_columns(painter, theme.other, live, bottom)
        painter.setOpacity(1)
        # An outline says nothing of what follows it.
        long = self.session.long if self.least is not None else None
        end = int(np.clip(self.x_of(long.axis.edges[-1]), 0, len(reserved))) if long else len(reserved)
        if holdings.knows_reserved and end:
            draw_steps(painter, theme.text, reserved[:end])
        if long and long.whole.outline.stop < long.count and (unread := area.adjusted(end + 1, 0, 0, 0)).isValid():
            painter.fillRect(unread, QColor(theme.window))
            draw_notice(painter, theme, unread, "Not read yet")
        if self._top >= holdings.capacity > 0:
            y = float(self.y_of(holdings.capacity))
            painter.setPen(pen(theme.dim, dashed=True))
            painter.drawLine(QLineF(0, y, area.width(), y))
            draw_text(
                painter,
                theme.dim,
                QRectF(4, y - self._line, 300, self._line),
                f"the card: {format_bytes(holdings.capacity)}",
            )
        for name, colour in reversed(self._overlay_colours().items()):  # the worst process lies on top
            draw_steps(painter, colour, np.maximum(self.y_of(self.overlays[name]), -2), 2)
        if self.least is None and parts.accounts:
            self._paint_marks(painter, parts, parts.accounts.marks)

    def _visible_marks(self, marks: Marks) -> Rows:
        begun = int(marks.begin.searchsorted(self.edges[-1]))
        return np.flatnonzero((marks.end[:begun] >= self.edges[0]) & (marks.depth[:begun] < MARK_LEVELS))

    def _paint_marks(self, painter: QPainter, parts: Parts, marks: Marks) -> None:
        theme, shown, width = self.session.theme, self._visible_marks(marks), int(self.area.width())
        left, right = (
            np.clip(self.x_of(parts.axis.start(rows[shown])), 0, width).astype(np.int64)
            for rows in (marks.begin, marks.end)
        )
        right = np.maximum(right - 1, left + 1)
        for level in range(self._levels):
            here, top = marks.depth[shown] == level, level * self._line + 1
            cover = np.bincount(left[here], minlength=width + 2) - np.bincount(right[here], minlength=width + 2)
            tops = np.full(width, top)
            fill_columns(painter, theme.highlight, tops, tops + (np.cumsum(cover)[:width] > 0) * (self._line - 1))
            # The ranges of several threads may overlap, and only one can be named at a time.
            free_from = 0
            for k in np.flatnonzero(here & (right - left > 30))[:200].tolist():
                if left[k] >= free_from:
                    free_from = right[k]
                    box = QRectF(left[k] + 3, top, right[k] - left[k] - 4, self._line - 1)
                    draw_text(painter, theme.text, box, marks.name(shown[k]))

    def _visible_failures(self, parts: Parts) -> Rows:
        if self.least is not None or not parts.holdings:
            return self.edges[:0]
        return parts.holdings.failures[slice(*parts.holdings.failures.searchsorted(self.edges[[0, -1]]))]

    def _paint_moments(self, painter: QPainter, parts: Parts) -> None:
        theme, area, taken = self.session.theme, self.area, list[QRectF]()
        y, tags = self._ceiling - self._line / 2 - 4, list[tuple[str, float, str]]()

        def flag_at(x: float, colour: str, text: str) -> None:
            draw_upright(painter, pen(colour, dashed=True), x, y, area.height())
            tags.append((colour, x, text))

        def flag(row: int, colour: str, text: str) -> None:
            if self.edges[0] <= row < self.edges[-1]:
                flag_at(self.x_of_row(parts, row), colour, text)

        if len(failures := self._visible_failures(parts)):
            x = np.unique(np.floor(self.x_of(parts.axis.start(failures))))
            fill_boxes(painter, theme.error, x - 1, y, x + 1, area.height())
            more = f" (and {len(failures) - 1:,} before)" if len(failures) > 1 else ""
            flag(
                int(failures[-1]),
                theme.error,
                f"{format_bytes(int(parts.analysis.events.size[failures[-1]]))} failed{more}",
            )
        failing: dict[Row, list[str]] = {}
        for name in self.overlays:
            failing.setdefault(self.session.overlays[name].failed_row, []).append(name)
        for row, names in failing.items():
            whose = f"{len(names)} allocators" if names[1:] else names[0]
            flag(row, theme.dim if names[1:] else self._overlay_colours()[names[0]], f"fails under {whose}")
        peak = f"peak {format_bytes(self._memory(parts).peak)}"
        if not (long := self.session.long) and parts.holdings:
            flag(parts.holdings.peak_row, theme.dim, peak)
        elif long and long.trace.is_outlined and 0 <= (at := float(self.x_of(long.peak_place))) <= area.width():
            flag_at(at, theme.dim, peak)
        for colour, at, text in tags:  # last, so that no line crosses one
            draw_tag(painter, colour, QPointF(at, y), text, area.adjusted(0, y - self._line / 2, 0, 0), taken)

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        self._paint_moments(painter, parts)
        if self.least is None and (life := self.session.selection.life):
            end = self.area.width() if life.free == NONE else self.x_of_row(parts, life.free)
            start = self.x_of_row(parts, life.alloc)
            box = QRectF(start, self.height() - 3, max(end - start, 2), 3).intersected(self.area)
            painter.fillRect(box, QColor(self.session.theme.text))

    def _mark_at(self, parts: Parts, point: QPointF) -> int:
        assert parts.accounts
        marks, row = parts.accounts.marks, parts.axis.row_before(self.place_at(point.x()))
        level = int(point.y() // self._line)
        found = np.flatnonzero((marks.depth == level) & (marks.begin <= row) & (marks.end > row))
        return int(found[0]) if len(found) and level < self._levels else NONE

    def _failure_at(self, parts: Parts, point: QPointF) -> Row:
        failures = self._visible_failures(parts)
        near = failures[abs(self.x_of(parts.axis.start(failures)) - point.x()) <= 3]
        return Row(near[-1]) if len(near) else NONE

    def preview(self, parts: Parts, point: QPointF) -> list[str]:
        column = min(int(point.x()), len(self.live) - 1)
        lines = (
            self._preview_blocks(parts, point, column) if self.least is None else self._preview_outline(parts, column)
        )
        near = sorted(self.overlays, key=lambda name: abs(float(self.y_of(self.overlays[name][column])) - point.y()))
        return lines + [f"{name}: {format_bytes(int(self.overlays[name][column]))}" for name in near[:4]]

    def _preview_outline(self, parts: Parts, column: int) -> list[str]:
        assert self.least is not None
        least, most, reserved = (format_bytes(int(values[column])) for values in (self.least, self.live, self.reserved))
        return [f"live {least} to {most}", *[f"reserved {reserved}"] * self._memory(parts).knows_reserved]

    def _preview_blocks(self, parts: Parts, point: QPointF, column: int) -> list[str]:
        assert parts.holdings and parts.accounts
        if (mark := self._mark_at(parts, point)) != NONE:
            return [parts.accounts.marks.name(mark), "Click to select this range."]
        if (failure := self._failure_at(parts, point)) != NONE:
            return self.describe_row(parts, failure)
        lines = [f"live {format_bytes(int(self.live[column]))} ({int(self.live[column]):,} bytes)"]
        if parts.holdings.knows_reserved:
            lines.append(f"reserved {format_bytes(int(self.reserved[column]))}")
        if (band := self._band_at(column, point.y())) != NONE:
            name = "other" if band == OTHERS else parts.holdings.bands[band].name
            size = (
                self.live[column] - sum(values[column] for values in self._bands)
                if band == OTHERS
                else self._bands[band][column]
            )
            lines.append(f"{name}: {format_bytes(int(size))}")
        return lines

    def pick(self, parts: Parts, point: QPointF) -> None:
        if (long := self.session.long) and self.least is not None:
            stretches = long.axis.stretches(self.place_at(point.x() - 2), self.place_at(point.x() + 3))
            navigation.show_highest(self.session, long.whole.highest(long.whole.curves.high, *stretches)[0])
            return
        assert parts.accounts
        marks, column = parts.accounts.marks, min(int(point.x()), len(self.live) - 1)
        if (mark := self._mark_at(parts, point)) != NONE:
            self.session.set_range(
                (float(parts.axis.start(marks.begin[mark])), float(parts.axis.start(marks.end[mark])) + 1)
            )
        elif (failure := self._failure_at(parts, point)) != NONE:
            self.session.select(failure)
        else:
            # A spike is one pixel wide, and a hand is not that exact.
            near = np.arange(max(column - 2, 0), min(column + 3, len(self.live)))
            top, band = int(near[self.live[near].argmax()]), self._band_at(column, point.y())
            if band in (NONE, self._band_at(top, point.y())):
                column, band = top, self._band_at(top, point.y())
            self.session.select(row := Row(self.rows[column]), self._largest_block(parts, band, row))

    def _band_at(self, column: int, y: float) -> int:
        """A place among the bands, OTHERS, or NONE above the live bytes."""
        tops = np.cumsum([values[column] for values in self._bands], dtype=np.int64)
        below = np.flatnonzero((self.y_of(tops) <= y) & (tops > 0))
        has_others = self.live[column] > tops.max(initial=0) and self.y_of(self.live[column]) <= y
        return int(below[0]) if len(below) else OTHERS if has_others else NONE

    def _largest_block(self, parts: Parts, band: int, row: Row) -> BlockId:
        assert parts.holdings
        blocks = parts.holdings.live_at(row)
        colour = band if band in (NONE, OTHERS) else parts.holdings.bands[band].colour
        blocks = blocks[parts.holdings.colour[blocks] == colour]
        return BlockId(blocks[parts.analysis.blocks.size[blocks].argmax()]) if len(blocks) else NONE
