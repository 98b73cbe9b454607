"""The traces of a run's other processes. There is no Qt here."""

import os
from pathlib import Path

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.model.step_curve import Curve
from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.discovery import find_run
from allotrace.trace.loading import load_trace
from allotrace.viewer.model.max_pyramid import MaxPyramid
from allotrace.viewer.model.overlays import Overlay


def first_trace(path: Path) -> Path:
    """Of a folder's traces, the largest: a launcher's own is nearly empty."""
    if not os.path.isdir(path):
        return path
    try:
        return max((process.path for process in find_run(path).processes), key=lambda file: file.stat().st_size)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error


def live_overlay(file: Path, started: int, progress: Progress) -> Overlay:
    """The live bytes on a process's fullest device, on the clock of a trace that began at `started`."""
    trace = load_trace(file, progress)
    curve = Analysis(trace).accounts.live()
    shift = max(min(trace.meta.started - started, 1 << 61), -1 << 61) if started and trace.meta.started else 0
    # Whatever it still held went back when it ended.
    ended = trace.events.time[-1:] + trace.events.duration[-1:] // 2 + 1
    values = np.append(curve.bytes, np.zeros(len(ended), np.int64))
    steps = MaxPyramid(Curve(np.arange(len(values), dtype=np.int32), values))
    return Overlay({None: steps}, np.append(trace.events.time[curve.rows], ended) + shift)
