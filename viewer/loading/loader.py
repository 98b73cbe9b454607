"""Takes a trace from its file to its findings, and hands each part to the panes as it is ready."""

from typing import Final

from PySide6.QtCore import QObject, Signal

from allotrace.analysis import Analysis
from allotrace.trace.followed_trace import FollowedTrace
from allotrace.trace.outlined_trace import OutlinedTrace
from allotrace.viewer.loading.background import Background
from allotrace.viewer.loading.following import Following
from allotrace.viewer.loading.long_loader import LongLoader
from allotrace.viewer.loading.preview import Reading
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.long_parts import LongParts

STEPS: Final = ("accounts", "lanes", "outline", "check")
PURPOSES: Final = ("head", "read", *STEPS)


class Loader(QObject):
    """The trace that is open stays so until there is something of the new one to show."""

    ready = Signal(Parts, bool)  # the flag: these parts carry on from the head that is on show
    read = Signal(Reading)  # just before the whole of it is shown
    filled = Signal()
    refused = Signal(str)

    def __init__(self, background: Background) -> None:
        super().__init__(background)
        self._background = background
        self._shown: Parts | None = None
        self._head: Parts | None = None
        self.long = LongLoader(background)
        self.following = Following(background, self.long)
        self.long.filled.connect(self.filled)
        self.long.swapped.connect(self._swap)
        self.grouping = ""
        """The user's choice. Until there is one, each trace starts with what says most about it."""

    def open(self, reading: Reading) -> None:
        title, self._head = f"Reading {reading.path.name or reading.path}", None
        self._background.run("head", reading.head, self._show_head, lambda _: None)
        self._background.run("read", reading.whole, lambda trace: self.start(trace, reading), self._refuse, title)
        self.filled.emit()

    def _show_head(self, parts: Parts | None) -> None:
        if parts:
            self._background.cancel(*STEPS)
            self._forget_long()
            self._head = parts
            self._show(parts)

    def _show(self, parts: Parts) -> None:
        continues, self._shown = self._head not in (None, parts), parts
        self.ready.emit(parts, continues)

    def _forget_long(self) -> None:
        self.following.stop()
        self.long.forget()

    def _swap(self, parts: Parts) -> None:
        self._shown = parts

    def _refuse(self, why: str) -> None:
        if self._head:
            self._stop(why)
        self.refused.emit(why)

    def _stop(self, why: str) -> None:
        if self._shown:
            self._shown.stopped = why
        self.filled.emit()

    def start(self, trace: Analysis | OutlinedTrace, reading: Reading) -> None:
        self._background.cancel(*PURPOSES)
        self._forget_long()
        if isinstance(trace, Analysis):
            self._start_whole(trace, reading)
            return
        parts, self._head = LongParts(trace, reading.path), None
        self.long.start(parts)
        self.read.emit(reading)
        self._show(parts)
        if isinstance(trace, FollowedTrace):
            self.following.start(trace)

    def _start_whole(self, analysis: Analysis, reading: Reading) -> None:
        parts, run, grouping = Parts(analysis, reading.path), self._background.run, self.grouping

        def take(made: dict[str, object]) -> None:
            parts.take(made)
            drawn = parts.lanes is not None and parts.holdings is not None
            if drawn and parts.findings is None:
                run("check", lambda _: parts.check(), take, self._stop, "Checking for races and invalid calls")
            if self._shown is parts:
                self.filled.emit()
            elif drawn:
                self._show(parts)
                self._head = None

        run("accounts", lambda _: parts.account(grouping), take, self._stop, "Following every block")
        run("lanes", lambda _: parts.sort(), take, self._stop, "Sorting events into lanes")
        self.read.emit(reading)
        if not self._head:
            self._show(parts)

    def cancel(self) -> None:
        unfinished = self._head or self._background.is_running(*STEPS)
        self._background.cancel(*PURPOSES)
        if unfinished:
            self.following.stop()  # its check cannot go on from half a window
            self._stop("Loading was cancelled. File > Reload starts it again.")
