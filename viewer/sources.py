"""The user's editor and source root: asking for them, remembering them, and opening a frame with them."""

import os

from PySide6.QtCore import QObject, QSettings, Signal
from PySide6.QtWidgets import QFileDialog, QInputDialog, QWidget

from allotrace.analysis.model.sources import ROOT_SETTING
from allotrace.errors import UserError
from allotrace.trace.ids import StackId
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Frame
from allotrace.viewer.editor import default_editor, open_in_editor
from allotrace.viewer.model.source_lookup import find_source
from allotrace.viewer.session.session import Session


class Sources(QObject):
    failed = Signal(str)

    def __init__(self, window: QWidget, session: Session, settings: QSettings | None) -> None:
        super().__init__(window)
        self._window, self._session, self._settings = window, session, settings
        self._editor = self._recall("editor") or default_editor()
        if not os.environ.get(ROOT_SETTING) and os.path.isdir(root := self._recall("source_root")):
            os.environ[ROOT_SETTING] = root
        session.edit_requested.connect(self.edit)

    def _recall(self, key: str) -> str:
        return value if self._settings and isinstance(value := self._settings.value(key), str) else ""

    def _remember(self, key: str, value: str) -> None:
        if self._settings:
            self._settings.setValue(key, value)

    def ask_for_root(self) -> None:
        start = os.environ.get(ROOT_SETTING, "")
        if folder := QFileDialog.getExistingDirectory(self._window, "The program's source on this machine", start):
            os.environ[ROOT_SETTING] = folder
            self._remember("source_root", folder)
            self._session.filled.emit()

    def ask_for_editor(self) -> None:
        prompt = "The command that opens a file, such as code, or gvim --remote +{line} {file}"
        command, is_given = QInputDialog.getText(self._window, "Editor", prompt, text=self._editor)
        if is_given:
            self._editor = command.strip() or default_editor()
            self._remember("editor", command.strip())

    def edit_selection(self) -> None:
        """The selected event's call site; or the selected block's, if the event has nothing to do with it."""
        if (parts := self._session.parts) and (selection := self._session.selection).row != NONE:
            site = parts.analysis.sites.frame(StackId(parts.analysis.events.stack[selection.row]))
            if selection.life and selection.row not in selection.life.rows and not selection.finding:
                site = parts.site_of(selection.block)
            if site:
                self.edit(site)

    def edit(self, frame: Frame) -> None:
        """If the file is not found, this asks where the source is, and stops there."""
        if not (source := self._session.parts and find_source(self._session.parts.analysis, frame)):
            self.ask_for_root()
            return
        if not self._editor:
            self.ask_for_editor()
        try:
            if self._editor:
                open_in_editor(self._editor, source.path, source.line)
        except UserError as error:
            self.failed.emit(str(error))
