"""Turns journals into traces, and gives each trace its name.

The recorder writes `trace.arrow.<pid>-<start>.journal`, with `child-` before the pid for a run's other processes.
It holds a lock on that file while it lives. Nothing here ever overwrites a trace.
"""

import fcntl
import itertools
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace.journal import Journal
from allotrace.trace.meta import Meta
from allotrace.trace.model import Trace
from allotrace.trace.reader import Progress, read_meta, read_trace
from allotrace.trace.writer import write_pieces, write_trace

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
        if not (name := _NAME.fullmatch(path.name)):
            return None
        return cls(int(name["started"], 16), path, path.with_name(name["target"]), int(name["pid"]), not name["child"])

    @property
    def trace(self) -> Path:
        return self.target if self.is_main else beside(self.target, str(self.pid))


def beside(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.stem}.{tag}{path.suffix}")


def journals_in(folder: Path) -> list[JournalFile]:
    """Oldest first."""
    try:
        return sorted(filter(None, (JournalFile.named(folder / name) for name in os.listdir(folder))))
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
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            claimed = os.fstat(descriptor).st_nlink > 0
        except BlockingIOError:
            claimed = False
        except OSError:  # this file system has no locks
            meta = Journal(file.path).head.meta
            claimed = meta.complete or (meta.host == os.uname().nodename and not Path(f"/proc/{file.pid}").exists())
        yield claimed
    finally:
        os.close(descriptor)


def recover(file: JournalFile, as_main: bool = False) -> Path | None:
    """Write the journal's trace and delete the journal. Returns None, and does neither, while it is in use."""
    with _claim(file) as claimed:
        if not claimed:
            return None
        journal = Journal(file.path)
        as_main = as_main and journal.head.meta.run == journal.head.meta.launch  # not if it is one rank of a job
        # One name for each journal, so that a recovery that is killed leaves nothing that the next does not reuse.
        partial = file.path.with_suffix(".partial")
        try:
            write_pieces(journal.head, journal.pieces(), partial)
            path = _install(partial, journal.head.meta, file.target if as_main else file.trace)
        finally:
            partial.unlink(missing_ok=True)
        file.path.unlink()
        return path


def install_trace(trace: Trace, path: Path) -> None:
    """Write a new trace to `path`, and rename the one that is there."""
    trace.meta.started = trace.meta.started or time.time_ns()
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        write_trace(trace, partial)
        while not _link(partial, path):
            _set_aside(path, path)
    finally:
        partial.unlink(missing_ok=True)


def _install(partial: Path, meta: Meta, path: Path) -> Path:
    while not _link(partial, path):
        try:
            there = read_meta(path)
        except TraceError:
            there = Meta()
        if (there.host, there.pid, there.started) == (meta.host, meta.pid, meta.started):
            break  # a recovery that was killed at its last step
        if there.run == meta.run and there.host != meta.host:
            path = beside(path, re.sub(r"[^\w-]", "_", meta.host))
        elif there.started > meta.started:
            return _set_aside(partial, path)
        else:
            with suppress(FileNotFoundError):
                _set_aside(path, path)
    return path


def _link(source: Path, name: Path) -> bool:
    """Give `source` that name, unless it is taken."""
    try:
        os.link(source, name)
    except FileExistsError:
        return False
    except FileNotFoundError:
        raise
    except OSError:  # this file system has no hard links
        if os.path.lexists(name):
            return False
        source.rename(name)
    return True


def _set_aside(source: Path, path: Path) -> Path:
    names = (beside(path, f"earlier-{number}") for number in itertools.count(1))
    name = next(name for name in names if not os.path.lexists(name) and _link(source, name))
    source.unlink(missing_ok=True)
    return name


def read_journal(path: Path, progress: Progress | None = None) -> Trace:
    """What a journal holds now. It is left as it is."""
    journal = Journal(path)
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        write_pieces(journal.head, journal.pieces(), copy := Path(folder, "trace.arrow"))
        trace = read_trace(copy, progress)
    trace.path = path
    return trace


def recover_for(path: Path) -> Path:
    """Recover the dead journals of the run that `path` names, and return the file that holds its latest events.

    That is a journal when its process is still running, or when the folder cannot be written.
    """
    if path.is_dir():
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
    try:
        return read_meta(path).started
    except TraceError:
        return 0
