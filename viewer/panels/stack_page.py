"""What the flame graph and the bottom-up tree share: the blocks that are live at the cursor, by stack."""

from PySide6.QtWidgets import QCheckBox, QWidget

from allotrace.analysis.memory.call_tree import CallNode, call_tree
from allotrace.terminal import plural
from allotrace.units import format_bytes
from allotrace.viewer.panels.page import Caption, Page
from allotrace.viewer.plots.memory import why_no_blocks
from allotrace.viewer.session.session import Session


class StackPage(Page):
    def __init__(self, session: Session, body: QWidget) -> None:
        super().__init__(session)
        self.caption, self.fold = Caption(), QCheckBox("Fold library frames")
        self.fold.setChecked(True)
        self.lay_out(body, (self.caption, 1), (self.fold, 0))
        for signal in (session.filled, session.selected, session.ranged, self.fold.toggled):
            signal.connect(self.refresh)
        session.renumbered.connect(lambda: self._say("Working…"))

    def arrange(self, root: CallNode) -> CallNode:
        """This runs on a job's thread."""
        return root

    def show_tree(self, root: CallNode | None, notice: str) -> None:
        raise NotImplementedError

    def _say(self, notice: str) -> None:
        self._asked = None
        self.caption.say("")
        self.show_tree(None, notice)

    def refresh(self) -> None:
        session, fold = self._session, self.fold.isChecked()
        if not (parts := session.parts) or not (holdings := parts.holdings) or not len(holdings.blocks):
            self._say(why_no_blocks(session))
            return
        if not any(parts.analysis.trace.stacks.frames):
            self._say("This file has no call stacks, so memory cannot be traced to code.")
            return
        row, when = session.cursor, session.cursor_text

        def build(_: object) -> CallNode:
            return self.arrange(call_tree(parts.analysis, holdings.live_at(row), fold))

        def show(root: CallNode) -> None:
            self.caption.say(f"Live at {when}: {format_bytes(root.bytes)} in {plural(root.count, 'block')}")
            self.show_tree(root, f"Nothing is live at {when}.")

        if self.is_new(holdings, row, fold):
            session.background.run(type(self).__name__, build, show)
