"""A moment of a run, and what was live then."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.groupings import UNNAMED, group_blocks
from allotrace.analysis.memory.range_peaks import gather_ranges, peak_row
from allotrace.analysis.model.accounting import HOST, Group
from allotrace.errors import UserError
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE

JSON_GROUPS: Final = 20
CHOICES: Final = "peak, end, failure, an event's number, a time such as 1.5s, step:N, or the name of a range"
_NANOSECONDS: Final = {"s": 1e9, "ms": 1e6, "us": 1e3}


class Moment:
    """Just after one event, on one device: by default the fullest."""

    def __init__(self, analysis: Analysis, row: Row, device: int | None = None) -> None:
        self.analysis, self.row = analysis, row
        self.device = analysis.accounts.fullest if device is None else device
        self.blocks = analysis.accounts.live_at(row, self.device)
        self.bytes = int(analysis.blocks.size[self.blocks].sum())
        self.number = analysis.trace.number(row)
        self._groups: dict[str, list[Group]] = {}

    @cached_property
    def when(self) -> str:
        """`in backward of step 3`, `during libcudf: gather`, or empty."""
        if self.row < 0:  # nothing was ever live
            return ""
        operation = self.analysis.accounts.operations.names_at(np.array([self.row]))[0]
        return ", ".join(filter(None, [self.analysis.steps.describe(self.row), operation and f"during {operation}"]))

    @cached_property
    def by_role(self) -> dict[str, int]:
        return self.analysis.roles.bytes_of(self.blocks)

    def by(self, key: str) -> list[Group]:
        """Empty if the grouping knows nothing of any block."""
        if key not in self._groups:
            groups = group_blocks(self.analysis, self.blocks, key, self.row)
            self._groups[key] = groups if any(group.name != UNNAMED.get(key) for group in groups) else []
        return self._groups[key]

    def to_json(self, keys: list[str]) -> dict[str, Any]:
        groups = {f"by_{key}": listed(self.by(key)) for key in keys}
        return {"device": self.device, "event": self.number, "live_bytes": self.bytes, "when": self.when} | groups


def listed(groups: list[Group]) -> list[dict[str, Any]]:
    return [{"name": g.name, "bytes": g.bytes, "blocks": len(g.blocks)} for g in groups[:JSON_GROUPS]]


def find_moment(analysis: Analysis, text: str) -> Moment:
    """`text` is one of CHOICES. A step or a range stands for its peak."""
    accounts, events = analysis.accounts, analysis.events
    if text == "peak":
        return Moment(analysis, accounts.live().peak_row)
    if text == "end":
        return Moment(analysis, Row(len(events) - 1), accounts.fullest_at_end)
    if text == "failure":
        if not (failures := analysis.failures.unrecovered):
            raise UserError("no request failed for good in this trace, so it has no moment of failure.")
        device = int(events.device[failures[-1].row])
        return Moment(analysis, failures[-1].row, device if device != HOST else None)
    find = _finder(analysis, text, accounts.fullest)
    if analysis.source:
        analysis = analysis.source.look_again(lambda window: keep_moment(window, find(window)))
    return Moment(analysis, find(analysis))


def _finder(analysis: Analysis, text: str, device: int) -> Callable[[Analysis], Row]:
    """Gives the moment's row in a window, or the best so far."""
    steps, last = analysis.steps, analysis.trace.number(len(analysis.events) - 1)

    def peak_of(first: int, last: int) -> Callable[[Analysis], Row]:
        def find(window: Analysis) -> Row:
            begin, end = window.trace.rows_from(np.array([first, last])).tolist()
            window.past.keep(begin, end)
            return peak_row(window.accounts.live(device), begin, end)

        return find

    if re.fullmatch(r"[0-9]{1,18}", text):
        if int(text) > last:
            raise UserError(f"there is no event {text}: the last is {last}.")
        return peak_of(int(text), int(text))
    if time := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?) ?(s|ms|us)", text):
        nanoseconds, end = float(time[1]) * _NANOSECONDS[time[2]], int(analysis.events.time.max(initial=0))
        if nanoseconds > end:
            raise UserError(f"the trace ends before {text}, at {end / 1e9:.3g}s.")
        return lambda window: Row(np.searchsorted(window.events.time, int(nanoseconds), "right") - 1)
    for peak in gather_ranges(analysis):
        if text in (peak.name, peak.name.partition(": ")[2]):
            return peak_of(peak.peak_row, peak.peak_row)
    if step := re.fullmatch(r"step[: ]([0-9]{1,9})", text):
        if not 0 < (number := int(step[1])) <= steps.count:
            raise UserError(f"there is no step {number}: the trace has {steps.count:,}, counted from 1.")
        return peak_of(*steps.bounds[number - 1].tolist())
    raise UserError(f"{text!r} names no moment of this trace. Give {CHOICES}.")


def keep_moment(analysis: Analysis, *rows: int | np.integer) -> None:
    """Carries these rows to the next window, with all the blocks that their allocators could not reuse then."""
    blocks = analysis.blocks
    for row in {int(row) for row in rows if 0 <= row < len(analysis.events)}:
        reclaim = blocks.reclaim[: np.searchsorted(blocks.alloc, np.int32(row), "right")]
        analysis.past.keep(row)
        analysis.past.keep_blocks(np.flatnonzero((reclaim == NONE) | (reclaim > row)))
