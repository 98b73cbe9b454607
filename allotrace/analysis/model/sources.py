"""The source lines of a trace's frames, where this machine has them as they were recorded."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Final, NamedTuple

from allotrace.trace.source_files import CHANGED, checksum, read_lines, saved_at
from allotrace.trace.stacks import Frame
from allotrace.trace.trace import Trace

ROOT_SETTING: Final = "ALLOTRACE_SOURCE_ROOT"
"""A setting, so that the processes that share a command's work see it too."""
EDITED: Final = "(edited since the recording)"
NEAR: Final = 40
"""How many lines away a line that has moved is sought."""
CHECKOUT_SLACK: Final = 2_000_000_000
"""Files that were copied with a trace are newer than it by a moment."""


class _Found(NamedTuple):
    text: str = ""
    lines_above: Sequence[str] = ()
    indent: int = 0


def _at(lines: list[str], index: int) -> _Found:
    return _Found(lines[index].strip(), lines[:index], _indent(lines[index])) if index < len(lines) else _Found()


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


class Sources:
    def __init__(self, trace: Trace) -> None:
        self._checksums, self._trace = trace.meta.source_checksums, trace.path
        self._lines: dict[tuple[Frame, str], str] = {}

    def line(self, frame: Frame) -> str:
        """Empty if the file is not here, and EDITED if it no longer has the line."""
        if (key := (frame, os.environ.get(ROOT_SETTING, ""))) not in self._lines:
            self._lines[key] = self._find(frame).text
        return self._lines[key]

    def code(self, frame: Frame | None) -> str:
        """The line, or nothing."""
        return "" if frame is None or (line := self.line(frame)) == EDITED else line

    def enclosing(self, frame: Frame) -> Iterator[str]:
        """The first lines of the blocks of Python that the line is in, innermost first, as far as its function's."""
        _, above, indent = self._find(frame)
        for line in reversed(above):
            if (text := line.strip()) and not text.startswith("#") and _indent(line) < indent:
                if text.startswith(("def ", "async def ", "class ")):
                    return
                indent = _indent(line)
                yield text

    def _find(self, frame: Frame) -> _Found:
        if frame.line <= 0:
            return _Found()
        wanted, root = self._checksums.get(f"{frame.file}:{frame.line}"), os.environ.get(ROOT_SETTING)
        named = [*_endings(frame.file, [Path(root)] if root else []), frame.file]
        if wanted is None:
            # With nothing to check a line by, only the user can say that another file is the same.
            file = next(filter(read_lines, named), "")
            if file == frame.file and self._trace and saved_at(file) > saved_at(str(self._trace)) + CHECKOUT_SLACK:
                return _Found(EDITED)
            return _at(read_lines(file), frame.line - 1)
        nearby = _endings(frame.file, [Path(), *([self._trace.parent] if self._trace else [])])
        for lines in map(read_lines, [*named, *nearby] if wanted != CHANGED else ()):
            near = range(max(frame.line - NEAR, 0), min(frame.line + NEAR, len(lines)))
            for index in sorted(near, key=lambda index: abs(index + 1 - frame.line)):
                if checksum(lines[index]) == wanted:
                    return _at(lines, index)
        return _Found(EDITED if any(map(read_lines, named)) else "")


def _endings(file: str, folders: list[Path]) -> list[str]:
    """The path's endings under each folder, longest first."""
    parts = [part for part in PurePosixPath(file.replace("\\", "/")).parts[-12:] if part.strip("/") not in ("", "..")]
    return [str(folder.joinpath(*parts[start:])) for start in range(len(parts)) for folder in folders]


def places_of(file: str, trace: Path | None) -> list[str]:
    """Wherever a recorded file may be: under the source root, at its own path, or near this folder or the trace."""
    root, nearby = os.environ.get(ROOT_SETTING), [Path(), *([trace.parent] if trace else [])]
    return [*_endings(file, [Path(root)] if root else []), file, *_endings(file, nearby)]
