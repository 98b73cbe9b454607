"""Opens whatever the user names as TRACE."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from allotrace.errors import TraceError, exhausted_resource, system_reason
from allotrace.trace.arrow import reader
from allotrace.trace.arrow.reader import Progress, read_trace
from allotrace.trace.discovery import find_run
from allotrace.trace.importers.formats import import_foreign
from allotrace.trace.journal import records
from allotrace.trace.journal.recovery import read_journal
from allotrace.trace.trace import TakePart, Trace
from allotrace.units import GIB, MIB

STDIN = Path("-")
MAX_PIPED_BYTES = 4 * GIB


def load_trace(path: str | os.PathLike[str], progress: Progress | None = None, part: TakePart | None = None) -> Trace:
    """One process's trace, from a trace, a journal, another tool's file, or a folder whose latest run has one trace."""
    paths = trace_paths(path)
    if len(paths) > 1:
        raise TraceError(f"{path} holds {len(paths)} traces of one run. Name one of them, such as {paths[0]}.")
    path = paths[0]
    try:
        trace = _load_piped(path, progress) if _is_piped(path) else _load(path, progress)
        return part(trace) if part else trace
    except Exception as error:
        # A reader may have taken the lack of memory for damage to the file.
        if exhausted := exhausted_resource(error):
            raise TraceError(f"ran out of {exhausted} while reading {path}.") from error
        if isinstance(error, OSError):
            raise TraceError(f"cannot read {path}: {system_reason(error)}") from error
        raise


def _load(path: Path, progress: Progress | None) -> Trace:
    with path.open("rb") as file:
        head = file.read(len(records.MAGIC))
    if not head:
        raise TraceError(f"{path} is empty.")
    if head.startswith(records.MAGIC):
        return read_journal(path, progress)
    return read_trace(path, progress) if head.startswith(reader.MAGIC) else import_foreign(path, progress)


def is_stdin(path: Path) -> bool:
    return path == STDIN and not os.path.exists(path)


def _is_piped(path: Path) -> bool:
    return is_stdin(path) or path.is_fifo() or path.is_socket()


def _load_piped(path: Path, progress: Progress | None) -> Trace:
    """A pipe can be read only once, and from its start, so it is copied to a file."""
    from_stdin = path in (STDIN, Path("/dev/stdin"))
    with tempfile.NamedTemporaryFile(prefix="allotrace-") as copy:
        limit = min(MAX_PIPED_BYTES, shutil.disk_usage(copy.name).free // 2)
        with open(0 if from_stdin else path, "rb", closefd=not from_stdin) as pipe:
            while data := pipe.read(MIB):
                if copy.tell() + copy.write(data) > limit:
                    raise TraceError(f"{path} goes on for over {limit:,} bytes. Save it to a file, and name that.")
        copy.flush()
        try:
            return replace(_load(Path(copy.name), progress), path=path)
        except TraceError as error:
            error.args = (str(error).replace(copy.name, str(path)),)
            raise


def trace_paths(path: str | os.PathLike[str]) -> list[Path]:
    """The file that `path` stands for; or, for a folder, those of its latest run. Killed runs are recovered first."""
    return [process.path for process in find_run(Path(path)).processes]
