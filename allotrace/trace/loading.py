"""Opens whatever the user names as TRACE."""

import os
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace import reader, slots
from allotrace.trace.importers import import_foreign
from allotrace.trace.model import Trace
from allotrace.trace.reader import Progress, read_trace
from allotrace.trace.recovery import read_journal
from allotrace.trace.runs import find_run


def load_trace(path: str | os.PathLike[str], progress: Progress | None = None) -> Trace:
    """One process's trace, from a trace, a journal, another tool's file, or a folder whose latest run has one trace."""
    paths = trace_paths(path)
    if len(paths) > 1:
        raise TraceError(f"{path} holds {len(paths)} traces of one run. Name one of them, such as {paths[0]}.")
    path = paths[0]
    try:
        with path.open("rb") as file:
            head = file.read(len(slots.MAGIC))
        if head.startswith(slots.MAGIC):
            return read_journal(path, progress)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise TraceError(f"{path} is empty.")
    return read_trace(path, progress) if head.startswith(reader.MAGIC) else import_foreign(path, progress)


def trace_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The file that `path` stands for; or, for a folder, those of its latest run. Killed runs are recovered first."""
    return [process.path for process in find_run(Path(path)).processes]
