"""`allotrace summary`."""

from typing import Annotated

import typer

from allotrace.cli.options import JsonOption, TraceArgument


def summary(
    path: TraceArgument,
    json: JsonOption = False,
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="Rows in each list.")] = 8,
) -> None:
    """Show where the memory went."""
    from dataclasses import asdict

    from allotrace.analysis import Analysis
    from allotrace.analysis.overview import Overview, RunTotals
    from allotrace.report.summary import render_run, render_summary
    from allotrace.report.terminal import console, print_json
    from allotrace.trace.loading import load_trace, trace_paths

    paths, out, run, reports = trace_paths(path), console(), RunTotals(), []
    several = len(paths) > 1
    for file in paths:
        overview = Overview(Analysis(load_trace(file)))
        if json:
            reports.append(overview.to_json())
        else:
            text = render_summary(overview, top, out.width if out.is_terminal else 100, out.options.ascii_only)
            out.print(text, end="\n\n" if several else "\n")
        if several:
            run.add(overview)
        del overview  # before the next trace is read
    if json:
        named = [{"trace": str(file), **report} for file, report in zip(paths, reports, strict=True)]
        print_json({**asdict(run.totals), "processes": named} if several else reports[0])
    elif several:
        out.print(render_run(run.totals, len(paths)))
