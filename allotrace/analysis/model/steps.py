"""A training run's steps, and the phases of each."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.analysis.model.frame_traits import Doing, doings
from allotrace.analysis.model.past import NEVER, Past
from allotrace.analysis.model.tensors import TensorFlag, Tensors
from allotrace.arrays import append
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.trace import Trace


class Phase(IntEnum):
    NONE = 0
    OPTIMIZER = 1
    FORWARD = 2
    BACKWARD = 3


class Spans(NamedTuple):
    """The stretches of one phase so far, by event number."""

    first: NDArray[np.int64]
    last: NDArray[np.int64]
    phase: NDArray[np.int8]
    last_save: int  # of a tensor for backward


def find_spans(trace: Trace, tensors: Tensors, past: Past) -> Spans:
    before = past.before("spans", Spans(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int8), NONE))
    rows, phases = _phases_of_new_rows(trace, tensors, past)
    # The last span may go on.
    numbers = np.concatenate([before.first[-1:], before.last[-1:], trace.numbers_of(rows)])
    phases = np.concatenate([before.phase[-1:], before.phase[-1:], phases])
    is_first = np.diff(phases, prepend=Phase.NONE) != 0
    earlier: list[NDArray[Any]] = [before.first, before.last, before.phase]
    found = numbers[is_first], numbers[np.roll(is_first, -1)], phases[is_first]
    first, last, phase = (np.concatenate([old[:-1], new]) for old, new in zip(earlier, found, strict=True))
    last_save = max(before.last_save, trace.number(trace.table("saved")["row"].max(initial=NONE)))
    return past.leave("spans", Spans(first, last, phase, last_save))


def _phases_of_new_rows(trace: Trace, tensors: Tensors, past: Past) -> tuple[Rows, NDArray[np.int8]]:
    events, doing = trace.events, trace.stacks.derived(doings)
    of_stacks = np.zeros(len(doing), np.int8)
    for phase in (Phase.OPTIMIZER, Phase.FORWARD, Phase.BACKWARD):
        of_stacks[doing & Doing[phase.name] != 0] = phase
    if not of_stacks.any():
        return np.zeros(0, np.int64), of_stacks[:0]
    phases = of_stacks[events.stack]
    # A stack ends at its innermost Python frame, so that of a hook does not show the engine that called it.
    if not trace.meta.source.startswith("torch-"):
        threads = pc.unique(events.thread).to_numpy()
        is_autograds = np.isin(threads, events.thread[(doing & Doing.AUTOGRAD_THREAD != 0)[events.stack]])
        phases[np.isin(events.thread, threads[past.ever("autograd's threads", threads, is_autograds)])] = Phase.BACKWARD
    phases[tensors.rows_with(TensorFlag.IN_BACKWARD)] = Phase.BACKWARD
    phases[events.has(Flag.IMPLICIT) | (events.op == Op.RECLAIM)] = Phase.NONE
    phases[: past.first_new] = Phase.NONE
    rows = np.flatnonzero(phases)
    return rows, phases[rows]


class Steps:
    """A span is a stretch of one phase. A step ends with the optimizer; in a run that has none, with backward."""

    def __init__(self, trace: Trace, tensors: Tensors, spans: Spans | None = None) -> None:
        from_start = trace.meta.from_start and not trace.meta.source.startswith("torch-")
        self._counted_in = "" if from_start else " of this part" if trace.meta.first_event else " of the trace"
        self.doing = trace.stacks.derived(doings)
        """By stack."""
        first, last, phase, last_save = spans or find_spans(trace, tensors, Past(trace))
        self.first: Rows = trace.rows_from(first)
        """For each span, its first row."""
        self.last: Rows = trace.rows_until(last)
        self.phase: NDArray[np.int8] = phase

        closing = Phase.OPTIMIZER if (self.phase == Phase.OPTIMIZER).any() else Phase.BACKWARD
        self.step: Rows = np.cumsum(append(True, self.phase[:-1] == closing))[: len(self.phase)]
        """For each span, counted from 1. Passes that train nothing, at the end of a run, have 0."""
        self.step[first > max(last[self.phase != Phase.FORWARD].max(initial=NONE), last_save)] = 0
        self._ends_in_order = bool((self.phase[self.step > 0][-1:] == closing).all())
        self.count = int(self.step.max(initial=0))
        ends = last[np.flatnonzero(np.diff(self.step, append=0))]
        self.bounds: NDArray[np.int64] = np.column_stack([append(first[:1], ends[:-1] + 1)[: self.count], ends])
        """For each step, the numbers of its first and last events. What comes between two steps prepares the second."""
        self.starts: Rows = trace.rows_from(self.bounds[:, 0])
        self._end = int(trace.rows_from(first[self.step == 0].min(initial=NEVER, keepdims=True))[0])

    def span_at(self, rows: Rows) -> Rows:
        """The span that began last; NONE before the first."""
        return np.searchsorted(self.first, rows, "right") - 1

    def phase_at(self, rows: Rows) -> NDArray[np.int8]:
        """Whatever comes between a model's call and backward, such as the loss, is forward."""
        spans = self.span_at(rows)
        phase, last = append(self.phase, Phase.NONE), append(self.last, NONE)
        leads_to_backward = (phase == Phase.FORWARD) & (np.roll(phase, -1) == Phase.BACKWARD)
        return np.where((rows <= last[spans]) | leads_to_backward[spans], phase[spans], Phase.NONE).astype(np.int8)

    def step_at(self, rows: Rows) -> Rows:
        """0 before the first step, and one more than `count` once training is over."""
        return np.where(rows >= self._end, self.count + 1, np.searchsorted(self.starts, rows, "right"))

    def describe(self, row: Row) -> str:
        """`in backward of step 3`; empty for a run with no model."""
        rows = np.array([row])
        phase, step = Phase(self.phase_at(rows)[0]), int(self.step_at(rows)[0])
        if not 0 < step <= self.count:
            when = "" if not self.count else "after the last step" if step else "before the first step"
            return " ".join(filter(None, ["in a forward pass" if phase == Phase.FORWARD else "", when]))
        if phase == Phase.NONE and row > self.last[self.step == self.count][-1] and self._ends_in_order:
            return "after the last step"
        part = {Phase.NONE: "", Phase.OPTIMIZER: "the optimizer of "}.get(phase, f"{phase.name.lower()} of ")
        return f"in {part}step {step:,}{self._counted_in}"
