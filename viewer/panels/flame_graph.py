"""A flame graph of the bytes that are live at the cursor, callers above callees."""

from PySide6.QtCore import QEvent, QPointF, QRectF
from PySide6.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QFrame, QScrollArea, QWidget

from allotrace.analysis.memory.call_tree import CallNode
from allotrace.analysis.model.call_sites import frame_name, is_users
from allotrace.terminal import plural
from allotrace.trace.stacks import Frame
from allotrace.units import format_bytes
from allotrace.viewer.panels.stack_page import StackPage
from allotrace.viewer.session.session import Session
from allotrace.viewer.theme import ink_on
from allotrace.viewer.widgets.drawing import draw_notice, draw_preview, draw_text


class FlameGraph(QWidget):
    """A click widens a frame to the whole graph, and a double click goes to its largest block."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.setAccessibleName("Flame graph")
        self.setMouseTracking(True)
        self.notice = ""
        self.boxes: list[tuple[QRectF, list[CallNode]]] = []
        """Each with its path from the root."""
        self._path: list[CallNode] = []
        self._mouse: QPointF | None = None
        self._bands: dict[Frame, int] = {}

    def show_tree(self, root: CallNode | None, notice: str, bands: dict[Frame, int] | None = None) -> None:
        self._path, self.notice, self._bands = [root] if root and root.bytes else [], notice, bands or {}
        self._lay_out()

    def _lay_out(self) -> None:
        pitch, width = self.fontMetrics().height() + 5, float(self.width())
        self.boxes = [(QRectF(0, k * pitch, width, pitch), self._path[: k + 1]) for k in range(len(self._path))]
        pending = self.boxes[-1:]
        while pending:
            box, path = pending.pop()
            left = box.left()
            for child in sorted(path[-1].children.values(), key=lambda node: -node.bytes):
                if (share := box.width() * child.bytes / path[-1].bytes) < 1:
                    break
                pending.append((QRectF(left, box.bottom(), share, pitch), [*path, child]))
                self.boxes.append(pending[-1])
                left += share
        self.setMinimumHeight(int(max((box.bottom() for box, _ in self.boxes), default=0)))
        self.update()

    def _path_at(self, point: QPointF | None) -> list[CallNode]:
        return next((path for box, path in self.boxes if point is not None and box.contains(point)), [])

    def paintEvent(self, event: QPaintEvent) -> None:
        theme = self._session.theme
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(theme.base))
            if not self.boxes:
                draw_notice(painter, theme, QRectF(self.rect()), self.notice)
            for box, (*_, node) in self.boxes:
                colour = theme.highlight if node.frame and is_users(node.frame) else theme.slab
                colour = theme.bands[self._bands[node.frame]] if node.frame in self._bands else colour
                painter.fillRect(box.adjusted(0, 0, -1 if box.width() > 2 else 0, -1), QColor(colour))
                if box.width() > 30:
                    draw_text(
                        painter,
                        ink_on(colour),
                        box.adjusted(4, 0, -3, -1),
                        f"{frame_name(node.frame) if node.frame else node.name}  {format_bytes(node.bytes)}",
                    )
            if self._mouse is not None and (path := self._path_at(self._mouse)):
                node = path[-1]
                held = f"{format_bytes(node.bytes)} in {plural(node.count, 'block')}, {node.bytes / path[0].bytes:.1%}"
                lines = [node.name, held, "Click to widen; double-click for its largest block."]
                draw_preview(painter, theme, self._mouse, lines, QRectF(self.visibleRegion().boundingRect()))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._lay_out()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self._mouse = event.position()
        self.update()

    def leaveEvent(self, event: QEvent) -> None:
        self._mouse = None
        self.update()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if path := self._path_at(event.position()):
            self._path = path
            self._lay_out()

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        if path := self._path_at(event.position()):
            # The cursor stays, and with it the graph.
            self._session.select(self._session.cursor, path[-1].largest)


class FlamePage(StackPage):
    def __init__(self, session: Session) -> None:
        self.graph = FlameGraph(session)
        scroll = QScrollArea(widgetResizable=True)
        scroll.setFrameShape(QFrame.Shape.NoFrame)
        scroll.setWidget(self.graph)
        super().__init__(session, scroll)

    def show_tree(self, root: CallNode | None, notice: str) -> None:
        bands = {}
        if (parts := self._session.parts) and parts.holdings and parts.holdings.grouping == "site":
            bands = {site: band.colour for band in parts.holdings.bands if (site := parts.site_of(band.largest))}
        self.graph.show_tree(root, notice, bands)
