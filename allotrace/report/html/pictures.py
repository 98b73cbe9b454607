"""What the page draws of one process. Each picture has a bounded size, however long the trace."""

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.bands import GROUPINGS, bands_of, groupings_of
from allotrace.analysis.memory.call_tree import CallNode, call_tree
from allotrace.analysis.memory.groupings import group_blocks
from allotrace.analysis.memory.max_pyramid import MaxPyramid
from allotrace.analysis.model.call_sites import is_users
from allotrace.arrays import append
from allotrace.multiprocess.process_summary import (
    Finder,
    Holder,
    ProcessSummary,
    gather_process,
    plain_findings,
    summarize_process,
)
from allotrace.report.html.long_chart import LongChart, gather_points, long_chart
from allotrace.report.html.races import Race, RaceKey, race_key, race_of
from allotrace.terminal import printable
from allotrace.trace.trace import Trace

MOST_FINDINGS: Final = 200
MOST_FRAMES: Final = 1200


@dataclass(frozen=True)
class Pictures:
    memory: dict[str, Any] | None  # this and the next are as templates/page.js reads them
    flame: list[list[Any]]
    races: dict[RaceKey, Race]


def summarize_with_pictures(
    trace: Trace | Analysis, points: int, find: Finder = plain_findings
) -> tuple[ProcessSummary, Pictures]:
    analysis = Analysis.of(trace)
    process = summarize_process(analysis, findings=True, find=find)
    listed = analysis.findings[:MOST_FINDINGS]
    races = {race_key(analysis.numbered(each)): race for each in listed if (race := race_of(analysis, each))}
    groupings, memory = groupings_of(analysis), None
    if process.chart and analysis.past.is_whole:
        memory = _memory(analysis, groupings, process.chart.first_row, points)
    elif process.chart:
        memory = _long_memory(long_chart(analysis, groupings, points))
    held = analysis.accounts.live_at(analysis.accounts.live().peak_row)
    for key in GROUPINGS.keys() - process.holders.keys():
        groups = group_blocks(analysis, held, key) if key in groupings else []
        process.holders[key] = [Holder(group.name, group.bytes, len(group.blocks)) for group in groups]
    return process, Pictures(memory, _flame(call_tree(analysis, held)), races)


def gather_pictures(window: Analysis, points: int) -> None:
    """What `summarize_with_pictures` needs of each window of a long trace."""
    gather_process(window, findings=True)
    gather_points(window, points)


def differences(values: NDArray[Any]) -> list[int]:
    """Most steps of a curve are small or zero, so they take fewer digits than its values."""
    return [int(step) for step in np.diff(values, prepend=0)]


def label(name: str) -> str:
    return printable(name[:160])


def _memory(analysis: Analysis, groupings: list[str], first: int, points: int) -> dict[str, Any]:
    """The fullest device. Where changes outnumber the points, each point is the moment at which most was live."""
    accounts, count = analysis.accounts, len(analysis.events)
    live, reserved = accounts.live(), accounts.reserved()
    shift = analysis.trace.number(count - 1) + 1 - count  # in a part of a long trace, from rows to events' numbers
    first = max(first - shift - 1, 0)  # what is older than the trace may be its peak
    changes = np.sort(np.concatenate([live.rows, reserved.rows]))
    changes = changes[(changes > first) & append(True, changes[1:] != changes[:-1])]
    stride = len(changes) // points + 1
    edges = np.concatenate([[first], changes[::stride], [count]])
    # `highest` counts the value that an interval inherits, so each is asked about from just after its first row.
    rows, values = (
        each[::2] for each in MaxPyramid(live).highest(np.column_stack([edges[:-1] + 1, edges[1:]]).ravel())
    )
    blocks = np.flatnonzero(accounts.is_programs & (accounts.place == accounts.fullest))
    bands = {
        key: [
            {"name": label(band.name), "colour": band.colour, "steps": differences(band.curve.sample(rows))}
            for band in bands_of(analysis, blocks, key, live.peak_row)
        ]
        for key in groupings
    }
    return {
        "edges": differences(edges + shift),
        "live": differences(values),
        "reserved": differences(reserved.envelope(edges)[1]),
        "bands": bands,
        "stride": stride,
        "unit": "changes",
    }


def _long_memory(chart: LongChart) -> dict[str, Any]:
    bands = {
        key: [{"name": label(name), "colour": colour, "steps": differences(values)} for name, colour, values in some]
        for key, some in chart.bands.items()
    }
    curves = {name: differences(getattr(chart, name)) for name in ("edges", "live", "reserved")}
    return curves | {"bands": bands, "stride": int(chart.edges[1]), "unit": "events"}


def _flame(root: CallNode) -> list[list[Any]]:
    """The largest frames, each after its caller: the caller's place, name, bytes, blocks, and if it is the user's."""
    nodes = [(-1, root)]
    for place, (_, node) in enumerate(nodes):
        nodes += ((place, child) for child in sorted(node.children.values(), key=lambda child: -child.bytes))
    # No frame is larger than its caller or comes before it, so a kept frame's caller is kept.
    kept = sorted(sorted(range(len(nodes)), key=lambda place: -nodes[place][1].bytes)[:MOST_FRAMES])
    places = {-1: -1} | {old: new for new, old in enumerate(kept)}
    return [
        [places[caller], label(node.name), node.bytes, node.count, bool(node.frame and is_users(node.frame))]
        for caller, node in (nodes[place] for place in kept)
        if node.bytes
    ]
