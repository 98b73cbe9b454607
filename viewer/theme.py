"""Light and dark colours. Each has one meaning: strong for groups of blocks, pale for calls, and others for replays.

The strong ones are Okabe and Ito's, which colour-blind people can tell apart.
"""

from dataclasses import dataclass
from typing import Final

from PySide6.QtGui import QColor, QPalette

from allotrace.analysis import Severity
from allotrace.report.run_overview import Standing
from allotrace.trace.ops import Family

BLUE, ORANGE, GREEN, PINK, SKY, YELLOW = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442"


@dataclass(frozen=True)
class Theme:
    name: str
    window: str
    base: str
    stripe: str
    grid: str
    text: str
    dim: str
    link: str
    highlight: str
    error: str
    warning: str
    other: str
    slab: str
    overlays: tuple[str, ...]  # lines from other traces

    @property
    def bands(self) -> list[str]:
        """Indexed by `ScopeMemory.colour`."""
        return [BLUE, ORANGE, GREEN, PINK, SKY, YELLOW, self.other, self.slab]

    def kind(self, kind: int) -> str:
        return {
            Family.ALLOCATE: "#a9cf8e",
            Family.FREE: "#d9bc9c",
            Family.LAUNCH: "#a9a6e0",
            Family.COPY: "#8fd3cb",
            Family.PREFETCH: "#c9c77f",
            Family.SYNC: "#eab5c0",
            Family.OTHER: "#c3c8cf",
            Family.FAILED: self.error,
        }[Family(kind)]

    def severity(self, severity: Severity) -> str:
        return {Severity.ERROR: self.error, Severity.WARNING: self.warning, Severity.NOTE: self.link}[severity]

    def standing(self, standing: Standing) -> str:
        return {Standing.FAILED: self.error, Standing.UNUSUAL: self.warning, Standing.HEALTHY: self.dim}[standing]

    def palette(self) -> QPalette:
        palette, role = QPalette(QColor(self.window), QColor(self.window)), QPalette.ColorRole
        for colour, roles in (
            (self.base, [role.Base, role.ToolTipBase]),
            (self.stripe, [role.AlternateBase]),
            (self.text, [role.Text, role.WindowText, role.ButtonText, role.ToolTipText, role.HighlightedText]),
            (self.dim, [role.PlaceholderText]),
            (self.highlight, [role.Highlight]),
            (self.link, [role.Link, role.Accent]),
        ):
            for each in roles:
                palette.setColor(each, QColor(colour))
        for each in (role.Text, role.WindowText, role.ButtonText):
            palette.setColor(QPalette.ColorGroup.Disabled, each, QColor(self.other))
        return palette


LIGHT: Final = Theme(
    "light",
    window="#eff0f2",
    base="#ffffff",
    stripe="#f5f6f8",
    grid="#dcdfe4",
    text="#1b1e23",
    dim="#5d6570",
    link="#0b62a4",
    highlight="#c7e0f6",
    error="#c2410c",
    warning="#8a6100",
    other="#9aa1ab",
    slab="#e4e7ec",
    overlays=("#9c27b0", "#008b8b", "#3d5afe", "#8d6e63", "#6f9c00", "#e0189c"),
)
DARK: Final = Theme(
    "dark",
    window="#272a30",
    base="#1a1c20",
    stripe="#212429",
    grid="#383d45",
    text="#e6e8eb",
    dim="#9ba3ae",
    link="#6cb8f0",
    highlight="#27506f",
    error="#ff7f45",
    warning="#f2c14e",
    other="#737b87",
    slab="#31353d",
    overlays=("#d08bff", "#19f0e0", "#7c8cff", "#c9a88f", "#b6f03c", "#ff5ed2"),
)
THEMES: Final = {theme.name: theme for theme in (LIGHT, DARK)}


def faded(colour: str, opacity: float) -> QColor:
    result = QColor(colour)
    result.setAlphaF(opacity)
    return result


def ink_on(colour: str) -> str:
    """Black or white, whichever reads better on the colour."""
    fill = QColor(colour)
    return "#000000" if 0.3 * fill.red() + 0.59 * fill.green() + 0.11 * fill.blue() > 125 else "#ffffff"
