"""What the commands that write files have in common."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from allotrace.errors import UserError
from allotrace.output import IfExists, Output, find_same_file

if TYPE_CHECKING:
    from allotrace.trace.discovery import Run
    from allotrace.trace.trace import Trace

ForceOption = Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")]

SEAL_SETTING: Final = "output.seal"


def refuse_unless(force: bool) -> IfExists:
    return IfExists.REPLACE if force else IfExists.REFUSE


def set_aside_unless(force: bool) -> IfExists:
    return IfExists.REPLACE if force else IfExists.SET_ASIDE


def inputs_of(run: "Run", suppressions: Iterable[Path] | None = None) -> list[Path]:
    """The files that a command reads. Pass `suppressions` if it loads a policy, which pyproject.toml is part of."""
    from allotrace.analysis.findings.suppressions import policy_files
    from allotrace.trace.loading import is_stdin

    files = [Path("/dev/stdin") if is_stdin(file) else file for file in run.files]
    return files if suppressions is None else [*files, *policy_files(suppressions)]


def check_stdout(inputs: Iterable[Path]) -> None:
    """`allotrace check trace.arrow >> trace.arrow` would damage the trace."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.fstat(1)).st_mode) and (same := find_same_file(status, inputs)):
            raise UserError(f"standard output goes to the input {same}. Send it to another file.")


def write_trace_to(output: Output, trace: "Trace") -> None:
    from dataclasses import replace

    from allotrace.trace.arrow.writer import dump_trace

    settings = {key: value for key, value in trace.meta.settings.items() if key != SEAL_SETTING}
    if output.seal and not output.is_stream:
        settings[SEAL_SETTING] = output.seal.blank
    with output.open() as file:
        dump_trace(replace(trace, meta=replace(trace.meta, settings=settings)), file)


def say_set_aside(output: Output) -> None:
    from allotrace.terminal import print_notice

    if output.earlier:
        print_notice(f"the earlier {output.path} is now {output.earlier}")


def say_written(output: Output) -> None:
    from allotrace.terminal import console, printable

    say_set_aside(output)
    console(stderr=output.is_stream).print(printable(f"Wrote {output.path}"))
