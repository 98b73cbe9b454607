"""`allotrace report`: one page that needs no network and runs no script. templates/page.html lays it out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.model.accounting import NO_MARK
from allotrace.multiprocess.process_summary import CHART_COLUMNS, ProcessSummary, Steps
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.html.chart import Chart, Pin, Series
from allotrace.report.source_lines import source_line
from allotrace.report.text.findings import render_finding, tally
from allotrace.report.text.run_summary import PROCESS_COLUMNS, process_row, ranked, run_title
from allotrace.report.text.summary import duration
from allotrace.terminal import console, printable
from allotrace.trace.discovery import list_names
from allotrace.units import format_bytes
from allotrace.version import __version__

ROWS: Final = 15
MAX_PROCESSES: Final = 128
MAX_FINDINGS: Final = 200
_GENERATOR: Final = b'<meta name="generator" content="allotrace">'
_TICKS: Final = np.linspace(0, 1, 5)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    styles: list[str]  # each column's CSS class


class ProcessesSection(NamedTuple):
    chart: Chart | None
    outliers: str
    table: Table


class MemorySection(NamedTuple):
    chart: Chart
    reserved_off_scale: str  # the peak reserved if the chart leaves that curve out, and otherwise empty


def render_page(run: RunSummary, findings: Sequence[Finding], suppressed: int) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        # Escaping leaves control characters in. A macro's result is a subclass of str, and has been through here.
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    focus, several, shown = _focus(run, findings), len(run.summaries) > 1, findings[:MAX_FINDINGS]
    return templates.get_template("page.html").render(
        title=run_title(run) if several else focus.path.name,
        focus=focus,
        figures=_figures(run, findings, suppressed),
        limits=run.limits,
        processes=_processes_section(run) if several else None,
        memory=_memory_section(focus, shown),
        findings=[(each.severity, _styled_lines(each, False), _styled_lines(each, True)) for each in shown],
        findings_left_out=len(findings) - len(shown),
        peak_tables=_peak_tables(run, focus),
        setting=_setting(focus),
        version=__version__,
    )


def is_page(path: Path) -> bool:
    """Whether this is a report of ours, which a new one may replace."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _GENERATOR in file.read(512)
    return False


def _trace_of(finding: Finding, default: ProcessSummary) -> str:
    return getattr(finding, "trace", str(default.path))


def _focus(run: RunSummary, findings: Sequence[Finding]) -> ProcessSummary:
    """The process to show in full: that of the first error or warning, or else the one with the highest peak."""
    alarms = [_trace_of(finding, run.fullest) for finding in findings if finding.severity != Severity.NOTE]
    return next((process for process in run.summaries if [str(process.path)] == alarms[:1]), run.fullest)


def _figures(run: RunSummary, findings: Sequence[Finding], suppressed: int) -> dict[str, str]:
    totals, on_card = run.totals, ", fullest card" if len(run.summaries) > 1 else ""
    reserved = max((card.reserved.peak for card in run.cards), default=0)
    failed = f", {totals.failed_allocations:,} failed" if totals.failed_allocations else ""
    return {
        "Findings": tally(findings) + (f" ({suppressed:,} suppressed)" if suppressed else ""),
        f"Peak live{on_card}": format_bytes(totals.peak_live_bytes),
        "Peak reserved": "unknown" if any(card.lacks_slabs for card in run.cards) else format_bytes(reserved),
        "Allocations": f"{totals.allocations:,}{failed}",
        "Events": f"{totals.events:,}",
    }


def _processes_section(run: RunSummary) -> ProcessesSection:
    shown = ranked(run)[:MAX_PROCESSES]
    rows = [[*process_row(process), run.outliers.get(process.name, "")] for process in shown]
    table = Table(["process", *PROCESS_COLUMNS, ""], rows, ["", *["number"] * len(PROCESS_COLUMNS), "error"])
    outliers = list_names(process.name for process in run.summaries if process.name in run.outliers)
    return ProcessesSection(_processes_chart(run, shown), outliers, table)


