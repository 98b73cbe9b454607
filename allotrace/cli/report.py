"""`allotrace report`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._options import TraceArgument
from allotrace.cli._output import ForceOption, refuse_unless, say_written
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import JobsOption, SchedulerOption, SuppressionsOption, mention_others, open_run, summarize_run
from allotrace.output import IfExists, Output, Seal


def report(
    path: TraceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    force: ForceOption = False,
    suppressions: SuppressionsOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Write one offline HTML page with the memory chart, the holders and the findings."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.multiprocess.merge_findings import run_findings
    from allotrace.report.html.page import is_page, render_page

    policy, seal = load_policy(suppressions or ()), Seal("report")
    run, inputs = open_run(path, suppressions or (), part_of(events, time, mark))
    # A page of ours whose seal is broken or absent may have been edited.
    if_exists = IfExists.SET_ASIDE if not force and is_page(output) else refuse_unless(force)
    file = Output(output, inputs, if_exists, seal=seal)
    whole = summarize_run(run, jobs, scheduler, findings=True)
    page = render_page(whole, *policy.apply(run_findings(whole)))
    file.write((page if file.is_stream else f"{page.rstrip()}\n<!-- {seal.blank} -->\n").encode())
    say_written(file)
    mention_others(path, "report")
