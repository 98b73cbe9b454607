"""`allotrace top`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._runs import SuppressionsOption, open_run
from allotrace.cli._sources import SourceRootOption
from allotrace.errors import TraceError, UserError


def top(
    path: Annotated[
        Path, typer.Argument(metavar="TRACE", help="The trace that a program is recording, or a run's folder.")
    ] = Path(),
    once: Annotated[bool, typer.Option("--once", help="Print the state and leave, as it does into a pipe.")] = False,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The time between refreshes.")] = 1.0,
    top: Annotated[int, typer.Option("--top", min=1, metavar="N", help="Call sites to list.")] = 8,
    suppressions: SuppressionsOption = None,
    source_root: SourceRootOption = None,
) -> None:
    """Watch a running program or a whole run: its memory, its growth, and findings as they appear."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.live.text import render_once
    from allotrace.live.watch import Watch
    from allotrace.terminal import console

    if not 0.05 <= interval <= 3600:
        raise UserError(f"--interval is {interval:g}, and must be from 0.05 to 3600 seconds.")
    watch = Watch(path, open_run(path, suppressions or ())[0], load_policy(suppressions or (), None))
    if once or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        statuses = watch.refresh()
        if all(status.problem for status in statuses):
            raise TraceError(statuses[0].problem)
        console().print(render_once(statuses, top))
        raise typer.Exit(2 if any(status.problem for status in statuses) else 0)

    from allotrace.live.app import Top

    app = Top(watch.refresh, interval, top)
    if error := app.run():
        raise error
    sys.stdout.flush()
    os._exit(70 if app.return_code else 0)  # the thread that reads may be inside a library, which must not be unloaded
