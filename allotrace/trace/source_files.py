"""Reads source files that a trace names, and takes checksums of the lines that its stacks point to."""

import os
import zlib
from functools import lru_cache

from allotrace.trace.stacks import Stacks

# A trace names the files, so only what looks like source is opened: it must not lead a report to quote a key.
SUFFIXES = (".py", ".pyx", ".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".rs", ".jl", ".f90")
MAX_BYTES = 8 << 20
CHANGED = -1
"""In place of a checksum: the file was saved while the program ran, so the line that ran is not known."""

_INSTALLED = ("/site-packages/", "/dist-packages/", "/lib/python", "/torchinductor_")


def read_lines(file: str) -> list[str]:
    """Empty if the file is absent, or is not source."""
    try:
        real = os.path.realpath(file)
        if not real.lower().endswith(SUFFIXES) or not os.path.isfile(real) or os.path.getsize(real) > MAX_BYTES:
            return []
        return _read(real, os.stat(real).st_mtime_ns)
    except (OSError, ValueError):
        return []


@lru_cache(64)
def _read(file: str, _version: int) -> list[str]:
    with open(file, encoding="utf-8-sig", errors="replace") as source:
        return source.read().split("\n")


def checksum(line: str) -> int:
    """24 bits: enough to find a line that has moved, and too few to spell it out."""
    return zlib.crc32(line.strip().encode(errors="replace")) & 0xFF_FFFF


def saved_at(file: str) -> int:
    """In ns since the Unix epoch; 0 if there is no such file."""
    try:
        return os.stat(file).st_mtime_ns
    except (OSError, ValueError):
        return 0


def line_checksums(stacks: Stacks, started: int) -> dict[str, int]:
    """By `file:line`, for the program's own files, as they are on this machine now."""
    found = {}
    lines_run = {(frame.file, frame.line) for frame in stacks.frames if frame.line > 0 and not frame.package}
    for file, line in sorted(lines_run):
        if not any(folder in file for folder in _INSTALLED) and line <= len(lines := read_lines(file)):
            found[f"{file}:{line}"] = CHANGED if saved_at(file) > started else checksum(lines[line - 1])
    return found
