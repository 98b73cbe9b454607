"""The source lines of a trace's frames, where this machine has them as they were recorded."""

import os
from pathlib import Path, PurePosixPath
from typing import Final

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


class Sources:
    def __init__(self, trace: Trace) -> None:
        self._checksums, self._trace = trace.meta.source_checksums, trace.path
        self._found: dict[tuple[Frame, str], str] = {}

    def line(self, frame: Frame) -> str:
        """Empty if the file is not here, and EDITED if it no longer has the line."""
        root = os.environ.get(ROOT_SETTING, "")
        if (frame, root) not in self._found:
            self._found[frame, root] = self._find(frame, root) if frame.line > 0 else ""
        return self._found[frame, root]

    def code(self, frame: Frame | None) -> str:
        """The line, or nothing."""
        return "" if frame is None or (line := self.line(frame)) == EDITED else line

    def _find(self, frame: Frame, root: str) -> str:
        wanted = self._checksums.get(f"{frame.file}:{frame.line}")
        chosen = _endings(frame.file, [Path(root)] if root else [])
        if wanted is None:
            # With nothing to check a line by, only the user can say that another file is the same.
            file = next(filter(read_lines, [*chosen, frame.file]), "")
            if file == frame.file and self._trace and saved_at(file) > saved_at(str(self._trace)) + CHECKOUT_SLACK:
                return EDITED
            return "".join(read_lines(file)[frame.line - 1 : frame.line]).strip()
        nearby = _endings(frame.file, [Path(), *([self._trace.parent] if self._trace else [])])
        for file in [*chosen, frame.file, *nearby] if wanted != CHANGED else ():
            lines = read_lines(file)
            for index in sorted(
                range(max(frame.line - NEAR, 0), min(frame.line + NEAR, len(lines))),
                key=lambda index: abs(index + 1 - frame.line),
            ):
                if checksum(lines[index]) == wanted:
                    return lines[index].strip()
        return EDITED if any(map(read_lines, [*chosen, frame.file])) else ""


def _endings(file: str, folders: list[Path]) -> list[str]:
    """The path's endings under each folder, longest first."""
    parts = [part for part in PurePosixPath(file.replace("\\", "/")).parts[-12:] if part.strip("/") not in ("", "..")]
    return [str(folder.joinpath(*parts[start:])) for start in range(len(parts)) for folder in folders]


def places_of(file: str, trace: Path | None) -> list[str]:
    """Wherever a recorded file may be: under the source root, at its own path, or near this folder or the trace."""
    root, nearby = os.environ.get(ROOT_SETTING), [Path(), *([trace.parent] if trace else [])]
    return [*_endings(file, [Path(root)] if root else []), file, *_endings(file, nearby)]
