"""Turns journals into traces, and gives each trace its name.

The recorder writes `trace.arrow.<pid>-<start>.journal`, with `child-` before the pid for a run's other processes.
It holds a lock on that file while it lives. Nothing here ever overwrites a trace.
"""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from allotrace.errors import TraceError, UserError
from allotrace.file_names import beside, earlier_names, link_new, naming_in, set_aside, try_lock
from allotrace.trace.arrow.reader import Progress, read_meta, read_trace
from allotrace.trace.arrow.writer import write_pieces, write_trace
from allotrace.trace.journal.compacted import compacted_meta, write_compacted, write_without_compactor
from allotrace.trace.journal.reader import CompactedError, Journal, Skipped, read_header
from allotrace.trace.metadata import Meta
from allotrace.trace.trace import Trace

PATIENCE_SECONDS = 5

_NAME = re.compile(r"(?P<target>.+)\.(?P<child>child-)?(?P<pid>\d+)-(?P<started>[0-9a-f]+)\.journal", re.DOTALL)


@dataclass(frozen=True, order=True)
class JournalFile:
    started: int
    path: Path
    target: Path  # the trace of its run's main process
    pid: int
    is_main: bool

    @classmethod
    def named(cls, path: Path) -> "JournalFile | None":
        if not (name := _NAME.fullmatch(path.name)) or name["target"] in (".", ".."):
            return None
        return cls(int(name["started"], 16), path, path.with_name(name["target"]), int(name["pid"]), not name["child"])

    @property
    def trace(self) -> Path:
        return self.target if self.is_main else beside(self.target, str(self.pid))

    @property
    def partial(self) -> Path:
        """One name for each journal, so that a recovery that is killed leaves nothing that the next does not reuse."""
        return self.path.with_suffix(".partial")


def shown_name(path: Path) -> str:
    """A journal goes by the name of the trace that it will become."""
    return (journal.trace if (journal := JournalFile.named(path)) else path).name


def check_output(path: Path) -> None:
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise UserError(f"cannot write {path}: the folder {path.parent} does not exist or is not writable.")
    if _is_special(path):
        raise UserError(f"cannot write {path}: it is not a regular file.")


def _is_special(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


def journals_in(folder: Path) -> list[JournalFile]:
    """Oldest first."""
    try:
        files = filter(None, (JournalFile.named(folder / name) for name in os.listdir(folder)))
        return sorted(file for file in files if os.path.isfile(file.path))
    except OSError:
        return []


@contextmanager
def _claim(file: JournalFile) -> Iterator[bool]:
    """Whether the journal is ours to convert: not if it has gone, or its process or another reader holds it."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        yield False
        return
    try:
        try:
            claimed = try_lock(descriptor) and os.fstat(descriptor).st_nlink > 0
        except OSError:  # this file system has no locks
            meta = read_header(file.path)
            claimed = meta.complete or (meta.host == os.uname().nodename and not Path(f"/proc/{file.pid}").exists())
        yield claimed
    finally:
        os.close(descriptor)


def recover(file: JournalFile, as_main: bool = False) -> Path | None:
    """Write the journal's trace and delete the journal. Returns None, and does neither, while it is in use."""
    with _claim(file) as claimed:
        if not claimed:
            return None
        try:
            written, meta = _write(file)
            as_main = as_main and meta.run == meta.launch  # not if it is one rank of a job
            with naming_in(written.parent):
                path = _install(written, meta, file.target if as_main else file.trace)
        finally:
            with suppress(OSError):
                file.partial.unlink()
        file.path.unlink(missing_ok=True)
        return path


def _write(file: JournalFile) -> tuple[Path, Meta]:
    """The trace, under a name that is not yet its own."""
    try:
        journal = Journal(file.path)
    except CompactedError:
        return (written := write_compacted(file.path, file.partial)), read_meta(written)
    write_pieces(journal.head, journal.pieces(), file.partial)
    return file.partial, journal.head.meta


def recover_stopped(file: JournalFile, as_main: bool = False) -> None:
    """For a journal whose writer has stopped. If another process is converting it, this waits for that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not recover(file, as_main) and file.path.exists():
        if time.monotonic() > deadline and not file.partial.exists():
            raise TraceError(f"{file.path} is still in use. Any command will turn it into {file.trace} later.")
        time.sleep(0.02)


def install_trace(trace: Trace, path: Path) -> None:
    """Write a new trace to `path`, and rename the one that is there."""
    trace.meta.started = trace.meta.started or time.time_ns()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # the program may have removed it while it was recorded
        write_trace(trace, partial)
        with naming_in(path.parent):
            while not link_new(partial, path):
                set_aside(path, path)
    finally:
        partial.unlink(missing_ok=True)


def _install(partial: Path, meta: Meta, path: Path) -> Path:
    def is_this(other: Meta) -> bool:
        """After a recovery that was killed at its last step, the trace is there already."""
        return (other.host, other.pid, other.started) == (meta.host, meta.pid, meta.started)

    while not link_new(partial, path) and not is_this(there := _meta_of(path)):
        if _is_special(path):
            path = beside(path, str(meta.pid))
        elif there.run and there.run == meta.run and there.host != meta.host:
            path = beside(path, re.sub(r"[^\w-]", "_", meta.host))
        elif there.started > meta.started:
            earlier = itertools.takewhile(os.path.lexists, earlier_names(path))
            return next((name for name in earlier if is_this(_meta_of(name))), None) or set_aside(partial, path)
        else:
            with suppress(FileNotFoundError):
                set_aside(path, path)
    return path


def read_journal(path: Path, progress: Progress | None = None, skipped: Skipped | None = None) -> Trace:
    """What a journal holds now. It is left as it is."""
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        copy_journal(path, copy := Path(folder, "trace.arrow"), skipped)
        trace = read_trace(copy, progress)
    trace.path = path
    return trace


def copy_journal(
    path: Path, output: Path, skipped: Skipped | None = None, describe: Callable[[Meta], Meta] = replace
) -> None:
    """Write the trace of what a journal holds now, with the metadata that `describe` makes. It is left as it is."""
    try:
        journal = Journal(path, skipped)
        write_pieces(replace(journal.head, meta=describe(journal.head.meta)), journal.pieces(), output)
    except CompactedError:
        write_without_compactor(path, output, skipped.length if skipped else 0, describe)


def journal_meta(path: Path) -> Meta:
    try:
        return Journal(path).head.meta
    except CompactedError:
        return compacted_meta(path)


def recover_for(path: Path) -> Path:
    """Recover the dead journals of the run that `path` names, and return the file that holds its latest events.

    That is a journal when its process is still running, or when the folder cannot be written.
    """
    if os.path.isdir(path):
        files = journals_in(path)
    else:
        files = [file for file in journals_in(path.parent) if path in (file.target, file.trace)]
    latest = path
    for file in files:
        with suppress(OSError, TraceError):
            recover(file)
        if file.trace == path and file.path.exists() and not (path.exists() and _started(path) > file.started):
            latest = file.path
    return latest


def _started(path: Path) -> int:
    return _meta_of(path).started


def _meta_of(path: Path) -> Meta:
    try:
        return Meta() if _is_special(path) else read_meta(path)
    except TraceError:
        return Meta()
