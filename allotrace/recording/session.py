"""Recording one part of a program: `with allotrace.record(path):`."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from allotrace.compat import Self
from allotrace.errors import UserError
from allotrace.hooks import native, sanitizer
from allotrace.hooks.adaptors import registry
from allotrace.hooks.messages import say
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.journal.recovery import JournalFile, check_output, install_trace, read_journal, recover_stopped
from allotrace.trace.journal.tail import current_chunk, skip_to
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import Op
from allotrace.trace.trace import Trace


class Recording:
    """Records every thread of this process from `start` to `stop`, or for the length of a `with` block.

    CUDA may already be in use. `path` holds the trace afterwards, even if the block raised or made no CUDA call; a
    trace that was there before is renamed. `deep` also watches contents and host accesses; `pools_only` leaves CUPTI
    free for another profiler. `kernels` also watches kernels' loads and stores, if the process's first such recording
    begins before CUDA does.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "trace.arrow",
        *,
        deep: bool = False,
        pools_only: bool = False,
        kernels: bool = False,
    ) -> None:
        if deep and pools_only:
            raise UserError("a deep recording needs CUPTI, which pools_only leaves alone. Choose one.")
        if kernels and (deep or pools_only):
            raise UserError(f"kernels does not go with {'deep' if deep else 'pools_only'}. Choose one.")
        self._deep, self._kernels = deep, kernels
        self.path = Path(path).absolute()
        self._pools_only = pools_only
        self._pid: int | None = None
        self._is_nested = False
        self._mark = b""
        self._offset = 0

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._pid is not None:
            raise UserError(f"the recording to {self.path} has already been started.")
        check_output(self.path)
        unwatched = sanitizer.ask_for_kernels() if self._kernels and not native.recorder().allotrace_is_on() else ""
        started = native.start(str(self.path), is_main=True, late=True, with_cupti=not self._pools_only)
        self._pid, self._is_nested = os.getpid(), not started
        if started:
            native.note("run", os.urandom(8).hex(), lasting=False)
            if self._deep:
                native.recorder().allotrace_enable_deep()
            if unwatched:
                native.note("notice", unwatched, lasting=False)
            registry.attach_all()
        else:
            self._mark, self._offset = os.urandom(7), 0
            if journal := native.journal_path():
                with suppress(OSError):
                    self._offset = current_chunk(Path(journal))
            self._write_mark(begins=True)
        return self

    def stop(self) -> None:
        pid, self._pid = self._pid, None
        if pid != os.getpid():
            return
        registry.note_versions()
        registry.gather_last_facts()
        if self._is_nested:
            self._write_mark(begins=False)
        has_failed = bool(native.recorder().allotrace_has_failed())
        try:
            if self._is_nested:
                install_trace(self._part_of_outer(has_failed), self.path)
                return
            had_journal = bool(native.journal_path())
            if file := JournalFile.named(Path(native.stop(at_exit=False))):
                recover_stopped(file)
            else:
                install_trace(_empty(has_failed or had_journal), self.path)
        except (OSError, UserError) as error:
            # A full disk must not stop the program, nor hide the exception that ended the block.
            say(f"{self.path} was not written: {error}")

    def _write_mark(self, begins: bool) -> None:
        native.recorder().allotrace_mark(native.encode(self.path.name), int.from_bytes(self._mark, "big"), begins)

    def _part_of_outer(self, has_failed: bool) -> Trace:
        """A process has one recorder. Under ALLOTRACE, or inside another block, ours is cut from that one's journal."""
        if not (journal := native.journal_path()):
            return _empty(has_failed)
        trace = read_journal(Path(journal), skipped=skip_to(Path(journal), self._offset))
        events = trace.events
        marks = events.where(Op.MARK_BEGIN, Op.MARK_END)
        if not (ours := marks[events.value[marks] == int.from_bytes(self._mark, "big")].tolist()):
            return _empty(has_failed)
        begin, end = [*ours, len(trace)][:2]
        streams = events.where(Op.STREAM_CREATE)
        part = trace.take(np.concatenate([streams[streams < begin], np.arange(begin + 1, end)]))
        part.meta.from_start, part.meta.complete, part.meta.run = False, len(ours) == 2, self._mark.hex()
        return part


def _empty(has_failed: bool) -> Trace:
    notices = ["the journal could not be written, so every event was lost."] if has_failed else []
    return TraceBuilder(Meta(pid=os.getpid(), from_start=False, complete=not has_failed, notices=notices)).build()
