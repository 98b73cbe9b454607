"""`allotrace check`."""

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
from allotrace.errors import UserError


def check(
    path: TraceArgument,
    json: JsonOption = False,
    sarif: Annotated[bool, typer.Option("--sarif", help="Print SARIF, for code scanning, and nothing else.")] = False,
    fail_on: FailOnOption = None,
    suppressions: SuppressionsOption = None,
    all_frames: AllFramesOption = False,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Find races and invalid calls in a trace."""
    from allotrace.analysis.analysis import NOT_CHECKED
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.export.sarif import to_sarif
    from allotrace.multiprocess.merge_findings import findings_and_limits, run_findings
    from allotrace.report.text.findings import render_report
    from allotrace.terminal import console, print_json

    if json and sarif:
        raise UserError("give --json or --sarif, not both.")
    policy = load_policy(suppressions or (), fail_on)
    run, _ = open_run(path, suppressions or (), part_of(events, time, mark))
    if run.is_single:
        [(_, (findings, limits))], problems = work_on(run, findings_and_limits, jobs, scheduler)
    else:
        whole = summarize_run(run, jobs, scheduler, findings=True)
        findings, limits, problems = run_findings(whole), whole.limits, whole.problems
    is_whole = not problems and not any(limit.endswith(NOT_CHECKED) for limit in limits)
    findings, suppressed = policy.apply(findings)
    if json:
        print_json({"findings": [f.to_json() for f in findings], "suppressed": suppressed, "limits": limits})
    elif sarif:
        print_json(to_sarif(findings, limits, run.processes[0].path, is_whole=is_whole))
    else:
        console().print(render_report(findings, limits, suppressed, all_frames))
    mention_others(path, "check")
    # A run that could not all be read and checked must not pass for a clean one.
    raise typer.Exit(1 if any(map(policy.fails, findings)) else 0 if is_whole else 2)
