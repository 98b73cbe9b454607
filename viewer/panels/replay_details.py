"""The page beside the table of allocators: the recommendation, or all about the chosen replay."""

from functools import partial

from PySide6.QtCore import Signal

from allotrace.replay import Result
from allotrace.replay.recommend import Recommendation
from allotrace.terminal import plural
from allotrace.units import format_bytes
from allotrace.viewer.model.what_if import without_flags
from allotrace.viewer.panels.findings import MOST_LISTED, write_entry
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.rich_text import Document, sentence


class ReplayDetails(Document):
    removed = Signal(str)

    def __init__(self, session: Session) -> None:
        super().__init__(session, "Replays")
        self.document().setDocumentMargin(6)
        self.problem = self.chosen = ""
        self._results: dict[str, Result] = {}
        self._best: Recommendation | None = None
        self._is_whole = False
        session.selected.connect(lambda: self.rewrite() if self.chosen else None)

    def show_results(self, results: dict[str, Result], best: Recommendation | None, is_whole: bool) -> None:
        self._results, self._best, self._is_whole = results, best, is_whole
        self.rewrite()

    def write(self) -> None:
        if self.problem:
            self.line().add(sentence(self.problem), self.session.theme.error)
        if result := self._results.get(self.chosen):
            self._write_result(self.chosen, result)
        if best := self._best:
            self.line(gap=8).add(f"Recommended: {'' if best.python else 'keep '}{best.mr}. ", bold=True).add(
                best.reason
            )
            for line in best.python:
                self.line(8).add(line, fixed=True)
        elif self._is_whole and self._results and not any(each.ok for each in self._results.values()):
            self.line(gap=8).add("Nothing that was tried fits.", bold=True)
        if self._results and not result:
            self.line(gap=6).dim(next(iter(self._results.values())).room.sentence)
            self.line(gap=6).dim("Click a row for its curve, its findings and its address map.")

    def _write_result(self, spec: str, result: Result) -> None:
        session, theme = self.session, self.session.theme
        self.line(gap=8).add("▬ ", session.overlay_colours()[spec]).add(spec, bold=True)
        self.add("  remove", link=partial(self.removed.emit, spec)).line()
        if (row := result.failed_event) is not None:
            self.add("Fails at ", theme.error, bold=True)
            self.add(f"event {row:,}", link=partial(navigation.show_number, session, row)).add(". ")
        self.add(sentence(without_flags(result.error)) or "Runs to the end.")
        for finding in result.findings[:MOST_LISTED]:
            write_entry(self, finding, spec)
        self.line(gap=6).dim("On a model" if result.backend == "model" else "On the GPU")
        self.dim(f", as {result.resolved_mr}" if result.resolved_mr != spec else "")
        self.dim(f", with {plural(result.cost.driver_calls, 'driver call')}. {result.room.sentence}")
        if result.agreement:
            self.line(gap=4).dim(result.agreement.sentence)
        if result.peak_other_bytes:
            self.line(gap=4).dim(f"Beside it, {format_bytes(result.peak_other_bytes)} stayed as recorded.")
        for notice in filter(None, map(without_flags, result.notices)):
            self.line(gap=4).dim(notice)
