"""Requests for memory that failed, and what became of each.

Allocators fail and try again all the time: they flush a cache, spill, or ask for less. Only the last attempt counts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.accounting import HOST, Accounts
from allotrace.analysis.model.call_sites import Sites, users_frames
from allotrace.analysis.model.past import first_of_each
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.ids import Row, StackId
from allotrace.trace.schema import NONE, Flag, Memory, Op, Result
from allotrace.trace.trace import Trace

NEARBY: Final = 16
"""How many of its thread's next requests may be the fallback for one that failed."""
LEAST_FALLBACK: Final = 64
"""A request this many times smaller than the one that failed is other work, not a fallback."""


class FailureOutcome(Enum):
    FATAL = auto()  # the thread, or its Dask task, did no more GPU work
    SURVIVED = auto()  # it went on without the memory
    RECOVERED = auto()  # it got the memory later, or made do with less


@dataclass(frozen=True)
class Failure:
    row: Row
    attempts: tuple[int, ...]  # the failed rows that led up to it, earliest first


class Failures:
    def __init__(self, trace: Trace, sites: Sites, accounts: Accounts) -> None:
        self._trace, self._events, self._sites, self._accounts = trace, trace.events, sites, accounts
        self._requests: dict[int, Rows] = {}
        self._lines: dict[int, int] = {}
        self._line_ids: dict[object, int] = {}

    @cached_property
    def seen(self) -> Rows:
        """The requests that the program saw fail, for any reason.

        A pool's own attempts do not count, since it frees its cache and tries again, unless no event gives its answer.
        """
        events = self._events
        rows = np.flatnonzero((events.result > 0) & (events.op == Op.ALLOC))
        is_inner = events.within[rows] != 0
        unanswered = [each.row for each in self.unrecovered if events.within[each.row]] if is_inner.any() else []
        return np.union1d(rows[~is_inner], np.array(unanswered, np.intp))

    def seen_on(self, device: int) -> Rows:
        return np.compress(self.device_of(self.seen) == device, self.seen)

    def device_of(self, rows: Rows) -> NDArray[np.int16]:
        """Whose memory each request was for: a device's, or the HOST's."""
        events = self._events
        pools = np.where(events.pool[rows] != 0, events.pool[rows], events.within[rows])
        on_host = np.array([pool.kind == "pinned" for pool in self._trace.meta.pools])[pools]
        on_host |= np.isin(events.memory[rows], (Memory.PINNED, Memory.REGISTERED))
        return np.where(on_host, np.int16(HOST), np.maximum(events.device[rows], 0))

    @cached_property
    def unrecovered(self) -> list[Failure]:
        """Every failure for want of memory that no allocator made good, in order."""
        events = self._events
        failed = np.flatnonzero(events.result > 0)
        # A pool reports some other exception when it wraps CUDA's error in one of its own.
        wrapped = (events.result[failed] == Result.UNKNOWN) & (events.op[failed] == Op.ALLOC)
        suspects = failed[wrapped | (events.result[failed] == Result.OUT_OF_MEMORY)]
        chains: dict[int, list[int]] = {}
        found = []
        for row in suspects[events.op[suspects] != Op.LAST_ERROR].tolist():
            attempts = chains.pop(row, [])
            if not attempts and events.result[row] != Result.OUT_OF_MEMORY:
                continue
            following = self._following(row, 1)
            if len(following) and self._is_retry(row, retry := int(following[0])):
                attempts.append(row)
                chains[retry] = attempts
            else:
                found.append(Failure(row, tuple(attempts)))
        return found

    def outcome(self, row: Row) -> FailureOutcome:
        events = self._events
        later = self._following(row, len(events))
        later = later[(events.result[later] == 0) & (events.within[later] == 0)]
        wanted, sizes = int(events.size[row]), events.size[later[:NEARBY]]
        if wanted and ((sizes <= wanted) & (sizes >= max(wanted // LEAST_FALLBACK, 1))).any() and self._has_stack(row):
            return FailureOutcome.RECOVERED
        if wanted and (sizes == wanted).any():
            return FailureOutcome.RECOVERED
        launches = self._launches[slice(*np.searchsorted(self._launches, [row, self._task_end(row)], "right"))]
        launches = launches[events.thread[launches] == events.thread[row]]
        if self._has_stack(row):
            stacks = np.unique(events.stack[np.concatenate([later, launches[:1]])]).tolist()
            if self._line(StackId(events.stack[row])) in map(self._line, stacks):
                return FailureOutcome.RECOVERED
        return FailureOutcome.SURVIVED if len(later) or len(launches) else FailureOutcome.FATAL

    def is_settled(self, row: Row) -> bool:
        """Whether enough requests have followed this one that no later event can make it a retried one."""
        return len(self._following(row, 4 * NEARBY)) == 4 * NEARBY or self._task_end(row) < len(self._events) - 1

    def evidence(self) -> Iterator[Rows]:
        """The rows that failed for want of memory, and those that decide what became of each."""
        events = self._events
        failed = np.flatnonzero(events.result > 0)
        yield (failed := failed[(events.op[failed] == Op.ALLOC) | (events.result[failed] == Result.OUT_OF_MEMORY)])
        for row in failed.tolist():
            yield self._following(row, 4 * NEARBY)
        for thread in np.unique(events.thread[failed]).tolist():
            launches = self._launches[events.thread[self._launches] == thread]
            yield append(launches, NONE)[np.searchsorted(launches, failed[events.thread[failed] == thread])]
        for row in {(events.stack[each.row], events.thread[each.row]): each.row for each in self.unrecovered}.values():
            later = self._following(row, len(events))
            later = later[(events.result[later] == 0) & (events.within[later] == 0)]
            firsts = first_of_each(later, events.stack[later])
            yield later[:NEARBY]
            yield np.array([each for each in firsts.tolist() if self.same_line(row, each)], np.intp)[:1]

    def same_line(self, row: Row, other: Row) -> bool:
        """Whether one line of the program made both calls. True as well if neither has a stack."""
        return self._line(StackId(self._events.stack[row])) == self._line(StackId(self._events.stack[other]))

    def _is_retry(self, row: Row, retry: int) -> bool:
        events = self._events
        stack, other = StackId(events.stack[row]), StackId(events.stack[retry])
        same_line = self.same_line(row, Row(retry))
        if events.within[row]:
            if events.within[row] in (events.within[retry], events.pool[retry]):
                return True
            in_a_pool = bool(events.within[retry] or events.pool[retry])
            return in_a_pool and (same_line or NONE in (stack, other))
        wanted, asked = int(events.size[row]), int(events.size[retry])
        if events.within[retry]:
            # The pool is at work on a new request: judge by that one.
            outer = [r for r in self._following(row, 4 * NEARBY).tolist() if not events.within[r]]
            return bool(outer) and not events.result[outer[0]] and self._is_retry(row, outer[0])
        if not same_line or not 0 < asked <= wanted:
            return False
        if not events.pool[row]:
            return not events.pool[retry] and not self._launched_between(row, retry)
        # RMM's pool halves what it asks of its upstream, which is where a log may have been taken.
        halved = self._trace.meta.source == "rmm-log" and wanted // 2 - 256 <= asked < wanted
        return halved or (asked == wanted and not events.result[retry])

    def _launched_between(self, row: Row, later: int) -> bool:
        between = self._launches[slice(*np.searchsorted(self._launches, [row, later]))]
        return bool((self._events.thread[between] == self._events.thread[row]).any())

    def _has_stack(self, row: Row) -> bool:
        return bool(self._events.stack[row] != NONE)

    def _line(self, stack: StackId) -> int:
        """Equal for stacks that reach the same line of the user's program by the same way."""
        if stack not in self._lines:
            frames = users_frames(self._trace.stacks[stack]) or self._sites.key(stack)
            self._lines[stack] = self._line_ids.setdefault(frames, len(self._line_ids))
        return self._lines[stack]

    def _following(self, row: Row, count: int) -> Rows:
        """The next requests of this row's thread, within its task."""
        thread = int(self._events.thread[row])
        if thread not in self._requests:
            self._requests[thread] = self._all_requests[self._events.thread[self._all_requests] == thread]
        start, stop = np.searchsorted(self._requests[thread], [row, self._task_end(row)], "right").tolist()
        return self._requests[thread][start : min(start + count, stop)]

    def _task_end(self, row: Row) -> int:
        """A Dask worker goes on to other tasks when one fails, and what those get is no recovery."""
        if self._trace.meta.worker:
            marks = self._accounts.marks
            if (task := int(marks.task_around(np.array([row]))[0])) != NONE:
                return int(marks.end[task])
        return len(self._events)

    @cached_property
    def _all_requests(self) -> Rows:
        events = self._events
        wanted: Mask = (events.op == Op.ALLOC) | ((events.op == Op.VIRTUAL) & (events.result == Result.OUT_OF_MEMORY))
        rows = np.flatnonzero(wanted)
        return np.asarray(rows[~events.has(Flag.IMPLICIT, rows)])

    @cached_property
    def _launches(self) -> Rows:
        rows = self._events.where(Op.LAUNCH, Op.GRAPH_LAUNCH)
        return np.asarray(rows[self._events.result[rows] == 0])
