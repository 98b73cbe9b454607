"""Opens whatever the user names as TRACE."""

import os
from contextlib import suppress
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace import reader, slots
from allotrace.trace.importers import import_foreign
from allotrace.trace.model import Trace
from allotrace.trace.reader import Progress, read_meta, read_trace
from allotrace.trace.recovery import read_journal, recover_for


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
    path = recover_for(Path(path))
    if not path.is_dir():
        return [path]
    metas = {}
    for file in sorted(path.glob("*.arrow")):
        with suppress(TraceError):
            metas[file] = read_meta(file)
    if not metas:
        raise TraceError(f"{path} holds no trace. Record one with `ALLOTRACE=1 python app.py`.")
    latest = max(metas, key=lambda file: metas[file].started)
    return [file for file, meta in metas.items() if file == latest or (meta.run and meta.run == metas[latest].run)]
