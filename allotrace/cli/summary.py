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
    from allotrace.analysis import Analysis
    from allotrace.analysis.overview import Overview
    from allotrace.report.summary import render_summary
    from allotrace.report.terminal import console, print_json
    from allotrace.trace.loading import load_trace

    overview = Overview(Analysis(load_trace(path)))
    if json:
        print_json(overview.to_json())
    else:
        out = console()
        out.print(render_summary(overview, top, out.width if out.is_terminal else 100, out.options.ascii_only))
