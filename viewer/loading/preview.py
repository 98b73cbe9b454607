"""Starts reading a trace. There is no Qt here, so the command can do this first."""

import os
from pathlib import Path
from typing import Final

from allotrace.analysis import Analysis
from allotrace.analysis.model.part import Part
from allotrace.analysis.windows.gather import gather_findings
from allotrace.analysis.windows.opening import open_analysis
from allotrace.errors import TraceError
from allotrace.report.run_overview import RunOverview
from allotrace.trace.arrow.reader import read_preview
from allotrace.trace.discovery import Run, find_run
from allotrace.trace.followed_trace import FollowedTrace
from allotrace.trace.journal.recovery import JournalFile
from allotrace.trace.loading import load_trace, trace_paths
from allotrace.trace.outlined_trace import OutlinedTrace, open_outlined_trace
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.loading.run_files import survey
from allotrace.viewer.model.document import Parts

HEAD_BATCHES: Final = 2
LARGE_BATCHES: Final = 12
FIRST_POLL_SECONDS: Final = 0.2
LONG_EVENTS = 5_000_000
"""A trace of this many events would take about 1.5 GB, so it is shown a part at a time."""


class Reading:
    """Two jobs: the start of the file with all its pictures, if the file is large, and then the whole.

    For a run of several processes, the second job surveys them all and then reads the worst. A long trace is only
    opened.
    """

    def __init__(self, path: Path, part: Part | None = None, follows: bool = False) -> None:
        """With `follows`, a running program's journal is followed."""
        self.path = path
        """For a folder, this becomes the trace that is shown first."""
        self.part, self.follows = part, follows
        self.run: Run | None = None
        """What the folder holds, if `path` is one."""
        self.overview: RunOverview | None = None
        self._long: OutlinedTrace | None = None
        self.head: Job[Parts | None] = Job(lambda _: None if part or follows else self._read_head())
        self.whole: Job[Analysis | OutlinedTrace] = Job(self._read, self.head.thread)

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

    def _read(self, job: Job[Analysis | OutlinedTrace]) -> Analysis | OutlinedTrace:
        if self.follows and (followed := self._follow(job)):
            return followed
        if os.path.isdir(self.path):
            self.run = run = find_run(self.path)
            run.part = self.part = self.part and self.part.of_run(run)
            self.overview = None if run.is_single else survey(run, job.progress)
            self.path = self.overview.rows[0].process.path if self.overview else run.processes[0].path
        long = self._long or _open_if_long(trace_paths(self.path)[0])
        if long and self.part:
            with open_analysis(self.path, gather_findings, job.progress, self.part) as analysis:
                # A part that is all of the trace comes as its last window.
                return analysis if analysis.past.is_whole else long
        return long or Analysis(load_trace(self.path, job.progress, self.part))

    def _follow(self, job: Job[Analysis | OutlinedTrace]) -> FollowedTrace | None:
        """The first process that is still running, once it has events."""
        # A journal's own name goes when its program ends.
        if (journal := JournalFile.named(self.path)) and not os.path.exists(self.path):
            self.path = journal.trace
        run = find_run(self.path)
        if not (running := [each.path for each in run.processes if JournalFile.named(each.path)]):
            return None
        self.run, self.path = run if os.path.isdir(self.path) else None, running[0]
        trace = FollowedTrace(self.path)
        trace.poll(FIRST_POLL_SECONDS)
        while len(trace) < 2 and trace.is_growing and not trace.has_gap:
            job.pause(FIRST_POLL_SECONDS)
            trace.poll(FIRST_POLL_SECONDS)
        return trace if len(trace) else self._follow(job)


def _open_if_long(path: Path) -> OutlinedTrace | None:
    try:
        return open_outlined_trace(path, LONG_EVENTS) if os.path.isfile(path) else None
    except (TraceError, OSError):
        return None  # reading the whole will name the fault
