"""The bytes that are live at the cursor, from the calls that allocated them up through their callers."""

from typing import Final

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QFrame, QHeaderView, QTreeWidget, QTreeWidgetItem

from allotrace.analysis.memory.call_tree import CallNode
from allotrace.terminal import printable
from allotrace.units import format_bytes
from allotrace.viewer.model.bottom_up import bottom_up
from allotrace.viewer.panels.stack_page import StackPage
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.drawing import draw_notice
from allotrace.viewer.widgets.rich_text import tooltip
from allotrace.viewer.widgets.table import NameDelegate

MOST_CALLERS: Final = 500
_TITLES: Final = ("Call, then its callers", "Live", "Share", "Blocks")


class _Item(QTreeWidgetItem):
    def __init__(self, node: CallNode, total: int) -> None:
        share = f"{node.bytes / max(total, 1):.1%}"
        super().__init__([printable(node.name[:300]), format_bytes(node.bytes), share, f"{node.count:,}"])
        self.node = node
        self.setToolTip(0, tooltip(f"{node.frame.file}:{node.frame.line}" if node.frame else node.name))
        for column in range(1, len(_TITLES)):
            self.setTextAlignment(column, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        if node.children:
            self.setChildIndicatorPolicy(QTreeWidgetItem.ChildIndicatorPolicy.ShowIndicator)


class CallerTree(QTreeWidget):
    """A frame's callers are listed when it is first expanded."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._total, self.notice = session, 0, ""
        self.setAccessibleName("Bottom up")
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHeaderLabels(list(_TITLES))
        self.setUniformRowHeights(True)
        self.setAlternatingRowColors(True)
        self.setExpandsOnDoubleClick(False)
        self.setItemDelegateForColumn(0, NameDelegate(self))
        self.header().setStretchLastSection(False)
        self.header().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        for column in range(1, len(_TITLES)):
            self.headerItem().setTextAlignment(column, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        self.itemExpanded.connect(lambda item: None if item.childCount() else self._fill(item, item.node))
        self.itemClicked.connect(lambda item: item.setExpanded(not item.isExpanded()))
        self.itemActivated.connect(self._edit)

    def _edit(self, item: QTreeWidgetItem) -> None:
        if isinstance(item, _Item) and item.node.frame:
            self._session.edit_requested.emit(item.node.frame)

    def show_tree(self, root: CallNode | None, notice: str) -> None:
        self.clear()
        self._total, self.notice = root.bytes if root else 0, notice
        if root:
            self._fill(self.invisibleRootItem(), root)

    def _fill(self, item: QTreeWidgetItem, node: CallNode) -> None:
        nodes = sorted(node.children.values(), key=lambda child: -child.bytes)
        if rest := nodes[MOST_CALLERS:]:
            size, count = sum(each.bytes for each in rest), sum(each.count for each in rest)
            nodes[MOST_CALLERS:] = [CallNode(f"({len(rest):,} more)", None, size, count)]
        item.addChildren([_Item(each, self._total) for each in nodes])

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self.topLevelItemCount():
            with QPainter(self.viewport()) as painter:
                draw_notice(painter, self._session.theme, QRectF(self.viewport().rect()), self.notice)


class BottomUp(StackPage):
    def __init__(self, session: Session) -> None:
        self.tree = CallerTree(session)
        super().__init__(session, self.tree)

    def arrange(self, root: CallNode) -> CallNode:
        return bottom_up(root)

    def show_tree(self, root: CallNode | None, notice: str) -> None:
        self.tree.show_tree(root, notice)
