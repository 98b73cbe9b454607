"""The terminal's screen: a table of the processes, and the details of the one under the cursor."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual import on
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.message import Message
from textual.widgets import DataTable, Footer, Static

from allotrace.live.status import Status
from allotrace.live.text import ALIGNMENTS, COLUMNS, render_details, rows_of
from allotrace.terminal import printable


def _cells(row: Sequence[str]) -> list[Text]:
    sides = zip(row, ALIGNMENTS, strict=True)
    return [Text(printable(cell), justify="right" if side == ">" else "left") for cell, side in sides]


class _Refreshed(Message):
    def __init__(self, result: list[Status] | Exception) -> None:
        super().__init__()
        self.result = result


class Top(App[Exception]):
    """It returns the error that ended it, if any."""

    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q", "quit", "Quit"),
        ("tab", "focus_next", "Processes or details"),
        ("p", "pause", "Pause"),
        ("ctrl+c", "quit", ""),
    ]
    CSS = "DataTable { height: auto; max-height: 40%; } VerticalScroll { height: 1fr; padding: 1 1 0 1; }"

    def __init__(self, read: Callable[[], list[Status]], interval: float, top: int) -> None:
        super().__init__()
        self._read, self._interval, self._top = read, interval, top
        self._has_closed, self._is_paused = threading.Event(), False
        self._by_row: list[Status] = []
        self._table: DataTable[Text] = DataTable(cursor_type="row")
        self._details = Static(Text("Reading…"))

    def compose(self) -> ComposeResult:
        yield self._table
        yield VerticalScroll(self._details)
        yield Footer()

    def on_mount(self) -> None:
        self._table.add_columns(*_cells(COLUMNS))
        # Not one of Textual's workers, for which quitting would wait while a long trace is read.
        threading.Thread(target=self._keep_reading, daemon=True).start()

    def on_unmount(self) -> None:
        self._has_closed.set()

    def _keep_reading(self) -> None:
        try:
            while True:
                began = time.monotonic()
                self.post_message(_Refreshed(self._read()))
                if self._has_closed.wait(max(self._interval - (time.monotonic() - began), self._interval / 4)):
                    return
        except Exception as error:
            self.post_message(_Refreshed(error))

    @on(_Refreshed)
    def _show(self, message: _Refreshed) -> None:
        if isinstance(message.result, Exception):
            self.exit(message.result)
        elif not self._is_paused:
            rows = [(status, row) for status in message.result for row in rows_of(status)]
            self._by_row, table = [status for status, _ in rows], self._table
            cursor, scroll = table.cursor_row, table.scroll_y
            table.clear()
            table.add_rows(_cells(row) for _, row in rows)
            table.move_cursor(row=cursor, scroll=False)
            table.scroll_y = table.scroll_target_y = scroll
            self._show_details()

    @on(DataTable.RowHighlighted)
    def _show_details(self) -> None:
        if self._table.cursor_row < len(self._by_row):
            self._details.update(render_details(self._by_row[self._table.cursor_row], self._top))

    def action_pause(self) -> None:
        """Only the screen pauses, so that nothing is missed under a size cap."""
        self._is_paused = not self._is_paused
        self.notify("Paused" if self._is_paused else "Going on", timeout=2)
