"""Opens a trace for a command: whole if it is short, and otherwise a window at a time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Final

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.model.part import Part
from allotrace.analysis.windows.long_trace import Gather, LongTrace
from allotrace.analysis.windows.parts import analyse_part
from allotrace.errors import UserError
from allotrace.trace.arrow.reader import MAGIC, Progress
from allotrace.trace.arrow.trace_file import open_trace_file
from allotrace.trace.loading import load_trace, trace_paths
from allotrace.trace.metadata import Meta
from allotrace.trace.trace import TakePart

WHOLE_SETTING: Final = "ALLOTRACE_WHOLE_EVENTS"
"""A setting, so that the processes that share a command's work see it too."""
WHOLE_EVENTS: Final = 2_000_000


def most_events_held_whole() -> int:
    text = os.environ.get(WHOLE_SETTING) or str(WHOLE_EVENTS)
    try:
        return int(text)
    except ValueError:
        raise UserError(f"{WHOLE_SETTING} is {text!r}, and must be a number of events.") from None


@contextmanager
def open_long_trace(
    path: Path, progress: Progress | None = None, window_events: int | None = None
) -> Iterator[LongTrace | None]:
    """None for a trace to hold whole: a short one, a deep or kernels recording, or another tool's file."""
    most, paths = most_events_held_whole(), trace_paths(path)
    with ExitStack() as stack:
        file = stack.enter_context(open_trace_file(paths[0], most)) if len(paths) == 1 and _is_arrow(paths[0]) else None
        yield LongTrace(file, window_events, progress) if file and suits_windows(file.meta) else None


def suits_windows(meta: Meta) -> bool:
    return not (meta.deep or meta.kernels) and meta.source in ("recording", "replay")


def _is_arrow(path: Path) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@contextmanager
def open_analysis(
    path: Path,
    gather: Gather,
    progress: Progress | None = None,
    part: TakePart | None = None,
    window_events: int | None = None,
) -> Iterator[Analysis]:
    """Of a long trace, it can answer only what `gather` gathered."""
    with open_long_trace(path, progress, window_events) as long:
        if long and part is None:
            yield long.analyse(gather)
        elif long and isinstance(part, Part):
            yield analyse_part(long, part, gather)
        else:
            yield Analysis(load_trace(path, progress, part))
