"""Analyses a recording as it grows. Each stretch of new events is one window, so a refresh does not cost the past."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np

from allotrace.analysis.access.accesses import REACH_FACTS
from allotrace.analysis.analysis import Analysis, rules
from allotrace.analysis.findings.finding import Finding, Severity, fold_repeats
from allotrace.analysis.model.hindsight import Hindsight
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.long_trace import assumed_wrongly
from allotrace.analysis.windows.window import Carry, close_window, open_window
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.schema import PENDING, Op
from allotrace.trace.trace import Trace, join

RECENT_EVENTS: Final = 1 << 18
"""Leaks are sought among the blocks of the latest so many events, or up to twice as many."""
LEAST_LEAK_NS: Final = 2_000_000_000
"""A pile that is younger may be set-up that is still going on."""
RETRY_NS: Final = 500_000_000
"""For this long after a request has failed, its allocator may yet try again."""


class _Stretch(NamedTuple):
    carry: Carry | None  # from just before it
    pieces: list[Trace]


class _RecentPast:
    """Stands for the whole trace where a rule takes another pass."""

    def __init__(self, stretches: list[_Stretch], event_count: int) -> None:
        self._carry, self._event_count = stretches[0].carry, event_count
        self._pieces = [piece for stretch in stretches for piece in stretch.pieces]
        self.first_event = self._carry.next_event if self._carry else 0

    def windows(self) -> Iterator[Analysis]:
        yield open_window(self._carry, self._pieces, Hindsight(), self._event_count, is_last=True)


class LiveAnalysis:
    def __init__(self) -> None:
        self.event_count = 0
        self.findings: list[Finding] = []
        """So far, with event numbers. Later events may clear one, as they may add one."""
        self._carry: Carry | None = None
        self._hindsight, self._stretches, self._noisy_slots = Hindsight(), [_Stretch(None, [])], 0

    def add(self, pieces: list[Trace], look: Callable[[Analysis], None], late: LateFacts, *, is_last: bool) -> None:
        """`look` is given the new window. The last call may have a piece with no events, for its metadata."""
        piece = join(pieces)
        piece.numbers = np.arange(self.event_count, self.event_count + len(piece))
        self.event_count += len(piece)
        if not is_last:
            _presume_returns(piece)
        if sum(map(len, self._stretches[-1].pieces)) >= RECENT_EVENTS:
            self._stretches = [self._stretches[-1], _Stretch(self._carry, [])]
        self._stretches[-1].pieces.append(piece)

        window = open_window(self._carry, [piece], self._hindsight, self.event_count, is_last=is_last)
        gather_findings(window)
        has_learned = assumed_wrongly(window, self._hindsight) or len(late.noisy_slots) > self._noisy_slots
        self._noisy_slots = len(late.noisy_slots)
        # A program shows which of its kernels' arguments to trust as it warms up, and then all of it is still at hand.
        if has_learned and self._carry and self._stretches[0].carry is None:
            everything = join([each for stretch in self._stretches for each in stretch.pieces])
            late.apply(everything)
            self._hindsight, self._stretches = Hindsight(), [_Stretch(None, [everything])]
            window = open_window(None, [everything], self._hindsight, self.event_count, is_last=is_last)
            gather_findings(window)
        if self._stretches[0].carry:  # too late to begin again, so what was learned need not be kept
            self._hindsight.begin_pass(forget=REACH_FACTS)

        window.recent = _RecentPast(self._stretches, self.event_count)
        self.findings = [window.numbered(finding) for finding in fold_repeats(_so_far(window), window.identity)]
        look(window)
        self._carry = None if is_last else close_window(window)


def _presume_returns(piece: Trace) -> None:
    """A call that stays open is not reported again if it succeeds. A wait that ordered nothing would raise alarms."""
    events = piece.events
    events.result[(events.result == PENDING) & (events.op != Op.ALLOC)] = 0


def _so_far(window: Analysis) -> Iterator[Finding]:
    """Without those that only the lack of later events would make."""
    time, has_faulted = window.events.time, window.first_fault < len(window.events)
    first_event = window.recent.first_event if window.recent else 0
    for finding in (finding for rule in rules() for finding in rule.find(window)):
        if finding.kind == "leak" and first_event and finding.severity != Severity.NOTE:
            uncounted = f"Blocks before event {first_event} are not counted."
            finding = replace(finding, details=(*finding.details, uncounted))
        if window.past.is_last:
            yield finding
        elif finding.kind == "leak":
            made = time[window.blocks.alloc[list(finding.blocks)]]
            if finding.severity != Severity.NOTE and made.max() - made.min() >= LEAST_LEAK_NS:
                yield finding
        elif finding.kind == "out-of-memory":
            if not window.events.within[row := finding.ops[0].event] or time[-1] - time[row] >= RETRY_NS:
                yield finding
        elif finding.kind != "host-pointer" or has_faulted:
            yield finding
