"""The table of the blocks that are live at the cursor."""

from collections.abc import Callable
from typing import Final

import numpy as np
from PySide6.QtCore import Qt, QTimer

from allotrace.analysis import Analysis
from allotrace.analysis.model.names import Names
from allotrace.terminal import plural
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.scope import ScopeMemory
from allotrace.viewer.model.search import search_blocks
from allotrace.viewer.panels.page import Caption, Page
from allotrace.viewer.plots.memory import why_no_blocks
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.controls import search_field
from allotrace.viewer.widgets.table import Column, Table, ranks

WIDTHS: Final = {"Role": 11, "Shape": 30, "Module": 22, "Holder": 24}


def _texts(analysis: Analysis, row: Row) -> dict[str, Names]:
    """The columns of which the trace knows anything."""
    tensors = analysis.tensors
    texts = zip(
        WIDTHS, (analysis.roles.names, tensors.shape, tensors.module, analysis.holders.paths_at(row)), strict=True
    )
    return {title: names for title, names in texts if names.codes.any()}


def _columns(session: Session, parts: Parts, holdings: ScopeMemory, texts: dict[str, Names]) -> list[Column]:
    analysis, table = parts.analysis, parts.analysis.blocks

    def named(title: str, characters: int, codes: Callable[[Rows], Rows], name: Callable[[int], str]) -> Column:
        def key(blocks: Rows) -> Rows:
            used, which = np.unique(codes(blocks), return_inverse=True)
            return ranks([name(code) for code in used.tolist()])[which]

        return Column(title, characters, lambda block: name(int(codes(np.array([block]))[0])), key)

    def swatch(block: int) -> str:
        return session.theme.bands[int(holdings.colour[block])]

    def freed(block: int) -> str:
        if table.free[block] == NONE:
            return "not yet" if analysis.trace.meta.ends_early else "never"
        return f"{analysis.trace.number(table.free[block]):,}"

    digits = max(len(f"{analysis.trace.number(len(analysis.events) - 1):,}"), 7)

    return [
        Column("Size", 11, lambda block: format_bytes(int(table.size[block])), table.size.__getitem__, True, swatch),
        *(
            named(title, WIDTHS[title], names.codes.__getitem__, names.texts.__getitem__)
            for title, names in texts.items()
        ),
        named("Call site", 22, analysis.accounts.sites_of, analysis.sites.name),  # type: ignore[arg-type]
        Column("Made", digits, lambda block: f"{analysis.trace.number(table.alloc[block]):,}", None, True),
        Column("Freed", digits, freed, lambda blocks: table.free[blocks].view(np.uint32), True),
    ]


class LiveBlocks(Page):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.query, self.caption = search_field("Search: >1MiB, a file, a shape, a holder"), Caption()
        self.table = Table(session, "Live blocks", 0, Qt.SortOrder.DescendingOrder)
        self.lay_out(self.table, (self.query, 2), (self.caption, 3))
        self.setFocusProxy(self.table)
        typing = QTimer(self, singleShot=True, interval=200)
        self.query.textChanged.connect(lambda: typing.start())
        changes = (session.filled, session.selected, session.ranged, self.table.resorted)
        for signal in (*changes, typing.timeout, self.query.returnPressed):
            signal.connect(self.refresh)
        session.renumbered.connect(lambda: self._say("Working…"))
        # The cursor stays, and with it the table.
        self.table.chosen.connect(lambda block: session.select(session.cursor, BlockId(block)))

    def _say(self, notice: str) -> None:
        self._asked = None
        self.caption.say("")
        self.table.show_notice(notice)

    def refresh(self) -> None:
        session, header = self._session, self.table.horizontalHeader()
        if not (parts := session.parts) or not (holdings := parts.holdings) or not len(holdings.blocks):
            self._say(why_no_blocks(session))
            return
        row, when, query = session.cursor, session.cursor_text, self.query.text().strip()
        if not self.is_new(holdings, row, query, header.sortIndicatorSection(), header.sortIndicatorOrder()):
            self.table.follow(session.selection.block)
            return
        order = self.table.order()

        def find(_: object) -> tuple[list[Column], Rows | range]:
            texts = _texts(parts.analysis, row)
            columns = _columns(session, parts, holdings, texts)
            return columns, order(columns, search_blocks(parts.analysis, holdings.live_at(row), query, texts.values()))

        def show(found: tuple[list[Column], Rows | range]) -> None:
            (columns, blocks), which = found, " and matching" if query else ""
            size = int(parts.analysis.blocks.size[blocks].sum())
            self.caption.say(f"Live at {when}{which}: {format_bytes(size)} in {plural(len(blocks), 'block')}")
            self.table.show_items(columns, blocks, f"No block is live at {when}{which}.")
            self.table.follow(session.selection.block)

        session.background.run("blocks", find, show, self._say)
