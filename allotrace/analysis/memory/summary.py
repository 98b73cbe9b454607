"""Where the memory went: the figures of `allotrace summary`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.moments import JSON_GROUPS, Moment, find_moment, listed
from allotrace.analysis.memory.paging import Paging
from allotrace.analysis.memory.private_pools import PoolPart, pool_parts
from allotrace.analysis.memory.range_peaks import RangePeak, range_peaks
from allotrace.analysis.memory.savings import savings
from allotrace.analysis.memory.transfers import Traffic, Usage
from allotrace.analysis.model.accounting import HOST, Group
from allotrace.trace.ids import PoolId, Row
from allotrace.trace.schema import Flag
from allotrace.trace.trace import Trace

IMPORTED: Final = ("rmm-log", "torch-snapshot", "torch-profile")
JSON_GROUPINGS: Final = ("role", "module", "site", "holder", "library", "operation", "mark")


@dataclass(frozen=True)
class Totals:
    events: int
    allocations: int
    failed_allocations: int
    peak_live_bytes: int
    live_at_exit_bytes: int
    complete: bool


class PoolFigures(NamedTuple):
    device: int
    pool: PoolId
    peak_live: int
    peak_reserved: int | None  # None when the trace does not show the pool's slabs
    live_at_peak: int  # this and the next are at the peak of the pool's device
    reserved_at_peak: int | None
    lent_at_peak: int


class Trend(NamedTuple):
    floors: list[int]  # the least that was live in each quarter of the allocations
    grown: list[tuple[str, int]]  # call sites, and the bytes they gained from the second floor to the last


class Chart(NamedTuple):
    """The fullest device, in the order of events."""

    live: NDArray[np.int64]
    reserved: NDArray[np.int64]
    first_row: Row
    rows: int


class MemorySummary:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.accounts = analysis.accounts
        self._usage = Usage(analysis)

    @cached_property
    def totals(self) -> Totals:
        events, meta, accounts = self.analysis.events, self.analysis.trace.meta, self.accounts
        # The rows that an importer adds, to introduce streams and older blocks, were not in the file.
        # Nor are those before a part's first event in the part.
        added = np.count_nonzero(
            events.has(Flag.IMPLICIT, slice(None if meta.source in IMPORTED else meta.first_event))
        )
        return Totals(
            len(events) - int(added),
            int(np.count_nonzero(accounts.is_new)),
            len(self.analysis.failures.seen),
            accounts.live().peak,
            max((accounts.live(device).final for device in accounts.devices), default=0),
            meta.complete,
        )

    @cached_property
    def peak(self) -> Moment:
        return Moment(self.analysis, self.accounts.live().peak_row)

    @cached_property
    def at_peak(self) -> dict[str, list[Group]]:
        marks = self.accounts.by_mark(self.peak.blocks) if len(self.accounts.marks) else []
        return {"site": self.peak.by("site"), "library": self.peak.by("library"), "mark": marks}

    @cached_property
    def ranges(self) -> list[RangePeak]:
        """The user's ranges and libraries' operations together, the greatest rise first."""
        live, kinds = self.accounts.live(), (self.accounts.marks, self.accounts.operations)
        return sorted((peak for ranges in kinds for peak in range_peaks(live, ranges)), key=lambda peak: -peak.rise)

    @cached_property
    def pools(self) -> list[PoolFigures]:
        accounts, figures = self.accounts, []
        for device in [*accounts.devices, HOST]:
            row = (accounts.live(device) if accounts.live(device).peak else accounts.reserved(device)).peak_row
            for pool in accounts.pools(device):
                live, reserved = accounts.live(device, pool), accounts.reserved(device, pool)
                known = not pool or accounts.has_slabs(device, pool) or accounts.reported_reserve(device) is not None
                peak, then = (reserved.peak, reserved.at(row)) if known else (None, None)
                figures.append(
                    PoolFigures(device, pool, live.peak, peak, live.at(row), then, accounts.lent(device, pool).at(row))
                )
        return figures

    @property
    def lacks_slabs(self) -> bool:
        """Whether some pool's slabs are not in the trace, so that more was reserved than it shows."""
        return any(pool.peak_reserved is None and pool.device != HOST for pool in self.pools)

    @cached_property
    def trend(self) -> Trend | None:
        """Steps come and go, so growth shows in what stays between them. The first quarter is left to set-up."""
        accounts = self.accounts
        rows = self.analysis.blocks.alloc[accounts.is_new & (accounts.place == accounts.fullest)]
        if len(rows) < 40:
            return None
        quarters = [Row(part[accounts.live().sample(part - 1).argmin()] - 1) for part in np.array_split(rows, 4)]
        gains: Counter[str] = Counter()
        for sign, row in ((-1, quarters[1]), (1, quarters[3])):
            for group in accounts.by_site(accounts.live_at(row)):
                gains[group.name] += sign * group.bytes
        return Trend([accounts.live().at(row) for row in quarters], (+gains).most_common())

    @cached_property
    def traffic(self) -> list[Traffic]:
        return list(self._usage.traffic())

    @cached_property
    def unprefetched(self) -> list[Group]:
        return self.accounts.by_site(self._usage.unprefetched())

    @cached_property
    def unused_prefetches(self) -> list[tuple[str, int, int]]:
        """Call sites with their bytes and counts, largest first."""
        rows, events = self._usage.unused_prefetches(), self.analysis.events
        sites = self.analysis.sites.site[events.stack[rows]]
        sites, which, counts = np.unique(sites, return_inverse=True, return_counts=True)
        sizes = np.bincount(which, events.size[rows].astype(float))
        found = zip(map(self.accounts.site_name, sites.tolist()), map(int, sizes), counts.tolist(), strict=True)
        return sorted(found, key=lambda site: -site[1])

    def chart(self, columns: int) -> Chart | None:
        """The axis counts events: by the clock, loading and compiling would take up most of a short run's chart."""
        events, accounts = self.analysis.events, self.accounts
        if not accounts.reserved().peak or self.totals.events < 2:
            return None
        first = Row(events.has(Flag.IMPLICIT).argmin())
        starts = first + np.arange(columns + 1) * (len(events) - first) // columns
        wide = np.append(np.unique(starts[:-1]), len(events))
        spread = np.searchsorted(wide, starts[:-1])
        live, reserved = (curve.envelope(wide)[1][spread] for curve in (accounts.live(), accounts.reserved()))
        live[0] = max(live[0], accounts.live().at(first - 1))
        return Chart(live, reserved, first, len(events) - first)

    def to_json(self, at: str | None = None, by: Sequence[str] = ()) -> dict[str, Any]:
        """`at` adds a moment, as `find_moment` takes it, and `by` adds groupings."""
        accounts, meta = self.accounts, self.analysis.trace.meta
        keys = list(dict.fromkeys([*JSON_GROUPINGS, *by]))

        def moment(then: Moment) -> dict[str, Any]:
            return then.to_json(keys) | {"savings": [saving._asdict() for saving in savings(then)]}

        def part(each: PoolPart) -> dict[str, Any]:
            return {"name": each.name, "peak_live_bytes": each.live.peak, "peak_reserved_bytes": each.reserved.peak}

        def pool(figures: PoolFigures) -> dict[str, Any]:
            return {
                "name": str(meta.pools[figures.pool]),
                "device": None if figures.device == HOST else figures.device,
                "peak_live_bytes": figures.peak_live,
                "peak_reserved_bytes": figures.peak_reserved,
            } | ({"parts": list(map(part, parts))} if (parts := pool_parts(self.analysis, *figures[:2])) else {})

        peak = moment(self.peak) | {f"by_{key}": listed(groups) for key, groups in self.at_peak.items()}
        reserved = (accounts.reserved(device).peak for device in accounts.devices)
        return {
            **asdict(self.totals),
            "peak_reserved_bytes": None if self.lacks_slabs else max(reserved, default=0),
            "peak_by_role": self.peak.by_role,
            "roles_are_recorded": self.analysis.roles.are_recorded,
            "live_at_exit_device": accounts.fullest_at_end,
            "steps": self.analysis.steps.count,
            "peak": peak if accounts.live().peak else None,
            **({"at": moment(find_moment(self.analysis, at))} if at is not None else {}),
            "ranges": [
                {"name": name, "count": times, "rise_bytes": rise, "peak_live_bytes": size, "event": row}
                for name, times, rise, size, row in self.ranges[:JSON_GROUPS]
            ],
            "pools": [pool(figures) for figures in self.pools],
            "copied_bytes": {traffic.direction.replace(" ", "_"): traffic.bytes for traffic in self.traffic},
            "unprefetched": listed(self.unprefetched),
            "unused_prefetches": [
                {"name": site, "bytes": size, "prefetches": count}
                for site, size, count in self.unused_prefetches[:JSON_GROUPS]
            ],
            **({"paging": paging.to_json()} if (paging := Paging.of(self.analysis, JSON_GROUPS)) else {}),
            "notices": meta.notices,
        }


def summary_json(trace: Trace, at: str | None = None, by: Sequence[str] = ()) -> dict[str, Any]:
    return MemorySummary(Analysis(trace)).to_json(at, by)
