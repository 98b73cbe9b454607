"""What the tables share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QAbstractTableModel, QModelIndex, QPersistentModelIndex, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QFrame, QHeaderView, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from allotrace.terminal import printable
from allotrace.trace.events import Rows
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.drawing import draw_notice, fit_text
from allotrace.viewer.widgets.rich_text import tooltip

WIDE: Final = 20
"""Characters. A column this wide holds names, and takes whatever room there is."""

Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()
# Qt asks for seven roles of every cell, and PySide's enums are slow to look up.
_TEXT, _TIP, _SWATCH, _ALIGNMENT = (
    role.value
    for role in (
        Qt.ItemDataRole.DisplayRole,
        Qt.ItemDataRole.ToolTipRole,
        Qt.ItemDataRole.DecorationRole,
        Qt.ItemDataRole.TextAlignmentRole,
    )
)
_RIGHT = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


@dataclass(frozen=True)
class Column:
    title: str
    characters: int
    text: Callable[[int], str]
    key: Callable[[Rows], NDArray[Any]] | None  # None: the items are in this order already
    is_number: bool = False
    swatch: Callable[[int], str] | None = None
    paint: Callable[[QPainter, QRectF, int], None] | None = None  # for a wide column of pictures


def ranks(texts: Sequence[str]) -> NDArray[np.int32]:
    """Each text's place in alphabetical order, equal for equal texts."""
    places = {text: place for place, text in enumerate(sorted(set(texts), key=str.lower))}
    return np.array([places[text] for text in texts], np.int32)


def in_order(items: Rows | range, column: Column, descending: bool) -> Rows | range:
    if column.key:
        items = np.arange(items.start, items.stop, dtype=np.int32) if isinstance(items, range) else items
        items = items[np.argsort(column.key(items), kind="stable")]
    return items[::-1] if descending else items


class Model(QAbstractTableModel):
    """Items are numbers. A cell is worded only when it comes into view."""

    def __init__(self) -> None:
        super().__init__()
        self.columns: list[Column] = []
        self.items: Rows | range = range(0)

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.items)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _TEXT) -> Any:
        if orientation != Qt.Orientation.Horizontal or section >= len(self.columns):
            return None
        column = self.columns[section]
        if role == _ALIGNMENT:
            return _RIGHT if column.is_number else _LEFT
        # The spaces keep a title at the right clear of the sorting arrow.
        return f" {column.title}{'   ' * column.is_number}" if role == _TEXT else None

    def data(self, index: Index, role: int = _TEXT) -> Any:
        if role not in (_TEXT, _TIP, _SWATCH, _ALIGNMENT):
            return None
        column, item = self.columns[index.column()], int(self.items[index.row()])
        if role == _ALIGNMENT:
            return _RIGHT if column.is_number else _LEFT
        if role == _SWATCH:
            return QColor(column.swatch(item)) if column.swatch else None
        return printable(column.text(item)[:300]) if role == _TEXT else tooltip(column.text(item))


class NameDelegate(QStyledItemDelegate):
    """Cuts a name to its cell, and keeps a call site's line number."""

    def initStyleOption(self, option: QStyleOptionViewItem, index: Index) -> None:
        super().initStyleOption(option, index)
        room = option.rect.width() - 8 - (0 if option.icon.isNull() else option.decorationSize.width() + 7)
        gap = "  " if index.column() and option.icon.isNull() else ""  # from a figure at the left
        room -= option.fontMetrics.horizontalAdvance(gap)
        option.text = gap + fit_text(option.fontMetrics, option.text, room, Qt.TextElideMode.ElideMiddle)


class _PictureDelegate(QStyledItemDelegate):
    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        super().paint(painter, option, index)
        if isinstance(model := index.model(), Model) and (paint := model.columns[index.column()].paint):
            paint(painter, QRectF(option.rect), int(model.items[index.row()]))


class Table(QTableView):
    chosen = Signal(int)
    resorted = Signal()

    def __init__(self, session: Session, name: str, sort_column: int, order: Qt.SortOrder) -> None:
        super().__init__()
        self._session = session
        self._notice = ""
        self._following = False
        self.content = Model()
        self.content.setParent(self)
        self.setModel(self.content)
        self.setAccessibleName(name)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setAlternatingRowColors(True)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self._names, self._pictures = NameDelegate(self), _PictureDelegate(self)
        self.setTabKeyNavigation(False)
        self.setIconSize(self.iconSize().scaled(10, 10, Qt.AspectRatioMode.IgnoreAspectRatio))
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(1)
        self.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 4)
        header: QHeaderView = self.horizontalHeader()
        header.setHighlightSections(False)
        header.setSortIndicatorShown(True)
        header.setSortIndicator(sort_column, order)
        header.sortIndicatorChanged.connect(self.resorted)
        self.clicked.connect(self._choose)
        self.selectionModel().currentRowChanged.connect(self._choose)

    def _choose(self, index: QModelIndex) -> None:
        if index.isValid() and not self._following and self.hasFocus() | (self.sender() is self):
            self.chosen.emit(int(self.content.items[index.row()]))

    def order(self) -> Callable[[list[Column], Rows | range], Rows | range]:
        """Sorts items as the header now asks. What this returns may run on any thread."""
        header = self.horizontalHeader()
        place, descending = header.sortIndicatorSection(), header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
        return lambda columns, items: (
            in_order(items, columns[place], descending) if 0 <= place < len(columns) else items
        )

    def show_items(self, columns: list[Column], items: Rows | range, notice: str) -> None:
        """The notice is shown if there are no items."""
        before = [column.title for column in self.content.columns]
        self.content.beginResetModel()
        self.content.columns, self.content.items, self._notice = columns or self.content.columns, items, notice
        self.content.endResetModel()
        self.updateGeometries()  # or `follow` could not scroll until Qt got round to it
        if before != [column.title for column in self.content.columns]:
            self._fit_columns()

    def _fit_columns(self) -> None:
        """The wide columns share what the narrow ones leave."""
        columns, digit = self.content.columns, self.fontMetrics().horizontalAdvance("0")
        widths = [digit * column.characters + 10 for column in columns]
        wide = sorted((column.characters, number) for number, column in enumerate(columns) if column.characters >= WIDE)
        room = self.viewport().width() - sum(widths) + sum(widths[number] for _, number in wide)
        for done, (characters, number) in enumerate(wide):
            widths[number] = min(
                max(room * characters // sum(each for each, _ in wide[done:]), 14 * digit), 3 * characters * digit
            )
            room -= widths[number]
            self.setItemDelegateForColumn(number, self._pictures if columns[number].paint else self._names)
        for number, width in enumerate(widths):
            self.setColumnWidth(number, width)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        if event.size().width() != event.oldSize().width():
            self._fit_columns()

    def show_notice(self, notice: str) -> None:
        # The old columns' functions would keep the old trace in memory.
        self.show_items(
            [Column(c.title, c.characters, str, None, c.is_number) for c in self.content.columns], range(0), notice
        )

    def follow(self, item: int) -> None:
        """Select an item's row without announcing it."""
        items, current = self.content.items, self.currentIndex()
        if current.isValid() and items[current.row()] == item:
            return
        places = [items.index(item)] if isinstance(items, range) and item in items else []
        if not isinstance(items, range):
            places = np.flatnonzero(items == item).tolist()
        self._following = True
        self.setCurrentIndex(self.content.index(places[0], 0) if places else _ROOT)
        self._following = False

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not len(self.content.items):
            with QPainter(self.viewport()) as painter:
                draw_notice(painter, self._session.theme, QRectF(self.viewport().rect()), self._notice)
