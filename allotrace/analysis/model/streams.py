"""What is known of each stream."""

from dataclasses import dataclass
from functools import cached_property

from allotrace.analysis.model.handle_names import handle_names
from allotrace.analysis.model.past import Past
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.trace import Trace


@dataclass
class Stream:
    id: int
    device: int = 0
    flags: Flag = Flag.IMPLICIT
    handle: int = 0
    thread: int = 0
    created: int = NONE
    destroyed: int = NONE
    title: str = ""  # by NVTX's name, or by the line that made it

    def __str__(self) -> str:
        if Flag.LEGACY in self.flags:
            return "the default stream" + (f" of device {self.device}" if self.device > 0 else "")
        if Flag.PER_THREAD in self.flags:
            return f"thread {self.thread}'s default stream"
        return self.title or f"side stream {self.id}"


class Streams(dict[int, Stream]):
    """Streams by id. One that the trace never introduced is taken to be an ordinary stream."""

    def __init__(self, trace: Trace, past: Past | None = None) -> None:
        events = trace.events
        self._uncounted = past.before("uncounted handles", frozenset[int]()) if past else frozenset()
        for row in events.where(Op.STREAM_CREATE, Op.STREAM_DESTROY).tolist():
            number = int(events.stream[row])
            if events.result[row] or number == NONE:
                continue
            if events.op[row] == Op.STREAM_CREATE:
                device, handle, thread = (int(column[row]) for column in (events.device, events.address, events.thread))
                self[number] = Stream(number, device, Flag(int(events.flags[row])), handle, thread, row)
            elif (stream := self.setdefault(number, Stream(number))).destroyed == NONE:
                stream.destroyed = row
        for number, title in handle_names(trace, of_events=False, uncounted=self._uncounted).items():
            self[number].title = title
        self._trace = trace

    @cached_property
    def _event_names(self) -> dict[int, str]:
        return handle_names(self._trace, of_events=True, uncounted=self._uncounted)

    def count_no_events(self) -> None:
        """For a trace that lacks some of the CUDA events that were made, so that their ordinals would be wrong."""
        events = self._trace.events
        self._uncounted |= frozenset(events.stack[events.where(Op.EVENT_CREATE)].tolist())

    def event_name(self, number: int) -> str:
        return self._event_names.get(int(number), "a CUDA event")

    def __missing__(self, number: int) -> Stream:
        return Stream(number)

    def name(self, number: int) -> str:
        return "the host" if number == NONE else str(self[int(number)])
