"""The events of a torch.profiler trace, checked and given types, and the stacks that they imply."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Final

import msgspec

from allotrace.trace.arrow.reader import MAX_DEVICES
from allotrace.trace.importers.torch_records import MAX_TEXT
from allotrace.trace.stacks import Frame, Stack

CUDA: Final = 1
"""c10::DeviceType's number for it."""
MAX_DEPTH: Final = 256
"""The innermost frames that are kept of a stack."""

_BACKWARD: Final = "autograd::engine::evaluate_function: "
_PYTHON_CALL: Final = re.compile(r"(.+)\(([0-9]{1,9})\): (.+)")

Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]
Microseconds = Annotated[float, msgspec.Meta(ge=-(1 << 51), le=1 << 51)]


class Event(msgspec.Struct, gc=False):
    name: str = ""
    ph: str = ""  # X for a span
    cat: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Microseconds = 0
    dur: Microseconds = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class Report(msgspec.Struct):
    """The arguments of a `[memory]` or an `[OutOfMemory]` event. The totals are the device's, just after it."""

    size: Annotated[int, msgspec.Meta(ge=-(1 << 56), le=1 << 56)] = msgspec.field(name="Bytes")  # negative for a free
    device_type: int = msgspec.field(name="Device Type")
    device: Annotated[int, msgspec.Meta(ge=-1, lt=MAX_DEVICES)] = msgspec.field(name="Device Id", default=0)
    address: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] | None = msgspec.field(name="Addr", default=None)
    allocated: Size | None = msgspec.field(name="Total Allocated", default=None)
    reserved: Size | None = msgspec.field(name="Total Reserved", default=None)


def stacks_at(moments: Sequence[Event], events: Iterable[Event]) -> Iterator[Stack]:
    """For each of the `moments`, which are in order of time: the operator and the Python calls that enclose it."""
    waiting: defaultdict[object, list[Event]] = defaultdict(list)
    for event in events:
        if event.ph == "X" and event.cat in ("cpu_op", "Operator", "python_function"):
            waiting[event.pid, event.tid].append(event)
    for spans in waiting.values():
        spans.sort(key=lambda span: (-span.ts, span.dur))  # the next is last
    running: defaultdict[object, list[Event]] = defaultdict(list)
    for moment in moments:
        spans, nest = waiting[moment.pid, moment.tid], running[moment.pid, moment.tid]
        while spans and spans[-1].ts <= moment.ts:
            nest.append(spans.pop())
        nest[:] = [span for span in nest if span.ts + span.dur >= moment.ts][-MAX_DEPTH:]
        # Only the outermost operator: the innermost is nearly always aten::empty.
        operators = [_operator_frame(span.name) for span in nest if span.cat != "python_function"][:1]
        calls = (_python_frame(span.name) for span in reversed(nest) if span.cat == "python_function")
        yield (*operators, *filter(None, calls))


@lru_cache(1 << 12)
def _operator_frame(name: str) -> Frame:
    if name.startswith(_BACKWARD):
        name = f"torch::autograd::generated::{name.removeprefix(_BACKWARD)}"  # as a native stack has it
    return Frame("libtorch", 0, name[:MAX_TEXT], "libtorch")


@lru_cache(1 << 14)
def _python_frame(name: str) -> Frame | None:
    """None for a built-in function, or the span that names a module."""
    if not (match := _PYTHON_CALL.fullmatch(name[:MAX_TEXT])):
        return None
    # The profiler cuts sys.path's folders off each file, and those are what tell a library from the user's code.
    file, package = match[1], match[1].partition("/")[0].removesuffix(".py")
    if package == "torch":
        file = f".../site-packages/{file}"
    elif package in sys.stdlib_module_names:
        file = f".../lib/python3/{file}"
    return Frame(file, int(match[2]), match[3])
