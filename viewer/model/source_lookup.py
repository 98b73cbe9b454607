"""Finds a frame's file on this machine, for the lines around it and for the editor."""

from pathlib import Path
from typing import NamedTuple

from allotrace.analysis import Analysis
from allotrace.analysis.model.sources import EDITED, places_of
from allotrace.trace.source_files import read_lines
from allotrace.trace.stacks import Frame


class Source(NamedTuple):
    path: Path
    lines: list[str]
    line: int  # where the frame's line now is
    is_edited: bool  # the file no longer has that line


def find_source(analysis: Analysis, frame: Frame) -> Source | None:
    files = places_of(frame.file, analysis.trace.path)
    found = [(Path(file), lines) for file in files if frame.line > 0 and (lines := read_lines(file))]
    text = analysis.sources.line(frame)
    for path, lines in found if text and text != EDITED else ():
        if places := [number for number, line in enumerate(lines, 1) if line.strip() == text]:
            return Source(path, lines, min(places, key=lambda number: abs(number - frame.line)), False)
    return next(
        (Source(path, lines, frame.line, text == EDITED or frame.line > len(lines)) for path, lines in found), None
    )
