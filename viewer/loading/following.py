"""Keeps the window up with a running program."""

from functools import partial

from PySide6.QtCore import QObject, QTimer, Signal

from allotrace.trace.followed_trace import FollowedTrace
from allotrace.viewer.loading.background import Background
from allotrace.viewer.loading.long_loader import LongLoader
from allotrace.viewer.model.long_check import LiveCheck, check_long

POLLING_SECONDS = 1.0


class Following(QObject):
    fell_behind = Signal()  # a size cap dropped events before they were read

    def __init__(self, background: Background, loader: LongLoader) -> None:
        super().__init__(background)
        self._background, self._loader = background, loader
        self._trace: FollowedTrace | None = None
        self._live: LiveCheck | None = None
        self._checked = 0
        self.timer = QTimer(self)
        self.timer.timeout.connect(self._poll)

    def start(self, trace: FollowedTrace) -> None:
        self._trace, self._live, self._checked = trace, LiveCheck(), 0
        self.timer.start(round(POLLING_SECONDS * 1000))
        self._take(trace)

    def stop(self) -> None:
        self._background.cancel("poll")
        self._trace = self._live = None
        self.timer.stop()

    def _poll(self) -> None:
        if (trace := self._trace) and not self._background.is_running("poll", "growth"):
            self._background.run("poll", lambda _: trace.poll(POLLING_SECONDS), lambda _: self._take(trace), self._fail)

    def _fail(self, why: str) -> None:
        self.stop()
        self._loader.give_up(why)

    def _take(self, trace: FollowedTrace) -> None:
        if trace.has_gap:
            self.stop()
            self.fell_behind.emit()
            return
        self._loader.grow()
        if not trace.is_growing:
            # Only now is all known that could clear a finding, so the last word is that of `check`.
            self.stop()
            self._loader.check(partial(check_long, trace.file))
        elif self._live and len(trace) > self._checked and not self._background.is_running("check"):
            self._checked = len(trace)
            self._loader.check(partial(self._live.advance, trace.file), self._fail)
        if trace.is_behind:
            self._poll()
