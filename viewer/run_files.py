"""The traces of a run's other processes. There is no Qt here."""

from contextlib import suppress
from pathlib import Path
from typing import Final

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.curves import Curve
from allotrace.analysis.thinning import Spikes
from allotrace.errors import TraceError
from allotrace.trace.loading import load_trace, trace_paths
from allotrace.trace.meta import Meta
from allotrace.trace.reader import Progress, read_meta
from allotrace.viewer.overlays import Overlay

_RANKS: Final = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")


def first_trace(path: Path) -> Path:
    """Of a folder's traces, the largest: a launcher's own is nearly empty."""
    if not path.is_dir():
        return path
    try:
        return max(trace_paths(path), key=lambda file: file.stat().st_size)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error


def processes_of(path: Path, meta: Meta) -> dict[Path, str]:
    """The traces of the same run that lie beside this one, itself included, each with a name of its own."""
    metas = {path: meta}
    for file in path.parent.glob("*.arrow") if meta.run else ():
        with suppress(TraceError):
            if (other := read_meta(file)).run == meta.run and other.source == meta.source == "recording":
                metas[file] = other
    several_hosts = len({each.host for each in metas.values()}) > 1
    names = {}
    for file, each in metas.items():
        rank = next((each.settings[key] for key in _RANKS if key in each.settings), None)
        name = f"pid {each.pid}" if rank is None else f"rank {rank}"
        names[file] = f"{name} on {each.host}" if several_hosts else name
    taken = list(names.values())
    names = {file: name if taken.count(name) == 1 else f"{name} ({file.name})" for file, name in names.items()}
    return dict(sorted(names.items(), key=lambda item: (len(item[1].partition(" on ")[0]), item[1])))


def live_overlay(file: Path, started: int, progress: Progress) -> Overlay:
    """The live bytes on a process's fullest device, on the clock of a trace that began at `started`."""
    trace = load_trace(file, progress)
    curve = Analysis(trace).accounts.live()
    shift = max(min(trace.meta.started - started, 1 << 61), -1 << 61) if started and trace.meta.started else 0
    # Whatever it still held went back when it ended.
    ended = trace.events.time[-1:] + trace.events.duration[-1:] // 2 + 1
    values = np.append(curve.bytes, np.zeros(len(ended), np.int64))
    steps = Spikes(Curve(np.arange(len(values), dtype=np.int32), values))
    return Overlay({None: steps}, np.append(trace.events.time[curve.rows], ended) + shift)
