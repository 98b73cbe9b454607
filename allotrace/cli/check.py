"""`allotrace check`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli.options import JsonOption, TraceArgument


def check(
    path: TraceArgument,
    json: JsonOption = False,
    fail_on: Annotated[
        str | None,
        typer.Option(metavar="SEVERITY", help="The mildest that fails: error, warning (the default), note or never."),
    ] = None,
    suppressions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A TOML file of findings to hide, as well as those in pyproject.toml."),
    ] = None,
    all_frames: Annotated[bool, typer.Option("--all-frames", help="Show library frames too.")] = False,
) -> None:
    """Find races and invalid calls in a trace."""
    from allotrace.analysis import Analysis
    from allotrace.analysis.suppressions import load_policy
    from allotrace.report.findings import render_report
    from allotrace.report.terminal import console, print_json
    from allotrace.trace.loading import load_trace

    policy = load_policy(suppressions or (), fail_on)
    analysis = Analysis(load_trace(path))
    findings, suppressed = policy.apply(analysis.findings)
    if json:
        print_json({"findings": [f.to_json() for f in findings], "suppressed": suppressed, "limits": analysis.limits})
    else:
        console().print(render_report(findings, analysis.limits, suppressed, all_frames))
    raise typer.Exit(int(any(map(policy.fails, findings))))
