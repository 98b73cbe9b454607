"""The memory chart of a long trace, gathered a window at a time."""

from collections import defaultdict
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.bands import GROUPINGS, MOST_BANDS, ROLES_UPWARDS
from allotrace.analysis.memory.groupings import group_blocks
from allotrace.analysis.memory.max_pyramid import MaxPyramid
from allotrace.analysis.model.roles import ROLES
from allotrace.arrays import append
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE

MOST_GROUPS: Final = 64
"""Of each window. Smaller ones count among the others."""

Bytes = NDArray[np.int64]


class Points(NamedTuple):
    """One device over some of the chart's points. Each is the moment in its stretch at which most was live."""

    device: int
    first: int
    live: Bytes
    reserved: Bytes
    groups: dict[str, dict[str, Bytes]]  # by grouping and name


class LongChart(NamedTuple):
    edges: NDArray[np.int64]
    live: Bytes
    reserved: Bytes
    bands: dict[str, list[tuple[str, int, Bytes]]]  # by grouping: each one's name, colour and bytes, lowest first


def gather_points(window: Analysis, points: int) -> list[Points]:
    """Those of all windows so far. A point that two windows share is in both."""
    past, trace = window.past, window.trace
    edges = _edges(past.event_count, points)
    first = int(edges.searchsorted(trace.number(past.first_new), "right")) - 1
    stop = int(edges.searchsorted(trace.number(len(trace) - 1), "right"))
    rows = np.maximum(trace.rows_from(edges[first : stop + 1]), past.first_new)
    own = [_points_of(window, device, first, rows) for device in window.accounts.devices]
    return past.leave("chart points", [*past.before("chart points", list[Points]()), *own])


def long_chart(last_window: Analysis, groupings: list[str], points: int) -> LongChart:
    """Of the fullest device."""
    edges = _edges(last_window.past.event_count, points)
    gathered = [each for each in gather_points(last_window, points) if each.device == last_window.accounts.fullest]
    live, reserved = np.zeros((2, len(edges) - 1), np.int64)
    source = np.full(len(live), NONE)
    for place, each in enumerate(gathered):
        span = slice(each.first, each.first + len(each.live))
        source[span][each.live > live[span]] = place
        live[span], reserved[span] = np.maximum(live[span], each.live), np.maximum(reserved[span], each.reserved)

    def bands(key: str) -> list[tuple[str, int, Bytes]]:
        curves: defaultdict[str, Bytes] = defaultdict(lambda: np.zeros(len(live), np.int64))
        for place, each in enumerate(gathered):
            own = np.flatnonzero(source[each.first : each.first + len(each.live)] == place)
            for name, values in each.groups[key].items():
                curves[name][own + each.first] = values[own]
        if key == "role":
            chosen = {int(role): ROLES[role] for role in ROLES_UPWARDS if ROLES[role] in curves}
        else:
            chosen = dict(enumerate(_chief(curves, live)))
        return [(name, colour, curves[name]) for colour, name in chosen.items()]

    return LongChart(edges, live, reserved, {key: bands(key) for key in groupings})


def _edges(count: int, points: int) -> NDArray[np.int64]:
    return append(np.arange(0, count, -(-count // points)), count)


def _points_of(window: Analysis, device: int, first: int, edges: Rows) -> Points:
    accounts, table = window.accounts, window.blocks
    # `highest` counts the value that an interval inherits, so each is asked about from just after its first row.
    found = MaxPyramid(accounts.live(device)).highest(np.column_stack([edges[:-1] + 1, edges[1:]]).ravel())
    rows, live = np.maximum(found[0][::2], edges[:-1]), found[1][::2]
    begins = rows.searchsorted(table.alloc)
    ends = np.where(table.free == NONE, len(rows), rows.searchsorted(table.free))
    blocks = np.flatnonzero(accounts.is_programs & (accounts.place == device) & (begins < ends))

    def by(key: str) -> dict[str, Bytes]:
        found: dict[str, Any] = {}
        for group in group_blocks(window, blocks, key):
            change = np.zeros(len(rows) + 1, np.int64)
            np.add.at(change, begins[group.blocks], table.size[group.blocks])
            np.subtract.at(change, ends[group.blocks], table.size[group.blocks])
            found[group.name] = found.get(group.name, 0) + np.cumsum(change[:-1])
        return {name: found[name] for name in sorted(found, key=lambda name: -found[name].max())[:MOST_GROUPS]}

    return Points(
        device, first, live, accounts.reserved(device).envelope(edges)[1], {key: by(key) for key in GROUPINGS}
    )


def _chief(curves: dict[str, Bytes], live: Bytes) -> list[str]:
    """The groups that hold most at the peak or over the whole run. The steadiest comes first, to lie lowest."""
    peak, area = int(live.argmax()), max(float(live.sum(dtype=np.float64)), 1)
    share = {name: each[peak] / max(live[peak], 1) + each.sum(dtype=np.float64) / area for name, each in curves.items()}
    chief = sorted(filter(share.__getitem__, share), key=lambda name: -share[name])[:MOST_BANDS]
    return sorted(chief, key=lambda name: -curves[name].mean() / curves[name].max())
