"""Puts page faults and migrations where they happened. CUPTI hands them over in batches, long afterwards."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.schema import Op


def _is_late(slots: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((slots["op"] == Op.PAGE_FAULT) | (slots["op"] == Op.MIGRATION))


class LateEvents:
    """Show it every piece's event slots with `gather`, and then pass each piece through `merge`, in order."""

    def __init__(self) -> None:
        self._gathered: list[NDArray[Any]] = []

    def gather(self, slots: NDArray[Any]) -> None:
        if len(late := slots[_is_late(slots)]):
            late["time"] = np.minimum(late["source"].view(np.int64), late["time"])
            self._gathered.append(late)

    def merge(self, slots: NDArray[Any], after: int) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """The piece's events and the late ones of its stretch of time, and the new row of each event that it had."""
        if not self._gathered:
            return slots, np.arange(len(slots))
        due = [late[(late["time"] > after) & (late["time"] <= slots["time"].max())] for late in self._gathered]
        kept = np.flatnonzero(~_is_late(slots))
        merged = np.concatenate([slots[kept], *due], dtype=slots.dtype)
        order = np.argsort(merged["time"], kind="stable")
        rows = np.zeros(len(slots), np.intp)
        rows[kept] = np.argsort(order)[: len(kept)]
        return merged[order], rows
