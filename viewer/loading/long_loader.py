"""Shows a trace that is too long to hold: the whole run from its outline, and the events of one part at a time."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Final

from PySide6.QtCore import QObject, QTimer, Signal

from allotrace.trace.arrow.reader import Progress
from allotrace.trace.followed_trace import FollowedTrace
from allotrace.trace.outlined_trace import PUBLISHING_SECONDS
from allotrace.viewer.loading.background import Background
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.long_check import Found, check_long
from allotrace.viewer.model.long_parts import LongParts

LONG_PURPOSES: Final = ("outline", "check", "part", "growth")
STILL_SECONDS = 0.3
"""The check waits until the view has been still for this long."""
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
    checked = Signal()

    def __init__(self, background: Background) -> None:
        super().__init__(background)
        self._background = background
        self._parts: LongParts | None = None
        self._coming: tuple[Events, object] = ((0, 0), None)
        self._promise: tuple[Events, Callable[[], object]] | None = None
        self._outlining = QTimer(self, interval=round(PUBLISHING_SECONDS * 1000))
        self._outlining.timeout.connect(self._take_outline)
        self._wanted: tuple[Events | None, str] = (None, "")
        self._moved = -math.inf

    def forget(self) -> None:
        self._background.cancel(*LONG_PURPOSES)
        self._parts = self._promise = None
        self._wanted = (None, "")

    def start(self, parts: LongParts) -> None:
        """A running program is left to `Following`."""
        self._parts, trace = parts, parts.trace
        if isinstance(trace, FollowedTrace):
            return

        def check(_: None = None) -> None:
            self._take_outline()
            self.check(partial(check_long, trace.file))

        if trace.is_outlined:
            check()
            return
        self._outlining.start()
        self._background.run(
            "outline", lambda job: trace.complete_outline(job.progress), check, self.give_up, "Reading the whole run"
        )

    def _take_outline(self) -> None:
        if not self._background.is_running("outline"):
            self._outlining.stop()
        if (parts := self._parts) and parts.trace.outline is not parts.whole.outline:
            parts.take_outline()
            self.filled.emit()

    def grow(self) -> None:
        """Takes in a running program's new events."""
        if not (parts := self._parts):
            return
        (wanted, grouping), stop = self._wanted, parts.trace.outline.stop
        start = stop - (wanted[1] - wanted[0]) if wanted and wanted[0] else 0
        # A view of the latest events moves on only once the new ones are loaded, or it would flicker.
        if wanted and wanted[1] == parts.count < stop and parts.axis.holds(*wanted) and stop - start <= MOST_IN_VIEW:
            self._load("growth", parts, (start - 2 * LEAST_MARGIN, stop), grouping)
        else:
            self._take_outline()

    def check(self, find: Callable[[Progress], Found], failed: Callable[[str], object] | None = None) -> None:
        """With a `failed` of its own, it is one of many, and does not show in the status bar."""

        def work(job: Job[Found]) -> Found:
            def progress(fraction: float) -> None:
                job.progress(fraction)
                # The check takes minutes and shares the interpreter, so it gives way to what the user is waiting for.
                while monotonic() < self._moved + STILL_SECONDS or self._background.is_running("part"):
                    job.pause(0.02)

            return find(progress)

        def take(found: Found) -> None:
            if parts := self._parts:
                parts.findings, parts.limits = found
                self.checked.emit()
                self.filled.emit()

        title = "" if failed else "Checking for races and invalid calls"
        self._background.run("check", work, take, failed or self.give_up, title)

    def give_up(self, why: str) -> None:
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

    def want(self, wanted: Events | None, grouping: str) -> None:
        """Loads these events, or first those that were promised, unless they are there."""
        if not (parts := self._parts):
            return
        if wanted != self._wanted[0] and not parts.trace.is_growing:
            self._moved = monotonic()
        self._wanted, reach = (wanted, grouping), parts.whole.outline.stop
        wanted = self._promise[0] if self._promise and self._promise[0][1] <= reach else wanted
        if not wanted or wanted[1] > reach:
            self._background.cancel("part")
            return
        (start, stop), style = wanted, (parts.whole.scope, grouping, parts.trace.is_outlined)
        margin = max((stop - start) // 4, LEAST_MARGIN)
        # Each new event of a running program would lie within the margin.
        end = stop if parts.trace.is_growing else min(stop + margin, reach)
        if parts.axis.holds(max(start - margin, 0), end) and parts.is_current(grouping):
            self._background.cancel("part")
        elif not ((self._background.is_running("part") or parts.unreadable) and self._is_coming(start, stop, style)):
            parts.unreadable = ""
            self._coming = ((start - 2 * margin, stop + 2 * margin), style)
            self._load("part", parts, self._coming[0], grouping)

    def _is_coming(self, start: int, stop: int, style: object) -> bool:
        (first, end), coming_style = self._coming
        return first <= start and stop <= end and style == coming_style

    def _load(self, purpose: str, parts: LongParts, events: Events, grouping: str) -> None:
        load = parts.loader(*events, grouping)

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

        self._background.run(purpose, work, take, fail)
