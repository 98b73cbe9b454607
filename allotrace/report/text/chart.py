"""Memory over time as a few lines of text."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from allotrace.units import format_bytes

HEIGHT: Final = 8
MARGIN: Final = 13
_EIGHTHS: Final = " ▁▂▃▄▅▆▇█"
_ASCII_EIGHTHS: Final = " ...::::#"


def render_chart(live: NDArray[Any], reserved: NDArray[Any], ends: tuple[str, str], ascii_only: bool) -> list[Text]:
    """Draws one column of text for each value. `ends` are the labels at the two ends of the axis."""
    levels, shade, wall, corner, floor = (_ASCII_EIGHTHS, *"-|+-") if ascii_only else (_EIGHTHS, *"░│└─")
    top = max(int(live.max()), int(reserved.max()), 1)
    eighths = np.ceil(np.maximum(live, 0) / top * HEIGHT * 8).astype(int)
    cells = np.round(reserved / top * HEIGHT)
    lines = []
    for level in reversed(range(HEIGHT)):
        label = format_bytes(top * (level + 1) // HEIGHT) if level + 1 in (HEIGHT, HEIGHT // 2) else ""
        line = Text(f"{label:>{MARGIN - 2}} {wall}")
        for filled, shaded in zip(np.clip(eighths - 8 * level, 0, 8), cells > level, strict=True):
            line.append(*((shade, "dim") if shaded and not filled else (levels[filled], "cyan")))
        line.rstrip()
        lines.append(line)
    legend = f"{levels[-1]} live" + (f"  {shade} reserved" if (reserved > live).any() else "")
    between = max(len(live) - len(ends[0]) - len(ends[1]), len(legend) + 2)
    lines.append(Text(f"{'0':>{MARGIN - 2}} {corner}{floor * len(live)}"))
    lines.append(Text(f"{' ' * MARGIN}{ends[0]}{legend:^{between}}{ends[1]}", "dim"))
    return lines
