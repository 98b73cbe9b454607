"""A moment of a run, and what was live then."""

import re
from functools import cached_property
from typing import Any, Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.groupings import UNNAMED, group_blocks
from allotrace.analysis.memory.range_peaks import peak_row, range_peaks
from allotrace.analysis.model.accounting import HOST, Group
from allotrace.errors import UserError
from allotrace.trace.ids import Row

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
        return {"device": self.device, "event": self.row, "live_bytes": self.bytes, "when": self.when} | groups


def listed(groups: list[Group]) -> list[dict[str, Any]]:
    return [{"name": g.name, "bytes": g.bytes, "blocks": len(g.blocks)} for g in groups[:JSON_GROUPS]]


def find_moment(analysis: Analysis, text: str) -> Moment:
    """`text` is one of CHOICES. A step or a range stands for its peak."""
    accounts, events, steps = analysis.accounts, analysis.events, analysis.steps
    live, last = accounts.live(), len(events) - 1
    if text == "peak":
        return Moment(analysis, live.peak_row)
    if text == "end":
        return Moment(analysis, Row(last), accounts.fullest_at_end)
    if text == "failure":
        if not (failures := analysis.failures.unrecovered):
            raise UserError("no request failed for good in this trace, so it has no moment of failure.")
        device = int(events.device[failures[-1].row])
        return Moment(analysis, failures[-1].row, device if device != HOST else None)
    if re.fullmatch(r"[0-9]{1,18}", text):
        if int(text) > last:
            raise UserError(f"there is no event {text}: the last is {last}.")
        return Moment(analysis, Row(text))
    if time := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?) ?(s|ms|us)", text):
        nanoseconds, end = float(time[1]) * _NANOSECONDS[time[2]], int(events.time.max(initial=0))
        if nanoseconds > end:
            raise UserError(f"the trace ends before {text}, at {end / 1e9:.3g}s.")
        return Moment(analysis, Row(np.searchsorted(events.time, int(nanoseconds), "right") - 1))
    for peak in (*range_peaks(live, accounts.marks), *range_peaks(live, accounts.operations)):
        if text in (peak.name, peak.name.partition(": ")[2]):
            return Moment(analysis, peak.peak_row)
    if step := re.fullmatch(r"step[: ]([0-9]{1,9})", text):
        if not 0 < (number := int(step[1])) <= steps.count:
            raise UserError(f"there is no step {number}: the trace has {steps.count:,}, counted from 1.")
        end = int(steps.last[steps.step == number][-1])
        return Moment(analysis, peak_row(live, int(steps.starts[number - 1]), end))
    raise UserError(f"{text!r} names no moment of this trace. Give {CHOICES}.")
