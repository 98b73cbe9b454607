"""`allotrace convert`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.errors import UserError


def convert(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="An RMM log or a PyTorch snapshot, gzipped or not.")],
    target: Annotated[Path | None, typer.Argument(metavar="[OUTPUT]", help="The same as --output.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The trace to write. By default, FILE's name with .arrow, here."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")] = False,
) -> None:
    """Make a trace of an RMM log or a PyTorch snapshot."""
    from allotrace.report.terminal import console, printable
    from allotrace.trace.loading import load_trace
    from allotrace.trace.writer import write_trace

    if target and output:
        raise UserError("name the output once, with or without --output.")
    trace = load_trace(path)
    output = output or target or Path(f"{Path(path.resolve().name.removesuffix('.gz')).stem}.arrow")
    if output.is_dir():
        raise UserError(f"{output} is a folder. Name the trace to write.")
    if output.exists() and output.samefile(path):
        raise UserError(f"{output} is the input. Name another output with -o.")
    if output.exists() and output.stat().st_size and not force:
        raise UserError(f"{output} exists. Name another output with -o, or replace it with --force.")
    write_trace(trace, output)
    for notice in trace.meta.notices:
        console(stderr=True).print(f"note: {printable(notice)}")
    console().print(printable(f"Wrote {output}"))
