"""`allotrace report`: one page that needs no network and runs no script. Text from a trace goes in through `text`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Final

import numpy as np

from allotrace import __version__
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory.accounting import NO_MARK
from allotrace.multiprocess.process_summary import CHART_COLUMNS, ProcessSummary, Steps
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.html.chart import Pin, Series, chart, text
from allotrace.report.source_lines import source_line
from allotrace.report.text.findings import render_finding, tally
from allotrace.report.text.run_summary import PROCESS_COLUMNS, process_row, ranked, run_title
from allotrace.report.text.summary import duration
from allotrace.terminal import console
from allotrace.trace.discovery import list_names
from allotrace.units import format_bytes

ROWS: Final = 15
MOST_PROCESSES: Final = 128
MOST_FINDINGS: Final = 200
_POLICY: Final = "default-src 'none'; style-src 'unsafe-inline'"
_GENERATOR: Final = '<meta name="generator" content="allotrace">'
_TICKS: Final = np.linspace(0, 1, 5)


def render_page(run: RunSummary, findings: Sequence[Finding], suppressed: int) -> str:
    focus = _focus(run, findings)
    title = run_title(run) if len(run.summaries) > 1 else focus.path.name
    body = [
        f"<h1>{text(title)}</h1>",
        f'<p class="dim">{text(" ".join(focus.meta.command)[:300])}</p>',
        _figures(run, findings, suppressed),
        *(f'<p class="warning">{text(limit)}</p>' for limit in run.limits),
        *(_all_processes(run) if len(run.summaries) > 1 else _one_process(run, focus, findings)),
        *_findings(findings),
        *(_one_process(run, focus, findings) if len(run.summaries) > 1 else ()),
        *_holders(run, focus),
        *_setting(focus),
        f"<footer>Made by allotrace {__version__}. Live bytes are those that the program asked for and had not given "
        "up. Reserved bytes are those taken from CUDA, the pools' slabs included.</footer>",
    ]
    head = [
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        _GENERATOR,
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>allotrace: {text(title)}</title>",
        f"<style>\n{Path(__file__).with_name('page.css').read_text()}</style>",
    ]
    return "\n".join(['<!doctype html>\n<html lang="en"><head>', *head, "</head><body>", *body, "</body></html>\n"])


def is_page(path: Path) -> bool:
    """Whether this is a report of ours, which a new one may replace."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _GENERATOR.encode() in file.read(512)
    return False


def _trace_of(finding: Finding, default: ProcessSummary) -> str:
    return getattr(finding, "trace", str(default.path))


def _focus(run: RunSummary, findings: Sequence[Finding]) -> ProcessSummary:
    """The process to show in full: that of the first error or warning, or else the fullest."""
    alarms = [_trace_of(finding, run.fullest) for finding in findings if finding.severity != Severity.NOTE]
    return next((digest for digest in run.summaries if [str(digest.path)] == alarms[:1]), run.fullest)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], styles: Sequence[str]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        tagged = (f'<{tag} class="{style}">{text(cell)}</{tag}>' for cell, style in zip(cells, styles, strict=True))
        return f"<tr>{''.join(tagged)}</tr>"

    lines = ([line(header, "th")] if header else []) + [line(row, "td") for row in rows]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _figures(run: RunSummary, findings: Sequence[Finding], suppressed: int) -> str:
    totals, on_card = run.totals, ", fullest card" if len(run.summaries) > 1 else ""
    reserved = max((card.reserved.peak for card in run.cards), default=0)
    figures = {
        "Findings": tally(findings) + (f" ({suppressed:,} suppressed)" if suppressed else ""),
        f"Peak live{on_card}": format_bytes(totals.peak_live_bytes),
        "Peak reserved": "unknown" if any(card.lacks_slabs for card in run.cards) else format_bytes(reserved),
        "Allocations": f"{totals.allocations:,}"
        + f", {totals.failed_allocations:,} failed" * bool(totals.failed_allocations),
        "Events": f"{totals.events:,}",
    }
    return f"<dl>{''.join(f'<div><dt>{name}</dt><dd>{value}</dd></div>' for name, value in figures.items())}</dl>"


