"""Starts reading a trace. There is no Qt here, so the command can do this first."""

import os
from pathlib import Path
from typing import Final

from allotrace.analysis import Analysis
from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import read_preview
from allotrace.trace.loading import load_trace
from allotrace.trace.trace import TakePart, Trace
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.loading.run_files import first_trace
from allotrace.viewer.model.document import Parts

HEAD_BATCHES: Final = 2
LARGE_BATCHES: Final = 12


class Reading:
    """Two jobs: the start of the file with all its pictures, if the file is large, and then the whole."""

    def __init__(self, path: Path, part: TakePart | None = None) -> None:
        self.path = path
        """For a folder, this becomes the trace that is shown first."""
        self.folder = path if os.path.isdir(path) else None
        self._part = part
        self.head: Job[Parts | None] = Job(lambda _: None if part else _head_of(first_trace(path)))
        self.whole: Job[Trace] = Job(self._read, self.head.thread)

    def _read(self, job: Job[Trace]) -> Trace:
        self.path = first_trace(self.path)
        return load_trace(self.path, job.progress, self._part)


def _head_of(path: Path) -> Parts | None:
    try:
        # Opening a pipe would use it up.
        trace = read_preview(path, HEAD_BATCHES, LARGE_BATCHES) if os.path.isfile(path) else None
    except TraceError:
        return None  # another format, or a fault that reading the whole will name
    if trace is None:
        return None
    parts = Parts(Analysis(trace), path, is_head=True)
    parts.take(parts.sort() | parts.account())
    return parts
