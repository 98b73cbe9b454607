"""The address map."""

from dataclasses import replace
from typing import Final

import numpy as np
from PySide6.QtCore import QPointF, QRectF, Qt
from PySide6.QtGui import QBrush, QColor, QImage, QPainter

from allotrace.analysis import Severity
from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.analysis.model.call_sites import frame_name
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Footprint
from allotrace.units import format_bytes
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.model.block_map import BlockMap
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.scope import Scope
from allotrace.viewer.plots.address_image import Sheet, paint_blocks, render_blocks
from allotrace.viewer.plots.base import LEAST_HEIGHT, Pane
from allotrace.viewer.plots.legend import Entry
from allotrace.viewer.plots.memory import why_no_blocks
from allotrace.viewer.session.session import Session
from allotrace.viewer.theme import ink_on
from allotrace.viewer.widgets.drawing import draw_outline, draw_tag, draw_text, pen

MOST_AT_ONCE: Final = 15_000
"""More blocks than this are painted on another thread. Meanwhile earlier pictures are stretched to fit."""
MOST_FOOTPRINTS: Final = 2000
BAR: Final = 8  # pixels


class AddressPane(Pane):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Address map")
        self.positions = (0.0, 1.0)
        self._map: BlockMap | None = None
        self._style: object = None
        self._places: Rows | None = None
        self._pictures: dict[str, tuple[Sheet, QImage]] = {}
        self._asked: dict[str, Sheet] = {}
        session.selected.connect(self._reveal)
        self._addresses: tuple[Scope, list[int]] | None = None
        session.renumbered.connect(self._forget_blocks)
        session.opened.connect(self._forget_addresses)

    def _forget_blocks(self) -> None:
        """Each part of a long trace cuts other addresses out, so the user's zoom is kept by its addresses."""
        if (shown := self._map) and len(shown.space):
            is_zoomed = self.positions != shown.space.first_positions
            addresses = list(map(shown.space.address_at, self.positions))
            self._addresses = (shown.holdings.scope, addresses) if is_zoomed else None
        self._map = self._style = None
        self._pictures, self._asked = {}, {}

    def _forget_addresses(self) -> None:
        self._addresses = None

    def _first_positions(self, shown: BlockMap) -> tuple[float, float]:
        if self._addresses and self._addresses[0] == shown.holdings.scope:
            low, high = shown.space.position_of(np.array(self._addresses[1], np.uint64)).tolist()
            if 0 <= low < high <= shown.space.length:
                return low, high
        return shown.space.first_positions

    def why_empty(self, parts: Parts) -> str:
        if why := self.session.why_not_loaded():
            return why
        return "" if parts.holdings and len(parts.holdings.space) else why_no_blocks(self.session)

    def useful_height(self, parts: Parts) -> int | None:
        return LEAST_HEIGHT if self._has_too_many() else None

    def sheet(self, parts: Parts) -> Sheet:
        return Sheet(parts.axis, self.span, self.positions, int(self.area.width()), self.height())

    def set_positions(self, low: float, high: float) -> None:
        if self._map:
            length = min(max(high - low, 256), self._map.space.length)
            low = min(max((low + high - length) / 2, 0), self._map.space.length - length)
            if (low, low + length) != self.positions:
                self.positions = (low, low + length)
                self.refresh()

    def zoom_addresses(self, factor: float, around: float | None = None) -> None:
        low, high = self.positions
        if around is None:
            extent = self._extent(self.session.selection.block)
            around = sum(extent) / 2 if extent and low <= sum(extent) / 2 <= high else (low + high) / 2
        self.set_positions(around - (around - low) * factor, around + (high - around) * factor)

    def show_all(self) -> None:
        if self._map:
            self.set_positions(0, self._map.space.length)

    def position_at(self, y: float) -> float:
        return self.positions[1] - y / self.height() * (self.positions[1] - self.positions[0])

    def wheel_upright(self, notches: float, point: QPointF) -> None:
        self.zoom_addresses(0.7**notches, self.position_at(point.y()))

    def scroll_by(self, pixels: float) -> None:
        shift = self.position_at(0) - self.position_at(pixels)
        self.set_positions(self.positions[0] + shift, self.positions[1] + shift)

    def _extent(self, block: BlockId) -> tuple[float, float] | None:
        """Of one of the recording's blocks."""
        if not (shown := self._map) or (place := shown.space.place_of(own := shown.from_recording(block))) == NONE:
            return None
        start = float(shown.space.position[place])
        return start, start + float(shown.space.table.size[own])

    def _reveal(self) -> None:
        """Scroll to the selected block. A finding's block is also made large enough to see."""
        if extent := self._extent(self.session.selection.block):
            (low, high), middle, finding = self.positions, sum(extent) / 2, self.session.selection.finding
            if finding and finding.kind == "out-of-memory":
                self.show_all()
            elif finding:
                self.set_positions(middle - 3 * (extent[1] - extent[0]), middle + 3 * (extent[1] - extent[0]))
            elif extent[1] <= low or extent[0] >= high:
                self.set_positions(middle - (high - low) / 2, middle + (high - low) / 2)

    def prepare(self, parts: Parts) -> None:
        assert parts.holdings
        overlay, before = self.session.overlays.get(self.session.mapped_replay), self._map
        layout = overlay.layout if overlay else None
        if not self._map or self._map.holdings is not parts.holdings or self._map.replay is not layout:
            self._map = BlockMap(parts.holdings, layout)
            # Another grouping only changes the colours.
            if not before or before.holdings.scope != parts.holdings.scope or before.replay is not layout:
                self.positions = self._first_positions(self._map)
                if self.session.selection.finding:
                    self._reveal()
        space = self._map.space
        if (style := (self._map, parts.axis, self.session.theme)) != self._style:
            self._style, self._pictures, self._asked = style, {}, {}
            self.session.background.cancel("map of all", "map of view")
        self._places = space.during(int(self.edges[0]), int(self.edges[-1]), MOST_AT_ONCE)
        self.remark = ""
        if self._places is None:
            sheet = self.sheet(parts)
            is_sharp = any(old == sheet for old, _ in self._pictures.values())
            self.remark = "Blocks merged: zoom in." if is_sharp else "Drawing…"
            whole = replace(sheet, times=parts.axis.detailed, positions=(0, space.length))
            self._ask("map of all", whole)
            if sheet != whole:
                self._ask("map of view", sheet)

        low, high = self.positions
        line = self.fontMetrics().height()
        step = 2.0 ** np.ceil(np.log2(max((high - low) * 1.5 * line / self.height(), 1)))
        positions = np.arange(np.ceil(low / step), high / step) * step
        grain = 1 << max(int((high - low) / self.height()).bit_length() - 1, 0)  # finer digits are noise
        # A replay's own addresses mean nothing to the user, so its scale is in bytes.
        heights = self.sheet(parts).y_of(positions).tolist()
        self.set_ticks(
            [
                (
                    y,
                    f"+{format_bytes(int(at))}"
                    if self._map.is_replay
                    else f"{space.address_at(at) // grain * grain:#x}",
                )
                for y, at in zip(heights, positions, strict=True)
                if line / 2 < y < self.height() - line / 2
            ]
        )

    def _ask(self, purpose: str, sheet: Sheet) -> None:
        shown, theme, background = self._map, self.session.theme, self.session.background
        assert shown
        if self._asked.get(purpose) == sheet:
            return
        self._asked[purpose] = sheet

        def render(job: Job[QImage]) -> QImage:
            # While the view is moving, each request is cancelled by the next before it has begun.
            job.pause(0.06)
            return render_blocks(sheet, shown, theme, job.progress)

        def keep(image: QImage) -> None:
            self._pictures[purpose] = (sheet, image)
            self.refresh()

        background.run(purpose, render, keep)

    def legend(self, parts: Parts) -> list[Entry]:
        assert parts.holdings and self._map
        session, entries = self.session, []
        if self._map.is_replay:
            entries.append(
                Entry(f"under {session.mapped_replay}", session.overlay_colours()[session.mapped_replay], True)
            )
        if parts.holdings.knows_reserved or self._map.is_replay:
            entries.append(Entry("unused part of a slab", session.theme.slab))
        colours = f"Colours are {GROUPINGS[parts.holdings.grouping]}s."
        if len(parts.analysis.footprints) and not self._map.is_replay:
            entries += [
                Entry("read by the chosen launch", session.theme.text),
                Entry("written", session.theme.severity(Severity.ERROR)),
            ]
        return [*entries, Entry(self._zoom_text(self._map)), Entry(colours)]

    def _zoom_text(self, blocks: BlockMap) -> str:
        shown, whole = round(self.positions[1] - self.positions[0]), round(blocks.space.length)
        part = f"{format_bytes(shown)} of {format_bytes(whole)}. " if shown < whole else ""
        return f"{part}Ctrl+wheel zooms."

    def paint_picture(self, painter: QPainter, parts: Parts) -> None:
        assert self._map
        sheet, theme = self.sheet(parts), self.session.theme
        if self._places is not None:
            paint_blocks(painter, sheet, self._map, self._places, theme)
            self._paint_labels(painter, parts, self._map.space.within(self._places, *self.positions))
            return
        pictures = sorted(self._pictures.items(), key=lambda item: (item[1][0] == sheet, item[0]))
        for _, (old, image) in pictures:
            (left, right), (bottom, top) = old.x_of(np.array(sheet.times)), old.y_of(np.array(sheet.positions))
            painter.drawImage(self.area, image, QRectF(left, top, right - left, bottom - top))

    def _paint_labels(self, painter: QPainter, parts: Parts, places: Rows) -> None:
        assert self._map
        table, space, line = self._map.space.table, self._map.space, self.fontMetrics().height()
        pixel = (self.positions[1] - self.positions[0]) / self.height()
        places = places[table.size[space.blocks[places]] > line * pixel]
        blocks = space.blocks[places]
        left, top, right, bottom = self.sheet(parts).boxes(
            table.alloc[blocks], table.free[blocks], space.position[places], table.size[blocks]
        )
        for k in np.flatnonzero((right - left > 60) & (bottom - top >= line) & ~table.is_slab[blocks]).tolist():
            site = parts.site_of(block) if (block := self._map.in_recording(blocks[k])) != NONE else None
            text = format_bytes(int(table.size[blocks[k]])) + (f", {frame_name(site)}" if site else "")
            ink = ink_on(self.session.theme.bands[self._map.colour[blocks[k]]])
            draw_text(painter, ink, QRectF(left[k] + 5, top[k], right[k] - left[k] - 8, bottom[k] - top[k]), text)

    def box_of(self, parts: Parts, block: BlockId) -> QRectF | None:
        if not (extent := self._extent(block)):
            return None
        table = parts.analysis.blocks
        left, free = self.x_of_row(parts, int(table.alloc[block])), int(table.free[block])
        right = self.area.width() + 5 if free == NONE else self.x_of_row(parts, free)
        bottom, top = self.sheet(parts).y_of(np.array(extent)).tolist()
        box = QRectF(left, top, max(right - left, 2), max(bottom - top, 2))
        return box.intersected(self.area.adjusted(-5, -5, 5, 5))

    def paint_selection(self, painter: QPainter, parts: Parts) -> None:
        selection, theme = self.session.selection, self.session.theme
        finding = selection.finding
        colour = theme.severity(finding.severity) if finding else theme.text
        for block in {selection.block, *selection.located.blocks[:50]}:
            if box := self.box_of(parts, block):
                draw_outline(painter, pen(theme.base, 5), box)
                draw_outline(painter, pen(colour, 3 if finding else 2), box)
        for row in {selection.row, *selection.located.rows.values()} - {NONE}:
            self._paint_footprints(painter, parts, Row(row))
        if finding and (extent := self._extent(selection.block)):
            y, taken = float(self.sheet(parts).y_of(np.array(extent[1]))) - 11, list[QRectF]()
            for number, row in selection.located.rows.items():
                if 0 <= (x := self.x_of_row(parts, row)) <= self.area.width():
                    x += 3 * BAR if len(parts.analysis.footprints.at_event(row)) else 0  # clear of an overrun's bar
                    draw_tag(painter, colour, QPointF(x, y), str(number), self.area, taken)

    def _paint_footprints(self, painter: QPainter, parts: Parts, row: Row) -> None:
        """What a watched launch read, as bars to the left of its moment, and what it wrote, to the right."""
        seen, theme = parts.analysis.footprints, self.session.theme
        if not self._map or self._map.is_replay:
            return
        for index in seen.at_event(row)[:MOST_FOOTPRINTS].tolist():
            start, end = int(seen.table["start"][index]), int(seen.table["end"][index])
            writes = bool(seen.table["flags"][index] & Footprint.WRITE)
            position = self._map.space.position_of(np.array([start], np.uint64))[0]
            if abs(self._map.space.address_at(position) - start) > 1:
                continue  # the map leaves out these addresses
            bottom, top = self.sheet(parts).y_of(np.array([position, position + end - start])).tolist()
            left = self.x_of_row(parts, int(seen.row[index])) - (0 if writes else BAR)
            box = QRectF(left, top, BAR, max(bottom - top, 2)).intersected(self.area)
            colour = QColor(theme.severity(Severity.ERROR) if writes else theme.text)
            painter.fillRect(box, QColor(theme.base))
            painter.fillRect(
                box, QBrush(colour, Qt.BrushStyle.SolidPattern if seen.is_solid[index] else Qt.BrushStyle.Dense5Pattern)
            )

    def block_at(self, parts: Parts, point: QPointF) -> BlockId:
        """The innermost block under the point, or within two pixels of it, by its number in the map."""
        assert self._map
        space, table = self._map.space, self._map.space.table
        slab: BlockId = NONE
        x, y = int(point.x()) + 0.5, self.sheet(parts).samples[min(int(point.y()), self.height() - 1)]
        for reach in (0, 2):
            start, stop = parts.axis.rows(self.place_at(x + np.array([-reach, reach]))).tolist()
            places = space.during(start, stop)
            assert places is not None
            blocks = space.blocks[space.within(places, *(self.position_at(y + d) for d in (reach, -reach)))]
            if len(inner := blocks[~table.is_slab[blocks]]):
                return BlockId(inner[table.size[inner].argmax()])
            slab = BlockId(blocks[-1]) if len(blocks) and slab == NONE else slab
        return slab

    def preview(self, parts: Parts, point: QPointF) -> list[str]:
        assert self._map
        if (own := self.block_at(parts, point)) == NONE:
            return []
        table, block = self._map.space.table, self._map.in_recording(own)
        size = format_bytes(int(table.size[own]))
        what = f"a block of {size}" if self._map.is_replay else parts.analysis.describe_block(block)
        site = self.describe_row(parts, Row(table.alloc[own]))[2:]
        return [
            f"unused, in a slab of {size}" if table.is_slab[own] else what,
            f"at {int(table.address[own]):#x}",
            *site,
        ]

    def pick(self, parts: Parts, point: QPointF) -> None:
        assert self._map
        self.session.select(block=self._map.in_recording(self.block_at(parts, point)))
