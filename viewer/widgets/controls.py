"""Small controls."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QLabel, QLineEdit


def label(text: str = "") -> QLabel:
    return QLabel(text, textFormat=Qt.TextFormat.PlainText, margin=4)


def search_field(hint: str) -> QLineEdit:
    field = QLineEdit(clearButtonEnabled=True, placeholderText=hint)
    field.setAccessibleName(hint)
    field.setAcceptDrops(False)  # the window takes them
    return field


def chooser(name: str) -> QComboBox:
    # Without the focus, so that keys go on moving the view after a choice.
    box = QComboBox(sizeAdjustPolicy=QComboBox.SizeAdjustPolicy.AdjustToContents)
    box.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    box.setAccessibleName(name)
    return box


def choose_next(box: QComboBox) -> None:
    if box.isEnabled() and box.count():
        box.setCurrentIndex((box.currentIndex() + 1) % box.count())
        box.activated.emit(box.currentIndex())
