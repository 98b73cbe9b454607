"""Finds and analyses the part of a long trace that the user asked for."""

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.part_findings import in_part
from allotrace.analysis.model.part import Part
from allotrace.analysis.model.past import first_of_each
from allotrace.analysis.windows.long_trace import Gather, LongTrace
from allotrace.trace.arrow.trace_file import TraceFile
from allotrace.trace.schema import Op
from allotrace.trace.trace import Trace, join


def events_of(file: TraceFile, part: Part) -> tuple[int, int]:
    """The numbers of the part's first event, and of the one after its last."""
    if part.events is not None:
        return part.numbers_among(len(file), file.path)
    last_time = int(file.piece(file.batch_count - 1).events.time[-1])
    landmarks = join([_landmarks(piece, part, last_time) for piece in file.pieces()])
    start, stop = part.rows_in(landmarks)
    if start == stop:
        return (number := landmarks.number(start) if start < len(landmarks) else len(file)), number
    return landmarks.number(start), landmarks.number(stop - 1) + 1


def _landmarks(piece: Trace, part: Part, last_time: int) -> Trace:
    """The rows at which the part may begin or end."""
    events = piece.events
    if part.mark is None:
        found = np.searchsorted(events.time, part.times_in(piece.meta, last_time))
        rows = np.concatenate([found - 1, found]).clip(0, len(piece) - 1)
    else:
        marks = events.where(Op.MARK_BEGIN, Op.MARK_END)
        is_wanted = np.array([label in (part.mark, part.mark.rpartition(":")[0]) for label in piece.labels])
        # An end need not repeat its range's name. One range of each other name is kept to list, if none is found.
        is_wanted[0] = True
        begins = marks[events.op[marks] == Op.MARK_BEGIN]
        rows = np.concatenate([marks[is_wanted[events.label[marks]]], first_of_each(begins, events.label[begins])])
    return piece.take(np.union1d(rows, [0, len(piece) - 1]))


def analyse_part(long: LongTrace, part: Part, gather: Gather) -> Analysis:
    """As for a short trace, the whole is the judge of findings, so it is gathered first."""
    start, stop = events_of(long.file, part)
    whole = long.analyse(gather)
    if (start, stop) == (0, len(long.file)):
        return whole
    findings = whole.findings if whole.has_order else []
    made = [whole.blocks.alloc[block] for finding in findings for block in finding.blocks]
    rows = np.array([*made, *(op.event for finding in findings for op in finding.ops)], np.int64)
    analysis = Analysis(long.part(start, stop, keep=whole.trace.numbers_of(rows)))
    analysis.whole_findings = [
        (whole.identity(each), in_part(analysis.trace, whole.trace, whole.blocks, each)) for each in findings
    ]
    return analysis
