"""Switches between the processes of one run, and draws their curves over each other."""

from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QCheckBox, QHBoxLayout, QWidget

from allotrace.errors import TraceError
from allotrace.terminal import printable
from allotrace.trace.discovery import Process, Run, find_run, processes_beside
from allotrace.viewer.loading.jobs import Job
from allotrace.viewer.loading.preview import Reading
from allotrace.viewer.loading.run_files import live_overlay
from allotrace.viewer.model.overlays import Overlay
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import choose_next, chooser, label

Found = tuple[dict[str, Overlay], list[str]]


class Processes(QWidget):
    """Empty unless the open trace has others of its run beside it."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._names: dict[Path, str] = {}
        self._drawn: list[str] = []
        self.choice, self.overlay = chooser("Process"), QCheckBox("Overlay the others")
        self.overlay.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self._controls = (label("  Process"), self.choice, self.overlay)
        layout = QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for control in self._controls:
            layout.addWidget(control)
        self._list(Run([]))
        self.choice.activated.connect(lambda index: session.loader.open(Reading(list(self._names)[index])))
        self.overlay.toggled.connect(self._draw_others)
        session.opened.connect(self._look)
        session.loader.refused.connect(self._point_at_open_trace)

    def next_process(self) -> None:
        choose_next(self.choice)

    def _look(self) -> None:
        self._drawn = []
        # A folder of RMM logs is a run too, though no one log can tell.
        known = [Process(*pair) for pair in self._names.items()] if self._session.path in self._names else []
        if not known:
            self._list(Run([]))
        if (parts := self._session.parts) and (path := parts.path) and not parts.is_head:
            folder = self._session.loader.folder

            def look(_: object) -> Run:
                return find_run(folder) if folder else Run(processes_beside(path) or known)

            self._session.background.run("run", look, self._list)

    def _list(self, run: Run) -> None:
        self._names = {process.path: process.name for process in run.processes} if len(run.processes) > 1 else {}
        self.choice.clear()
        self.choice.addItems([printable(name[:80]) for name in self._names.values()])
        for control in self._controls:
            control.setVisible(bool(self._names))
        self._point_at_open_trace()
        self._draw_others()
        self._report(run.problems)

    def _point_at_open_trace(self) -> None:
        if self._session.path in self._names:
            self.choice.setCurrentIndex(list(self._names).index(self._session.path))

    def _draw_others(self) -> None:
        session = self._session
        session.background.cancel("others")
        self._take(({}, []))
        if not (parts := session.parts) or not self.overlay.isChecked():
            return
        others = {file: name for file, name in self._names.items() if file != parts.path}

        def read(job: Job[Found]) -> Found:
            overlays, problems = {}, []
            for done, (file, name) in enumerate(others.items()):

                def progress(fraction: float, done: int = done) -> None:
                    job.progress((done + fraction) / len(others))

                try:
                    overlays[f"{name}, live"] = live_overlay(file, parts.analysis.trace.meta.started, progress)
                except TraceError as error:
                    problems.append(str(error))
            return overlays, problems

        if others:
            session.background.run("others", read, self._take, title="Reading the run's other processes")

    def _take(self, found: Found) -> None:
        (overlays, problems), session = found, self._session
        if overlays or self._drawn:
            session.overlays = {name: each for name, each in session.overlays.items() if name not in self._drawn}
            session.overlays |= overlays
            self._drawn = list(overlays)
            session.filled.emit()
        self._report(problems)

    def _report(self, problems: list[str]) -> None:
        if problems:
            self._session.background.failed.emit(f"{len(problems)} of the run's traces cannot be read. {problems[0]}")
