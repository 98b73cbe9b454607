"""The viewer's window: the workspace, with its menus."""

from PySide6.QtGui import QAction

from allotrace.viewer.menus import Menus
from allotrace.viewer.workspace import Workspace


class Window(Workspace):
    def add_menus(self) -> dict[str, QAction]:
        self.menus = Menus(self)
        return self.menus.actions
