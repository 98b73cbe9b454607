"""Tells which installed package a file belongs to."""

import csv
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

_IN_SITE_FOLDER = re.compile(r"[/\\](?:site|dist)-packages[/\\](\.?[^/\\.]+)")


def package_in_path(file: str) -> str:
    """The package that the path alone shows; empty if it leads through no `site-packages`."""
    return found[1] if (found := _IN_SITE_FOLDER.search(file)) else ""


@cache
def installed_package(file: str) -> str:
    """The package that an installer on this machine put the file in; empty if none did.

    `pip install --target`, PEX and the like use folders of any name, in which the user's own files may lie too.
    So each folder above the file is asked for its installers' records.
    """
    if (package := package_in_path(file)) or not os.path.isabs(file):
        return package
    path = Path(os.path.normpath(file))
    for folder in path.parents:
        if (inside := path.relative_to(folder)).as_posix() in _recorded_files(folder):
            return inside.parts[0].partition(".")[0]
    return ""


@cache
def _recorded_files(folder: Path) -> frozenset[str]:
    # importlib.metadata would also take the egg-info of a checkout, which lists the user's own source.
    files: set[str] = set()
    with suppress(OSError, ValueError):
        for distribution in folder.glob("*.dist-info"):
            record = distribution / "RECORD"
            with suppress(OSError, csv.Error):
                lines = record.read_text("utf-8", "replace").splitlines() if record.is_file() else []
                files.update(row[0] for row in csv.reader(lines) if row)
    return frozenset(files)
