"""The table of call sites."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import Qt

from allotrace.analysis.memory.site_totals import SiteTotals
from allotrace.trace.ids import Row
from allotrace.units import format_bytes
from allotrace.viewer.model.document import Parts
from allotrace.viewer.model.scope import OTHER_SITES, ScopeMemory
from allotrace.viewer.plots.memory import why_no_blocks
from allotrace.viewer.session import navigation
from allotrace.viewer.session.session import Session
from allotrace.viewer.widgets.table import Column, Table, ranks


class Sites(Table):
    """With a range selected, it counts only the blocks allocated in that range."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, "Call sites", 1, Qt.SortOrder.DescendingOrder)
        self._on_show = False
        self._asked: object = None
        self._totals: SiteTotals | None = None
        for signal in (session.filled, session.ranged):
            signal.connect(self.refresh)
        session.opened.connect(self._forget)
        self.resorted.connect(self._show)
        self.chosen.connect(
            lambda item: self._totals and navigation.show_block(session, int(self._totals.largest[item]))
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
            rows = [Row(holdings.live.highest(np.array([start, stop]))[0][0]), Row(stop - 1)]
            session.background.run(
                "sites", lambda _: SiteTotals.of(parts.analysis, holdings.allocated_in(start, stop), rows), self._take
            )

    def _take(self, totals: SiteTotals) -> None:
        self._totals = totals
        self._show()

    def _show(self) -> None:
        if (parts := self._session.parts) and parts.holdings and (totals := self._totals):
            columns = self._columns(parts, parts.holdings, totals)
            self.show_items(
                columns, self.sorter(columns)(range(len(totals.site))), "Nothing was allocated in the selected range."
            )

    def _columns(self, parts: Parts, holdings: ScopeMemory, totals: SiteTotals) -> list[Column]:
        names = [parts.analysis.sites.name(site) for site in totals.site.tolist()]
        frames = parts.analysis.trace.stacks.frames
        files = [frames[site].file if site >= 0 else "" for site in totals.site.tolist()]

        def amount(title: str, values: NDArray[Any]) -> Column:
            return Column(title, 15, lambda item: format_bytes(int(values[item])), values.__getitem__, True)

        def swatch(item: int) -> str:
            return self._session.theme.bands[holdings.band_of_site.get(int(totals.site[item]), OTHER_SITES)]

        return [
            Column("Call site", 38, names.__getitem__, ranks(names).__getitem__, swatch=swatch),
            amount("Live at the peak", totals.live[0]),
            amount("Live at the end", totals.live[1]),
            Column("Allocations", 12, lambda item: f"{totals.count[item]:,}", totals.count.__getitem__, True),
            amount("Allocated in all", totals.bytes),
            amount("Largest block", parts.analysis.blocks.size[totals.largest]),
            Column("File", 30, files.__getitem__, ranks(files).__getitem__),
        ]
