"""What all panes share: the trace, the stretch in view, and the selection. Panes talk to this, never to each other."""

import gc
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PySide6.QtCore import QObject, Qt, QTimer, Signal

from allotrace.analysis import Finding
from allotrace.terminal import plural
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.journal.recovery import shown_name
from allotrace.trace.schema import NONE
from allotrace.viewer.loading import long_loader
from allotrace.viewer.loading.background import Background
from allotrace.viewer.loading.loader import PURPOSES, Loader
from allotrace.viewer.loading.long_loader import Events
from allotrace.viewer.model.axis import Axis
from allotrace.viewer.model.block_history import BlockHistory, blocks_of, history_of
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.located import Located
from allotrace.viewer.model.long_parts import LongParts
from allotrace.viewer.model.overlays import Overlay
from allotrace.viewer.model.scope import Scope, ScopeMemory
from allotrace.viewer.session.run import SURVEY, OpenRun
from allotrace.viewer.theme import LIGHT

Span = tuple[float, float]


@dataclass(frozen=True)
class Selection:
    row: Row = NONE
    life: BlockHistory | None = None
    finding: Finding | None = None
    source: str = ""  # the allocator under which a replay made the finding
    located: Located = field(default_factory=Located)  # the finding's rows and blocks

    @property
    def block(self) -> BlockId:
        return self.life.block if self.life else NONE


