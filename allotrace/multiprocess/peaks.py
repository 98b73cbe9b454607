"""A run's peaks, and the limits that `check`, `diff` and pytest hold them to."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Final, NamedTuple

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.compat import Self
from allotrace.multiprocess.process_summary import Holder
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.units import format_bytes

LISTED_HOLDERS: Final = 3
RESERVED_UNKNOWN: Final = "does not show what its pools reserved"


class Estimate(NamedTuple):
    """A number of bytes that is known to lie between two bounds."""

    least: int
    most: int

    @classmethod
    def exactly(cls, size: int) -> Self:
        return cls(size, size)

    @property
    def exact(self) -> int | None:
        return self.least if self.least == self.most else None

    def __str__(self) -> str:
        return " to ".join(dict.fromkeys(map(format_bytes, self)))


class Peaks(NamedTuple):
    """Each is that of the card where it is highest."""

    live: int
    reserved: Estimate | None  # None when a pool's slabs are not in the trace

    @classmethod
    def of(cls, run: RunSummary) -> Self:
        reserved = Estimate.exactly(max((card.reserved.peak for card in run.cards), default=0))
        return cls(run.totals.peak_live_bytes, None if any(card.lacks_slabs for card in run.cards) else reserved)


def holders_at_peak(run: RunSummary) -> list[Holder]:
    """The call sites of the processes on the fullest card, each process at its own peak."""
    users = run.cards[0].users if run.cards else []
    return [holder for process in run.summaries if process.name in users for holder in process.holders["site"]]


@dataclass(frozen=True)
class Allowance:
    """How far a peak may grow: by some bytes, or by a share of what it was."""

    text: str  # as the user wrote it
    bytes: int = 0
    share: Fraction = Fraction(0)

    def is_exceeded(self, before: Estimate | None, after: Estimate | None) -> bool | None:
        """None when what is known of the two peaks leaves it open."""
        if before is None or after is None:
            return None
        least, most = (size + size * self.share + self.bytes for size in before)
        return True if after.least > most else False if after.most <= least else None


@dataclass(frozen=True)
class PeakLimit:
    """An absolute budget, with the peak that is held to it."""

    measure: str  # live or reserved
    limit: int
    peak: int | None  # None when the trace does not show it
    holders: Sequence[Holder] = ()

    @property
    def is_exceeded(self) -> bool:
        return self.peak is not None and self.peak > self.limit

    def lines(self) -> list[str]:
        limit = format_bytes(self.limit)
        if self.peak is None:
            return [f"The budget of {limit} reserved was not checked: the trace {RESERVED_UNKNOWN}."]
        peak = f"Peak {self.measure} is {format_bytes(self.peak)}"
        if not self.is_exceeded:
            return [f"{peak}, within the budget of {limit}."]
        largest = sorted(self.holders, key=lambda holder: -holder.bytes)[:LISTED_HOLDERS]
        return [
            f"{peak}, which is {format_bytes(self.peak - self.limit)} over the budget of {limit}.",
            *(f"  {format_bytes(holder.bytes)} from {holder.name}" for holder in largest),
        ]

    def to_json(self) -> dict[str, Any]:
        exceeded = None if self.peak is None else self.is_exceeded
        return {"measure": self.measure, "limit_bytes": self.limit, "peak_bytes": self.peak, "exceeded": exceeded}


def limit_peaks(run: RunSummary, max_live: int | None, max_reserved: int | None) -> list[PeakLimit]:
    peaks, limits = Peaks.of(run), []
    if max_live is not None:
        limits.append(PeakLimit("live", max_live, peaks.live, _by_name(holders_at_peak(run))))
    if max_reserved is not None:
        limits.append(PeakLimit("reserved", max_reserved, peaks.reserved.exact if peaks.reserved else None))
    return limits


def limit_later_blocks(analysis: Analysis, first_row: int, max_live: int) -> PeakLimit:
    """For the blocks that were allocated from this row on, on the device where they take most."""
    accounts, blocks = analysis.accounts, analysis.blocks
    is_later = accounts.is_new & (blocks.alloc >= first_row)
    by_device = [np.flatnonzero(is_later & (accounts.place == device)) for device in accounts.devices or [0]]
    ours, curve = max(((some, accounts.curve_of(some)) for some in by_device), key=lambda pair: pair[1].peak)
    groups = accounts.by_site(ours[blocks.is_held_after(curve.peak_row, ours)])
    return PeakLimit("live", max_live, curve.peak, [Holder(g.name, g.bytes, len(g.blocks)) for g in groups])


def _by_name(holders: list[Holder]) -> list[Holder]:
    """Processes that share a card have the same call sites."""
    totals: dict[str, Holder] = {}
    for holder in holders:
        total = totals.get(holder.name, Holder(holder.name, 0, 0))
        totals[holder.name] = Holder(holder.name, total.bytes + holder.bytes, total.blocks + holder.blocks)
    return list(totals.values())
