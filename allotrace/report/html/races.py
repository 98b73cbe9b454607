"""A race laid out on its streams: a row for each stream, and a column for each call that is shown."""

from typing import Final, NamedTuple

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import describe_event
from allotrace.analysis.findings.finding import Finding
from allotrace.analysis.windows.long_trace import LongTrace
from allotrace.trace.ids import Row
from allotrace.trace.schema import Op
from allotrace.trace.trace import Trace

MOST_OPERATIONS: Final = 5
MOST_CALLS: Final = 7
NEAR_EVENTS: Final = 1 << 18
_ORDERING: Final = (Op.EVENT_RECORD, Op.STREAM_WAIT, Op.STREAM_SYNC)

RaceKey = tuple[str, tuple[Row, ...]]


class Call(NamedTuple):
    lane: int
    event: int
    role: str  # empty for a call that is only context
    text: str


class Race(NamedTuple):
    lanes: list[str]
    calls: list[Call]  # in the order that they were made
    missing_wait: tuple[int, int] | None  # places in `calls`
    unshown_waits: int  # between the first call and the last, on these streams
    is_partial: bool  # the calls lie so far apart in a long trace that not all between them was read


def race_key(finding: Finding) -> RaceKey:
    return finding.kind, tuple(op.event for op in finding.ops[:2])


def race_of(analysis: Analysis, finding: Finding) -> Race | None:
    if not finding.ops or not (finding.missing_wait or finding.kind.endswith("-race")):
        return None
    trace, streams_of = analysis.trace, analysis.events.stream
    roles = dict.fromkeys(finding.missing_wait or (), "")
    roles |= {op.event: f"{number}. {op.role}" for number, op in enumerate(finding.ops[:MOST_OPERATIONS], 1)}
    streams = list(dict.fromkeys(streams_of[sorted(roles)].tolist()))

    def call(source: Trace, row: Row, role: str = "") -> Call:
        return Call(streams.index(source.events.stream[row]), source.number(row), role, describe_event(source, row))

    calls = [call(trace, row, role) for row, role in roles.items()]
    own, later = [each.event for each in calls], trace.number(max(op.event for op in finding.ops[:2]))
    # The waits that were made show why they were not enough. Those nearest to the race's later call matter most.
    near, start, stop = trace, min(own), max(own)
    if isinstance(analysis.source, LongTrace):  # its last window has few of them
        start, stop = max(start, later - NEAR_EVENTS), min(stop, later + NEAR_EVENTS)
        near = analysis.source.file.read(start, stop)
    between = slice(*near.rows_from(np.array([start, stop])).tolist())
    waits = np.flatnonzero(np.isin(near.events.op[between], _ORDERING)) + between.start
    waits = waits[np.isin(near.events.stream[waits], streams) & ~np.isin(near.numbers_of(waits), own)]
    shown = waits[np.argsort(abs(near.numbers_of(waits) - later), kind="stable")[: max(MOST_CALLS - len(own), 0)]]
    calls = sorted([*calls, *(call(near, row) for row in shown.tolist())], key=lambda each: each.event)
    places = {each.event: place for place, each in enumerate(calls)}
    wait = finding.missing_wait
    arrow = wait and (places[trace.number(wait[0])], places[trace.number(wait[1])])
    lanes = [analysis.streams.name(stream) for stream in streams]
    return Race(lanes, calls, arrow, len(waits) - len(shown), (start, stop) != (min(own), max(own)))
