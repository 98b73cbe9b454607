"""The ways to get somewhere in a trace. Keys, links and table rows all end here."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final

import numpy as np

from allotrace.analysis import Finding
from allotrace.report.run_overview import ProcessRow, trace_of
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.viewer.loading import long_loader
from allotrace.viewer.loading.long_loader import Events
from allotrace.viewer.model.located import Located
from allotrace.viewer.session.session import Session

WHOLE_RUN_KINDS: Final = ("out-of-memory", "leak")
"""These are stories of the whole run."""


def frame(session: Session, rows: Sequence[int], margin: float = 0.2) -> None:
    """Zoom so that these rows fill the view. One row gets its neighbours for company."""
    if not (parts := session.parts) or not len(rows):
        return
    first, last = min(rows), max(rows)
    if first == last:
        first, last = max(first - 8, 0), min(last + 8, len(parts.analysis.events) - 1)
    low, high = float(parts.axis.start(first)), float(parts.axis.start(last))
    high += min(float(parts.axis.end(last)) - high, (high - low) / 2)
    session.set_view(low - (high - low) * margin, high + (high - low) * margin, remember=True)


def show_event(session: Session, row: Row, block: BlockId = NONE, keep_finding: bool = False) -> None:
    """Select an event, and pan to it if it is out of view."""
    if not (parts := session.parts) or not 0 <= row < len(parts.analysis.events):
        return
    if session.long and row < parts.axis.first_row:
        show_number(session, parts.analysis.trace.number(row), keep_finding)
        return
    place, (low, high) = float(parts.axis.start(row)), session.view
    if not low <= place <= high:
        session.set_view(place - (high - low) / 2, place + (high - low) / 2, remember=True)
    if keep_finding:
        session.selection = replace(session.selection, row=row)
        session.selected.emit()
    else:
        session.select(row, block)


def show_number(session: Session, number: int, keep_finding: bool = False) -> None:
    """Like `show_event`, for an event that may not be loaded."""

    def show() -> None:
        if session.parts:
            show_event(session, session.parts.row_of(number), keep_finding=keep_finding)

    if not session.long or 0 <= number < session.long.count:
        session.when_loaded((number, number + 1), show)


def show_highest(session: Session, events: Events, of_reserved: bool = False) -> None:
    """The first of these events at which most is live, or reserved."""

    def show() -> None:
        if (parts := session.parts) and (holdings := parts.holdings):
            curve = holdings.reserved if of_reserved else holdings.live
            row = Row(curve.highest(parts.analysis.trace.rows_from(np.array(events)))[0][0])
            # A long trace's part holds only some of the events before it, so the one that set this may be missing.
            show_event(session, Row(max(row, parts.axis.first_row)) if session.long else row)

    session.when_loaded(events, show)


def show_block(session: Session, block: BlockId) -> None:
    if session.parts and block != NONE:
        show_event(session, Row(session.parts.analysis.blocks.alloc[block]), block)


def show_finding(session: Session, finding: Finding, source: str = "") -> None:
    """In a long trace, if the bug's operations lie too far apart to be shown together, the later one is."""
    events = [op.event for op in finding.ops[: 1 if finding.kind in WHOLE_RUN_KINDS else 2]]
    if not session.long or not events:
        _show_loaded_finding(session, finding, source)
        return
    last = min(max(events), session.long.count - 1)
    first = min(event for event in [last, *events] if last - event < long_loader.MOST_IN_VIEW // 2)
    session.when_loaded((first, last + 1), lambda: _show_loaded_finding(session, finding, source))


def _show_loaded_finding(session: Session, finding: Finding, source: str) -> None:
    if not (parts := session.parts):
        return
    located, first_row = Located.of(parts, finding), parts.axis.first_row if session.long else 0
    rows = {place: row for place, row in located.rows.items() if row >= first_row}
    core = [row for place, row in rows.items() if place <= 2]
    if finding.kind in WHOLE_RUN_KINDS or not core:
        session.set_view(*parts.axis.whole, remember=True)
    else:
        core += [row for row in located.missing_wait or () if row >= first_row]
        # The later operations are context, and stay out of view if they would squeeze the others together.
        for row in (row for place, row in rows.items() if place > 2):
            if np.ptp(parts.axis.start(np.array([*core, row]))) <= 5 * np.ptp(parts.axis.start(np.array(core))):
                core.append(row)
        frame(session, core, 0.35)
    session.select(next(iter(rows.values()), NONE), next(iter(located.blocks), NONE), finding, source)


def show_run_finding(session: Session, finding: Finding) -> None:
    """In the process whose events it names."""
    session.open_process(Path(trace_of(finding, session.path)), lambda: show_finding(session, finding))


def worst_finding(row: ProcessRow) -> Finding | None:
    """The process's worst error or warning, on its own events. The run's wording knows of the other processes."""
    own = [finding for finding in row.alarms[:1] if trace_of(finding, row.process.path) == str(row.process.path)]
    own += [each.finding for each in row.process.occurrences[:1] if row.alarms]
    return own[0] if own else None


def show_process(session: Session, row: ProcessRow) -> None:
    finding = worst_finding(row)
    session.open_process(row.process.path, lambda: show_finding(session, finding) if finding else None)


def findings_in_range(session: Session) -> list[Finding]:
    findings = (session.parts and session.parts.findings) or []
    start, stop = session.range_events
    return [f for f in findings if not session.range or any(start <= op.event < stop for op in f.ops)]


def step_finding(session: Session, step: int) -> None:
    if findings := findings_in_range(session):
        now = session.selection.finding
        place = findings.index(now) + step if now in findings else min(step, 0)
        show_finding(session, findings[place % len(findings)])


def step_event(session: Session, step: int) -> None:
    """From the selected event; without one in view, from the middle of the view."""
    if not (parts := session.parts):
        return
    row, (low, high) = session.selection.row, session.view
    is_in_view = row != NONE and low <= parts.axis.start(row) <= high
    if session.long:
        middle = parts.axis.events_between((low + high) / 2, (low + high) / 2)[0] - 1 + (step < 0)
        show_number(session, (parts.analysis.trace.number(row) if is_in_view else middle) + step)
        return
    if not is_in_view:
        row = Row(parts.axis.row_before((low + high) / 2) + (step < 0))
    show_event(session, Row(min(max(row + step, 0), len(parts.analysis.events) - 1)))


def step_in_lane(session: Session, step: int) -> None:
    row = session.selection.row
    if session.parts and (lanes := session.parts.lanes) and row != NONE:
        show_event(session, lanes[lanes.of(row)].neighbour(row, step))


def step_in_life(session: Session, step: int) -> None:
    if life := session.selection.life:
        rows, row = life.rows, session.selection.row
        ahead = rows[rows > row] if step > 0 else rows[rows < row][::-1]
        if len(ahead):
            show_event(session, Row(ahead[0]), life.block)


def show_peak(session: Session, of_reserved: bool = False) -> None:
    is_loaded = not session.long or session.is_loaded(session.range or session.long.axis.whole)
    show_highest(session, session.range_events if is_loaded else session.outline_peak(of_reserved)[0], of_reserved)


def zoom_to_selection(session: Session) -> None:
    selection = session.selection
    if session.range:
        session.set_view(*session.range, remember=True)
    elif selection.finding:
        show_finding(session, selection.finding, selection.source)
    elif selection.row != NONE:
        frame(session, [selection.row])


def zoom_to_life(session: Session) -> None:
    if session.parts and (life := session.selection.life):
        last = len(session.parts.analysis.events) - 1 if life.free == NONE else int(life.rows[-1])
        frame(session, [life.alloc, last], 0.1)


def zoom_out_fully(session: Session) -> None:
    if session.parts:
        session.set_view(*session.parts.axis.whole, remember=True)


def bound_range(session: Session, at_end: bool) -> None:
    """Start or end the range at the selected event."""
    if session.parts and session.selection.row != NONE:
        place = float(session.parts.axis.start(session.selection.row))
        low, high = session.range or session.parts.axis.whole
        session.set_range((low, place + 1) if at_end else (place, high))


def clear(session: Session) -> None:
    """The range first, then the selection."""
    if session.range:
        session.set_range(None)
    else:
        session.select()
