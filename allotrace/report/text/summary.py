"""`allotrace summary` as text."""

from collections.abc import Iterator, Sequence
from typing import Final

from rich.text import Text

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.moments import Moment, find_moment
from allotrace.analysis.memory.paging import Paging
from allotrace.analysis.memory.private_pools import pool_parts
from allotrace.analysis.memory.summary import MemorySummary, Totals
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.call_sites import NO_STACK
from allotrace.report.text.chart import MARGIN, render_chart
from allotrace.report.text.moment import breakdown, group_rows, savings_section
from allotrace.report.text.tables import heading, paragraphs, table
from allotrace.terminal import plural, printable
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

_SOURCES: Final = {"rmm-log": "RMM log", "torch-snapshot": "PyTorch snapshot", "torch-profile": "PyTorch profile"}
_GROUPINGS: Final = ("role", "module", "operation", "site", "holder", "library", "mark")
_WIDEST_CHART: Final = 100


def render_summary(
    summary: MemorySummary,
    top: int = 8,
    width: int = 100,
    ascii_only: bool = False,
    at: str | None = None,
    by: Sequence[str] = (),
) -> Text:
    """`top` is how many rows each list may have. With `at` or `by`, only that moment and those groupings are shown."""
    moment = summary.peak if at is None else find_moment(summary.analysis, at)
    title = "The peak" if at is None else f"Event {moment.number}"
    title += f" of device {moment.device}" if len(summary.accounts.devices) > 1 else ""
    keys = [key for key in by or _GROUPINGS if moment.bytes]
    groupings = [breakdown(moment, title, key, top, width, bool(by)) for key in keys]
    notices = (Text(f"note: {printable(notice)}", "yellow") for notice in summary.analysis.trace.meta.notices)
    if at is not None or by:
        lead = [] if at is None else [_moment(summary, moment)]
        return paragraphs([_totals(summary), lead, *groupings, () if by else savings_section(moment), notices])
    sections = [
        _totals(summary),
        *groupings[:1],
        savings_section(moment),
        _chart(summary, chart_columns(width), ascii_only),
        *groupings[1:],
        _ranges(summary, top),
        _pools(summary, top),
        _growth(summary, top),
        _copies(summary),
        _managed(summary, top),
        _paging(summary, top),
        _watched_kernels(summary, top),
        notices,
    ]
    return paragraphs(sections)


def chart_columns(width: int) -> int:
    return max(min(width, _WIDEST_CHART) - MARGIN, 20)


def summarize(
    trace: Trace | Analysis, top: int, width: int, ascii_only: bool, at: str | None = None, by: Sequence[str] = ()
) -> Text:
    return render_summary(MemorySummary(Analysis.of(trace)), top, width, ascii_only, at, by)


def counts(totals: Totals) -> str:
    failed = f", {totals.failed_allocations:,} failed" if totals.failed_allocations else ""
    return f"{plural(totals.events, 'event')}, {plural(totals.allocations, 'allocation')}{failed}"


def duration(nanoseconds: int) -> str:
    seconds = nanoseconds / 1e9
    if seconds >= 120:
        return f"{seconds / 3600:.3g} h" if seconds >= 7200 else f"{seconds / 60:.3g} min"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _is_timed(summary: MemorySummary) -> bool:
    """Whether the events have real times. Those that came with none were placed 1 ns apart."""
    time = summary.analysis.events.time
    return bool(len(time) and time[-1] - time[0] > summary.analysis.past.event_count)


def _on_device(summary: MemorySummary, device: int) -> str:
    """Empty when there is only one."""
    return f" on device {device}" if len(summary.accounts.devices) > 1 else ""


def _moment(summary: MemorySummary, moment: Moment) -> Text:
    time = f"{duration(int(moment.analysis.events.time[moment.row]))} in" if _is_timed(summary) else ""
    when = ", ".join(filter(None, [f"event {moment.number}", time, moment.when]))
    return heading(f"{format_bytes(moment.bytes)} was live on device {moment.device} at {when}")


