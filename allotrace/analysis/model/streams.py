"""What is known of each stream."""

from dataclasses import dataclass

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

    def __str__(self) -> str:
        if Flag.LEGACY in self.flags:
            return "the default stream" + (f" of device {self.device}" if self.device > 0 else "")
        if Flag.PER_THREAD in self.flags:
            return f"thread {self.thread}'s default stream"
        return f"stream {self.id}"


class Streams(dict[int, Stream]):
    """Streams by id. One that the trace never introduced is taken to be an ordinary stream."""

    def __init__(self, trace: Trace) -> None:
        events = trace.events
        for row in events.where(Op.STREAM_CREATE, Op.STREAM_DESTROY).tolist():
            number = int(events.stream[row])
            if events.result[row] or number == NONE:
                continue
            if events.op[row] == Op.STREAM_CREATE:
                device, handle, thread = (int(column[row]) for column in (events.device, events.address, events.thread))
                self[number] = Stream(number, device, Flag(int(events.flags[row])), handle, thread, row)
            elif (stream := self.setdefault(number, Stream(number))).destroyed == NONE:
                stream.destroyed = row

    def __missing__(self, number: int) -> Stream:
        return Stream(number)

    def name(self, number: int) -> str:
        return "the host" if number == NONE else str(self[int(number)])
