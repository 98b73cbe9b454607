"""The results of `replay` and `fit` for the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from allotrace.analysis import Finding, Severity
from allotrace.analysis.model.call_sites import describe, users_frames
from allotrace.replay.fit import Fit
from allotrace.replay.recommend import Recommendation, recommend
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
    for sharers, items in _folded(results).items():
        yield Text(printable(f"Under {' and '.join(results[index].mr for index in sharers)}:"), "bold underline")
        yield from (_failure(item) if isinstance(item, Result) else render_finding(item, all_frames) for item in items)
    yield _results_table(results)
    notices = dict.fromkeys(result.room.sentence for result in results)
    for agreement in filter(None, (result.agreement for result in results)):
        if agreement.parting:
            yield Text(printable(agreement.parting), "bold yellow")
        else:
            notices[agreement.sentence] = None
    notices |= dict.fromkeys(notice for result in results for notice in result.notices)
    for result in results:
        if result.resolved_mr != result.mr:
            notices[f"{result.mr} ran as {result.resolved_mr}."] = None
    if any(result.is_estimate and "async" in result.resolved_mr for result in results):
        notices["~ is an estimate: CUDA's own pool cannot be modelled exactly."] = None
    if other := max(result.peak_other_bytes for result in results):
        notices[f"Another {format_bytes(other)} of device memory did not come from the allocator."] = None
    yield Text("\n".join(map(printable, notices)), "dim")
    if closing := _closing(results):
        yield closing


def _folded(results: Sequence[Result]) -> dict[tuple[int, ...], list[Result | Finding]]:
    """Each failure and finding once, under the places of the results that share it."""
    found: dict[object, tuple[Result | Finding, list[int]]] = {}
    for index, result in enumerate(results):
        if not result.ok:
            found.setdefault((result.error, result.failed_event), (result, []))[1].append(index)
        for finding in result.findings:
            # Addresses and a pool's name differ with the allocator; a shortage's figures are worth reading for each.
            text = finding.message if finding.kind == "out-of-memory" else None
            key = finding.kind, finding.severity, finding.count, text, tuple(op.event for op in finding.ops)
            verdicts = tuple(detail for detail in finding.details if result.confirmed)
            sharers = found.setdefault((key, verdicts), (finding, []))[1]
            sharers += [index] if index not in sharers else []
    groups: dict[tuple[int, ...], list[Result | Finding]] = {}
    for item, sharers in found.values():
        groups.setdefault(tuple(sharers), []).append(item)
    return groups


def _closing(results: Sequence[Result]) -> Text | None:
    if any(result.ok and result.agreement for result in results):
        return Text("To compare other allocators with this one, give --mr, or run `allotrace fit`.")
    if best := recommend(results):
        return _recommendation(best)
    remedies = [remedy for result in results for finding in result.findings for remedy in finding.remedies]
    if cure := next((remedy for remedy in remedies if remedy.fits), None):
        return Text.assemble(("Recommended: ", "bold green"), printable(f"{cure.change}."))
    if not any(result.ok or result.is_refused for result in results):
        return Text("Nothing that was tried fits. `allotrace fit` finds the room that each allocator needs.", "bold")
    return None


def _recommendation(best: Recommendation) -> Text:
    verb = "" if best.python else "keep "
    head = Text.assemble((f"Recommended: {verb}{best.mr}. ", "bold green"), best.reason)
    return Text("\n").join([head, *(Text(f"    {line}", "cyan") for line in best.python)])


def _failure(result: Result) -> Text:
    text = Text(printable(result.error[0].upper() + result.error[1:]), "bold red")
    if op := result.failure:
        text += Text(f"\n  event {op.event}: {printable(op.description)}", "not bold default")
        for frame in users_frames(op.stack)[:1]:
            text += Text(f"\n      {printable(describe(frame))}", "not bold cyan")
    return text


def outcome_of(result: Result) -> str:
    if result.ok:
        return "fits" if result.cost.allocations or not result.peak_reserved_bytes else "as recorded"
    if result.is_refused:
        return "refused"
    return f"fails at event {result.failed_event}" if result.failure else "fails"


def _results_table(results: Sequence[Result]) -> Text:
    is_timed = any(result.seconds is not None for result in results)
    reached = ["reached"] if any(result.reached_bytes is not None for result in results) else []
    figures = [
        "room",
        "peak reserved",
        *reached,
        "fragmentation",
        "driver calls",
        "syncs",
        *(["allocator time", "total time"] if is_timed else []),
    ]
    rows = []
    for result in results:
        peak = _size(result.peak_reserved_bytes, result.is_estimate)
        times = [_seconds(result.allocator_seconds), _seconds(result.seconds)] if is_timed else []
        unused = f"{result.fragmentation:.0%}" if result.ok else "-"
        verdicts = list(result.confirmed.values())
        findings = tally(result.findings) + (f" ({sum(verdicts)} of {len(verdicts)} confirmed)" if verdicts else "")
        sizes = [str(result.room), peak, *(_size(result.reached_bytes, False) for _ in reached), unused]
        counts = [f"{result.cost.driver_calls:,}", f"{result.cost.syncs:,}"]
        rows.append([result.mr, result.backend, outcome_of(result), *sizes, *counts, *times, findings])
    return _headed_table(["allocator", "backend", "result", *figures, "findings"], rows, figures)


def render_fits(fits: Sequence[Fit], notices: Sequence[str]) -> Iterator[RenderableType]:
    rows = []
    for fit in fits:
        verdict = f"{fit.backend}: {tally(fit.findings) if fit.ok else 'fails'}" if fit.card_bytes else "no size fits"
        verdict += ", but too large for the card" if fit.fits_card is False and fit.ok else ""
        sizes = [_size(fit.pool_bytes, fit.is_estimate), _size(fit.card_bytes, fit.is_estimate)]
        rows.append([fit.mr, *sizes, f"{fit.cost.driver_calls:,}", f"{fit.cost.syncs:,}", verdict])
    figures = ["pool", "card", "driver calls", "syncs"]
    yield _headed_table(["allocator", *figures, "replayed at that size"], rows, figures)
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
    yield Text("\n".join(map(printable, notices)), "dim")
    if best := recommend(fits):
        yield _recommendation(best)
    elif least := min((fit.card_bytes or 0 for fit in fits if fit.ok and fit.fits_card is False), default=0):
        yield Text(f"Nothing fits that card. The smallest that would do has {format_bytes(least)}.", "bold")


def _size(count: int | None, is_estimate: bool) -> str:
    return "-" if count is None else ("~" if is_estimate else "") + format_bytes(count)


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"
