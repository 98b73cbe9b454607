"""`allotrace convert`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._output import ForceOption, check_output
from allotrace.errors import UserError


def convert(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="An RMM log or a PyTorch snapshot, gzipped or not.")],
    target: Annotated[Path | None, typer.Argument(metavar="[OUTPUT]", help="The same as --output.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The trace to write. By default, FILE's name with .arrow, here."),
    ] = None,
    force: ForceOption = False,
) -> None:
    """Make a trace of an RMM log or a PyTorch snapshot."""
    from allotrace.cli._progress import progress_bar
    from allotrace.terminal import console, printable
    from allotrace.trace.arrow.writer import write_trace
    from allotrace.trace.loading import load_trace

    if target and output:
        raise UserError("name the output once, with or without --output.")
    with progress_bar(f"Reading {path.name}") as progress:
        trace = load_trace(path, progress)
    output = output or target or Path(f"{Path(path.resolve().name.removesuffix('.gz')).stem}.arrow")
    check_output(output, [path], force)
    write_trace(trace, output)
    for notice in trace.meta.notices:
        console(stderr=True).print(f"note: {printable(notice)}")
    console().print(printable(f"Wrote {output}"))