def _totals(summary: MemorySummary) -> Iterator[Text]:
    trace, totals, accounts = summary.analysis.trace, summary.totals, summary.accounts
    meta, live = trace.meta, accounts.live()
    what = _SOURCES.get(meta.source, meta.source) + (f" of {' '.join(meta.command)[:100]}" if meta.command else "")
    began = int(trace.events.time[: meta.first_event + 1].max(initial=0)) if meta.first_event else 0
    span = f", {duration(int(trace.events.time[-1]) - began)}" if _is_timed(summary) else ""
    yield heading(f"{trace.path.name}: {what}" if trace.path else what)
    yield Text(f"  {counts(totals)}{span}")
    if meta.is_altered:
        yield Text("  Another program changed this trace. The notes below say how.", "yellow")
    elif not totals.complete:
        yield Text("  Incomplete: the run was killed or events were lost, so the end is not the program's.", "yellow")
    if not live.peak:
        yield Text("  No device memory was live.")
    else:
        device = meta.device(accounts.fullest)
        card = ", ".join(filter(None, [device.name, format_bytes(device.total_bytes) if device.total_bytes else ""]))
        when = f", {duration(int(trace.events.time[live.peak_row]))} in" if _is_timed(summary) else ""
        where = f"({live.peak:,} bytes) on device {device.index}{f' ({card})' if card else ''}"
        rows = [["Peak live", format_bytes(live.peak), f"{where}, at event {summary.peak.number}{when}"]]
        rows += [["", "", summary.peak.when]] if summary.peak.when else []
        peak_on, end_on = (_on_device(summary, each) for each in (accounts.fullest, accounts.fullest_at_end))
        if any(figures.pool and figures.peak_reserved for figures in summary.pools):
            rows.append(["Peak reserved", format_bytes(accounts.reserved().peak), peak_on.strip()])
        rows.append(["Live at the end", format_bytes(totals.live_at_exit_bytes), end_on.strip()])
        yield from table(rows, "<><")
    if totals.failed_allocations:
        yield Text("  `allotrace check` says why a request failed.")


def _chart(summary: MemorySummary, columns: int, ascii_only: bool) -> list[Text]:
    if not (chart := summary.chart(columns)):
        return []
    ends = f"event {chart.first_row}", str(chart.first_row + chart.rows - 1)
    title = [heading(f"Memory{where}")] if (where := _on_device(summary, summary.accounts.fullest)) else []
    return [*title, *render_chart(chart.live, chart.reserved, ends, ascii_only)]


def _ranges(summary: MemorySummary, top: int) -> Iterator[Text]:
    if not (ranges := [peak for peak in summary.ranges if peak.rise]):
        return
    rows = [
        [f"+{format_bytes(rise)}", format_bytes(size), f"{times:,}", name[:100]]
        for name, times, rise, size, _ in ranges
    ]
    yield heading(f"Each range's own peak{_on_device(summary, summary.accounts.fullest)}")
    yield from table([["above its start", "peak live", "times", ""], *rows[:top]], ">>><")
    if len(rows) > top:
        yield Text(f"  ({len(rows) - top:,} more)")


