"""The page beside the table of allocators: the recommendation, or all about the chosen replay."""

from functools import partial

from PySide6.QtCore import Signal

from allotrace.replay import Result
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
        self._is_whole = False
        session.selected.connect(lambda: self.rewrite() if self.chosen else None)

    def show_results(self, results: dict[str, Result], is_whole: bool) -> None:
        self._results, self._is_whole = results, is_whole
        self.rewrite()

    def write(self) -> None:
        if self.problem:
            self.line().add(sentence(self.problem), self.session.theme.error)
        if self.chosen in self._results:
            self._write_result(self.chosen, self._results[self.chosen])
        elif self._results:
            self.line(gap=6).dim("Click a row for its findings and its address map.")

    def _write_result(self, spec: str, result: Result) -> None:
        session, theme = self.session, self.session.theme
        self.line(gap=8).add("▬ ", session.overlay_colours()[spec]).add(spec, bold=True)
        self.add("  remove", link=partial(self.removed.emit, spec)).line()
        if (row := result.failed_event) is not None:
            self.add("Fails at ", theme.error, bold=True)
            self.add(f"event {row:,}", link=partial(navigation.show_event, session, row)).add(". ")
        self.add(sentence(without_flags(result.error)) or "Runs to the end.")
        for finding in result.findings[:MOST_LISTED]:
            write_entry(self, finding, spec)
        self.line(gap=6).dim("On a model" if result.backend == "model" else "On the GPU")
        self.dim(f", as {result.resolved_mr}." if result.resolved_mr != spec else ".")
        if result.peak_other_bytes:
            self.line(gap=4).dim(f"Beside it, {format_bytes(result.peak_other_bytes)} stayed as recorded.")
        for notice in filter(None, map(without_flags, result.notices)):
            self.line(gap=4).dim(notice)
