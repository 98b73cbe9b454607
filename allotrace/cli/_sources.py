"""`--source-root`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from allotrace.errors import UserError


def _use_root(folder: Path | None) -> Path | None:
    if folder is not None:
        from allotrace.analysis.model.sources import ROOT_SETTING

        if not folder.is_dir():
            raise UserError(f"--source-root is {folder}, which is not a folder.")
        os.environ[ROOT_SETTING] = str(folder.absolute())
    return folder


SourceRootOption = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", callback=_use_root, help="Where the program's source is, if it has moved."),
]
