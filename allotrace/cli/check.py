"""`allotrace check`."""

from functools import partial
from typing import Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import (
    AllFramesOption,
    FailOnOption,
    JobsOption,
    SchedulerOption,
    SuppressionsOption,
    mention_others,
    open_run,
    summarize_run,
    work_on,
)
from allotrace.cli._sources import SourceRootOption
from allotrace.errors import UserError


def check(
    path: TraceArgument,
    json: JsonOption = False,
    sarif: Annotated[bool, typer.Option("--sarif", help="Print SARIF, for code scanning, and nothing else.")] = False,
    fail_on: FailOnOption = None,
    max_peak: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Fail if more than this is ever live on a card, such as 8GiB.")
    ] = None,
    max_reserved: Annotated[str | None, typer.Option(metavar="SIZE", help="The same, for reserved bytes.")] = None,
    suppressions: SuppressionsOption = None,
    all_frames: AllFramesOption = False,
    source_root: SourceRootOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Find races and invalid calls in a trace, and hold its peak to a budget."""
    from allotrace.analysis.analysis import NOT_CHECKED
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.analysis.windows.gather import gather_findings
    from allotrace.export.sarif import to_sarif
    from allotrace.multiprocess.merge_findings import findings_and_limits, run_findings
    from allotrace.multiprocess.peaks import limit_peaks
    from allotrace.replay.remedies import findings_with_remedies
    from allotrace.report.text.findings import render_report
    from allotrace.terminal import console, print_json, print_notice, printable
    from allotrace.units import parse_bytes

    if json and sarif:
        raise UserError("give --json or --sarif, not both.")
    sizes = [None if text is None else parse_bytes(text) for text in (max_peak, max_reserved)]
    policy = load_policy(suppressions or (), fail_on)
    run, _ = open_run(path, suppressions or (), part_of(events, time, mark))
    if run.is_single and sizes == [None, None]:
        work = partial(findings_and_limits, find=findings_with_remedies)
        [(_, (findings, limits))], problems = work_on(run, work, jobs, scheduler, gather_findings)
        budgets = []
    else:
        whole = summarize_run(run, jobs, scheduler, findings=True)
        findings, limits, problems = run_findings(whole), whole.limits, whole.problems
        budgets = limit_peaks(whole, *sizes)
    is_whole = not problems and not any(limit.endswith(NOT_CHECKED) for limit in limits)
    unused = policy.unused(findings) if is_whole and not run.part else []
    findings, suppressed = policy.apply(findings)
    if json:
        report = {"findings": [f.to_json() for f in findings], "suppressed": suppressed, "limits": limits}
        print_json(report | {"unused_suppressions": [*map(str, unused)], "budgets": [b.to_json() for b in budgets]})
    elif sarif:
        print_json(to_sarif(findings, limits, run.processes[0].path, is_whole=is_whole))
    else:
        console().print(render_report(findings, limits, suppressed, all_frames))
    for budget in budgets:
        style = "bold red" if budget.is_exceeded else ""
        console(stderr=json or sarif).print(*map(printable, budget.lines()), sep="\n", style=style)
    for suppression in unused:
        print_notice(f"this suppression matches no finding of this run: {suppression}")
    mention_others(path, "check")
    fails = any(map(policy.fails, findings)) or any(budget.is_exceeded for budget in budgets)
    # A run that could not all be read and checked must not pass for a clean one.
    raise typer.Exit(1 if fails else 0 if is_whole and all(budget.peak is not None for budget in budgets) else 2)
