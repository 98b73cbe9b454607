"""The ways to get somewhere in a trace. Keys, links and table rows all end here."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from allotrace.analysis import Finding
from allotrace.report.run_overview import ProcessRow, trace_of
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.viewer.session.session import Session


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
    place, (low, high) = float(parts.axis.start(row)), session.view
    if not low <= place <= high:
        session.set_view(place - (high - low) / 2, place + (high - low) / 2, remember=True)
    if keep_finding:
        session.selection = replace(session.selection, row=row)
        session.selected.emit()
    else:
        session.select(row, block)


def show_block(session: Session, block: BlockId) -> None:
    if session.parts and block != NONE:
        show_event(session, Row(session.parts.analysis.blocks.alloc[block]), block)


def show_finding(session: Session, finding: Finding, source: str = "") -> None:
    if not (parts := session.parts):
        return
    rows = [op.event for op in finding.ops if 0 <= op.event < len(parts.analysis.events)]
    if finding.kind in ("out-of-memory", "leak") or not rows:
        # These are stories of the whole run.
        session.set_view(*parts.axis.whole, remember=True)
    else:
        core = [*rows[:2], *(finding.missing_wait or ())]
        # The later operations are context, and stay out of view if they would squeeze the others together.
        for row in rows[2:]:
            if np.ptp(parts.axis.start(np.array([*core, row]))) <= 5 * np.ptp(parts.axis.start(np.array(core))):
                core.append(row)
        frame(session, core, 0.35)
    session.select(rows[0] if rows else NONE, finding.blocks[0] if finding.blocks else NONE, finding, source)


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
    start, stop = session.range_rows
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
    if row == NONE or not low <= parts.axis.start(row) <= high:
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


def show_peak(session: Session) -> None:
    if session.parts and (holdings := session.parts.holdings):
        show_event(session, holdings.peak_between(*session.range_rows))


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
