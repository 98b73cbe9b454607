"""`allotrace summary`."""

from typing import Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import JobsOption, SchedulerOption, mention_others, open_run, summarize_run, work_on
from allotrace.cli._sources import SourceRootOption
from allotrace.errors import UserError

_AT_HELP = "Show this moment: peak, end, failure, an event's number, a time such as 1.5s, step:N, or a range's name."
_BY_HELP = "Group by role, module, site, stack, shape, holder, library, operation, mark or stream. May be repeated."


def summary(
    path: TraceArgument,
    json: JsonOption = False,
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="Rows in each list.")] = 8,
    at: Annotated[str | None, typer.Option(metavar="MOMENT", help=_AT_HELP)] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="GROUPING", help=_BY_HELP)] = None,
    source_root: SourceRootOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Show where the memory went."""
    from functools import partial

    from allotrace.analysis.memory.groupings import check_grouping
    from allotrace.analysis.memory.summary import summary_json
    from allotrace.analysis.windows.gather import gather_summary
    from allotrace.report.text.run_summary import render_run
    from allotrace.report.text.summary import chart_columns, summarize
    from allotrace.terminal import console, print_json

    keys = [check_grouping(key) for text in by or () for key in text.split(",")]
    run, _ = open_run(path, part=part_of(events, time, mark))
    out = console()
    if not run.is_single and (at is not None or keys):
        raise UserError(f"--at and --by take one process's trace, such as {run.processes[0].path}.")
    if json and run.is_single:
        [(_, figures)], _ = work_on(run, partial(summary_json, at=at, by=keys), jobs, scheduler, gather_summary)
        print_json(figures)
    elif json:
        print_json(summarize_run(run, jobs, scheduler, summary=True).to_json())
    elif run.is_single:
        width = out.width if out.is_terminal else 100
        work = partial(summarize, top=top, width=width, ascii_only=out.options.ascii_only, at=at, by=keys)
        gather = partial(gather_summary, chart_columns=(chart_columns(width),))
        [(_, text)], _ = work_on(run, work, jobs, scheduler, gather)
        out.print(text)
    else:
        out.print(render_run(summarize_run(run, jobs, scheduler, summary=True), top))
    mention_others(path, "summary")
