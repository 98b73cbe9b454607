"""A part of a trace, as a trace of its own that starts from the state at that point.

Every event keeps its row, so that each report gives the whole trace's event numbers. Earlier rows that still matter
(the blocks, streams, CUDA events and marked ranges that had begun and not ended) are flagged IMPLICIT, as after a size
cap. The other earlier rows are blank: an IMPLICIT CALL that keeps only what side records may refer to.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import numpy as np

from allotrace.analysis.model.accounting import Accounts
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.call_sites import Sites
from allotrace.analysis.model.marks import Marks
from allotrace.analysis.model.step_curve import Curve
from allotrace.arrays import append
from allotrace.compat import Self
from allotrace.errors import TraceError, UserError
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.discovery import Run
from allotrace.trace.events import COLUMNS, DEFAULTS, Events, Mask, Rows
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE, Flag, Memory, Op
from allotrace.trace.side_tables import Table
from allotrace.trace.trace import Trace, span_of

_KEPT_IN_BLANKS: Final = ("time", "thread", "stack", "device", "value")
_LISTED_MARKS: Final = 8

Bounds = tuple[int | None, int | None]
"""The first, and the one after the last. None leaves that side open."""


@dataclass(frozen=True)
class Part:
    """What the user asked for: one of `events`, `time` and `mark`. Call it with a trace to get that part."""

    events: Bounds | None = None  # a negative one counts from the end, as in a slice
    time: Bounds | None = None  # likewise, in ns
    mark: str | None = None  # NAME, or NAME:N for the Nth range of that name
    run_started: int | None = None
    """For a run of several processes: when the first began, in ns since the epoch. `time` counts from there."""

    def __call__(self, trace: Trace) -> Trace:
        return cut_part(trace, *self.rows_in(trace))

    def of_run(self, run: Run) -> Self:
        """The part to take of each of the run's traces."""
        if len(run.processes) == 1:
            return self
        if self.events is not None:
            raise UserError(
                f"each of the run's {len(run.processes):,} processes numbers its own events. Give --time or --mark, or "
                f"name one trace, such as {run.processes[0].path}."
            )
        return replace(self, run_started=min((each.started for each in run.processes if each.started), default=0))

    def rows_in(self, trace: Trace) -> tuple[int, int]:
        if self.mark is not None:
            return _marked_rows(trace, self.mark)
        if self.time is not None:
            return self._timed_rows(trace, self.time)
        return self.numbers_among(len(trace), trace.path)

    def numbers_among(self, count: int, path: Path | None) -> tuple[int, int]:
        start, stop, _ = slice(*self.events or (None,)).indices(count)
        if start >= stop:
            raise TraceError(f"{path} has {count:,} events, numbered from 0, and --events selects none.")
        return start, stop

    def times_in(self, meta: Meta, last: int) -> list[int]:
        """The bounds of `time` on a trace's own clock. `last` is the time of its last event."""
        late = meta.started - self.run_started if self.run_started and meta.started else 0
        return [
            default if bound is None else last + bound if bound < 0 else bound - late
            for bound, default in zip(self.time or (None, None), (0, last + 1), strict=True)
        ]

    def _timed_rows(self, trace: Trace, bounds: Bounds) -> tuple[int, int]:
        times = trace.events.time
        last = int(times[-1]) if len(times) else 0
        start, stop = (int(np.searchsorted(times, time)) for time in self.times_in(trace.meta, last))
        # One process of a run may well be idle, while it holds its memory. One that has ended holds none.
        if start >= stop and self.run_started is None:
            raise TraceError(f"{trace.path} has events for {last / 1e9:,.4g} s, and --time selects none.")
        began = bounds[0] if bounds[0] and self.run_started else 0
        has_ended = start == len(times) and 0 < trace.meta.ended < (self.run_started or 0) + began
        return (0, 0) if has_ended else (min(start, stop), stop)


def _marked_rows(trace: Trace, wanted: str) -> tuple[int, int]:
    marks = Marks(trace)
    names = [trace.labels[label] for label in np.unique(marks.label).tolist()]
    numbered = None if wanted in names else re.fullmatch(r"(.*):(-?[0-9]{1,9})", wanted, re.DOTALL)
    name = numbered[1] if numbered else wanted
    if name not in names:
        listed = ", ".join(repr(each[:60]) for each in names[:_LISTED_MARKS])
        more = f" and {len(names) - _LISTED_MARKS:,} more" if len(names) > _LISTED_MARKS else ""
        known = f"It has {listed}{more}." if names else "Mark one with `with allotrace.mark(NAME):`."
        raise TraceError(f"{trace.path} has no range marked {name!r}. {known}")
    ranges = np.flatnonzero(np.array([label == name for label in trace.labels])[marks.label])
    number = int(numbered[2]) if numbered else int(len(ranges) == 1)
    if not 0 < abs(number) <= len(ranges):
        raise TraceError(
            f"{trace.path} has {len(ranges):,} range{'s' * (len(ranges) > 1)} marked {name!r}. Say which: "
            f"'{name}:1' is the first, and '{name}:-1' the last."
        )
    mark = ranges[number - (number > 0)]
    return int(marks.begin[mark]), int(marks.end[mark]) + 1


