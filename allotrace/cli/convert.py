"""`allotrace convert`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._output import ForceOption, refuse_unless, say_written, write_trace_to
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import open_run
from allotrace.errors import UserError
from allotrace.output import Output


def convert(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="An RMM log, or a PyTorch snapshot or profile.")],
    target: Annotated[Path | None, typer.Argument(metavar="[OUTPUT]", help="The same as --output.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The trace to write. By default, FILE's name with .arrow, here."),
    ] = None,
    force: ForceOption = False,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Make a trace of an RMM log, of a PyTorch snapshot or profile, or of a part of a trace."""
    from allotrace.cli._progress import progress_bar
    from allotrace.terminal import console, printable
    from allotrace.trace.loading import load_trace

    if target and output:
        raise UserError("name the output once, with or without --output.")
    run, inputs = open_run(path, part=part_of(events, time, mark))
    with progress_bar(f"Reading {path.name}") as progress:
        trace = load_trace(path, progress, run.part)
    output = output or target or Path(f"{Path(path.resolve().name.removesuffix('.gz')).stem}.arrow")
    write_trace_to(file := Output(output, inputs, refuse_unless(force)), trace)
    for notice in trace.meta.notices:
        console(stderr=True).print(f"note: {printable(notice)}")
    say_written(file)
