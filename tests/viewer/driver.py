"""Uses the viewer's window as a person would: by mouse, keys and links, and by looking at it."""

import numpy as np
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QColor, QImage, QKeySequence, QMouseEvent, QWheelEvent
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QMessageBox

from allotrace.trace.arrow.writer import write_trace

PLAIN = Qt.KeyboardModifier.NoModifier
LEFT = Qt.MouseButton.LeftButton


class Driver:
    def __init__(self, window, qtbot, folder):
        self.window, self.session, self.plots = window, window.session, window.plots
        self._qtbot, self._folder = qtbot, folder
        with qtbot.waitActive(window):
            window.show()
            window.activateWindow()

    @property
    def parts(self):
        return self.session.parts

    def settle(self):
        for _ in range(2):
            QApplication.processEvents()
            self._qtbot.waitUntil(lambda: not self.session.background.is_running(), timeout=120_000)
        QApplication.processEvents()

    def open(self, path):
        self.window.open(path)
        self.settle()

    def tell(self, story, name="story.arrow"):
        """Open a story as a file, with its events a microsecond apart."""
        trace = story.trace()
        trace.events.time *= 1000
        trace.events.duration[:] = 400
        write_trace(trace, self._folder / name)
        self.open(self._folder / name)
        return self._folder / name

    def press(self, *keys):
        for key in keys:
            QTest.keySequence(QApplication.focusWidget() or self.window, QKeySequence(key))
            self.settle()

    def search(self, query):
        self.press("Ctrl+F")
        QTest.keyClicks(self.window.events.query, query)
        self.press("Return")
        return list(self.window.events.table.content.items)

    def point(self, pane, x, y):
        return QPoint(int(x) + pane.gutter, int(y))

    def at_row(self, pane, row, y):
        return self.point(pane, pane.x_of_row(self.parts, row) + 1, y)

    def in_lane(self, row):
        pane = self.plots.lanes
        return self.at_row(pane, row, pane.middle_of(self.parts.lanes.of(row)))

    def click(self, widget, point):
        QTest.mouseClick(widget.viewport() if hasattr(widget, "viewport") else widget, LEFT, PLAIN, point)
        self.settle()

    def move(self, pane, point, buttons=Qt.MouseButton.NoButton, modifiers=PLAIN):
        at, none = QPointF(point), Qt.MouseButton.NoButton
        QApplication.sendEvent(
            pane.viewport(), QMouseEvent(QMouseEvent.Type.MouseMove, at, at, none, buttons, modifiers)
        )

    def drag(self, pane, start, end, modifiers=PLAIN):
        QTest.mousePress(pane.viewport(), LEFT, modifiers, start)
        self.move(pane, end, LEFT, modifiers)
        QTest.mouseRelease(pane.viewport(), LEFT, modifiers, end)
        self.settle()

    def wheel(self, pane, point, notches, modifiers=PLAIN):
        at, turn, none = QPointF(point), QPoint(0, 120 * notches), Qt.MouseButton.NoButton
        event = QWheelEvent(at, at, QPoint(), turn, none, modifiers, Qt.ScrollPhase.NoScrollPhase, False)
        QApplication.sendEvent(pane.viewport(), event)
        self.settle()

    def follow(self, page, text):
        """Click the first link of a page that holds this text."""
        cursor = page.document().find(text)
        while not cursor.isNull() and not cursor.charFormat().isAnchor():
            cursor = page.document().find(text, cursor)
        assert not cursor.isNull(), f"no link {text!r} in:\n{page.toPlainText()}"
        cursor.setPosition(cursor.selectionStart() + 1)
        page.setTextCursor(cursor)
        self.click(page, page.cursorRect().center())

    def cells(self, table, title):
        model = table.content
        column = [each.title for each in model.columns].index(title)
        return [model.index(row, column).data() for row in range(model.rowCount())]

    def sort(self, table, title):
        header, column = table.horizontalHeader(), [each.title for each in table.content.columns].index(title)
        self.click(header, QPoint(header.sectionViewportPosition(column) + 20, 8))

    def painted(self, pane, colour):
        """Which pixels of a plot have this colour, by row and column."""
        image = pane.grab().toImage().convertToFormat(QImage.Format.Format_RGB32)
        pixels = np.frombuffer(image.constBits(), np.uint32).reshape(image.height(), -1)
        return pixels[:, pane.gutter :] == QColor(colour).rgb()

    def complaint(self):
        boxes = [box for box in self.window.findChildren(QMessageBox) if box.isVisible()]
        return boxes[0] if boxes else None
