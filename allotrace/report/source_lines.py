"""Source lines for a frame, when the file is on this machine."""

import os
from functools import lru_cache

from allotrace.trace.stacks import Frame

# A trace names the files, so only what looks like source is opened: it must not lead a report to quote a key.
SUFFIXES = (".py", ".pyx", ".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".rs", ".jl", ".f90")
MAX_BYTES = 8 << 20


@lru_cache(64)
def source_lines(file: str) -> list[str]:
    try:
        real = os.path.realpath(file)
        if not real.lower().endswith(SUFFIXES) or not os.path.isfile(real) or os.path.getsize(real) > MAX_BYTES:
            return []
        with open(real, encoding="utf-8", errors="replace") as source:
            return source.read().split("\n")
    except (OSError, ValueError):
        return []


def source_line(frame: Frame) -> str:
    lines = source_lines(frame.file)
    return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else ""
