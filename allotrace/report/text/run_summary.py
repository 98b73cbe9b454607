"""`allotrace summary` of a run with several processes, as text."""

from collections.abc import Iterator
from typing import Final

from rich.text import Text

from allotrace.analysis.memory.accounting import NO_MARK, NO_STACK, OLDER
from allotrace.multiprocess.process_summary import ProcessSummary
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.source_lines import source_line
from allotrace.report.text.summary import counts
from allotrace.report.text.tables import heading, paragraphs, table
from allotrace.terminal import plural, printable
from allotrace.trace.discovery import list_names
from allotrace.units import format_bytes

PROCESS_COLUMNS: Final = ("peak live", "peak reserved", "live at the end", "allocations", "failed")


def render_run(run: RunSummary, top: int = 8) -> Text:
    """`top` is how many rows each list may have. The processes that stand out are listed first."""
    notices = run.sentences({digest.name: digest.meta.notices for digest in run.summaries})
    notices += [f"left out: {problem}" for problem in run.problems]
    sections = [
        _totals(run),
        _cards(run, top),
        _processes(run, top),
        _makeup(run, run.fullest, "mark", "marked range", top),
        _makeup(run, run.fullest, "site", "call site", top),
        (Text(f"note: {printable(notice)}", "yellow") for notice in notices),
        [Text(printable(f"For one process in full: allotrace summary {run.fullest.path}"), "dim")],
    ]
    return paragraphs(sections)


def run_title(run: RunSummary) -> str:
    hosts = {digest.meta.host for digest in run.summaries} - {""}
    where = f" on {plural(len(hosts), 'host')}" if len(hosts) > 1 else ""
    return f"A run of {len(run.summaries):,} process{'es' * (len(run.summaries) != 1)}{where}"


def _totals(run: RunSummary) -> Iterator[Text]:
    yield heading(run_title(run))
    yield Text(f"  {counts(run.totals)}; peak live {format_bytes(run.totals.peak_live_bytes)} on the fullest card")
    if killed := [digest.name for digest in run.summaries if not digest.totals.complete]:
        yield Text(printable(f"  Incomplete: {list_names(killed)} (killed, still running, or events lost)."), "yellow")
    if run.totals.failed_allocations:
        yield Text("  `allotrace check` says why a request failed.")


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
    """Those that stand out, and then the rest by their peaks."""
    return sorted(run.summaries, key=lambda digest: (digest.name not in run.outliers, -digest.totals.peak_live_bytes))


def process_row(digest: ProcessSummary) -> list[str]:
    totals = digest.totals
    live, reserved, left = map(format_bytes, (totals.peak_live_bytes, digest.peak_reserved, totals.live_at_exit_bytes))
    sizes = live, "unknown" if digest.lacks_slabs else reserved, left
    return [digest.name, *sizes, f"{totals.allocations:,}", f"{totals.failed_allocations:,}"]


def _processes(run: RunSummary, top: int) -> Iterator[Text]:
    shown, rest = ranked(run)[:top], ranked(run)[top:]
    hows = [f"<- {run.outliers[digest.name]}" if digest.name in run.outliers else "" for digest in shown]
    rows = [[*process_row(digest), how] for digest, how in zip(shown, hows, strict=True)]
    yield heading("Processes")
    for line, how in zip(table([["", *PROCESS_COLUMNS, ""], *rows], "<>>>>><"), ["", *hows], strict=True):
        line.stylize("bold yellow" if how else "")
        yield line
    if rest:
        peaks = [digest.totals.peak_live_bytes for digest in rest]
        span = " to ".join(dict.fromkeys(map(format_bytes, (min(peaks), max(peaks)))))
        yield Text(f"  ({len(rest):,} more, with peaks of {span})")


def _makeup(run: RunSummary, digest: ProcessSummary, key: str, what: str, top: int) -> Iterator[Text]:
    compared = run.compared(digest, key, top)
    if {holder.name for holder, _ in compared} <= {NO_MARK, NO_STACK, OLDER}:
        return
    rows = [[digest.name, "others' median", "", ""]]
    for holder, usual in compared:
        source = source_line(holder.frame)[:60] if holder.frame else ""
        rows.append([format_bytes(holder.bytes), format_bytes(usual), holder.name[:100], source])
    yield heading(f"The highest peak by {what}")
    yield from table(rows, ">><<")
