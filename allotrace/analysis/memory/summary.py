"""Where the memory went: the figures of `allotrace summary`."""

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
from allotrace.analysis.memory.range_peaks import RangePeak, gather_ranges
from allotrace.analysis.memory.savings import savings
from allotrace.analysis.memory.transfers import Traffic, Usage
from allotrace.analysis.memory.trend import Trend as Trend
from allotrace.analysis.memory.trend import find_trend, gather_lows
from allotrace.analysis.model.accounting import HOST, Group
from allotrace.arrays import append
from allotrace.trace.ids import PoolId, Row, SiteId
from allotrace.trace.schema import NONE, Flag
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

    def gather(self, *chart_columns: int) -> None:
        """Adds a window of a long trace to the running figures. Only charts of these widths can be drawn later."""
        _ = self._counts, self.traffic, self.ranges, self.unprefetched, self.unused_prefetches
        gather_lows(self.analysis)
        for columns in chart_columns:
            self._gather_chart(columns)

    @cached_property
    def _counts(self) -> tuple[int, int]:
        """Of events and allocations."""
        events, meta, past = self.analysis.events, self.analysis.trace.meta, self.analysis.past
        # The rows that an importer adds, to introduce streams and older blocks, were not in the file.
        # Nor are those before a part's first event in the part.
        start = meta.first_event if past.is_whole else self.analysis.trace.rows_from(np.array([meta.first_event]))[0]
        added = events.has(Flag.IMPLICIT, slice(past.first_new, None if meta.source in IMPORTED else start))
        made = self.accounts.is_new[self.analysis.blocks.first_new :]
        count = len(events) - past.first_new - np.count_nonzero(added)
        return past.tally("events", count), past.tally("allocations", np.count_nonzero(made))

    @cached_property
    def totals(self) -> Totals:
        meta, accounts = self.analysis.trace.meta, self.accounts
        return Totals(
            *self._counts,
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
        return sorted(gather_ranges(self.analysis), key=lambda peak: -peak.rise)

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
        return find_trend(self.analysis)

    @cached_property
    def traffic(self) -> list[Traffic]:
        return list(self._usage.traffic())

    @cached_property
    def unprefetched(self) -> list[Group]:
        """Of a long trace, only how many blocks each has is known."""
        blocks = self._usage.unprefetched()
        if self.analysis.past.is_whole:
            return self.accounts.by_site(blocks)
        totals = self._by_site("unprefetched", self.accounts.sites_of(blocks), self.analysis.blocks.size[blocks])
        return [Group(name, size, np.broadcast_to(NONE, count), NONE) for name, size, count in totals]

    @cached_property
    def unused_prefetches(self) -> list[tuple[str, int, int]]:
        """Call sites with their bytes and counts, largest first."""
        rows, events = self._usage.unused_prefetches(), self.analysis.events
        return self._by_site("unused prefetches", self.analysis.sites.site[events.stack[rows]], events.size[rows])

    def _by_site(self, name: str, sites: NDArray[np.int32], sizes: NDArray[Any]) -> list[tuple[str, int, int]]:
        totals = dict(self.analysis.past.before(name, dict[SiteId, tuple[int, int]]()))
        sites, which, counts = np.unique(sites, return_inverse=True, return_counts=True)
        for site, size, count in zip(sites.tolist(), np.bincount(which, sizes.astype(float)), counts, strict=True):
            earlier = totals.get(site, (0, 0))
            totals[site] = earlier[0] + int(size), earlier[1] + int(count)
        ranked = sorted(self.analysis.past.leave(name, totals), key=lambda site: (-totals[site][0], site))
        return [(self.accounts.site_name(site), *totals[site]) for site in ranked]

    def chart(self, columns: int) -> Chart | None:
        """The axis counts events: by the clock, loading and compiling would take up most of a short run's chart."""
        if not self.accounts.reserved().peak or self.totals.events < 2:
            return None
        first, highs = self._gather_chart(columns)
        past, (live, reserved) = self.analysis.past, highs[self.accounts.fullest]
        return Chart(
            live, reserved, Row(self.analysis.trace.number(first) if past.is_whole else first), past.event_count - first
        )

    def _gather_chart(self, columns: int) -> tuple[int, dict[int, NDArray[np.int64]]]:
        """Where the axis starts, and for each device the most that was live and reserved in each column."""
        events, accounts, past = self.analysis.events, self.accounts, self.analysis.past
        first, highs = past.before(f"chart of {columns}", (int(NONE), dict[int, NDArray[np.int64]]()))
        highs, shift = dict(highs), 0 if past.is_first else self.analysis.trace.number(past.first_new) - past.first_new
        is_implicit = events.has(Flag.IMPLICIT)
        if (begins := first == NONE) and (past.is_last or not is_implicit.all()):
            first = past.first_new + int(is_implicit[past.first_new :].argmin()) + shift
        if first != NONE:
            starts = first - shift + np.arange(columns + 1) * (past.event_count - first) // columns
            wide = append(np.unique(starts[:-1]), starts[-1])
            spread, edges = np.searchsorted(wide, starts[:-1]), wide.clip(past.first_new, len(events))
            for device in [accounts.fullest] if past.is_whole else accounts.devices:
                curves = accounts.live(device), accounts.reserved(device)
                here = np.stack([(curve.envelope(edges)[1] * (np.diff(edges) > 0))[spread] for curve in curves])
                here[0, 0] = max(here[0, 0], curves[0].at(first - shift - 1) if begins else 0)
                highs[device] = np.maximum(here, highs.get(device, 0))
        return past.leave(f"chart of {columns}", (first, highs))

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
            **({"watched_kernels": self.analysis.coverage.to_json()} if self.analysis.coverage else {}),
            "notices": meta.notices,
        }


def summary_json(trace: Trace | Analysis, at: str | None = None, by: Sequence[str] = ()) -> dict[str, Any]:
    return MemorySummary(Analysis.of(trace)).to_json(at, by)
