"""The run that the open trace belongs to."""

from pathlib import Path
from typing import Final

from PySide6.QtCore import QObject, Signal

from allotrace.analysis.model.part import Part
from allotrace.report.run_overview import RunOverview
from allotrace.trace.discovery import Run, processes_beside
from allotrace.viewer.loading.background import Background
from allotrace.viewer.loading.preview import Reading
from allotrace.viewer.loading.run_files import survey

SURVEY: Final = "survey"


class OpenRun(QObject):
    """A folder is surveyed as it opens. The others beside a single trace are read only when they are asked for."""

    changed = Signal()

    def __init__(self, background: Background) -> None:
        super().__init__(background)
        self._background = background
        self._run = Run([])
        self._part: Part | None = None
        self._follows = False
        self.overview: RunOverview | None = None
        self.problem = ""

    @property
    def names(self) -> dict[Path, str]:
        """In the run's own order. Empty if the trace stands alone."""
        return {} if self._run.is_single else {process.path: process.name for process in self._run.processes}

    def follow(self, reading: Reading) -> None:
        """A trace has been opened."""
        self._part, self._follows = reading.part, reading.follows
        if reading.run:
            self._set(reading.run, reading.overview)
        elif reading.path not in self.names:
            self._set(Run([]))
            path, part = reading.path, reading.part
            # A part of one process's events says nothing of the others'.
            self._background.run("run", lambda _: Run([] if part else processes_beside(path)), self._set)

    def _set(self, run: Run, overview: RunOverview | None = None) -> None:
        self._background.cancel(SURVEY)
        self._run, self.overview, self.problem = run, overview, ""
        self.changed.emit()

    def forget_overview(self) -> None:
        self._set(self._run)

    def ask_for_overview(self) -> None:
        if self.names and not (self.overview or self.problem or self._background.is_running(SURVEY)):
            run, title = self._run, f"Reading the run's {len(self.names):,} processes"
            self._background.run(
                SURVEY, lambda job: survey(run, job.progress), lambda found: self._set(run, found), self.stop, title
            )

    def stop(self, why: str) -> None:
        self.problem = why
        self.changed.emit()

    def read(self, path: Path) -> Reading:
        """Starts to read one of the processes, or the same part of it that is shown of the others."""
        return Reading(path, self._part, self._follows)