def _processes_chart(run: RunSummary, shown: Sequence[ProcessSummary]) -> Chart | None:
    curves: dict[str, Steps] = {
        process.name: max((use.live for use in process.cards), key=lambda steps: steps.peak)
        for process in reversed(shown)
        if process.totals.peak_live_bytes
    }
    if not curves:
        return None
    start = min(int(steps.times[0]) for steps in curves.values())
    length = max(int(steps.times[-1]) for steps in curves.values()) - start
    edges = np.array([start + length * column // CHART_COLUMNS for column in range(CHART_COLUMNS + 1)])
    series = [
        Series(name, steps.highest(edges), "unusual" if name in run.outliers else "usual")
        for name, steps in curves.items()
    ]
    return Chart(series, [duration(int(length * tick)) for tick in _TICKS])


def _memory_section(process: ProcessSummary, findings: Sequence[Finding]) -> MemorySection | None:
    if not process.chart:
        return None
    live, reserved, first, count = process.chart
    pins = [
        Pin(number, max(finding.ops[0].event - first + 0.5, 0) / count, finding.severity, finding.message)
        for number, finding in enumerate(findings, 1)
        if finding.ops and finding.severity != Severity.NOTE and _trace_of(finding, process) == str(process.path)
    ]
    ticks = [f"event {first + min(int(count * tick), count - 1):,}" for tick in _TICKS]
    series = [Series("reserved", reserved, "reserved"), Series("live", live, "live")]
    # A pool that takes most of a card at the start would flatten the program's own curve.
    if reserved.max() > 8 * live.max() > 0:
        return MemorySection(Chart(series[1:], ticks, pins), format_bytes(int(reserved.max())))
    return MemorySection(Chart(series, ticks, pins), "")


def _styled_lines(finding: Finding, all_frames: bool) -> list[list[tuple[str, str]]]:
    """The finding as the terminal shows it. Each line is a list of (CSS classes, text)."""
    lines: list[list[tuple[str, str]]] = []
    terminal = console()
    for line in render_finding(finding, all_frames).split():
        lines.append([])
        for text, style, _ in line.render(terminal):
            classes = [style.color and style.color.name, style.bold and "bold", style.dim and "dim"] if style else []
            lines[-1].append((" ".join(str(name) for name in classes if name), text))
    return lines


def _peak_tables(run: RunSummary, process: ProcessSummary) -> Iterator[tuple[str, Table]]:
    several, peak = len(run.summaries) > 1, process.totals.peak_live_bytes
    for key, grouping in (("mark", "marked range"), ("site", "call site")):
        if not peak or {holder.name for holder in process.holders[key]} <= {NO_MARK}:
            continue
        rows = [
            [
                format_bytes(holder.bytes),
                format_bytes(median) if several else f"{holder.bytes / peak:.0%}",
                f"{holder.blocks:,}",
                holder.name[:200],
                source_line(holder.frame)[:120] if holder.frame else "",
            ]
            for holder, median in run.compared(process, key, ROWS)
        ]
        if rest := process.holders[key][ROWS:]:
            rows.append([format_bytes(sum(holder.bytes for holder in rest)), "", "", f"({len(rest):,} more)", ""])
        header = ["bytes", "others' median" if several else "share", "blocks", grouping, ""]
        yield grouping, Table(header, rows, ["number", "number", "number", "", "source"])


def _setting(process: ProcessSummary) -> list[list[str]]:
    meta = process.meta
    when = datetime.fromtimestamp(meta.started // 10**9, UTC).strftime("%Y-%m-%d %H:%M UTC") if meta.started > 0 else ""
    facts = {
        "recorded": when,
        "devices": "; ".join(f"{d.name}, {format_bytes(d.total_bytes)}" for d in meta.devices[:16] if d.name),
        "pools": ", ".join(dict.fromkeys(map(str, meta.pools[1:]))),
        "versions": ", ".join(f"{name} {version}" for name, version in meta.versions.items()),
        "settings": " ".join(f"{name}={value}" for name, value in meta.settings.items()),
    }
    return [[name, value[:1000]] for name, value in facts.items() if value]
