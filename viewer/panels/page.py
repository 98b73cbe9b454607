"""What the panes below the plots share."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QHBoxLayout, QLabel, QSizePolicy, QVBoxLayout, QWidget

from allotrace.terminal import printable
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.rich_text import tooltip


class Caption(QLabel):
    """Plain text that never widens the window. A tooltip has what is cut off."""

    def __init__(self) -> None:
        super().__init__(textFormat=Qt.TextFormat.PlainText, indent=4)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def say(self, text: str) -> None:
        self.setText(printable(text[:2000]))
        self.setToolTip(tooltip(text))


class Page(QWidget):
    """A bar of controls above a body. It does costly work only while it is on show."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._on_show = False
        self._asked: object = None

    def lay_out(self, body: QWidget, *controls: tuple[QWidget, int]) -> None:
        """Each control comes with its share of the bar's spare room."""
        bar, layout = QHBoxLayout(), QVBoxLayout(self)
        bar.setContentsMargins(4, 3, 8, 3)
        bar.setSpacing(10)
        for control, share in controls:
            bar.addWidget(control, share)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(0)
        layout.addLayout(bar)
        layout.addWidget(body, 1)

    def set_on_show(self, on_show: bool) -> None:
        self._on_show = on_show
        self.refresh()

    def is_new(self, *question: object) -> bool:
        """Whether the page is on show and has not yet been asked this."""
        if not self._on_show or self._asked == question:
            return False
        self._asked = question
        return True

    def refresh(self) -> None:
        raise NotImplementedError
