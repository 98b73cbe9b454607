"""Styled text with links. It is put together span by span, so nothing from a trace is ever parsed as markup."""

import html
import re
from collections.abc import Callable

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import (
    QColor,
    QFont,
    QFontDatabase,
    QFontMetrics,
    QTextBlockFormat,
    QTextCharFormat,
    QTextCursor,
    QTextOption,
)
from PySide6.QtWidgets import QFrame, QTextBrowser

from allotrace.compat import Self
from allotrace.terminal import printable
from allotrace.viewer.session.session import Session

Action = Callable[[], object]


_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[KMGT]iB|B|bytes|[mµn]?s)\b)")


def sentence(text: str) -> str:
    """With a capital, unless it starts with a name such as cudaFree."""
    return text[0].upper() + text[1:] if re.match(r"[a-z]+ ", text) else text


def tooltip(text: str) -> str:
    """Qt guesses whether a tooltip is markup, so it is always given markup, with the text escaped."""
    return f"<qt>{html.escape(printable(text[:2000]))}</qt>"


def fixed_font(like: QFont) -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setFamilies(["DejaVu Sans Mono", "Menlo", font.family()])
    font.setPointSizeF(max(like.pointSizeF() - 0.5, 7))
    return font


class Document(QTextBrowser):
    """A subclass fills it in `write`, which `rewrite` calls."""

    def __init__(self, session: Session, name: str) -> None:
        super().__init__()
        self.session = session
        self.setAccessibleName(name)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setOpenLinks(False)
        self.setAcceptDrops(False)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.document().setDocumentMargin(10)
        self.anchorClicked.connect(self._follow)
        self.links: list[tuple[str, Action]] = []
        self._end = QTextCursor(self.document())
        self._fixed = fixed_font(self.font())

    def write(self) -> None:
        raise NotImplementedError

    def rewrite(self) -> None:
        scrolled = self.verticalScrollBar().value()
        self.document().clear()
        self.links = []
        self._end = QTextCursor(self.document())
        self._end.beginEditBlock()
        try:
            self.write()
        finally:
            self._end.endEditBlock()
        self.setTextCursor(QTextCursor(self.document()))
        self.verticalScrollBar().setValue(scrolled)

    def _follow(self, url: QUrl) -> None:
        self.links[int(url.path())][1]()

    def line(self, indent: int = 0, gap: int = 1, fill: str = "", hang: int = 0) -> Self:
        style = QTextBlockFormat()
        style.setLeftMargin(indent + hang)
        style.setTextIndent(-hang)
        style.setTopMargin(gap)
        if fill:
            style.setBackground(QColor(fill))
        if self._end.position():
            self._end.insertBlock(style)
        else:
            self._end.setBlockFormat(style)
        return self

    def add(
        self,
        text: str,
        colour: str = "",
        *,
        bold: bool = False,
        fixed: bool = False,
        scale: float = 1,
        link: Action | None = None,
        tip: str = "",
    ) -> Self:
        style, theme = QTextCharFormat(), self.session.theme
        font = QFont(self._fixed if fixed else self.font())
        font.setBold(bold)
        if scale != 1 and font.pointSizeF() > 0:
            font.setPointSizeF(font.pointSizeF() * scale)
        style.setFont(font)
        style.setForeground(QColor(colour or (theme.link if link else theme.text)))
        if tip:
            style.setToolTip(tooltip(tip))
        if link:
            style.setAnchor(True)
            style.setAnchorHref(f"action:{len(self.links)}")
            self.links.append((text, link))
        text = printable(text if len(text) <= 2000 else text[:2000] + "…")
        self._end.insertText(_BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", text), style)
        return self

    def fitted(self, code: str, margin: int) -> str:
        """As much of a line of code as fits in the page's width, less a margin."""
        return QFontMetrics(self._fixed).elidedText(code, Qt.TextElideMode.ElideRight, self.width() - margin - 8)

    def dim(self, text: str) -> Self:
        return self.add(text, self.session.theme.dim)

    def heading(self, text: str) -> Self:
        return self.line(gap=14).add(text, bold=True, scale=1.1)
