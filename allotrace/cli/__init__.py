"""The `allotrace` command.

A module here that has a function of its own name is a subcommand. It makes its heavy imports inside that function.
"""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from allotrace import __version__
from allotrace.errors import UserError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in sorted({module.name for module in pkgutil.iter_modules(__path__)}):
    _module = import_module(f"{__name__}.{_name}")
    if _command := getattr(_module, _name, None):
        app.command(context_settings=getattr(_module, "CONTEXT", None))(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"allotrace {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find GPU memory bugs. Record with `ALLOTRACE=1 python app.py`, then run `allotrace check trace.arrow`."""


def main() -> None:
    # A user who exported ALLOTRACE=1 does not mean us to record our own children.
    os.environ["ALLOTRACE"] = "0"
    try:
        app(prog_name="allotrace")
    except UserError as error:
        from allotrace.terminal import printable

        print(f"allotrace: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
