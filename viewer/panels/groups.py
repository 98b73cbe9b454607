"""The table of call sites, or of whatever else the blocks are grouped by."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import Qt

from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.units import format_bytes
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.group_totals import GroupTotals
from allotrace.viewer.model.scope import ScopeMemory
from allotrace.viewer.plots.memory import why_no_blocks
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.table import Column, Table, ranks


class Groups(Table):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Groups", 1, Qt.SortOrder.DescendingOrder)
        self._on_show = False
        self._asked: object = None
        self._totals: GroupTotals | None = None
        for signal in (session.filled, session.ranged):
            signal.connect(self.refresh)
        session.renumbered.connect(self._forget)
        self.resorted.connect(self._show)
        self.chosen.connect(
            lambda item: self._totals and navigation.show_block(session, self._totals.groups[item].largest)
        )

    def _forget(self) -> None:
        self._asked = self._totals = None
        self.show_notice("Working…")

    def set_on_show(self, on_show: bool) -> None:
        self._on_show = on_show
        self.refresh()

    def refresh(self) -> None:
        session = self._session
        if not (parts := session.parts) or not (holdings := parts.holdings) or not len(holdings.blocks):
            self._forget()
            self.show_notice(why_no_blocks(session))
            return
        start, stop = session.range_rows
        if self._on_show and self._asked != (holdings, start, stop):
            self._asked = (holdings, start, stop)
            session.background.run(
                "groups", lambda _: GroupTotals.of(parts.analysis, holdings, start, stop), self._take
            )

    def _take(self, totals: GroupTotals) -> None:
        self._totals = totals
        self._show()

    def _show(self) -> None:
        if (parts := self._session.parts) and parts.holdings and (totals := self._totals):
            columns = self._columns(parts, parts.holdings, totals)
            items = self.order()(columns, range(len(totals.groups)))
            self.show_items(columns, items, f"Nothing was live in {self._session.range_text or 'the trace'}.")

    def _columns(self, parts: Parts, holdings: ScopeMemory, totals: GroupTotals) -> list[Column]:
        names = [group.name for group in totals.groups]
        largest = np.array([group.largest for group in totals.groups], np.int32)
        files = [frame.file if (frame := parts.site_of(block)) else "" for block in largest.tolist()]

        def amount(title: str, values: NDArray[Any]) -> Column:
            return Column(
                title, max(len(title) - 2, 14), lambda item: format_bytes(int(values[item])), values.__getitem__, True
            )

        def swatch(item: int) -> str:
            return self._session.theme.bands[int(holdings.colour[largest[item]])]

        counts, is_part = totals.allocations, self._session.range_text.startswith("the loaded")
        return [
            Column(
                GROUPINGS[holdings.grouping].capitalize(),
                44,
                names.__getitem__,
                ranks(names).__getitem__,
                swatch=swatch,
            ),
            amount("Live at the peak" if self._session.has_peak else "At the part's peak", totals.at_peak),
            amount("At the part's end" if is_part else "Live at the end", totals.at_end),
            Column("Allocations", 11, lambda item: f"{counts[item]:,}", counts.__getitem__, True),
            amount("Allocated in the part" if is_part else "Allocated in all", totals.allocated),
            amount("Largest block", parts.analysis.blocks.size[largest]),
            Column("Its file", 20, files.__getitem__, ranks(files).__getitem__),
        ]
