"""Pictures of the window."""

import hashlib
from pathlib import Path
from typing import Final

from PySide6.QtCore import QBuffer
from PySide6.QtGui import QImage, QImageWriter
from PySide6.QtWidgets import QWidget

_SEAL_KEY: Final = "allotrace screenshot"


def render_png(widget: QWidget, sealed: bool = False) -> bytes:
    """A sealed picture holds a digest of its pixels, so that a later screenshot can tell that it was not edited."""
    image, buffer = widget.grab().toImage(), QBuffer()
    if sealed:
        image.setText(_SEAL_KEY, _digest(image))
    QImageWriter(buffer, b"PNG").write(image)
    return bytes(buffer.data().data())


def is_own_png(path: Path) -> bool:
    image = QImage(str(path))
    return not image.isNull() and image.text(_SEAL_KEY) == _digest(image)


def _digest(image: QImage) -> str:
    pixels = image.convertToFormat(QImage.Format.Format_ARGB32)
    return hashlib.sha256(pixels.constBits()).hexdigest()
