"""Paints blocks as rectangles of address against time. It touches no widget, so it may run on any thread."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np
from PySide6.QtGui import QColor, QImage, QPainter

from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE
from allotrace.viewer.model.axis import Axis
from allotrace.viewer.model.block_map import BlockMap
from allotrace.viewer.model.scope import SLAB
from allotrace.viewer.theme import Theme, faded
from allotrace.viewer.widgets.drawing import Pixels, fill_boxes

_CHUNK: Final = 1 << 16
_BITS: Final = 14
_WAITING: Final = SLAB + 1
_SLIVER: Final = _WAITING + 1
"""Added to the colour of a block that holds no pixel's sample. It is painted beneath those that do."""
_GOLDEN: Final = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Sheet:
    """A stretch of time and of positions, on so many pixels. Positions rise upwards."""

    axis: Axis
    times: tuple[float, float]
    positions: tuple[float, float]
    width: int
    height: int

    def x_of(self, places: Pixels) -> Pixels:
        return (places - self.times[0]) * (self.width / (self.times[1] - self.times[0]))

    def y_of(self, positions: Pixels) -> Pixels:
        return (self.positions[1] - positions) * (self.height / (self.positions[1] - self.positions[0]))

    @cached_property
    def samples(self) -> Pixels:
        """The height in each row of pixels that decides its colour. Even steps would beat with equal blocks."""
        rows = np.arange(self.height)
        return np.asarray(rows + (0.5 + rows * _GOLDEN) % 1)

    def sampled(self, starts: Rows, ends: Rows, positions: Pixels, sizes: Pixels) -> list[Pixels]:
        """Left, top, right and bottom of the pixels whose samples each block holds. That may be none."""
        left, right = self.x_of(self.axis.start(starts)), self.x_of(self.axis.start(ends))
        sides = (left, np.where(ends == NONE, self.width, right))
        left, right = (np.ceil(side - 0.5).clip(0, self.width).astype(np.int64) for side in sides)
        top, bottom = (self.samples.searchsorted(self.y_of(at), "right") for at in (positions + sizes, positions))
        return [left, top, right, bottom]

    def boxes(self, starts: Rows, ends: Rows, positions: Pixels, sizes: Pixels) -> list[Pixels]:
        """Left, top, right and bottom. However brief or small a block is, it gets a pixel."""
        left = self.x_of(self.axis.start(starts)).clip(0, self.width - 1).astype(np.int64)
        right = (
            np.where(ends == NONE, self.width, self.x_of(self.axis.start(ends))).clip(0, self.width).astype(np.int64)
        )
        top = self.y_of(positions + sizes).clip(0, self.height - 1).astype(np.int64)
        bottom = self.y_of(positions).clip(0, self.height).astype(np.int64)
        return [left, top, np.maximum(right, left + 1), np.maximum(bottom, top + 1)]


def paint_blocks(
    painter: QPainter,
    sheet: Sheet,
    shown: BlockMap,
    places: Rows,
    theme: Theme,
    checkpoint: Callable[[], object] = lambda: None,
) -> None:
    """`places` are those of the map's address space."""
    space, table = shown.space, shown.space.table
    first_row = int(sheet.axis.rows(sheet.times[0]))
    pieces = [np.zeros(0, np.int64)]
    for start in range(0, len(places), _CHUNK):
        checkpoint()
        some = space.within(places[start : start + _CHUNK], *sheet.positions)
        blocks, positions = space.blocks[some], space.position[some]
        sizes, free, reclaim = table.size[blocks], table.free[blocks], table.reclaim[blocks]
        keys = _keys(sheet, shown.colour[blocks], table.alloc[blocks], free, positions, sizes)
        pieces.append(_distinct(keys[(free == NONE) | (free >= first_row)]))
        if len(held := np.flatnonzero(free != reclaim)):
            waiting = np.full(len(held), _WAITING)
            pieces.append(_distinct(_keys(sheet, waiting, free[held], reclaim[held], positions[held], sizes[held])))
    keys = _distinct(np.concatenate(pieces))
    cuts = keys.searchsorted(np.arange(2 * _SLIVER + 1) << 4 * _BITS)
    inner = [_WAITING, *reversed(range(SLAB))]
    for layer in (SLAB + _SLIVER, SLAB, *(colour + _SLIVER for colour in inner), *inner):
        checkpoint()
        colour, keys_here = layer % _SLIVER, keys[cuts[layer] : cuts[layer + 1]]
        if not len(keys_here):
            continue
        left, top, right, bottom = (keys_here >> shift * _BITS & (1 << _BITS) - 1 for shift in (3, 2, 1, 0))
        if colour == SLAB:
            fill_boxes(painter, theme.slab, left, top, right, bottom)
            tall = bottom - top > 3
            fill_boxes(painter, theme.other, left[tall], bottom[tall] - 1, right[tall], bottom[tall])
        else:
            # A hairline parts neighbours that are large enough to spare it.
            fill = faded(theme.other, 0.45) if colour == _WAITING else theme.bands[colour]
            fill_boxes(painter, fill, left, top + (bottom - top > 3), right - (right - left > 3), bottom)


def render_blocks(sheet: Sheet, shown: BlockMap, theme: Theme, checkpoint: Callable[[], object]) -> QImage:
    image = QImage(sheet.width, sheet.height, QImage.Format.Format_RGB32)
    image.fill(QColor(theme.base))
    places = shown.space.during(*sheet.axis.rows(sheet.times).tolist())
    assert places is not None
    with QPainter(image) as painter:
        paint_blocks(painter, sheet, shown, places, theme, checkpoint)
    return image


def _keys(sheet: Sheet, colours: Pixels, starts: Rows, ends: Rows, positions: Pixels, sizes: Pixels) -> Pixels:
    """Each block's layer and box, in one number. Sampling gives each colour its true share of a crowded picture."""
    left, top, right, bottom = sampled = sheet.sampled(starts, ends, positions, sizes)
    is_sliver = (left >= right) | (top >= bottom)
    keys = colours.astype(np.int64) + is_sliver * _SLIVER
    for side, widened in zip(sampled, sheet.boxes(starts, ends, positions, sizes), strict=True):
        keys = keys << _BITS | np.where(is_sliver, widened, side)
    return keys


def _distinct(keys: Pixels) -> Pixels:
    # Several times faster than np.unique, which hashes.
    keys = np.sort(keys)
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])
