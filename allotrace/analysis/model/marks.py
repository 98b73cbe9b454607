"""The ranges that a program marked, and those in which libraries mark their operations."""

from collections import defaultdict
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.model.names import Names
from allotrace.arrays import append
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace


class _Nest:
    """Which range is innermost, from row to row. Ranges of coroutines may end in any order."""

    def __init__(self, outermost: bool = False) -> None:
        """With `outermost`, it is that range which counts."""
        self._outermost = outermost
        self.open: dict[int, None] = {}
        self._rows = [-1]
        self._innermost: list[int] = [NONE]

    def toggle(self, row: Row, mark: int) -> None:
        if mark in self.open:
            del self.open[mark]
        else:
            self.open[mark] = None
        self._rows.append(row)
        self._innermost.append(next(iter(self.open) if self._outermost else reversed(self.open), NONE))

    def at(self, rows: Rows) -> NDArray[np.int32]:
        return np.array(self._innermost, np.int32)[np.searchsorted(self._rows, rows, "right") - 1]


class Marks:
    """Columns indexed by range, in order of beginning."""

    def __init__(self, trace: Trace, of_libraries: bool = False) -> None:
        """Libraries mark thousands of ranges, in NVTX domains of their own, so those are kept apart from the user's."""
        self._trace, self._of_libraries = trace, of_libraries
        self._threads: defaultdict[int, _Nest] = defaultdict(lambda: _Nest(of_libraries))
        self._process = _Nest()
        events = trace.events
        rows = events.where(Op.MARK_BEGIN, Op.MARK_END)
        rows = rows[np.isin(events.value[rows], events.value[trace.table("domains")["row"]]) == of_libraries]
        begins: list[int] = []
        ends, depths = [], []
        pending: defaultdict[int, list[tuple[int, _Nest]]] = defaultdict(list)
        columns = (rows, events.op[rows] == Op.MARK_BEGIN, events.value[rows], events.thread[rows])
        for row, opens, pair, thread in zip(*(column.tolist() for column in columns), strict=True):
            if opens:
                mark, nest = len(begins), self._threads[thread]
                pending[pair].append((mark, nest))
                begins.append(row)
                ends.append(len(events) - 1)
                depths.append(len(nest.open))
            elif pending[pair]:
                mark, nest = pending[pair].pop()
                ends[mark] = row
            else:
                continue  # it began before the recording did
            nest.toggle(row, mark)
            if not of_libraries:
                self._process.toggle(row, mark)

        self.begin = np.array(begins, np.int32)
        self.end = np.array(ends, np.int32)
        """The row that ended the range; the trace's last row if none did."""
        self.is_open: NDArray[np.bool_] = np.zeros(len(begins), bool)
        self.is_open[[mark for marks in pending.values() for mark, _ in marks]] = True
        self.depth = np.array(depths, np.int32)
        """How many ranges of its thread were open when it began."""
        self.thread: NDArray[np.int32] = events.thread[self.begin]
        self.label: NDArray[np.int32] = events.label[self.begin]
        """An index into `Trace.labels`."""

    def __len__(self) -> int:
        return len(self.begin)

    def name(self, mark: int) -> str:
        return self.names[mark]

    @cached_property
    def names(self) -> Names:
        """A library's range is named with its domain, as `libcudf: gather`."""
        labels, texts, table = self._trace.labels, self._trace.texts, self._trace.table("domains")
        if not self._of_libraries:
            return Names.of(self.label, labels)
        domains = table["name"][np.minimum(np.searchsorted(table["row"], self.begin), len(table) - 1)]
        pairs, which = np.unique(np.column_stack([domains, self.label]), axis=0, return_inverse=True)
        return Names.of(which.ravel(), (f"{texts[domain]}: {labels[label]}" for domain, label in pairs.tolist()))

    def names_at(self, rows: Rows) -> Names:
        """Of the range `around` each row; empty for none."""
        return Names(append(self.names.codes, np.int32(0))[self.around(rows)], self.names.texts)

    def around(self, rows: Rows) -> NDArray[np.int32]:
        """The innermost range open at each row, or NONE.

        A thread that marks nothing, such as autograd's, is taken to work for the range that began last. Of libraries'
        ranges it is the thread's own outermost, which is the operation that the program called.
        """
        found = self._process.at(rows)
        threads = self._trace.events.thread[rows]
        order = np.argsort(threads, kind="stable")
        threads = threads[order]
        for thread, nest in self._threads.items():
            mine = order[slice(*np.searchsorted(threads, np.array([thread, thread + 1])))]
            found[mine] = nest.at(rows[mine])
        return found

    @cached_property
    def _tasks(self) -> dict[int, NDArray[np.int64]]:
        """For each thread of a Dask worker, the ranges of its tasks. hooks/adaptors/dask_worker.py marks them."""
        is_task = np.array([label.startswith("task ") for label in self._trace.labels]) & bool(self._trace.meta.worker)
        tasks = np.flatnonzero(is_task[self.label] & (self.depth == 0))
        return {thread: tasks[self.thread[tasks] == thread] for thread in np.unique(self.thread[tasks]).tolist()}

    def task_around(self, rows: Rows) -> NDArray[np.int32]:
        """The range of the Dask task that each row's thread was running, or NONE."""
        found = np.full(len(rows), NONE, np.int32)
        for thread, tasks in self._tasks.items():
            if len(mine := np.flatnonzero(self._trace.events.thread[rows] == thread)):
                latest = tasks[np.searchsorted(self.begin[tasks], rows[mine], "right") - 1]
                inside = (self.begin[latest] <= rows[mine]) & (rows[mine] <= self.end[latest])
                found[mine[inside]] = latest[inside]
        return found
