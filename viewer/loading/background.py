"""Runs jobs, and delivers their results on the window's thread."""

import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from PySide6.QtCore import QObject, QTimer, Signal

from allotrace.errors import UserError
from allotrace.viewer.loading.jobs import Job

T = TypeVar("T")


@dataclass
class _Entry:
    job: Job[Any]
    done: Callable[[Any], object]
    failed: Callable[[str], object]
    title: str


class Background(QObject):
    """One job for each purpose: a newer one takes the older one's place. A job with a title shows in the status bar."""

    progressed = Signal()
    failed = Signal(str)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._entries: dict[str, _Entry] = {}
        self._timer = QTimer(self, interval=8)
        self._timer.timeout.connect(self._deliver)

    def run(
        self,
        purpose: str,
        work: Callable[[Job[T]], T] | Job[T],
        done: Callable[[T], object],
        failed: Callable[[str], object] | None = None,
        title: str = "",
    ) -> None:
        # Waiting for the older job keeps a held-down key from starting a thread for every repeat.
        older: threading.Thread | None = self._entries[purpose].job.thread if purpose in self._entries else None
        self.cancel(purpose)
        job = work if isinstance(work, Job) else Job(work, older)
        self._entries[purpose] = _Entry(job, done, failed or self.failed.emit, title)
        self._timer.start()
        self.progressed.emit()

    def cancel(self, *purposes: str) -> None:
        for purpose in purposes:
            if entry := self._entries.pop(purpose, None):
                entry.job.cancelled.set()
        self.progressed.emit()

    def cancel_titled(self) -> None:
        self.cancel(*(purpose for purpose, entry in self._entries.items() if entry.title))

    def cancel_all(self, sparing: tuple[str, ...] = ()) -> None:
        self.cancel(*(purpose for purpose in self._entries if purpose not in sparing))

    def is_running(self, *purposes: str) -> bool:
        """With no purpose, whether any job is."""
        return any(purpose in self._entries for purpose in purposes or self._entries)

    def status(self) -> tuple[str, float | None]:
        return next(((e.title, e.job.fraction) for e in self._entries.values() if e.title), ("", None))

    def _deliver(self) -> None:
        for purpose, entry in list(self._entries.items()):
            if entry.job.thread.is_alive() or self._entries.get(purpose) is not entry:
                continue
            del self._entries[purpose]
            try:
                result = entry.job.result()
            except UserError as error:
                entry.failed(str(error))
            except MemoryError:
                entry.failed("This machine ran out of memory.")
            except Exception as error:
                traceback.print_exception(error)
                entry.failed(f"A bug in allotrace stopped this: {error!r}. Its traceback is on standard error.")
            else:
                entry.done(result)
        if not self._entries:
            self._timer.stop()
        self.progressed.emit()