class Session(QObject):
    opened = Signal()
    renumbered = Signal()  # rows and blocks mean something new: another trace, or another part of a long one
    filled = Signal()  # a part arrived, or the theme or an overlay changed
    moved = Signal()
    selected = Signal()
    hovered = Signal()
    ranged = Signal()
    edit_requested = Signal(object)  # a Frame

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self.background = Background(self)
        self.loader = Loader(self.background)
        self.loader.ready.connect(self._adopt)
        self.loader.filled.connect(self.filled)
        self.loader.long.swapped.connect(self._swap)
        self.loader.long.checked.connect(self._renew_finding)
        self.loader.following.fell_behind.connect(self._read_again)
        for signal in (self.filled, self.moved, self.selected, self.ranged, self.loader.long.promised):
            signal.connect(self._load_what_is_wanted)
        self.run = OpenRun(self.background)
        self.loader.read.connect(self.run.follow)
        self.theme = LIGHT
        self._wanted: tuple[Path, Callable[[], object]] | None = None
        self.filled.connect(self._go_on, Qt.ConnectionType.QueuedConnection)
        self.parts: Parts | None = None
        self._reset()

    def _reset(self) -> None:
        self.view: Span = self.parts.axis.whole if self.parts else (0, 1)
        self.range: Span | None = None
        self.hover: float | None = None
        self.selection = Selection()
        self.overlays: dict[str, Overlay] = {}
        self.mapped_replay = ""
        """The overlay whose blocks the address map shows in place of the recording's."""
        self._history: list[Span] = []
        self._whole = self.view

    @property
    def path(self) -> Path | None:
        return self.parts.path if self.parts else None

    @property
    def title(self) -> str:
        return shown_name(self.path) if self.path else "Trace"

    @property
    def long(self) -> LongParts | None:
        """The parts, if the trace is too long to hold."""
        return self.parts if isinstance(self.parts, LongParts) else None

    def _adopt(self, parts: Parts, continues: bool) -> None:
        self.background.cancel_all(sparing=(*PURPOSES, SURVEY, "run"))
        head, view, span, selection = self.parts, self.view, self.range, self.selection
        self.parts = parts
        self._reset()
        if continues and head:
            # Rows and blocks have the same numbers in the whole as in its head, so the user keeps their place.
            parts.set_by_time(head.axis.by_time)
            self.view, self.range = parts.axis.whole if view == head.axis.whole else view, span
        self.renumbered.emit()
        self.opened.emit()
        self.filled.emit()
        if head:
            # The old trace is gigabytes held in cycles, and the collector is seldom run.
            QTimer.singleShot(0, self, gc.collect)
        if continues:
            self.select(selection.row, selection.block)

    def _swap(self, parts: Parts) -> None:
        """The user keeps their place, and whatever of the selection is in the new part too."""
        assert self.parts
        self.background.cancel_all(sparing=(*PURPOSES, SURVEY, "run", "compare", "poll"))
        old, was, self.parts = self.parts.analysis.trace, self.selection, parts
        row, alloc = (parts.row_of(old.number(each)) for each in (was.row, was.life.alloc if was.life else NONE))
        life = history_of(parts.analysis, BlockId(parts.analysis.blocks.target[alloc])) if alloc != NONE else None
        self.selection = Selection(row, life, was.finding, was.source, Located.of(parts, was.finding))
        self.renumbered.emit()
        self.filled.emit()
        self.loader.long.keep_promise()
        self._load_what_is_wanted()
        QTimer.singleShot(0, self, gc.collect)

    def _renew_finding(self) -> None:
        """A running program's findings are made anew at each check, and the selected one stays selected."""
        if not (parts := self.parts) or not (old := self.selection.finding):
            return
        same = (each for each in parts.findings or () if (each.kind, each.ops[:1]) == (old.kind, old.ops[:1]))
        if finding := next(same, None):
            self.selection = replace(self.selection, finding=finding, located=Located.of(parts, finding))

    def _read_again(self) -> None:
        if self.path:
            self.loader.open(self.run.read(self.path))

    def _load_what_is_wanted(self) -> None:
        """The events in view; if those are too many, the cursor's."""
        if not (parts := self.long):
            return
        self._keep_up(parts.axis.whole)
        wanted: Events | None = parts.axis.events_around(*self.view)
        if self.is_too_wide(self.view):
            number = parts.analysis.trace.number(self.selection.row)
            if number != NONE:
                wanted = (number, number + 1)
            elif self.range and not self.is_too_wide(self.range):
                wanted = parts.axis.events_around(*self.range)
            else:
                wanted = self.outline_peak()[0] if parts.trace.is_outlined else None
        self.loader.long.want(wanted, self.loader.grouping)

    def _keep_up(self, whole: Span) -> None:
        """As a running program's trace grows, a view of all of it grows too, and one of its end moves along."""
        (low, high), before, self._whole = self.view, self._whole, whole
        if whole == before or not self.long:
            return
        growth = whole[1] - before[1]
        end = before[1] - (before[1] - before[0]) * (Axis.AFTER / (1 + Axis.BEFORE + Axis.AFTER))
        if self.view == before:
            self.view = whole
        elif high >= end:
            shift = growth / (1 + Axis.AFTER)
            self.view = (low + shift, high + shift)

    def is_too_wide(self, span: Span) -> bool:
        """Whether it has more events than are loaded at a time."""
        start, stop = self.parts.axis.events_around(*span) if self.parts and self.long else (0, 0)
        return stop - start > long_loader.MOST_IN_VIEW

    def is_loaded(self, span: Span) -> bool:
        """Whether every event between these places is."""
        parts = self.long
        return not parts or (parts.axis.holds(*parts.axis.events_around(*span)) and parts.is_current(""))

    def when_loaded(self, events: Events, then: Callable[[], object]) -> None:
        """At once, unless the trace is long."""
        if self.long:
            self.loader.long.promise(events, then)
        else:
            then()

    def outline_peak(self, of_reserved: bool = False) -> tuple[Events, int]:
        """In a long trace: the stretch that holds the peak of the range, and the peak."""
        parts = self.long
        assert parts
        values = parts.whole.curves.reserved if of_reserved else parts.whole.curves.high
        return parts.whole.highest(values, *parts.axis.stretches(*(self.range or parts.axis.whole)))

    @property
    def has_peak(self) -> bool:
        """Whether the peak of the range is among the loaded events."""
        if not (parts := self.long) or self.is_loaded(self.range or parts.axis.whole):
            return True
        start, stop = self.range_rows
        if not parts.holdings or not parts.is_current("") or start == stop:
            return False
        return (
            parts.trace.is_outlined
            and parts.holdings.live.highest(np.array([start, stop]))[1][0] >= self.outline_peak()[1]
        )

    def open_process(self, path: Path, then: Callable[[], object] = lambda: None) -> None:
        """One of the run's traces. `then` is called once it is drawn."""
        if path != self.path or self.background.is_running("read"):
            self.loader.open(self.run.read(path))
        self.when_drawn(path, then)

    def when_drawn(self, path: Path, then: Callable[[], object]) -> None:
        self._wanted = (path, then)
        self._go_on()

    def _go_on(self) -> None:
        wanted, is_busy = self._wanted, self.background.is_running("read", "accounts", "lanes")
        if wanted and self.path == wanted[0] and not is_busy:
            self._wanted = None
            wanted[1]()

    def cancel(self) -> None:
        if self.background.is_running(SURVEY):
            self.run.stop("Reading the run was cancelled. File > Reload starts it again.")
        self.loader.cancel()
        self.background.cancel_titled()
        self.filled.emit()

    def why_missing(self) -> str:
        """What a pane says while the part it needs is None."""
        if self.parts:
            return self.parts.stopped or "Working…"
        return "Reading…" if self.background.is_running("read") else "No trace is open."

    def why_not_loaded(self) -> str:
        """What a pane that draws each event says in a long trace; nothing if those in view are loaded."""
        if not (parts := self.long) or self.is_loaded(self.view):
            return ""
        start, stop = parts.axis.events_around(*self.view)
        if self.is_too_wide(self.view):
            most = long_loader.MOST_IN_VIEW
            return f"{plural(stop - start, 'event')} are in view. Zoom in to {most:,} or fewer to see each one."
        if stop > parts.whole.outline.stop:
            return parts.stopped or "The file has not been read this far yet."
        return parts.unreadable or "Loading the events in view…"

    def why_no_part(self) -> str:
        """What a table says in a long trace until a part is loaded."""
        if not (parts := self.long) or not (parts.unreadable or self.is_too_wide(self.view)):
            return self.why_not_loaded()
        return parts.unreadable or ("Loading…" if parts.trace.is_outlined else "Zoom in to load the events in view.")

    def overlay_colours(self) -> dict[str, str]:
        colours, replays = self.theme.overlays, itertools.count()
        return {
            name: self.theme.standing(each.standing) if each.standing else colours[next(replays) % len(colours)]
            for name, each in self.overlays.items()
        }

    def set_scope(self, scope: Scope) -> None:
        if self.long:
            self.long.set_scope(scope)
            self.filled.emit()
        elif (parts := self.parts) and (accounts := parts.accounts):
            grouping = self.loader.grouping or (parts.holdings.grouping if parts.holdings else "site")

            def take(holdings: ScopeMemory) -> None:
                parts.holdings = holdings
                self.filled.emit()

            self.background.run(
                "scope",
                lambda _: ScopeMemory(parts.analysis, accounts, scope, grouping),
                take,
                title="Adding up memory",
            )

    def set_grouping(self, grouping: str) -> None:
        self.loader.grouping = grouping
        if self.long:
            self.filled.emit()
        elif self.parts and self.parts.holdings:
            self.set_scope(self.parts.holdings.scope)

    def set_by_time(self, by_time: bool) -> None:
        if not (parts := self.parts) or by_time == parts.axis.by_time or not (self.long or len(parts.analysis.events)):
            return
        old = parts.axis
        parts.set_by_time(by_time)
        self._whole = parts.axis.whole

        def convert(span: Span) -> Span:
            first, stop = old.events_between(*span)
            first = min(first, old.events_between(*old.whole)[1] - 1)
            low, high = parts.axis.place_of(np.array([first, max(stop - 1, first)])).tolist()
            return low, high + 1

        self._history.clear()
        self.range, self.hover = self.range and convert(self.range), None
        self.set_view(*(parts.axis.whole if self.view == old.whole else convert(self.view)))
        self.filled.emit()
        self.ranged.emit()

    def set_view(self, low: float, high: float, remember: bool = False) -> None:
        if not self.parts:
            return
        if remember:
            self._history.append(self.view)
        first, last = whole = self.parts.axis.whole
        length = max(high - low, self.parts.axis.shortest)
        low = min(max((low + high - length) / 2, first), last - length)
        self.view = whole if length >= last - first else (low, low + length)
        self.moved.emit()

    def zoom(self, factor: float, around: float | None = None) -> None:
        """Without a place: around the selected event if it is in view, or else the middle."""
        if not self.parts:
            return
        low, high = self.view
        if around is None:
            chosen = float(self.parts.axis.start(self.selection.row)) if self.selection.row != NONE else -np.inf
            around = chosen if low <= chosen <= high else (low + high) / 2
        factor = max(factor, self.parts.axis.shortest / (high - low))
        self.set_view(around - (around - low) * factor, around + (high - around) * factor)

    def pan(self, share: float) -> None:
        low, high = self.view
        self.set_view(low + (high - low) * share, high + (high - low) * share)

    def go_back(self) -> None:
        if self._history:
            self.set_view(*self._history.pop())

    def set_hover(self, place: float | None) -> None:
        self.hover = place
        self.hovered.emit()

    def set_range(self, span: Span | None) -> None:
        self.range = (min(span), max(span)) if span and span[0] != span[1] else None
        self.ranged.emit()

    @property
    def range_rows(self) -> tuple[int, int]:
        """The first row of the range and the one after its last; all rows when there is no range."""
        if not self.parts:
            return 0, 0
        start, stop = self.parts.axis.rows(self.range or self.parts.axis.whole).tolist()
        return min(max(start, self.parts.axis.first_row), stop), stop

    @property
    def range_events(self) -> Events:
        """Like `range_rows`, but in the numbers of the whole trace, loaded or not."""
        return self.parts.axis.events_between(*(self.range or self.parts.axis.whole)) if self.parts else (0, 0)

    @property
    def range_text(self) -> str:
        """What `range_rows` stand for. It is empty for the whole trace."""
        if self.parts and not self.is_loaded(self.range or self.parts.axis.whole):
            return "the loaded part of the selected range" if self.range else "the loaded part"
        return "the selected range" if self.range else ""

    @property
    def cursor(self) -> Row:
        """The selected row; until there is one, the peak of the range."""
        if not self.parts or not self.parts.holdings:
            return self.selection.row
        row = self.selection.row if self.selection.row != NONE else self.parts.holdings.peak_between(*self.range_rows)
        # Before its start, a part of a long trace has only some of the blocks.
        return Row(max(row, self.parts.axis.first_row - (self.selection.row == NONE))) if self.long else row

    @property
    def cursor_text(self) -> str:
        if self.parts and self.selection.row != NONE:
            return f"event {self.parts.analysis.trace.number(self.cursor):,}"
        if not self.has_peak:
            return f"the peak of {self.range_text}"
        return "the peak of the selected range" if self.range else "the peak"

    def select(self, row: Row = NONE, block: BlockId = NONE, finding: Finding | None = None, source: str = "") -> None:
        """An event alone brings its first block with it, and a block alone its allocation."""
        life = None
        if (parts := self.parts) and (accounts := parts.accounts):
            if block == NONE and row != NONE:
                named = blocks_of(parts.analysis, row)
                block = self.selection.block if self.selection.block in named else next(iter(named), NONE)
            if block != NONE:
                life = self.selection.life if block == self.selection.block else history_of(parts.analysis, block)
                row = Row(parts.analysis.blocks.alloc[block]) if row == NONE else row
                if parts.holdings and finding and (place := int(accounts.place[block])) != parts.holdings.scope.device:
                    self.set_scope(Scope(place))
        self.selection = Selection(row, life, finding, source, Located.of(parts, finding) if parts else Located())
        self.selected.emit()
