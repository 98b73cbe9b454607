"""Finds a frame's source on this machine, when the trace was recorded on another."""

from pathlib import Path, PurePosixPath

from allotrace.report.source_lines import source_lines


def find_source(file: str, trace: Path | None, root: Path | None = None) -> tuple[list[str], Path | None]:
    """The file's lines, and the file that stands in for it, if one does.

    That is the one with the longest ending of the recorded path: under the source root, or else, if the file itself is
    not here, under the current folder or the trace's.
    """
    if root and (found := _under(file, [root]))[0]:
        return found
    if lines := source_lines(file):
        return lines, None
    return _under(file, [Path(), *([trace.parent] if trace else [])])


def _under(file: str, folders: list[Path]) -> tuple[list[str], Path | None]:
    parts = [part for part in PurePosixPath(file).parts[-12:] if part.strip("/") not in ("", "..")]
    for start in range(len(parts)):
        for folder in folders:
            if lines := source_lines(str((local := folder.joinpath(*parts[start:])).absolute())):
                return lines, local
    return [], None
