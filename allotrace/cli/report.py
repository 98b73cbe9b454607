"""`allotrace report`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli.options import TraceArgument
from allotrace.cli.outputs import ForceOption, check_output, say_written, writing
from allotrace.cli.runs import JobsOption, SchedulerOption, SuppressionsOption, digest_run, mention_others


def report(
    path: TraceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    force: ForceOption = False,
    suppressions: SuppressionsOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Write one offline HTML page with the memory chart, the holders and the findings."""
    from allotrace.analysis.merging import run_findings
    from allotrace.analysis.suppressions import load_policy
    from allotrace.report.page import is_page, render_page
    from allotrace.trace.runs import find_run

    policy, run = load_policy(suppressions or ()), find_run(path)
    check_output(output, [process.path for process in run.processes], force or is_page(output))
    whole = digest_run(run, jobs, scheduler, findings=True)
    page = render_page(whole, *policy.apply(run_findings(whole)))
    with writing(output) as file:
        file.write(page.encode())
    say_written(output)
    mention_others(path, "report")
