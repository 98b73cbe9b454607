"""`allotrace summary`."""

from typing import Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import JobsOption, SchedulerOption, mention_others, open_run, summarize_run, work_on


def summary(
    path: TraceArgument,
    json: JsonOption = False,
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="Rows in each list.")] = 8,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Show where the memory went."""
    from functools import partial

    from allotrace.report.text.run_summary import render_run
    from allotrace.report.text.summary import summarize
    from allotrace.terminal import console, print_json

    run, _ = open_run(path, part=part_of(events, time, mark))
    out = console()
    if json:
        whole = summarize_run(run, jobs, scheduler, summary=True)
        print_json(whole.summaries[0].summary if run.is_single else whole.to_json())
    elif run.is_single:
        width = out.width if out.is_terminal else 100
        work = partial(summarize, top=top, width=width, ascii_only=out.options.ascii_only)
        [(_, text)], _ = work_on(run, work, jobs, scheduler)
        out.print(text)
    else:
        out.print(render_run(summarize_run(run, jobs, scheduler), top))
    mention_others(path, "summary")
