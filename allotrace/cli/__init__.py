"""The `allotrace` command.

A module here is a subcommand, unless its name begins with `_`. It has a function of its own name, and makes its heavy
imports inside that function.
"""

import atexit
import gc
import os
import pkgutil
import sys
import threading
from importlib import import_module
from typing import Annotated

import typer

from allotrace.cli._exit import INTERRUPTED, check_memory_limits, guarded_streams, reporting_failures
from allotrace.signals import unwinding_on_stop
from allotrace.version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"allotrace {__version__}")
        raise typer.Exit


def _before_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find GPU memory bugs. Record with `ALLOTRACE=1 python app.py`, then run `allotrace check trace.arrow`."""
    check_memory_limits()


def make_app(first_word: str = "") -> typer.Typer:
    """If the command line's first word names a subcommand, the others are left out, since each takes time to build."""
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_before_command)
    names = sorted({module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")})
    for name in [first_word] if first_word in names else names:
        module = import_module(f"{__name__}.{name}")
        # Inside typer, which would end some failures with status 1.
        app.command(context_settings=getattr(module, "CONTEXT", None))(reporting_failures()(getattr(module, name)))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` is the released name for the application with every subcommand. It is built when first asked for."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = app = make_app()
    return app


def main() -> None:
    # A user who exported ALLOTRACE=1 does not mean us to record our own children.
    os.environ["ALLOTRACE"] = "0"
    # We do no linear algebra, and OpenBLAS takes a thread and a large buffer for each core when NumPy is imported.
    # These two commands run a GPU program, which must not inherit the setting.
    if not {"record", "demo"} & set(sys.argv[1:3]):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Python's shutdown would search all that was imported for garbage, several times: a quarter of a short command.
    atexit.register(gc.freeze)
    try:
        with unwinding_on_stop(), guarded_streams(), reporting_failures():
            make_app(*sys.argv[1:2])(prog_name="allotrace")
    except KeyboardInterrupt:
        if threading.active_count() > 1:
            # Python's shutdown would wait for a thread, or unload a library that it is still in.
            os._exit(INTERRUPTED)
        sys.exit(INTERRUPTED)
