"""`allotrace report`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._options import TraceArgument
from allotrace.cli._output import ForceOption, check_output, say_written, writing
from allotrace.cli._runs import JobsOption, SchedulerOption, SuppressionsOption, mention_others, summarize_run


def report(
    path: TraceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    force: ForceOption = False,
    suppressions: SuppressionsOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Write one offline HTML page with the memory chart, the holders and the findings."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.multiprocess.merge_findings import run_findings
    from allotrace.report.html.page import is_page, render_page
    from allotrace.trace.discovery import find_run

    policy, run = load_policy(suppressions or ()), find_run(path)
    check_output(output, [process.path for process in run.processes], force or is_page(output))
    whole = summarize_run(run, jobs, scheduler, findings=True)
    page = render_page(whole, *policy.apply(run_findings(whole)))
    with writing(output) as file:
        file.write(page.encode())
    say_written(output)
    mention_others(path, "report")
