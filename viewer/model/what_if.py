"""A replay, cut down to what the window shows of it. There is no Qt here."""

import re
from dataclasses import dataclass, replace
from typing import Final

from allotrace.analysis import Analysis
from allotrace.replay import Result
from allotrace.replay.replayer import Replayer
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.events import Events
from allotrace.trace.ids import Row
from allotrace.trace.trace import Trace
from allotrace.viewer.model.overlays import Overlay

RECORDED: Final = "as recorded"
"""In place of a spec: the program's own allocators."""


@dataclass(frozen=True)
class Trial:
    result: Result
    overlay: Overlay


def try_allocator(replayer: Replayer, recording: Analysis, spec: str, progress: Progress) -> Trial:
    result = replayer.run(None if spec == RECORDED else spec, timed=False, progress=progress)
    overlay = Overlay.of_replay(Analysis(result.trace), replayer.analysis, result.failed_event)
    # A replay names the recording's rows, which in a part of a long trace are not its events' numbers.
    findings, failure = list(map(recording.numbered, result.findings)), result.failure
    failure = failure and replace(failure, event=Row(recording.trace.number(failure.event)))
    # The replayed trace is as large as the recording, and is not needed again.
    trace = Trace(result.trace.meta, Events.of(0))
    return Trial(replace(result, trace=trace, findings=findings, failure=failure), overlay)


def without_flags(text: str) -> str:
    """A message for the command line, less its sentences that advise a flag."""
    return " ".join(each for each in re.split(r"(?<=\.) (?=[A-Z])", text) if not re.search(r"(?<![\w-])--[a-z]", each))
