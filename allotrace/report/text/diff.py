"""`allotrace diff` as text."""

from collections.abc import Iterator

from rich.text import Text

from allotrace.analysis.model.call_sites import describe, users_frames
from allotrace.multiprocess.diff import Difference
from allotrace.report.source_lines import source_line
from allotrace.report.text.findings import render_finding
from allotrace.report.text.tables import heading, paragraphs, table
from allotrace.terminal import printable
from allotrace.units import format_bytes


def signed(size: int) -> str:
    return f"{'+' if size > 0 else ''}{format_bytes(size)}"


def render_difference(found: Difference, limits: list[str], verdict: str, top: int, all_frames: bool) -> Text:
    change = found.after - found.before
    how = signed(change) + (f", {change / found.before:+.1%}" if found.before else "") if change else "no change"
    count = f"findings: {len(found.new):,} new, {len(found.fixed):,} fixed, {len(found.unchanged):,} unchanged"
    closing = [*(Text(printable(limit), "dim") for limit in limits), heading(count)]
    return paragraphs(
        [
            [heading(f"Peak live: {format_bytes(found.before)} -> {format_bytes(found.after)} ({how})")],
            _sites(found, top),
            [heading("New findings")] if found.new else [],
            *([render_finding(finding, all_frames)] for finding in found.new),
            _fixed(found),
            closing + ([Text(verdict, "bold red")] if verdict else []),
        ]
    )


def _sites(found: Difference, top: int) -> Iterator[Text]:
    if not found.sites:
        return
    rows = [["change", "before", "after", "", ""]]
    for name, before, after, frame in found.sites[:top]:
        source = source_line(frame)[:60] if frame else ""
        rows.append([signed(after - before), format_bytes(before), format_bytes(after), name[:100], source])
    if rest := found.sites[top:]:
        rows.append([signed(sum(site.after - site.before for site in rest)), "", "", f"({len(rest):,} more)", ""])
    yield heading("The peak by call site")
    yield from table(rows, ">>><<")


def _fixed(found: Difference) -> Iterator[Text]:
    if found.fixed:
        yield heading("Fixed")
    for finding in found.fixed:
        where = "".join(f" at {describe(frame)}" for op in finding.ops[:1] for frame in users_frames(op.stack)[:1])
        yield Text(printable(f"  {finding.severity}[{finding.kind}]{where}: {finding.message}"))
