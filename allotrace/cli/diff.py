"""`allotrace diff`."""

import re
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from allotrace.cli._options import JsonOption
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import (
    AllFramesOption,
    FailOnOption,
    JobsOption,
    SchedulerOption,
    SuppressionsOption,
    open_run,
    summarize_run,
)
from allotrace.errors import UserError

if TYPE_CHECKING:
    from allotrace.multiprocess.diff import Difference, Side
    from allotrace.multiprocess.peaks import Allowance
    from allotrace.trace.discovery import Run


def diff(
    before: Annotated[
        Path, typer.Argument(metavar="BEFORE", help="Any TRACE, or what `allotrace summary --json` printed for one.")
    ],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The same, of the changed program.")],
    max_growth: Annotated[
        str | None,
        typer.Option(
            "--max-growth",
            "--threshold",
            metavar="LIMIT",
            help="Fail if peak live bytes grow by more than 5% or 256MiB, say.",
        ),
    ] = None,
    max_reserved_growth: Annotated[
        str | None, typer.Option(metavar="LIMIT", help="The same, for peak reserved bytes.")
    ] = None,
    fail_on: FailOnOption = None,
    suppressions: SuppressionsOption = None,
    json: JsonOption = False,
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="Call sites to list.")] = 8,
    all_frames: AllFramesOption = False,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Compare two runs: the peaks, the call sites, and new and fixed findings. Only new findings fail."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.multiprocess.diff import difference
    from allotrace.multiprocess.merge_findings import run_findings
    from allotrace.multiprocess.run_summary import RunSummary
    from allotrace.report.text.diff import render_difference
    from allotrace.terminal import console, print_json, print_notice

    allowances = _allowance("--max-growth", max_growth), _allowance("--max-reserved-growth", max_reserved_growth)
    policy, part = load_policy(suppressions or (), fail_on), part_of(events, time, mark)
    runs = [open_run(path, suppressions or (), part)[0] for path in (before, after)]
    old, new = sides = [_read_side(run, jobs, scheduler) for run in runs]
    had, has = (run_findings(side) if isinstance(side, RunSummary) else [] for side in sides)
    found = difference(old, new, policy.apply(had)[0], policy.apply(has)[0])
    exceeded, verdicts = _judge(found, *allowances)
    # A run that was cut short has a low peak and few findings, which must not pass for a cure.
    limits = [f"{when}: {limit}" for when, run in (("before", old), ("after", new)) for limit in run.limits]
    unused = policy.unused([*had, *has]) if isinstance(new, RunSummary) and not part else []
    if json:
        gates = {"exceeds_max_growth": exceeded[0], "exceeds_max_reserved_growth": exceeded[1]}
        print_json(found.to_json() | gates | {"limits": limits, "unused_suppressions": [*map(str, unused)]})
    else:
        console().print(render_difference(found, limits, verdicts, top, all_frames))
    for suppression in unused:
        print_notice(f"this suppression matches no finding of either run: {suppression}")
    is_open = None in exceeded or any(side.problems for side in sides)
    raise typer.Exit(1 if any(exceeded) or any(map(policy.fails, found.new)) else 2 if is_open else 0)


def _read_side(run: "Run", jobs: int | None, scheduler: str | None) -> "Side":
    from allotrace.multiprocess.saved_summary import parse_summary
    from allotrace.trace.importers.json_file import SummaryError

    # A file is told by its content, and a pipe can be read only once: so the reader hands a summary over as it refuses.
    is_local = run.is_single and run.processes[0].path.suffix != ".arrow"
    try:
        return summarize_run(run, jobs, None if is_local else scheduler, findings=True)
    except SummaryError as error:
        return parse_summary(error.text, run.processes[0].path)


def _judge(
    found: "Difference", live: "Allowance | None", reserved: "Allowance | None"
) -> tuple[list[bool | None], list[str]]:
    """Whether each peak grew too much, or None if that cannot be told; and a sentence for each that does not pass."""
    from allotrace.multiprocess.peaks import RESERVED_UNKNOWN, Estimate
    from allotrace.report.text.diff import describe_change

    exceeded, verdicts = [], []
    for measure, allowance, before, after in (
        ("live", live, Estimate.exactly(found.before), Estimate.exactly(found.after)),
        ("reserved", reserved, found.reserved_before, found.reserved_after),
    ):
        exceeded.append(allowance.is_exceeded(before, after) if allowance else False)
        if allowance and exceeded[-1]:
            verdicts.append(
                f"Peak {measure} went {describe_change(before, after)}, and only {allowance.text} is allowed."
            )
        elif exceeded[-1] is None:
            why = (
                "the summary gives only each pool's peak. Save it again"
                if before and after
                else f"a trace {RESERVED_UNKNOWN}"
            )
            verdicts.append(f"The growth of {measure} bytes could not be checked: {why}.")
    return exceeded, verdicts


def _allowance(option: str, text: str | None) -> "Allowance | None":
    from allotrace.multiprocess.peaks import Allowance
    from allotrace.units import parse_bytes

    if text is None:
        return None
    if share := re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%\s*", text):
        return Allowance(text, share=Fraction(share[1]) / 100)
    try:
        return Allowance(text, parse_bytes(text))
    except UserError:
        raise UserError(f"{option} is {text!r}, and must be a share such as 5% or a size such as 256MiB.") from None
