"""`allotrace report`: one page that needs no network. templates/page.html lays it out, and page.js draws its charts."""

import base64
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Final, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.multiprocess.process_summary import ProcessSummary
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.html.pictures import MOST_FINDINGS, Pictures, differences, label
from allotrace.report.html.races import race_key
from allotrace.report.html.tables import peak_tables, process_table
from allotrace.report.run_overview import RunOverview, trace_of
from allotrace.report.text.findings import render_finding, tally
from allotrace.report.text.run_summary import run_title
from allotrace.terminal import console, printable
from allotrace.units import format_bytes
from allotrace.version import __version__

MOST_BYTES: Final = 4_900_000
MOST_CHARACTERS: Final = 1000
"""Of any one text from a trace."""
_GENERATOR: Final = b'<meta name="generator" content="allotrace">'
_TEMPLATES: Final = Path(__file__).with_name("templates")


class Amounts(NamedTuple):
    """How much the page shows. They are all halved until it fits."""

    findings: int = MOST_FINDINGS
    lines: int = 400  # of one finding
    processes: int = 1024
    in_full: int = 8  # the worst processes, which get charts of their own
    rows: int = 200
    limits: int = 50
    frames: int = 2000

    def halved(self) -> "Amounts":
        return Amounts(*(max(amount // 2, 1) for amount in self))


def chart_points(processes: int) -> int:
    """For each process's memory chart."""
    return 5000 // min(processes, Amounts().in_full)


def render_page(run: RunSummary, pictures: Sequence[Pictures], findings: list[Finding], suppressed: int) -> str:
    """`pictures` are those of the run's processes in turn."""
    templates = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        # Escaping leaves control characters in. A macro's result is a subclass of str, and has been through here.
        finalize=lambda value: printable(_cut(value)) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    overview, scripts, amounts = RunOverview(run, findings), _scripts(), Amounts()
    by_trace = {str(process.path): each for process, each in zip(run.summaries, pictures, strict=True)}
    while True:
        page = templates.get_template("page.html").render(
            _contents(overview, by_trace, amounts),
            figures=_figures(run, findings, suppressed),
            scripts=[Markup(script) for script in scripts],
            # The browser then runs these scripts and no other, whatever a trace's text may hold.
            digests=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
            version=__version__,
        )
        if len(page.encode()) <= MOST_BYTES or amounts == (amounts := amounts.halved()):
            return page


def is_page(path: Path) -> bool:
    """Whether this is a report of ours, which a new one may replace."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _GENERATOR in file.read(512)
    return False


def _cut(text: str) -> str:
    return text if len(text) <= MOST_CHARACTERS else text[:MOST_CHARACTERS] + "…"


def _scripts() -> list[str]:
    folder = Path(str(distribution("bokeh").locate_file("bokeh/server/static/js")))
    files = folder / "bokeh.min.js", folder / "bokeh-api.min.js", _TEMPLATES / "charts.js", _TEMPLATES / "page.js"
    return [file.read_text(encoding="utf-8") for file in files]


def _contents(overview: RunOverview, pictures: dict[str, Pictures], amounts: Amounts) -> dict[str, Any]:
    run, findings = overview.run, overview.findings[: amounts.findings]
    rows, several = overview.rows[: amounts.processes], len(run.summaries) > 1
    in_full = [row.process for row in rows[: amounts.in_full]]
    first = in_full[0]

    def article(finding: Finding) -> dict[str, Any]:
        short, full = (_styled_lines(finding, all_frames, amounts.lines) for all_frames in (False, True))
        race = pictures[trace_of(finding, first.path)].races.get(race_key(finding))
        return {"severity": finding.severity, "short": short, "full": full if full != short else [], "race": race}

    def drawn(process: ProcessSummary) -> dict[str, Any]:
        own = pictures[str(process.path)]
        pins = [
            [number, finding.ops[0].event, finding.severity.value]
            for number, finding in enumerate(findings, 1)
            if finding.ops
            and finding.severity != Severity.NOTE
            and trace_of(finding, process.path) == str(process.path)
        ]
        memory = own.memory and own.memory | {"pins": pins, "knowsReserved": not process.lacks_slabs}
        return {"memory": memory, "flame": own.flame[: amounts.frames]}

    curves = [
        {"name": label(row.process.name), "standing": row.standing, "steps": differences(row.curve)} for row in rows
    ]
    data = {"run": {"seconds": overview.nanoseconds / 1e9, "curves": curves} if several else None}
    charts = [drawn(process) for process in in_full]
    return {
        "title": run_title(run) if several else first.path.name,
        "command": " ".join(first.meta.command)[:300],
        "limits": run.limits[: amounts.limits],
        "limits_left_out": max(len(run.limits) - amounts.limits, 0),
        "process_table": process_table(rows) if several else None,
        "processes_left_out": len(overview.rows) - len(rows),
        "findings": [article(finding) for finding in findings],
        "findings_left_out": len(overview.findings) - len(findings),
        "in_full": [
            {
                "name": process.name,
                "cards": len(process.cards),
                "tables": list(peak_tables(run, process, amounts.rows)),
                "setting": list(_setting(process)),
            }
            | chart
            for process, chart in zip(in_full, charts, strict=True)
        ],
        "groupings": GROUPINGS,
        "data": data | {"processes": charts},
    }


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


def _styled_lines(finding: Finding, all_frames: bool, most: int) -> list[list[tuple[str, str]]]:
    """The finding as the terminal shows it. Each line is a list of (CSS classes, text). The last has the fix."""
    lines: list[list[tuple[str, str]]] = []
    terminal, texts = console(), list(render_finding(finding, all_frames).split())
    for line in texts if len(texts) <= most + 2 else [*texts[:most], texts[-1]]:
        lines.append([])
        for text, style, _ in line.render(terminal):
            classes = [style.color and style.color.name, style.bold and "bold", style.dim and "dim"] if style else []
            lines[-1].append((" ".join(str(name) for name in classes if name), text))
    if len(lines) < len(texts):
        lines.insert(-1, [("dim", f"  ({len(texts) - len(lines):,} more lines)")])
    return lines


def _setting(process: ProcessSummary) -> Iterator[tuple[str, str]]:
    meta = process.meta
    when = (
        datetime.fromtimestamp(meta.started // 10**9, timezone.utc).strftime("%Y-%m-%d %H:%M UTC")
        if meta.started > 0
        else ""
    )
    facts = {
        "recorded": when,
        "devices": "; ".join(f"{d.name}, {format_bytes(d.total_bytes)}" for d in meta.devices[:16] if d.name),
        "pools": ", ".join(dict.fromkeys(map(str, meta.pools[1:]))),
        "versions": ", ".join(f"{name} {version}" for name, version in meta.versions.items()),
        "settings": " ".join(f"{name}={value}" for name, value in meta.settings.items()),
    }
    return ((name, value) for name, value in facts.items() if value)
