"""A replay as it goes by: its trace for the checker, how it ends, and its figures."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np

from allotrace.analysis import Analysis, Operation
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.long_trace import LongTrace
from allotrace.replay.build_trace import Assembler
from allotrace.replay.failure import ReplayEnd, end_of_replay
from allotrace.replay.measure import Figures, keep_reach
from allotrace.replay.recording import Recording, Step
from allotrace.replay.self_check import Comparison
from allotrace.trace.arrow.trace_file import TraceFile
from allotrace.trace.ids import Row
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace

Piece = tuple[Trace, bool]
"""With whether it is the last."""


class Pass:
    """One way through the replay. The checker may need several, and each finds the same."""

    def __init__(self, recording: Recording, refusal: str, compares: bool) -> None:
        self._recording = recording
        self.figures = {index: Figures() for index in recording.devices}
        self.comparisons = {index: Comparison(each) for index, each in recording.devices.items() if compares}
        self.ending = ReplayEnd(error=refusal)
        """The first failure. Its rows are those of its own window."""
        self.failure: Operation | None = None
        self.failed_device: int | None = None
        self.is_cut_short = False
        self._is_refused = self._has_stopped = bool(refusal)

    def pieces(self, steps: Iterable[Step], assembler: Assembler) -> Iterator[list[Piece]]:
        """Those that are done after each window. There is at least one in all, which may be empty."""
        for step in steps:
            last_row = NONE if self._has_stopped else self._follow(step)
            for index, served in step.served.items():
                self.figures[index].add(served, len(step.plan.trace) if self._is_refused else last_row)
                if self.comparisons:
                    self.comparisons[index].add(served.own, served.batch, served.modelled)
            if last_row != NONE or step.plan.analysis.past.is_first:
                assembler.add(step, last_row)
            yield [(piece, False) for piece in assembler.ready()]
        yield list(assembler.rest())

    def _follow(self, step: Step) -> Row:
        """Gives the last of the plan's rows that the replay reaches."""
        plan, whole = step.plan, self._recording.analysis
        ending = end_of_replay(self._recording.plan, [(each.batch, each.outcome) for each in step.served.values()])
        if ending.error and not self.ending.error:
            self.ending = ending
            if ending.failed_row != NONE:
                self.failed_device = int(plan.trace.events.device[ending.failed_row])
                window = copy(plan.analysis)
                # A stream's name depends on those made after it.
                window.streams = copy(window.streams)
                window.streams.update(whole.streams)
                self.failure = operation_at(window, Row(plan.trace.events.origin[ending.failed_row]))
        if ending.last_row is None:
            return Row(len(plan.trace) - 1)
        self._has_stopped = True
        self.is_cut_short = ending.last_row < len(plan.trace) - 1 or not plan.analysis.past.is_last
        return ending.last_row


def operation_at(analysis: Analysis, row: Row) -> Operation:
    """The event that failed, by its number."""
    return replace(analysis.operation("failed", row), event=Row(analysis.trace.number(row)))


def _made_ahead(windows: Iterator[list[Piece]]) -> Iterator[list[Piece]]:
    """The next window is replayed while the checker works on one. Ctrl-C waits for no more than that."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, windows, None)
        while (made := coming.result()) is not None:
            coming = thread.submit(next, windows, None)
            yield made


class Replayed:
    """`steps` gives the replay's windows anew at each call."""

    def __init__(
        self, recording: Recording, steps: Callable[[], Iterable[Step]], meta: Meta, refusal: str, compares: bool
    ) -> None:
        self._recording, self._steps, self._meta = recording, steps, meta
        self._refusal, self._compares = refusal, compares
        self._count = recording.analysis.past.event_count
        self._is_long = recording.is_long and not refusal
        self.whole_pass: Pass
        """The latest that came to its end."""

    def __len__(self) -> int:
        """Until the last piece has been given, only a number that is more than those so far."""
        return self._count

    def pieces(self, start: int = 0) -> Iterator[Trace]:
        assert not start, "a replay can only begin at its start"
        done, current = 0, Pass(self._recording, self._refusal, self._compares)
        windows = current.pieces(self._steps(), Assembler(self._recording, self._meta))
        for piece, is_last in chain.from_iterable(_made_ahead(windows) if self._is_long else windows):
            piece.numbers = np.arange(done, done + len(piece)) if self._is_long else None
            done += len(piece)
            self._count = done if is_last else max(self._count, done + 1)
            if is_last:
                self.whole_pass = current
            yield piece

    def checked(self, measures_reach: bool) -> Analysis:
        """That of the whole replay, or its last window."""
        source = self._recording.analysis.source
        if not self._is_long or not isinstance(source, LongTrace):
            [trace] = self.pieces()
            return Analysis(trace)

        def gather(window: Analysis) -> None:
            gather_findings(window)
            if measures_reach:
                keep_reach(window, self._recording.plan.pool)

        # It reads nothing of a file but its length and its pieces.
        return LongTrace(cast(TraceFile, self), source.window_events).analyse(gather)
