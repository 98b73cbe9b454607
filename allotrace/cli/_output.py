"""Writing the file that the user named."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from allotrace.errors import UserError

ForceOption = Annotated[bool, typer.Option("--force", "-f", help="Replace the output if it exists.")]


def check_output(output: Path, inputs: Iterable[Path], force: bool) -> None:
    if output.is_dir():
        raise UserError(f"{output} is a folder. Name the file to write.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise UserError(f"{output} is the input. Name another output with -o.")
    if output.exists() and output.stat().st_size and not force:
        raise UserError(f"{output} exists. Name another output with -o, or replace it with --force.")


@contextmanager
def writing(output: Path) -> Iterator[BinaryIO]:
    """The file appears whole or not at all. A pipe or a device, such as /dev/stdout, is written as it is."""
    is_special = output.exists() and not output.is_file()
    target = output if is_special else output.resolve()
    partial = target if is_special else target.with_name(f".allotrace-{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        if not is_special:
            partial.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {output}: {os.strerror(error.errno) if error.errno else error}") from error
    finally:
        if not is_special and partial.exists():
            partial.unlink()


def say_written(output: Path) -> None:
    from allotrace.terminal import console, printable

    console(stderr=not output.is_file()).print(printable(f"Wrote {output}"))
