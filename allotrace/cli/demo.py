"""`allotrace demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    folder: Annotated[Path, typer.Argument(help="Where to put the example and its trace.")] = Path("allotrace-demo"),
) -> None:
    """Record, summarize, check and replay a small example. With no GPU, a real recording stands in."""
    from allotrace.demo.walkthrough import run_demo

    raise typer.Exit(run_demo(folder))
