"""Made-up runs of several processes."""

import os
import signal

from story import Story

from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.metadata import Device
from allotrace.trace.schema import Op
from allotrace.trace.stacks import Frame
from allotrace.units import GIB

EPOCH = 10**18


def at(line, function="main", file="/app/job.py"):
    """The whole stack, so that one line of the made-up program is one call site wherever the test says it."""
    return {"frames": [Frame(file, line, function), Frame("/app/start.py", 1, "<module>")]}


def worker(number, card=None, **meta):
    device = Device(0, "Test card", card or f"card-{number}", 16 * GIB)
    defaults = {"run": "job", "worker": str(number), "pid": 100 + number, "started": EPOCH + number}
    return Story(**{**defaults, "devices": [device], **meta})


def fail(story, size, free, **fields):
    return story.add(Op.ALLOC, "cudaMalloc", size=size, result=2, value=free, **{**at(9), **fields})


def save(folder, *stories):
    folder.mkdir(exist_ok=True)
    for story in stories:
        write_trace(trace := story.trace(), folder / f"trace.{trace.meta.pid}.arrow")
    return folder


def count_or_die(trace):
    """Work for another process, which must be able to import it."""
    if trace.meta.worker == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return len(trace) // int(trace.meta.worker != "2")


def run_out_of_memory(trace):
    return bytearray(1 << 60)


def press_ctrl_c(analysis, **_):
    """The first worker signals the whole process group, as a terminal does. No worker ever finishes."""
    if analysis.trace.meta.worker == "0":
        os.killpg(0, signal.SIGINT)
    signal.pause()
