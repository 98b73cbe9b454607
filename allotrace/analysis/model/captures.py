"""Where each stream capture begins and ends."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.trace.events import Events
from allotrace.trace.ids import Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Op


class Capture(NamedTuple):
    begin: Row
    end: Row  # the first try at ending it on its own stream, or the trace's length


def captures(events: Events) -> list[Capture]:
    found: list[Capture] = []
    begins: dict[int, Row] = {}
    for row in map(Row, events.where(Op.CAPTURE_BEGIN, Op.CAPTURE_END).tolist()):
        stream = int(events.stream[row])
        if events.op[row] == Op.CAPTURE_END and stream in begins:
            found.append(Capture(begins.pop(stream), row))
        elif events.op[row] == Op.CAPTURE_BEGIN and not events.result[row]:
            begins[stream] = row
    return sorted(found + [Capture(begin, Row(len(events))) for begin in begins.values()])


def unjoined_work(events: Events, capture_of: NDArray[np.int32], capture: Capture) -> Row:
    """The last captured work that the end of the capture's own stream does not follow, or NONE."""
    rows = np.flatnonzero(capture_of[capture.begin : capture.end] == capture_of[capture.begin]) + capture.begin
    joined, awaited = {int(events.stream[capture.begin])}, set()
    is_node = {*ops_with(Trait.WORK), Op.HOST_FUNCTION, Op.WRITE_VALUE, Op.WAIT_VALUE}
    # Backwards: a stream is joined from the record of an event that a joined stream later waits for.
    for row in rows[::-1].tolist():
        op, stream, event = events.op[row], int(events.stream[row]), int(events.cuda_event[row])
        if op == Op.STREAM_WAIT and stream in joined:
            awaited.add(event)
        elif op == Op.EVENT_RECORD and event in awaited:
            awaited.remove(event)
            joined.add(stream)
        elif op in is_node and stream not in joined:
            return Row(row)
    return Row(NONE)
