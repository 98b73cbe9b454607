"""Work on another thread. There is no Qt here, so a trace can be read while Qt is still being imported."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Cancelled(Exception):
    pass


class Job(Generic[T]):
    """Starts at once, or when `after` has ended. The work must not touch a widget."""

    def __init__(self, work: "Callable[[Job[T]], T]", after: threading.Thread | None = None) -> None:
        self.fraction: float | None = None
        self.cancelled = threading.Event()
        self._outcome: list[T] = []
        self._error: Exception = Cancelled()
        # A daemon, so that closing the window never waits for a native pass that cannot be interrupted.
        self.thread = threading.Thread(target=self._run, args=(work, after), daemon=True, name="allotrace job")
        self.thread.start()

    def _run(self, work: "Callable[[Job[T]], T]", after: threading.Thread | None) -> None:
        if after:
            after.join()
        try:
            self.progress()
            self._outcome.append(work(self))
        except Exception as error:
            self._error = error

    def progress(self, fraction: float | None = None) -> None:
        """The work calls this now and then, and ends here if it was cancelled."""
        if self.cancelled.is_set():
            raise Cancelled
        self.fraction = fraction

    def pause(self, seconds: float) -> None:
        """Gives a newer job the chance to cancel this one before it has cost anything."""
        if self.cancelled.wait(seconds):
            raise Cancelled

    def result(self) -> T:
        """Hands over what the work returned, once, or raises what it raised."""
        if not self._outcome:
            raise self._error
        return self._outcome.pop()
