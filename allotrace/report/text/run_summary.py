"""`allotrace summary` of a run with several processes, as text."""

from collections.abc import Iterator
from typing import Final

from rich.text import Text

from allotrace.analysis.model.accounting import NO_MARK
from allotrace.analysis.model.call_sites import NO_STACK, OLDER
from allotrace.multiprocess.process_summary import ProcessSummary
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.text.summary import counts
from allotrace.report.text.tables import heading, paragraphs, table
from allotrace.terminal import plural, printable
from allotrace.trace.discovery import list_names
from allotrace.units import format_bytes

PROCESS_COLUMNS: Final = ("peak live", "peak reserved", "live at the end", "allocations", "failed")


def render_run(run: RunSummary, top: int = 8) -> Text:
    """`top` is how many rows each list may have. The processes that stand out are listed first."""
    notices = run.sentences({process.name: process.meta.notices for process in run.summaries})
    notices += [*run.estimates, *(f"left out: {problem}" for problem in run.problems)]
    sections = [
        _totals(run),
        _roles(run),
        _cards(run, top),
        _processes(run, top),
        _peak_breakdown(run, run.fullest, "mark", "marked range", top),
        _peak_breakdown(run, run.fullest, "site", "call site", top),
        (Text(f"note: {printable(notice)}", "yellow") for notice in notices),
        [Text(printable(f"For one process in full: allotrace summary {run.fullest.path}"), "dim")],
    ]
    return paragraphs(sections)


def run_title(run: RunSummary) -> str:
    hosts = {process.meta.host for process in run.summaries} - {""}
    where = f" on {plural(len(hosts), 'host')}" if len(hosts) > 1 else ""
    return f"A run of {len(run.summaries):,} process{'' if len(run.summaries) == 1 else 'es'}{where}"


def _totals(run: RunSummary) -> Iterator[Text]:
    yield heading(run_title(run))
    yield Text(f"  {counts(run.totals)}; peak live {format_bytes(run.totals.peak_live_bytes)} on the fullest card")
    if killed := [process.name for process in run.summaries if not process.totals.complete]:
        yield Text(printable(f"  Incomplete: {list_names(killed)} (killed, still running, or events lost)."), "yellow")
    if run.totals.failed_allocations:
        yield Text("  `allotrace check` says why a request failed.")


def _roles(run: RunSummary) -> Iterator[Text]:
    sizes = sorted(((size, role) for role, size in run.peak_by_role.items() if size), reverse=True)
    if {role for _, role in sizes} - {"temporaries", "other"}:
        yield heading("That peak by role")
        peak = run.totals.peak_live_bytes
        yield from table([[format_bytes(size), f"{size / peak:.0%}", role] for size, role in sizes], ">><")


def _cards(run: RunSummary, top: int) -> Iterator[Text]:
    if not any(len(card.users) > 1 for card in run.cards):
        return
    rows = [["", "peak live", "peak reserved", "in all", ""]]
    for card in run.cards[:top]:
        name = " ".join(filter(None, [card.device.name or "card", card.device.uuid[:12]]))
        sizes = format_bytes(card.live.peak), "unknown" if card.lacks_slabs else format_bytes(card.reserved.peak)
        total = format_bytes(card.device.total_bytes) if card.device.total_bytes else "unknown"
        rows.append([name, *sizes, total, list_names(card.users)])
    yield heading("Cards, with their processes added up")
    yield from table(rows, "<>>><")
    if len(run.cards) > top:
        yield Text(f"  ({len(run.cards) - top:,} more)")


def ranked(run: RunSummary) -> list[ProcessSummary]:
    """The outliers first, and then the other processes from the highest peak down."""
    return sorted(
        run.summaries, key=lambda process: (process.name not in run.outliers, -process.totals.peak_live_bytes)
    )


def process_row(process: ProcessSummary) -> list[str]:
    totals = process.totals
    live, reserved, left = map(format_bytes, (totals.peak_live_bytes, process.peak_reserved, totals.live_at_exit_bytes))
    sizes = live, "unknown" if process.lacks_slabs else reserved, left
    return [process.name, *sizes, f"{totals.allocations:,}", f"{totals.failed_allocations:,}"]


def _processes(run: RunSummary, top: int) -> Iterator[Text]:
    shown, rest = ranked(run)[:top], ranked(run)[top:]
    remarks = [f"<- {run.outliers[process.name]}" if process.name in run.outliers else "" for process in shown]
    rows = [[*process_row(process), remark] for process, remark in zip(shown, remarks, strict=True)]
    yield heading("Processes")
    for line, remark in zip(table([["", *PROCESS_COLUMNS, ""], *rows], "<>>>>><"), ["", *remarks], strict=True):
        line.stylize("bold yellow" if remark else "")
        yield line
    if rest:
        peaks = [process.totals.peak_live_bytes for process in rest]
        span = " to ".join(dict.fromkeys(map(format_bytes, (min(peaks), max(peaks)))))
        yield Text(f"  ({len(rest):,} more, with peaks of {span})")


def _peak_breakdown(run: RunSummary, process: ProcessSummary, key: str, what: str, top: int) -> Iterator[Text]:
    compared = run.compared(process, key, top)
    if {holder.name for holder, _ in compared} <= {NO_MARK, NO_STACK, OLDER}:
        return
    rows = [[process.name, "others' median", "", ""]]
    for holder, median in compared:
        source = holder.source[:60]
        rows.append([format_bytes(holder.bytes), format_bytes(median), holder.name[:100], source])
    yield heading(f"The highest peak by {what}")
    yield from table(rows, ">><<")
