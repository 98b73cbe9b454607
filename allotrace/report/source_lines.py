"""Source lines as this machine has them. `Analysis.sources` also checks them against the recording."""

from allotrace.trace.source_files import read_lines
from allotrace.trace.stacks import Frame

source_lines = read_lines


def source_line(frame: Frame) -> str:
    lines = source_lines(frame.file)
    return lines[frame.line - 1].strip() if 0 < frame.line <= len(lines) else ""
