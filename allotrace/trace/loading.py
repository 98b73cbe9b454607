"""Opens whatever the user names as TRACE."""

import os
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace.importers import import_foreign
from allotrace.trace.model import Trace
from allotrace.trace.reader import MAGIC, Progress, read_trace


def load_trace(path: str | os.PathLike[str], progress: Progress | None = None) -> Trace:
    path = Path(path)
    try:
        with path.open("rb") as file:
            head = file.read(len(MAGIC))
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise TraceError(f"{path} is empty.")
    if head == MAGIC:
        return read_trace(path, progress)
    return import_foreign(path, progress)
