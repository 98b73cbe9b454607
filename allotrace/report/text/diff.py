"""`allotrace diff` as text."""

from collections.abc import Iterator

from rich.text import Text

from allotrace.analysis.model.call_sites import describe, users_frames
from allotrace.multiprocess.diff import Difference
from allotrace.multiprocess.peaks import Estimate
from allotrace.report.text.findings import render_finding, tally
from allotrace.report.text.tables import heading, paragraphs, table
from allotrace.terminal import printable
from allotrace.units import format_bytes


def signed(size: int) -> str:
    return f"{'+' if size > 0 else ''}{format_bytes(size)}"


def render_difference(found: Difference, limits: list[str], verdicts: list[str], top: int, all_frames: bool) -> Text:
    closing = [*(Text(printable(limit), "dim") for limit in limits), heading(_count(found))]
    return paragraphs(
        [
            [
                heading(f"Peak live: {describe_change(Estimate.exactly(found.before), Estimate.exactly(found.after))}"),
                heading(f"Peak reserved: {describe_change(found.reserved_before, found.reserved_after)}"),
            ],
            _sites(found, top),
            [heading("New findings")] if found.new else [],
            *([render_finding(finding, all_frames)] for finding in found.new),
            _fixed(found),
            closing + [Text(printable(verdict), "bold red") for verdict in verdicts],
        ]
    )


def describe_change(before: Estimate | None, after: Estimate | None) -> str:
    """`100 MiB -> 110 MiB (+10 MiB, +10.0%)`."""
    sizes = f"{before or 'unknown'} -> {after or 'unknown'}"
    if before is None or after is None or before.exact is None or after.exact is None:
        return sizes
    change = after.exact - before.exact
    how = signed(change) + (f", {change / before.exact:+.1%}" if before.exact else "") if change else "no change"
    return f"{sizes} ({how})"


def _count(found: Difference) -> str:
    if found.uncompared is None:
        return f"findings: {len(found.new):,} new, {len(found.fixed):,} fixed, {len(found.unchanged):,} unchanged"
    later = f" The later run has {tally(found.uncompared)}: see `allotrace check`." if found.uncompared else ""
    return f"findings: not compared, since a summary holds none.{later}"


def _sites(found: Difference, top: int) -> Iterator[Text]:
    if not found.sites:
        return
    rows = [["change", "before", "after", "", ""]]
    for name, before, after, _, source in found.sites[:top]:
        rows.append([signed(after - before), format_bytes(before), format_bytes(after), name[:100], source[:60]])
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
