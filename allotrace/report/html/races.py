"""A race laid out on its streams: a row for each stream, and a column for each call that is shown."""

from typing import Final, NamedTuple

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import describe_event
from allotrace.analysis.findings.finding import Finding
from allotrace.trace.ids import Row
from allotrace.trace.schema import Op

MOST_OPERATIONS: Final = 5
MOST_CALLS: Final = 7
_ORDERING: Final = (Op.EVENT_RECORD, Op.STREAM_WAIT, Op.STREAM_SYNC)

RaceKey = tuple[str, tuple[Row, ...]]


class Call(NamedTuple):
    lane: int
    event: Row
    role: str  # empty for a call that is only context
    text: str


class Race(NamedTuple):
    lanes: list[str]
    calls: list[Call]  # in the order that they were made
    missing_wait: tuple[int, int] | None  # places in `calls`
    unshown_waits: int  # between the first call and the last, on these streams


def race_key(finding: Finding) -> RaceKey:
    return finding.kind, tuple(op.event for op in finding.ops[:2])


def race_of(analysis: Analysis, finding: Finding) -> Race | None:
    if not finding.ops or not (finding.missing_wait or finding.kind.endswith("-race")):
        return None
    events = analysis.events
    roles = dict.fromkeys(finding.missing_wait or (), "")
    roles |= {op.event: f"{number}. {op.role}" for number, op in enumerate(finding.ops[:MOST_OPERATIONS], 1)}
    streams = list(dict.fromkeys(events.stream[sorted(roles)].tolist()))
    # The waits that were made show why they were not enough. Those nearest to the race's later call matter most.
    between = slice(min(roles), max(roles))
    waits = np.flatnonzero(np.isin(events.op[between], _ORDERING)) + between.start
    waits = waits[np.isin(events.stream[waits], streams) & ~np.isin(waits, list(roles))]
    later = max(op.event for op in finding.ops[:2])
    shown = waits[np.argsort(abs(waits - later), kind="stable")[: max(MOST_CALLS - len(roles), 0)]].tolist()
    rows = sorted([*roles, *shown])
    calls = [
        Call(streams.index(events.stream[row]), row, roles.get(row, ""), describe_event(analysis.trace, row))
        for row in rows
    ]
    arrow = finding.missing_wait and (rows.index(finding.missing_wait[0]), rows.index(finding.missing_wait[1]))
    return Race([analysis.streams.name(stream) for stream in streams], calls, arrow, len(waits) - len(shown))
