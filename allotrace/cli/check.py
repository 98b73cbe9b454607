"""`allotrace check`."""

from typing import Annotated

import typer

from allotrace.cli.options import JsonOption, TraceArgument


def check(
    path: TraceArgument,
    json: JsonOption = False,
    all_frames: Annotated[bool, typer.Option("--all-frames", help="Show library frames too.")] = False,
) -> None:
    """Find races and invalid calls in a trace."""
    from allotrace.analysis import Analysis, Severity
    from allotrace.report.findings import render_finding, tally
    from allotrace.report.terminal import console, print_json
    from allotrace.trace.loading import load_trace

    findings = Analysis(load_trace(path)).findings
    if json:
        print_json({"findings": [finding.to_json() for finding in findings]})
    else:
        for finding in findings:
            console().print(render_finding(finding, all_frames), end="\n\n")
        console().print(tally(findings))
    raise typer.Exit(int(any(finding.severity.is_at_least(Severity.WARNING) for finding in findings)))
