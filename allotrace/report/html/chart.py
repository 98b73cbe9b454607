"""Memory charts as inline SVG. Every text that goes in is escaped here."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.terminal import printable
from allotrace.units import format_bytes

WIDTH, HEIGHT = 960, 250
LEFT, RIGHT, TOP, BOTTOM = 72, 8, 24, 24
_GRID_LINES: Final = 4


def text(words: str) -> str:
    return escape(printable(words))


class Series(NamedTuple):
    name: str
    values: NDArray[Any]  # evenly spread from left to right
    style: str  # its class


class Pin(NamedTuple):
    number: int  # of the finding that it links to
    at: float  # from 0 at the left to 1 at the right
    style: str
    title: str


def chart(series: Sequence[Series], ticks: Sequence[str], description: str, pins: Sequence[Pin] = ()) -> str:
    """`ticks` are evenly spread along the axis, from one end to the other."""
    highest = max(1, *(int(each.values.max(initial=0)) for each in series))
    step = 1 << ((highest - 1) // (_GRID_LINES + 1)).bit_length()
    top = -(-highest // step) * step
    parts = []
    for size in range(0, top + 1, step):
        y = _y(size, top)
        parts.append(f'<path class="grid" d="M{LEFT} {y:.1f}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{format_bytes(size)}</text>')
    parts += [
        f'<path class="{s.style}" d="{_path(s.values, top)}"><title>{text(s.name)}</title></path>' for s in series
    ]
    for index, tick in enumerate(ticks):
        side = "start" if index == 0 else "end" if index == len(ticks) - 1 else "middle"
        x = _x(index / (len(ticks) - 1))
        parts.append(f'<text x="{x:.1f}" y="{HEIGHT - 6}" text-anchor="{side}">{text(tick)}</text>')
    parts += _pins(pins)
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{text(description)}">{"".join(parts)}</svg>'


def _x(share: float) -> float:
    return LEFT + share * (WIDTH - LEFT - RIGHT)


def _y(size: float, top: int) -> float:
    return HEIGHT - BOTTOM - max(size, 0) / top * (HEIGHT - TOP - BOTTOM)


def _path(values: NDArray[Any], top: int) -> str:
    changes = np.flatnonzero(np.diff(values, prepend=0)).tolist()
    steps = "".join(f"H{_x(index / len(values)):.1f}V{_y(int(values[index]), top):.1f}" for index in changes)
    return f"M{LEFT} {HEIGHT - BOTTOM}{steps}H{WIDTH - RIGHT}V{HEIGHT - BOTTOM}"


def _pins(pins: Sequence[Pin]) -> Iterator[str]:
    taken: list[float] = []
    for number, at, style, title in pins:
        x = min(_x(at), WIDTH - 10)
        # Its line still shows where a number would cover an earlier, more severe one.
        free = all(abs(x - other) > 18 for other in taken)
        taken += [x] * free
        label = f'<circle cx="{x:.1f}" cy="10" r="9"/><text x="{x:.1f}" y="14" text-anchor="middle">{number}</text>'
        line = f'<path d="M{_x(at):.1f} 19V{HEIGHT - BOTTOM}"/>'
        yield f'<a class="pin {style}" href="#finding-{number}"><title>{text(title)}</title>{line}{label * free}</a>'
