"""`allotrace diff`."""

import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated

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


def diff(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A trace, a run's folder, a log or a snapshot.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="The same, of the changed program.")],
    max_growth: Annotated[
        str | None,
        typer.Option(
            "--max-growth",
            "--threshold",
            metavar="LIMIT",
            help="Fail if the peak grows by more than 5% or 256MiB, say.",
        ),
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
    """Compare two runs: the peak by call site, and new and fixed findings. Only new findings fail."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.multiprocess.diff import difference
    from allotrace.multiprocess.merge_findings import run_findings
    from allotrace.report.text.diff import render_difference, signed
    from allotrace.terminal import console, print_json

    allowance, policy = _allowance(max_growth), load_policy(suppressions or (), fail_on)
    runs = [open_run(path, suppressions or (), part_of(events, time, mark))[0] for path in (before, after)]
    old, new = (summarize_run(run, jobs, scheduler, findings=True) for run in runs)
    found = difference(old, new, *(policy.apply(run_findings(run))[0] for run in (old, new)))
    growth = found.after - found.before
    too_much = allowance is not None and growth > allowance(found.before)
    # A run that was cut short has a low peak and few findings, which must not pass for a cure.
    limits = [f"{when}: {limit}" for when, run in (("before", old), ("after", new)) for limit in run.limits]
    if json:
        print_json(found.to_json() | {"exceeds_max_growth": too_much, "limits": limits})
    else:
        verdict = f"The peak changed by {signed(growth)}, and only {max_growth} is allowed." if too_much else ""
        console().print(render_difference(found, limits, verdict, top, all_frames))
    raise typer.Exit(1 if too_much or any(map(policy.fails, found.new)) else 2 if old.problems or new.problems else 0)


def _allowance(text: str | None) -> Callable[[int], Fraction] | None:
    """The bytes by which a peak may grow."""
    from allotrace.units import parse_bytes

    if text is None:
        return None
    if share := re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%\s*", text):
        return lambda peak: peak * Fraction(share[1]) / 100
    try:
        size = parse_bytes(text)
    except UserError:
        raise UserError(f"--max-growth is {text!r}, and must be a share such as 5% or a size such as 256MiB.") from None
    return lambda _: Fraction(size)