def cut_part(trace: Trace, start: int, stop: int, blocks: Blocks | None = None) -> Trace:
    """Rows `start` up to `stop`, widened where that would split a stream capture or a pool's retries.

    A window of a long trace comes with its `blocks`.
    """
    start, stop, _ = slice(start, stop).indices(len(trace))
    if start < stop:
        start, stop = _before_captures(trace.events, start), _after_retries(trace.events, stop)
    if (start, stop) == (0, len(trace)) and (blocks is None or blocks.past.is_whole):
        return trace
    blocks = Blocks(trace) if blocks is None else blocks
    is_last, count = stop == len(trace) and blocks.past.is_last, blocks.past.event_count
    events = Events(**{name: getattr(trace.events, name)[:stop].copy() for name in COLUMNS})
    _name_empty_slabs(events, blocks, Accounts(trace, blocks, Sites(trace.stacks)), start)
    blank = ~_is_state(trace, blocks, start)
    for name in COLUMNS.keys() - _KEPT_IN_BLANKS:
        getattr(events, name)[:start][blank] = DEFAULTS[name]
    events.flags[:start] |= np.uint32(Flag.IMPLICIT)
    BlockNumbering().fill(events)

    def until_stop(table: Table) -> Table:
        return table[span_of(table, 0, stop)]

    part = trace.with_events(events, until_stop)
    part.pointers = part.pointers[span_of(part.pointers, start, stop)]
    part.shapes = part.shapes[append(~blank, True)[np.minimum(part.shapes["row"], start)]]
    if len(samples := part.table("device_memory")):
        part.side_tables["device_memory"] = _without_ended_blocks(samples, events, blocks, start)
    meta = trace.meta
    held = f"events {trace.number(start):,} to {trace.number(stop - 1):,}" if start < stop else "no events"
    notice = f"This is a part of the trace: {held} of {count:,}" + (
        ", with the blocks that were live at its start." if start else "."
    )
    part.meta = replace(
        meta,
        notices=[*meta.notices, notice],
        ended=meta.ended
        if is_last or not meta.started
        else meta.started + int(trace.events.time[min(stop, len(trace) - 1)]),
        from_start=meta.from_start and not start,
        is_cut=meta.is_cut or (meta.from_start and bool(start)),
        first_event=max(start, meta.first_event),
        ends_early=meta.ends_early or not is_last,
    )
    part.path, part.whole = trace.path, trace if blocks.past.is_whole else None
    part.numbers = None if trace.numbers is None else trace.numbers[:stop]
    return part


def is_blank(events: Events) -> Mask:
    """The rows that only keep a part's event numbers those of its whole trace."""
    return np.asarray((events.op == Op.CALL) & events.has(Flag.IMPLICIT))


def _before_captures(events: Events, start: int) -> int:
    """Work is known to be captured only from the capture's beginning, so a part starts outside every capture."""
    rows = events[:start].where(Op.CAPTURE_BEGIN, Op.CAPTURE_END)
    capturing: set[int] = set()
    began = start
    for row in rows.tolist():
        if events.op[row] == Op.CAPTURE_END:
            capturing.discard(int(events.stream[row]))
        elif not events.result[row]:
            began = began if capturing else row
            capturing.add(int(events.stream[row]))
    return began if capturing else start


def _after_retries(events: Events, stop: int) -> int:
    """A pool that is refused frees its cache and tries again. Without its answer, the request would seem to fail."""
    refused = np.flatnonzero((events.result[:stop] > 0) & (events.within[:stop] != 0))
    refused = refused[np.isin(events.op[refused], (Op.ALLOC, Op.VIRTUAL))]
    for thread, row in dict(zip(events.thread[refused].tolist(), refused.tolist(), strict=True)).items():
        later = events[row:]
        is_answer = (later.thread == thread) & (later.op == Op.ALLOC) & (later.within == 0)
        stop = max(stop, row + int(is_answer.argmax()) + 1)
    return stop


def _name_empty_slabs(events: Events, blocks: Blocks, accounts: Accounts, start: int) -> None:
    """A slab that is known as one only by its blocks would count as live in a part that has none of them."""
    is_present = (blocks.alloc < len(events)) & blocks.is_live(slice(None), start)
    is_empty = blocks.is_slab & is_present
    is_empty[blocks.parent[is_present & (blocks.parent != NONE)]] = False
    events.within[blocks.alloc[is_empty]] = accounts.owner[is_empty]


def _without_ended_blocks(samples: Table, events: Events, blocks: Blocks, start: int) -> Table:
    """Readings of free memory. What blocks that the part lacks took of it would pass for another process's."""
    samples, devices = samples.copy(), events.device[samples["row"]]
    has_ended = (blocks.parent == NONE) & (blocks.memory == Memory.DEVICE) & ~blocks.is_live(slice(None), start)
    for device in np.unique(devices).tolist():
        ended, here = has_ended & (blocks.device == device), devices == device
        curve = Curve.of(blocks.alloc[ended], blocks.free[ended], blocks.size[ended])
        samples["free_bytes"][here] += curve.sample(samples["row"][here])
    return samples


def _is_state(trace: Trace, blocks: Blocks, start: int) -> Mask:
    """For each row before `start`, whether it began something that has not ended by then."""
    earlier, marks = trace.events[:start], Marks(trace)
    is_state = np.zeros(start, bool)
    is_state[blocks.alloc[blocks.is_held_after(Row(start - 1))]] = True
    is_state[marks.begin[(marks.begin < start) & (marks.end >= start)]] = True
    for ids, create, destroy in (
        (earlier.stream, Op.STREAM_CREATE, Op.STREAM_DESTROY),
        (earlier.cuda_event, Op.EVENT_CREATE, Op.EVENT_DESTROY),
    ):
        created, destroyed = _succeeded(earlier, create), _succeeded(earlier, destroy)
        is_state[created[~np.isin(ids[created], ids[destroyed])]] = True
    return is_state


def _succeeded(events: Events, op: Op) -> Rows:
    rows = events.where(op)
    return np.compress(events.result[rows] == 0, rows)
