"""Recording one part of a program: `with allotrace.record(path):`."""

import os
from pathlib import Path
from typing import Self

import numpy as np

from allotrace.errors import UserError
from allotrace.record import adaptors, native
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.meta import Meta
from allotrace.trace.model import Trace
from allotrace.trace.recovery import JournalFile, install_trace, read_journal, recover
from allotrace.trace.schema import Op


class Recording:
    """Records every thread of this process from `start` to `stop`, or for the length of a `with` block.

    CUDA may already be in use. `path` holds the trace afterwards, even if the block raised or made no CUDA call; a
    trace that was there before is renamed. `deep` also watches contents and host accesses; `pools_only` leaves CUPTI
    free for another profiler.
    """

    def __init__(
        self, path: str | os.PathLike[str] = "trace.arrow", *, deep: bool = False, pools_only: bool = False
    ) -> None:
        if deep and pools_only:
            raise UserError("a deep recording needs CUPTI, which pools_only leaves alone. Choose one.")
        self._deep = deep
        self.path = Path(path).absolute()
        self._pools_only = pools_only
        self._pid: int | None = None
        self._is_nested = False
        self._mark = os.urandom(7)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._pid is not None:
            raise UserError(f"the recording to {self.path} has already been started.")
        if self.path.is_dir() or not os.access(self.path.parent, os.W_OK | os.X_OK):
            raise UserError(f"cannot record to {self.path}: it must be a file in a folder that exists and is writable.")
        started = native.start(str(self.path), is_main=True, late=True, with_cupti=not self._pools_only)
        self._pid, self._is_nested = os.getpid(), not started
        if started:
            native.note("run", os.urandom(8).hex(), lasting=False)
            if self._deep:
                native.recorder().allotrace_go_deep()
            adaptors.attach()
        else:
            self._write_mark(begins=True)
        return self

    def stop(self) -> None:
        pid, self._pid = self._pid, None
        if pid != os.getpid():
            return
        adaptors.note_versions()
        if self._is_nested:
            self._write_mark(begins=False)
            install_trace(self._part_of_outer(), self.path)
        elif file := JournalFile.named(Path(native.stop(at_exit=False))):
            recover(file)
        else:
            install_trace(_empty(), self.path)

    def _write_mark(self, begins: bool) -> None:
        native.recorder().allotrace_mark(native.encode(self.path.name), int.from_bytes(self._mark), begins)

    def _part_of_outer(self) -> Trace:
        """A process has one recorder. Under ALLOTRACE, or inside another block, ours is cut from that one's journal."""
        if not (journal := native.journal_path()):
            return _empty()
        trace = read_journal(Path(journal))
        events = trace.events
        marks = events.where(Op.MARK_BEGIN, Op.MARK_END)
        ours = marks[events.value[marks] == int.from_bytes(self._mark)]
        if len(ours) < 2:
            return _empty()
        streams = events.where(Op.STREAM_CREATE)
        part = trace.take(np.concatenate([streams[streams < ours[0]], np.arange(ours[0] + 1, ours[1])]))
        part.meta.from_start, part.meta.complete, part.meta.run = False, True, self._mark.hex()
        return part


def _empty() -> Trace:
    return TraceBuilder(Meta(pid=os.getpid(), from_start=False)).build()