def _pools(summary: MemorySummary, top: int) -> Iterator[Text]:
    if not summary.pools:
        return
    pools = summary.analysis.trace.meta.pools
    rows = [["", "", "peak live", "peak reserved", "live at the peak", "reserved then", ""]]
    largest = sorted(summary.pools, key=lambda figures: -(figures.peak_reserved or figures.peak_live))
    shown = largest[: top + 2 * len(summary.accounts.devices)]
    for figures in sorted(shown, key=lambda figures: (figures.device == HOST, figures.device, not figures.pool)):
        sizes = (figures.peak_live, figures.peak_reserved, figures.live_at_peak, figures.reserved_at_peak)
        rows.append(
            [
                "host" if figures.device == HOST else f"device {figures.device}",
                str(pools[figures.pool]) if figures.pool else "outside any pool",
                *("unknown" if size is None else format_bytes(size) for size in sizes),
                f"{format_bytes(figures.lent_at_peak)} lent to another pool" if figures.lent_at_peak else "",
            ]
        )
        row = summary.accounts.live(figures.device).peak_row
        parts = sorted(
            pool_parts(summary.analysis, *figures[:2]), key=lambda part: (part.is_private, -part.reserved.peak)
        )
        for name, _, live, reserved in parts[: top + 1]:
            sizes = (live.peak, reserved.peak, live.at(row), reserved.at(row))
            rows.append(["", f"  {name}", *map(format_bytes, sizes), ""])
        rows += [["", f"  ({len(parts) - top - 1:,} more)", *[""] * 5]] if parts[top + 1 :] else []
    yield heading("Pools")
    yield from table(rows, "<<>>>><")
    if len(largest) > len(shown):
        yield Text(f"  ({len(largest) - len(shown):,} more)")


def _growth(summary: MemorySummary, top: int) -> Iterator[Text]:
    if not (trend := summary.trend):
        return
    gain = trend.floors[-1] - trend.floors[1]
    growing = gain * 100 > summary.totals.peak_live_bytes and trend.floors[1] < trend.floors[2] < trend.floors[3]
    yield heading(f"Growth{_on_device(summary, summary.accounts.fullest)}")
    yield Text(f"  Least live in each quarter of the run: {', '.join(map(format_bytes, trend.floors))}")
    yield Text(f"  It rose by {format_bytes(gain)} after the second." if growing else "  No steady growth.")
    if growing:
        sites = [[f"+{format_bytes(size)}", site] for site, size in trend.grown[: min(top, 5)] if site != NO_STACK]
        yield from table(sites, "><")


def _copies(summary: MemorySummary) -> Iterator[Text]:
    if summary.traffic:
        yield heading("Copies")
        rows = [
            [way, format_bytes(size), f"{count:,} cop{'y' if count == 1 else 'ies'}", _pageable(pageable)]
            for way, size, count, pageable in summary.traffic
        ]
        yield from table(rows, "<>><")


def _pageable(size: int) -> str:
    return f"{format_bytes(size)} of it through pageable memory" if size else ""


def _managed(summary: MemorySummary, top: int) -> Iterator[Text]:
    if summary.unprefetched:
        yield heading("Managed blocks that kernels used with no prefetch")
        yield from table([[size, count, name] for size, _, count, name in group_rows(summary.unprefetched, top)], ">><")
    if summary.unused_prefetches:
        yield heading("Prefetches that nothing used")
        rows = [[format_bytes(size), plural(count, "call"), site] for site, size, count in summary.unused_prefetches]
        yield from table(rows[:top], ">><")


def _paging(summary: MemorySummary, top: int) -> Iterator[Text]:
    if not (paging := Paging.of(summary.analysis, top)):
        return
    rows = [["page faults", "to a device", "to the host", ""]]
    # Blocks are listed too where a call site has several.
    blocks = paging.by_block if [each[1:] for each in paging.by_block] != [each[1:] for each in paging.by_site] else []
    for name, faults, *sizes in [paging.total, *paging.by_site, *blocks]:
        rows.append([f"{faults:,}", *map(format_bytes, sizes), name[:120]])
    yield heading("Migrations of managed memory")
    yield from table(rows, ">>><")


def _watched_kernels(summary: MemorySummary, top: int) -> Iterator[Text]:
    if not (coverage := summary.analysis.coverage) or not coverage.kernels:
        return
    rows = [[f"{each.launches:,}", f"{each.watched:,}", each.name[:120]] for each in coverage.kernels[:top]]
    yield heading("Kernels whose loads and stores were watched")
    yield from table(
        [["launches", "watched", ""], [f"{coverage.launches:,}", f"{coverage.watched:,}", "in all"], *rows], ">><"
    )