def _all_processes(run: RunSummary) -> Iterator[str]:
    shown = ranked(run)[:MOST_PROCESSES]
    curves: dict[str, Steps] = {
        digest.name: max((use.live for use in digest.cards), key=lambda steps: steps.peak)
        for digest in reversed(shown)
        if digest.totals.peak_live_bytes
    }
    if curves:
        start = min(int(steps.times[0]) for steps in curves.values())
        length = max(int(steps.times[-1]) for steps in curves.values()) - start
        edges = np.array([start + length * column // CHART_COLUMNS for column in range(CHART_COLUMNS + 1)])
        series = [
            Series(name, steps.highest(edges), "unusual" if name in run.outliers else "usual")
            for name, steps in curves.items()
        ]
        yield "<h2>Live bytes of each process</h2>"
        yield chart(series, [duration(int(length * tick)) for tick in _TICKS], "Live bytes of each process over time")
        if unusual := [digest.name for digest in run.summaries if digest.name in run.outliers]:
            yield f'<p class="dim">In red: <span class="error">{text(list_names(unusual))}</span>.</p>'
    rows = [[*process_row(digest), run.outliers.get(digest.name, "")] for digest in shown]
    header, styles = ["process", *PROCESS_COLUMNS, ""], ["", *["number"] * len(PROCESS_COLUMNS), "error"]
    yield _table(header, rows[:5], styles)
    if rows[5:]:
        yield f"<details><summary>{len(rows) - 5:,} more</summary>{_table(header, rows[5:], styles)}</details>"


def _one_process(run: RunSummary, digest: ProcessSummary, findings: Sequence[Finding]) -> Iterator[str]:
    if not digest.chart:
        return
    live, reserved, first, count = digest.chart
    pins = [
        Pin(number, max(finding.ops[0].event - first + 0.5, 0) / count, finding.severity, finding.message)
        for number, finding in enumerate(findings[:MOST_FINDINGS], 1)
        if finding.ops and finding.severity != Severity.NOTE and _trace_of(finding, digest) == str(digest.path)
    ]
    ticks = [f"event {first + min(int(count * tick), count - 1):,}" for tick in _TICKS]
    series = [Series("reserved", reserved, "reserved"), Series("live", live, "live")]
    # A pool that takes most of a card at the start would flatten the program's own curve.
    dwarfed = reserved.max() > 8 * live.max() > 0
    yield f"<h2>Memory{f' of {text(digest.name)}' if len(run.summaries) > 1 else ''}</h2>"
    yield chart(series[1:] if dwarfed else series, ticks, "Live and reserved bytes, in the order of events", pins)
    shade = (
        f"; the {format_bytes(int(reserved.max()))} reserved is off the scale" if dwarfed else " and reserved (grey)"
    )
    numbers = " Numbers are findings." if pins else ""
    yield f'<p class="dim">Live bytes (<span class="blue">blue</span>){shade}.{numbers}</p>'


def _findings(findings: Sequence[Finding]) -> Iterator[str]:
    def styled(finding: Finding, all_frames: bool) -> str:
        spans = []
        for words, style, _ in render_finding(finding, all_frames).render(console()):
            classes = [style.color and style.color.name, style.bold and "bold", style.dim and "dim"] if style else []
            escaped = "\n".join(map(text, words.split("\n")))
            spans.append(f'<span class="{" ".join(str(name) for name in classes if name)}">{escaped}</span>')
        return "".join(spans)

    yield "<h2>Findings</h2>" + ("" if findings else "<p>None.</p>")
    for number, finding in enumerate(findings[:MOST_FINDINGS], 1):
        short, full = styled(finding, False), styled(finding, True)
        more = f"<details><summary>With every frame</summary><pre>{full}</pre></details>" * (full != short)
        yield f'<article id="finding-{number}" class="{finding.severity}"><pre>{number}. {short}</pre>{more}</article>'
    if len(findings) > MOST_FINDINGS:
        yield f"<p>{len(findings) - MOST_FINDINGS:,} more are left out. <code>allotrace check</code> lists all.</p>"


def _holders(run: RunSummary, digest: ProcessSummary) -> Iterator[str]:
    several, peak = len(run.summaries) > 1, digest.totals.peak_live_bytes
    for key, what in (("mark", "marked range"), ("site", "call site")):
        if not peak or {holder.name for holder in digest.holders[key]} <= {NO_MARK}:
            continue
        rows = [
            [
                format_bytes(holder.bytes),
                format_bytes(usual) if several else f"{holder.bytes / peak:.0%}",
                f"{holder.blocks:,}",
                holder.name[:200],
                source_line(holder.frame)[:120] if holder.frame else "",
            ]
            for holder, usual in run.compared(digest, key, ROWS)
        ]
        if rest := digest.holders[key][ROWS:]:
            rows.append([format_bytes(sum(holder.bytes for holder in rest)), "", "", f"({len(rest):,} more)", ""])
        yield f"<h2>The peak{f' of {text(digest.name)}' if several else ''} by {what}</h2>"
        header = ["bytes", "others' median" if several else "share", "blocks", what, ""]
        yield _table(header, rows, ["number", "number", "number", "", "source"])


def _setting(digest: ProcessSummary) -> Iterator[str]:
    meta = digest.meta
    when = datetime.fromtimestamp(meta.started // 10**9, UTC).strftime("%Y-%m-%d %H:%M UTC") if meta.started > 0 else ""
    facts = {
        "recorded": when,
        "devices": "; ".join(f"{d.name}, {format_bytes(d.total_bytes)}" for d in meta.devices[:16] if d.name),
        "pools": ", ".join(dict.fromkeys(map(str, meta.pools[1:]))),
        "versions": ", ".join(f"{name} {version}" for name, version in meta.versions.items()),
        "settings": " ".join(f"{name}={value}" for name, value in meta.settings.items()),
    }
    if rows := [[name, value[:1000]] for name, value in facts.items() if value]:
        yield "<h2>Setting</h2>" + _table([], rows, ["dim", ""])
