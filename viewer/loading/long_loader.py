"""Shows a trace that is too long to hold: the whole run from its outline, and the events of one part at a time."""

from collections.abc import Callable
from typing import Final

from PySide6.QtCore import QObject, QTimer, Signal

from allotrace.analysis import Finding
from allotrace.errors import UserError
from allotrace.trace.outlined_trace import PUBLISHING_SECONDS
from allotrace.viewer.loading.background import Background
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.long_parts import LongParts

LONG_PURPOSES: Final = ("outline", "check", "part")
MOST_IN_VIEW = 500_000
"""A view with more events than this is drawn from the outline."""
LEAST_MARGIN = 20_000
"""Events that are kept loaded on each side of those in view, so that a pan finds them there."""

Events = tuple[int, int]
"""The first, and the one after the last."""


class LongLoader(QObject):
    swapped = Signal(Parts)  # the same trace, with another part loaded
    filled = Signal()
    promised = Signal()

    def __init__(self, background: Background) -> None:
        super().__init__(background)
        self._background = background
        self._parts: LongParts | None = None
        self._coming: tuple[Events, object] = ((0, 0), None)
        self._promise: tuple[Events, Callable[[], object]] | None = None
        self._outlining = QTimer(self, interval=round(PUBLISHING_SECONDS * 1000))
        self._outlining.timeout.connect(self._take_outline)

    def forget(self) -> None:
        self._background.cancel(*LONG_PURPOSES)
        self._parts = self._promise = None

    def start(self, parts: LongParts) -> None:
        self._parts, trace = parts, parts.trace
        if trace.is_outlined:
            self._check()
            return
        self._outlining.start()

        def done(_: None) -> None:
            self._take_outline()
            self._check()

        self._background.run(
            "outline", lambda job: trace.complete_outline(job.progress), done, self._stop, "Reading the whole run"
        )

    def _take_outline(self) -> None:
        if not self._background.is_running("outline"):
            self._outlining.stop()
        if (parts := self._parts) and parts.take_outline():
            self.filled.emit()

    def _check(self) -> None:
        def take(found: tuple[list[Finding], list[str]]) -> None:
            if self._parts:
                self._parts.findings, self._parts.limits = found
                self.filled.emit()

        if parts := self._parts:
            trace, title = parts.trace, "Checking for races and invalid calls"
            self._background.run("check", lambda job: check_long(trace, job.progress), take, self._stop, title)

    def _stop(self, why: str) -> None:
        if self._parts:
            self._parts.stopped = why
        self.filled.emit()

    def promise(self, events: Events, then: Callable[[], object]) -> None:
        """Calls `then` once these events are loaded, unless something else is promised first."""
        self._promise = (events, then)
        self.keep_promise()
        self.promised.emit()

    def keep_promise(self) -> None:
        if (parts := self._parts) and self._promise and parts.axis.holds(*self._promise[0]) and parts.is_current(""):
            then, self._promise = self._promise[1], None
            then()

    def follow(self, wanted: Events | None, grouping: str) -> None:
        """Loads these events, or first those that were promised, unless they are there."""
        if not (parts := self._parts):
            return
        reach = parts.whole.outline.stop
        if not (wanted := self._promise[0] if self._promise else wanted) or wanted[1] > reach:
            self._background.cancel("part")
            return
        (start, stop), style = wanted, (parts.whole.scope, grouping, parts.trace.is_outlined)
        margin = max((stop - start) // 4, LEAST_MARGIN)
        if parts.axis.holds(max(start - margin, 0), min(stop + margin, reach)) and parts.is_current(grouping):
            self._background.cancel("part")
        elif not ((self._background.is_running("part") or parts.unreadable) and self._is_coming(start, stop, style)):
            parts.unreadable = ""
            self._coming = ((start - 2 * margin, stop + 2 * margin), style)
            self._load(parts, grouping)

    def _is_coming(self, start: int, stop: int, style: object) -> bool:
        (first, end), coming_style = self._coming
        return first <= start and stop <= end and style == coming_style

    def _load(self, parts: LongParts, grouping: str) -> None:
        load = parts.loader(*self._coming[0], grouping)

        def work(job: Job[LongParts]) -> LongParts:
            # While the view is moving fast, each request is cancelled by the next before it has begun.
            job.pause(0.05)
            return load(job.progress)

        def take(new: LongParts) -> None:
            if old := self._parts:
                new.carry_on_from(old)
                self._parts = new
                self.swapped.emit(new)

        def fail(why: str) -> None:
            if self._parts:
                self._parts.unreadable, self._promise = why, None
                self.filled.emit()

        self._background.run("part", work, take, fail)


def check_long(trace: object, progress: object) -> tuple[list[Finding], list[str]]:
    raise UserError("This trace is too long to check in the window. Use `allotrace check`.")
