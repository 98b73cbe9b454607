"""A replay, cut down to what the window shows of it. There is no Qt here."""

import re
from dataclasses import dataclass, replace

from allotrace.analysis import Analysis
from allotrace.replay import Result
from allotrace.replay.replayer import Replayer
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.events import Events
from allotrace.trace.trace import Trace
from allotrace.viewer.model.overlays import Overlay


@dataclass(frozen=True)
class Trial:
    result: Result
    overlay: Overlay


def try_allocator(replayer: Replayer, spec: str, progress: Progress) -> Trial:
    result = replayer.run(spec, timed=False, progress=progress)
    overlay = Overlay.of_replay(Analysis(result.trace), replayer.analysis, result.failed_event)
    # The replayed trace is as large as the recording, and is not needed again.
    return Trial(replace(result, trace=Trace(result.trace.meta, Events.of(0))), overlay)


def without_flags(text: str) -> str:
    """A message for the command line, in the window's terms: advice to give a flag is reworded, or else left out."""
    text = text.replace("--device-memory", "the card's size")
    return " ".join(each for each in re.split(r"(?<=\.) (?=[A-Z])", text) if not re.search(r"(?<![\w-])--[a-z]", each))
