"""Compares allocators on the recorded requests."""

from collections.abc import Callable
from functools import partial
from typing import Final

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QLineEdit, QPushButton, QSplitter

from allotrace.errors import UserError
from allotrace.replay.recommend import CANDIDATES, Recommendation, recommend
from allotrace.replay.replayer import Replayer
from allotrace.replay.report import outcome_of
from allotrace.replay.room import parse_card_size
from allotrace.report.text.findings import tally
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.model.what_if import RECORDED, Trial, try_allocator, without_flags
from allotrace.viewer.panels.page import Page
from allotrace.viewer.panels.replay_details import ReplayDetails
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import chooser, label
from allotrace.viewer.widgets.table import Column, Table, ranks

SUGGESTIONS: Final = ("pool,initial=256MiB,max=8GiB", *CANDIDATES, "managed", "prefetch:pool:managed")
MOST_EVENTS_UNASKED: Final = 1_000_000
"""A longer trace is replayed only under the allocators that the user adds."""
TOO_LONG: Final = (
    "This trace is too long to replay in the window. Use `allotrace replay`, or open a part of it with "
    "`allotrace view --events A:B`."
)
BACKENDS: Final = {"On a model": "model", "On a GPU if there is one": "auto", "On the GPU": "gpu"}


class WhatIf(Page):
    """The usual candidates are tried when the page is first shown, one after another."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.trials: dict[str, Trial] = {}
        self._waiting: list[str] = []
        self._replayer: Replayer | None = None
        self._setting: tuple[str, int | None] | None = None
        self._typed = ""
        self.spec, self.field = QComboBox(editable=True), QLineEdit()
        self.spec.setLineEdit(self.field)
        self.spec.setAccessibleName("Allocator")
        self.spec.addItems(SUGGESTIONS)
        self.spec.setCompleter(None)  # type: ignore[arg-type]
        self.spec.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.start, self.backend = QPushButton("Add"), chooser("Where to replay")
        self.backend.addItems(list(BACKENDS))
        self.card = QLineEdit(placeholderText="as recorded")
        self.card.setMaximumWidth(self.fontMetrics().horizontalAdvance("0") * 13)
        self.card.setAccessibleName("The card's size")
        self.table, self.page = Table(session, "Allocators", -1, Qt.SortOrder.AscendingOrder), ReplayDetails(session)
        halves = QSplitter(childrenCollapsible=False)
        halves.addWidget(self.table)
        halves.addWidget(self.page)
        halves.setSizes([1350, 650])
        controls = (label("Allocator"), self.spec, self.start, label("  Card"), self.card, self.backend)
        self.lay_out(halves, *((control, int(control is self.spec)) for control in controls))
        self.setFocusProxy(self.spec)

        for signal in (self.start.clicked, self.field.returnPressed):
            signal.connect(self._add)
        for signal in (self.card.returnPressed, self.backend.activated):
            signal.connect(lambda: self._try())
        self.table.chosen.connect(lambda item: self._choose(list(self.trials)[item]))
        self.table.resorted.connect(self._list)
        self.page.removed.connect(self._remove)
        session.opened.connect(self._forget)
        session.filled.connect(self.refresh)

    def _forget(self) -> None:
        self.trials, self._waiting, self._replayer, self._setting, self._asked = {}, [], None, None, None
        self.page.problem = self.page.chosen = ""

    def refresh(self) -> None:
        session, parts = self._session, self._session.parts
        is_ready = bool(parts and parts.findings is not None and not parts.is_head and not session.long)
        self.start.setEnabled(is_ready)
        if parts and is_ready and self.is_new(True):
            self._try(*[RECORDED, *CANDIDATES] if len(parts.analysis.events) <= MOST_EVENTS_UNASKED else ())
        # The address map shows a replay only while the table that says which is in sight.
        if (shown := self.page.chosen if self._on_show else "") != session.mapped_replay:
            session.mapped_replay = shown
            session.filled.emit()
        self._list()

    def _add(self) -> None:
        if self.start.isEnabled() and (spec := self.field.text().strip()):
            self._typed = spec
            self._try(spec)

    def _try(self, *specs: str) -> None:
        """If the card or the backend has changed, every row is replayed again, so that they can be compared."""
        if not (parts := self._session.parts) or not self.start.isEnabled():
            return
        self.page.problem = ""
        try:
            backend, card = setting = (
                BACKENDS[self.backend.currentText()],
                parse_card_size(self.card.text().strip() or None),
            )
            if setting != self._setting:
                # A model cannot hang a GPU.
                self._replayer = Replayer(parts.analysis, backend, device_memory=card, oversubscribe=backend == "model")
                self._setting, self._waiting = setting, [*self.trials, *self._waiting]
                for spec in list(self.trials):
                    del self.trials[spec]
                    self._session.overlays.pop(spec, None)
        except UserError as error:
            self.page.problem = without_flags(str(error))
        else:
            self._waiting = list(dict.fromkeys([*self._waiting, *specs]))
            self._next()
        self._session.filled.emit()

    def _next(self) -> None:
        if self._waiting and (replayer := self._replayer) and (parts := self._session.parts):
            spec = self._waiting[0]

            def work(job: Job[Trial]) -> Trial:
                return try_allocator(replayer, parts.analysis, spec, job.progress)

            self._session.background.run(
                "replay", work, partial(self._take, spec), self._fail, f"Replaying under {spec}"
            )

    def _take(self, spec: str, trial: Trial) -> None:
        self.trials[spec] = trial
        if spec == self._typed:
            self.page.chosen, self._typed = spec, ""
        if spec == self.page.chosen:
            self._draw(spec)
        self._go_on()

    def _fail(self, why: str) -> None:
        self.page.problem = without_flags(why)
        self._go_on()

    def _go_on(self) -> None:
        del self._waiting[0]
        self._next()
        if best := self._recommendation():
            self._draw(next(spec for spec, trial in self.trials.items() if trial.result.mr == best.mr))
        self._session.filled.emit()

    def _recommendation(self) -> Recommendation | None:
        return None if self._waiting else recommend([trial.result for trial in self.trials.values()])

    def _draw(self, spec: str) -> None:
        """The plot keeps the latest curves, as many as it has colours."""
        overlays = self._session.overlays
        overlays[spec] = self.trials[spec].overlay
        if len(drawn := [name for name in overlays if name in self.trials]) > len(self._session.theme.overlays):
            del overlays[next(name for name in drawn if name not in (spec, self.page.chosen))]

    def _choose(self, spec: str) -> None:
        self.page.chosen = spec
        self._draw(spec)
        self._session.filled.emit()

    def _remove(self, spec: str) -> None:
        del self.trials[spec], self._session.overlays[spec]
        self.page.chosen = ""
        self._session.filled.emit()

    def _list(self) -> None:
        session, specs = self._session, list(self.trials)
        results = [trial.result for trial in self.trials.values()]
        self.page.show_results(dict(zip(specs, results, strict=True)), self._recommendation(), not self._waiting)
        outcomes, tallies = [outcome_of(result) for result in results], [tally(result.findings) for result in results]
        colours = session.overlay_colours()

        def figure(title: str, characters: int, values: list[int], text: Callable[[int], str]) -> Column:
            return Column(title, characters, text, np.array(values).__getitem__, True)

        def reserved(item: int) -> str:
            return ("~" if results[item].is_estimate else "") + format_bytes(results[item].peak_reserved_bytes)

        def swatch(item: int) -> str:
            return colours.get(specs[item], session.theme.grid)

        reached = [NONE if result.reached_bytes is None else result.reached_bytes for result in results]
        syncs = [result.cost.syncs for result in results]
        columns = [
            Column("Allocator", 24, specs.__getitem__, ranks(specs).__getitem__, swatch=swatch),
            Column("Outcome", 20, outcomes.__getitem__, ranks(outcomes).__getitem__),
            Column("Findings", 10, tallies.__getitem__, ranks(tallies).__getitem__),
            figure("Reserved", 10, [result.peak_reserved_bytes for result in results], reserved),
            figure("Reached", 9, reached, lambda item: "" if reached[item] == NONE else format_bytes(reached[item])),
            figure("Syncs", 7, syncs, lambda item: f"{syncs[item]:,}"),
        ]
        notice = "Working…" if session.background.is_running("replay") else "Add an allocator to try."
        items = self.table.order()(columns, range(len(specs)))
        why_not = TOO_LONG if session.long else session.why_missing()
        self.table.show_items(columns, items, notice if self.start.isEnabled() else why_not)
        self.table.follow(specs.index(self.page.chosen) if self.page.chosen in specs else NONE)
