"""Starts reading a trace. There is no Qt here, so the command can do this first."""

from pathlib import Path

from allotrace.trace.loading import load_trace
from allotrace.trace.model import Trace
from allotrace.viewer.jobs import Job


def start_reading(path: Path) -> Job[Trace]:
    return Job(lambda job: load_trace(path, job.progress))
