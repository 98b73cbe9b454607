"""What `allotrace summary --json` printed, in this release or an earlier one, read back as one side of a diff."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from allotrace.errors import TraceError
from allotrace.multiprocess.peaks import Estimate, Peaks
from allotrace.multiprocess.process_summary import Holder
from allotrace.trace.stacks import Frame

_Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


@dataclass
class _Site:
    name: str
    bytes: _Count
    blocks: _Count = 0


@dataclass
class _AtPeak:
    by_site: list[_Site] = field(default_factory=list)


@dataclass
class _Pool:
    device: int | None  # None for pinned host memory
    peak_reserved_bytes: _Count | None


@dataclass
class _Card:
    processes: list[str]
    peak_reserved_bytes: _Count | None


@dataclass
class SavedSummary:
    """That of one process, or of a run, which has `processes` and `cards`."""

    peak_live_bytes: _Count
    peak_reserved_bytes: _Count | None = None
    complete: bool = True
    name: str = ""
    peak: _AtPeak | None = None
    pools: list[_Pool] | None = None
    notices: list[str] = field(default_factory=list)
    processes: "list[SavedSummary]" = field(default_factory=list)
    cards: list[_Card] | None = None  # the fullest first
    unreadable: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return self.unreadable

    @property
    def peaks(self) -> Peaks:
        return Peaks(self.peak_live_bytes, self._reserved())

    def _reserved(self) -> Estimate | None:
        if self.cards is not None:
            sizes = [card.peak_reserved_bytes for card in self.cards]
            return None if None in sizes else Estimate.exactly(max(filter(None, sizes), default=0))
        if self.peak_reserved_bytes is not None:
            return Estimate.exactly(self.peak_reserved_bytes)
        if self.pools is None:
            return None
        by_device: dict[int, list[int]] = {}
        for pool in self.pools:
            if pool.device is not None:
                if pool.peak_reserved_bytes is None:
                    return None
                by_device.setdefault(pool.device, []).append(pool.peak_reserved_bytes)
        # The first release gave only each pool's peak. Those may come at different times, and one may lie in another.
        least = max([self.peak_live_bytes, *map(max, by_device.values())])
        return Estimate(least, max([least, *map(sum, by_device.values())]))

    @property
    def _on_fullest_card(self) -> "list[SavedSummary]":
        if self.cards is None:
            return [self]
        return [process for card in self.cards[:1] for process in self.processes if process.name in card.processes]

    @property
    def holders(self) -> list[Holder]:
        """The call sites at the peak. A summary lists only the largest."""
        sites = [site for process in self._on_fullest_card if process.peak for site in process.peak.by_site]
        return [Holder(site.name, site.bytes, site.blocks, _frame_named(site.name)) for site in sites]

    @property
    def unlisted_bytes(self) -> int:
        """What the sites that are not among `holders` held."""
        peaks = sum(process.peak_live_bytes for process in self._on_fullest_card)
        return max(peaks - sum(holder.bytes for holder in self.holders), 0)

    @property
    def limits(self) -> list[str]:
        limits = list(dict.fromkeys(notice for each in (self, *self.processes) for notice in each.notices))
        limits += [f"Left out: {problem}" for problem in self.unreadable]
        return limits if self.complete else [*limits, "The summary is of an incomplete trace."]


def parse_summary(text: str, path: Path) -> SavedSummary:
    try:
        return msgspec.json.decode(text, type=SavedSummary)
    except (msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{path} is not a summary as `allotrace summary --json` prints it: {error}") from None


def _frame_named(name: str) -> Frame | None:
    match = re.fullmatch(r"([^:]+):([0-9]{1,9}) in (.+)", name)
    return Frame(match[1], int(match[2]), match[3]) if match else None
