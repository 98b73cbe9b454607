"""One device's memory over the whole of a long trace, as far as its outline tells. There is no Qt here."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.accounting import HOST
from allotrace.trace.metadata import Meta
from allotrace.trace.outline.outline import Outline
from allotrace.viewer.model.scope import Scope, device_name


class OutlineMemory:
    """It has the figures that the plots ask of a `ScopeMemory`."""

    def __init__(self, outline: Outline, meta: Meta, device: int | None = None) -> None:
        """By default, the fullest device."""
        self.outline = outline
        devices = [each for each in outline.devices if each != HOST] or [0]
        places = [*devices, HOST] if HOST in outline.devices else devices
        self.scopes = {Scope(place): device_name(meta, place) for place in places}
        self.scope = Scope(max(devices, key=outline.peaks) if device is None else device)
        self.curves = outline.curves(self.scope.device)
        self.peak, self.most_reserved = outline.peaks(self.scope.device)
        self.peak_events = self.highest(self.curves.high, 0, len(self.curves.high))[0]
        """The stretch that holds the peak."""
        self.knows_reserved = self.curves.knows_reserved
        self.capacity = meta.device(self.scope.device).total_bytes

    def highest(self, values: NDArray[np.int64], first: int, stop: int) -> tuple[tuple[int, int], int]:
        """Among these stretches, the events of the first that has the highest value, and that value."""
        if first >= stop:
            return (0, 0), 0
        stretch = first + int(values[first:stop].argmax())
        return (int(self.outline.edges[stretch]), int(self.outline.edges[stretch + 1])), int(values[stretch])

    def columns(self, edges: NDArray[np.float64], places: NDArray[np.float64]) -> list[NDArray[np.int64]]:
        """From each place to the next: the fewest live bytes, the most, and the most reserved.

        `edges` are the places of the stretches. Any stretch that reaches into a column counts, so no spike is lost.
        """
        count = len(edges) - 1
        firsts = (edges.searchsorted(places[:-1]) - 1).clip(0, max(count - 1, 0))
        lasts = (edges.searchsorted(places[1:]) - 1).clip(0, max(count - 1, 0))
        is_inside = (places[1:] > edges[0]) & (places[:-1] <= edges[-1])

        def extreme(which: Any, values: NDArray[np.int64]) -> NDArray[np.int64]:
            if not count:
                return np.zeros(len(firsts), np.int64)
            return np.asarray(which(which.reduceat(values[: lasts[-1] + 1], firsts), values[lasts]) * is_inside)

        curves = self.curves
        return [extreme(np.minimum, curves.low), extreme(np.maximum, curves.high), extreme(np.maximum, curves.reserved)]
