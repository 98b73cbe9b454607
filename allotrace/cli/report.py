"""`allotrace report`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._options import TraceArgument
from allotrace.cli._output import ForceOption, refuse_unless, say_written
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import JobsOption, SchedulerOption, SuppressionsOption, mention_others, open_run, work_on
from allotrace.cli._sources import SourceRootOption
from allotrace.output import IfExists, Output, Seal


def report(
    path: TraceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    force: ForceOption = False,
    suppressions: SuppressionsOption = None,
    source_root: SourceRootOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Write one offline, interactive HTML page with the memory chart, the holders and the findings."""
    from dataclasses import replace
    from functools import partial

    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.multiprocess.merge_findings import run_findings
    from allotrace.multiprocess.run_summary import RunSummary
    from allotrace.replay.remedies import findings_with_remedies
    from allotrace.report.html.page import chart_points, is_page, render_page
    from allotrace.report.html.pictures import gather_pictures, summarize_with_pictures

    policy, seal = load_policy(suppressions or ()), Seal("report")
    run, inputs = open_run(path, suppressions or (), part_of(events, time, mark))
    # A page of ours whose seal is broken or absent may have been edited.
    if_exists = IfExists.SET_ASIDE if not force and is_page(output) else refuse_unless(force)
    file = Output(output, inputs, if_exists, seal=seal)
    points = chart_points(len(run.processes))
    work = partial(summarize_with_pictures, points=points, find=findings_with_remedies)
    done, problems = work_on(run, work, jobs, scheduler, partial(gather_pictures, points=points))
    whole = RunSummary([replace(summary, name=process.name) for process, (summary, _) in done], problems)
    page = render_page(whole, [pictures for _, (_, pictures) in done], *policy.apply(run_findings(whole)))
    file.write((page if file.is_stream else f"{page.rstrip()}\n<!-- {seal.blank} -->\n").encode())
    say_written(file)
    mention_others(path, "report")
