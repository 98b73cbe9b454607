"""The geometry of a memory chart. The `svg` macro in templates/macros.html draws it."""

from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.units import format_bytes

_GRID_LINES: Final = 4


class Series(NamedTuple):
    name: str
    values: NDArray[Any]  # evenly spread from left to right
    style: str  # its CSS class


class Pin(NamedTuple):
    number: int  # of the finding that it links to
    at: float  # from 0 at the left to 1 at the right
    style: str
    title: str


class Chart:
    width, height = 960, 250
    left, right, top, bottom = 72, width - 8, 24, height - 24  # the edges of the plot

    def __init__(self, series: Sequence[Series], ticks: Sequence[str], pins: Sequence[Pin] = ()) -> None:
        """`ticks` are evenly spread along the axis, from one end to the other."""
        highest = max(1, *(int(each.values.max(initial=0)) for each in series))
        step = 1 << ((highest - 1) // (_GRID_LINES + 1)).bit_length()
        self._bytes_at_top = -(-highest // step) * step
        self.grid = [(self._y(size), format_bytes(size)) for size in range(0, self._bytes_at_top + 1, step)]
        self.curves = [(each, self._outline(each.values)) for each in series]
        self.ticks = [(self._x(index / (len(ticks) - 1)), tick) for index, tick in enumerate(ticks)]
        self.pins = list(self._place(pins))

    def _x(self, share: float) -> float:
        return self.left + share * (self.right - self.left)

    def _y(self, size: int) -> float:
        return self.bottom - max(size, 0) / self._bytes_at_top * (self.bottom - self.top)

    def _outline(self, values: NDArray[Any]) -> str:
        changes = np.flatnonzero(np.diff(values, prepend=0)).tolist()
        steps = "".join(f"H{self._x(index / len(values)):.1f}V{self._y(int(values[index])):.1f}" for index in changes)
        return f"M{self.left} {self.bottom}{steps}H{self.right}V{self.bottom}"

    def _place(self, pins: Sequence[Pin]) -> Iterator[tuple[Pin, float, float | None]]:
        """Each pin with the x of its line and of its number. A number that would cover an earlier one gets None."""
        taken: list[float] = []
        for pin in pins:
            x = min(self._x(pin.at), self.width - 10)
            if has_room := all(abs(x - other) > 18 for other in taken):
                taken.append(x)
            yield pin, self._x(pin.at), x if has_room else None
