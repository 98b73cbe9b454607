"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

TraceArgument = Annotated[
    Path,
    typer.Argument(
        metavar="TRACE", help="A trace, a folder of one run's traces, an RMM log, or a PyTorch snapshot or profile."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
