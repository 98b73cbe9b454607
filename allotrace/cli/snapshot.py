"""`allotrace snapshot`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli._output import ForceOption, say_written, set_aside_unless
from allotrace.errors import UserError, system_reason
from allotrace.output import Output


def snapshot(
    where: Annotated[
        str, typer.Argument(metavar="TRACE|PID", help="The trace that is being recorded, its folder, or its process.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The trace to write.")] = Path(
        "snapshot.arrow"
    ),
    holders: Annotated[
        bool, typer.Option(help="Have the program find what holds its arrays, which can pause it for 2 s.")
    ] = True,
    force: ForceOption = False,
) -> None:
    """Write a trace of a running program's recent past, with holders. The program goes on."""
    import shutil
    import tempfile

    from allotrace.recording.snapshot import ask_for_holders, running_journal, write_snapshot
    from allotrace.terminal import print_notice

    journal = running_journal(where)
    file = Output(output, [journal], set_aside_unless(force))
    refusal = ask_for_holders(journal) if holders else ""
    notices = [f"holders were not sought for this snapshot: {refusal}."] if refusal else []
    with tempfile.TemporaryDirectory(prefix="allotrace-") as folder:
        try:
            write_snapshot(journal, written := Path(folder, "trace.arrow"), notices)
        except OSError as error:
            raise UserError(f"cannot take a snapshot of {where}: {system_reason(error)}") from error
        with written.open("rb") as source, file.open() as target:
            shutil.copyfileobj(source, target)
    for notice in notices:
        print_notice(notice)
    say_written(file)
