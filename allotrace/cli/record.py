"""`allotrace record`."""

import os
from pathlib import Path
from typing import Annotated

import typer

CONTEXT = {"allow_interspersed_args": False}


def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", envvar="ALLOTRACE_OUT", help="The trace to write.")
    ] = Path("trace.arrow"),
    deep: Annotated[bool, typer.Option("--deep", help="Also watch contents and host accesses. Slower.")] = False,
    pools_only: Annotated[
        bool, typer.Option("--pools-only", help="Record the pools alone, and leave CUPTI to another profiler.")
    ] = False,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep only the latest events, in this much disk: 2GiB, say.")
    ] = None,
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Also watch kernels' loads and stores, within a time budget.")
    ] = False,
) -> None:
    """Record any program, C++ included. The exit status is the program's."""
    from allotrace.recording.launcher import record_command

    if deep and pools_only:
        raise typer.BadParameter("--deep needs CUPTI, which --pools-only leaves alone. Choose one.")
    if kernels and (deep or pools_only):
        raise typer.BadParameter(f"--kernels does not go with --{'deep' if deep else 'pools-only'}. Choose one.")
    if max_size is not None:
        os.environ["ALLOTRACE_MAX_SIZE"] = max_size
    mode = "kernels" if kernels else "deep" if deep else "pools" if pools_only else "1"
    raise typer.Exit(record_command(command, output, mode))
