"""The results of `replay` and `fit` for the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from allotrace.analysis import Severity
from allotrace.analysis.model.call_sites import describe, users_frames
from allotrace.replay.fit import Fit
from allotrace.replay.result import Result
from allotrace.replay.spec import exact_bytes
from allotrace.report.text.findings import render_finding, tally
from allotrace.report.text.tables import table
from allotrace.terminal import printable
from allotrace.units import format_bytes


def _headed_table(headings: Sequence[str], rows: Sequence[Sequence[str]], right_aligned: Sequence[str]) -> Text:
    lines = table([headings, *rows], "".join(">" if name in right_aligned else "<" for name in headings), indent=0)
    lines[0].stylize("bold")
    return Text("\n").join(lines)


def render_results(results: Sequence[Result], all_frames: bool = False) -> Iterator[RenderableType]:
    for result in results:
        if result.findings or not result.ok:
            yield Text(f"Under {printable(result.mr)}:", "bold underline")
        if not result.ok:
            yield _failure(result)
        yield from (render_finding(finding, all_frames) for finding in result.findings)
    yield _results_table(results)
    notices = dict.fromkeys(notice for result in results for notice in result.notices)
    for result in results:
        if result.resolved_mr != result.mr:
            notices[f"{result.mr} ran as {result.resolved_mr}."] = None
    if any(result.is_estimate for result in results):
        notices["~ is an estimate: CUDA's own pool cannot be modelled exactly."] = None
    if other := max(result.peak_other_bytes for result in results):
        notices[f"Another {format_bytes(other)} of device memory did not come from the allocator."] = None
    if notices:
        yield Text("\n".join(map(printable, notices)), "dim")


def _failure(result: Result) -> Text:
    text = Text(printable(result.error[0].upper() + result.error[1:]), "bold red")
    if op := result.failure:
        text += Text(f"\n  event {op.event}: {printable(op.description)}", "not bold default")
        for frame in users_frames(op.stack)[:1]:
            text += Text(f"\n      {printable(describe(frame))}", "not bold cyan")
    return text


def _outcome(result: Result) -> str:
    if result.ok:
        return "fits"
    if result.is_refused:
        return "refused"
    return f"fails at event {result.failed_event}" if result.failure else "fails"


def _results_table(results: Sequence[Result]) -> Text:
    is_timed = any(result.seconds is not None for result in results)
    figures = ["peak reserved", "fragmentation", *(["allocator time", "total time"] if is_timed else [])]
    rows = []
    for result in results:
        peak = _size(result.peak_reserved_bytes, result.is_estimate)
        times = [_seconds(result.allocator_seconds), _seconds(result.seconds)] if is_timed else []
        unused = f"{result.fragmentation:.0%}" if result.ok else "-"
        verdicts = list(result.confirmed.values())
        findings = tally(result.findings) + (f" ({sum(verdicts)} of {len(verdicts)} confirmed)" if verdicts else "")
        rows.append([result.mr, result.backend, _outcome(result), peak, unused, *times, findings])
    return _headed_table(["allocator", "backend", "result", *figures, "findings"], rows, figures)


def render_fits(fits: Sequence[Fit]) -> Iterator[RenderableType]:
    rows = []
    for fit in fits:
        verdict = f"{fit.backend}: {tally(fit.findings) if fit.ok else 'fails'}" if fit.card_bytes else "no size fits"
        rows.append([fit.mr, _size(fit.pool_bytes, fit.is_estimate), _size(fit.card_bytes, fit.is_estimate), verdict])
    yield _headed_table(["allocator", "pool", "card", "replayed at that size"], rows, ["pool", "card"])
    for fit in fits:
        lines = [Text(f"{fit.mr}:", "bold"), *(Text(f"    {line}", "cyan") for line in fit.setup)]
        if fit.error:
            lines.append(Text(f"  {printable(fit.error)}", "red"))
        if fit.steady_bytes and fit.steady_bytes > (fit.pool_bytes or fit.card_bytes or 0):
            steady = exact_bytes(fit.steady_bytes)
            lines.append(Text(f"  Some larger sizes fail. From {steady} up, none that was tried did.", "yellow"))
        if fit.ok and any(finding.severity != Severity.NOTE for finding in fit.findings):
            lines.append(Text(f"  The program has bugs under it: see `allotrace replay --mr {fit.mr}`.", "yellow"))
        yield Text("\n").join(lines)


def _size(count: int | None, is_estimate: bool) -> str:
    return "-" if count is None else ("~" if is_estimate else "") + format_bytes(count)


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
