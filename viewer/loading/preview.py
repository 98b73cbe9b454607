"""Starts reading a trace. There is no Qt here, so the command can do this first."""

import os
from pathlib import Path
from typing import Final

from allotrace.analysis import Analysis
from allotrace.analysis.model.part import Part
from allotrace.errors import TraceError
from allotrace.report.run_overview import RunOverview
from allotrace.trace.arrow.reader import read_preview
from allotrace.trace.discovery import Run, find_run
from allotrace.trace.loading import load_trace, trace_paths
from allotrace.trace.outlined_trace import OutlinedTrace, open_outlined_trace
from allotrace.trace.trace import Trace
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.loading.run_files import survey
from allotrace.viewer.model.document import Parts

HEAD_BATCHES: Final = 2
LARGE_BATCHES: Final = 12
LONG_EVENTS = 20_000_000
"""A trace of this many events would take about 6 GB, so it is shown a part at a time."""


class Reading:
    """Two jobs: the start of the file with all its pictures, if the file is large, and then the whole.

    For a run of several processes, the second job surveys them all and then reads the worst. A long trace is only
    opened.
    """

    def __init__(self, path: Path, part: Part | None = None) -> None:
        self.path = path
        """For a folder, this becomes the trace that is shown first."""
        self.part = part
        self.run: Run | None = None
        """What the folder holds, if `path` is one."""
        self.overview: RunOverview | None = None
        self._long: OutlinedTrace | None = None
        self.head: Job[Parts | None] = Job(lambda _: None if part else self._read_head())
        self.whole: Job[Trace | OutlinedTrace] = Job(self._read, self.head.thread)

    def _read_head(self) -> Parts | None:
        path = self.path
        try:
            if os.path.isdir(path) and (run := find_run(path)).is_single:
                path = run.processes[0].path
            self._long = _open_if_long(path)
            # Opening a pipe would use it up.
            trace = read_preview(path, HEAD_BATCHES, LARGE_BATCHES) if os.path.isfile(path) and not self._long else None
        except TraceError:
            return None  # another format, or a fault that reading the whole will name
        if trace is None:
            return None
        parts = Parts(Analysis(trace), path, is_head=True)
        parts.take(parts.sort() | parts.account())
        return parts

    def _read(self, job: Job[Trace | OutlinedTrace]) -> Trace | OutlinedTrace:
        if os.path.isdir(self.path):
            self.run = run = find_run(self.path)
            run.part = self.part = self.part and self.part.of_run(run)
            self.overview = None if run.is_single else survey(run, job.progress)
            self.path = self.overview.rows[0].process.path if self.overview else run.processes[0].path
        long = self._long or (None if self.part else _open_if_long(trace_paths(self.path)[0]))
        return long or load_trace(self.path, job.progress, self.part)


def _open_if_long(path: Path) -> OutlinedTrace | None:
    try:
        return open_outlined_trace(path, LONG_EVENTS) if os.path.isfile(path) else None
    except (TraceError, OSError):
        return None  # reading the whole will name the fault
