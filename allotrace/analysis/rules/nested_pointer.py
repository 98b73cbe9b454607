"""A launch's argument leads, through structures that the host filled, to host memory or to a freed block."""

from collections.abc import Iterator

from allotrace.analysis.access.observed_writes import subjects_of
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.rules import host_pointer, use_after_free
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.schema import NONE, Memory, Op, Result

AT_END = True  # only a deep recording has these notes, and that is held whole


def find(analysis: Analysis) -> Iterator[Finding]:
    trace, events, blocks = analysis.trace, analysis.events, analysis.blocks
    notes, launches = subjects_of(events, Op.REACHED, Op.LAUNCH)
    fault = analysis.first_fault
    has_faulted = fault < len(events) and events.result[fault] == Result.ILLEGAL_ADDRESS
    is_done = analysis.order.done[launches] != NONE
    for index, count in analysis.repeats(launches, by=(events.label[notes], events.memory[notes], is_done)):
        note, launch = Row(notes[index]), Row(launches[index])
        block, kernel = BlockId(blocks.target[note]), kernel_name(trace.label(launch))
        start = f"argument {events.value[note] + 1} of kernel {kernel} leads, by the offsets {trace.label(note)},"
        if events.memory[note] == Memory.PAGEABLE:
            # A structure may well hold host pointers for the host's own use; only a fault shows that one was followed.
            if (
                has_faulted
                and not is_done[index]
                and not trace.meta.device(events.device[launch]).pageable_memory_access
            ):
                message = f"{start} to host memory that the device cannot reach"
                ops = [("launch", launch), ("fault", fault)]
                yield analysis.finding("host-pointer", Severity.ERROR, message, host_pointer.FIX, ops, count=count)
        elif _is_freed_start(analysis, block, note, launch):
            # Memory that CUDA has unmapped cannot have been touched by a kernel that finished.
            is_unused = is_done[index] and events.memory[note] == Memory.UNMAPPED and blocks.stream[block] == NONE
            severity = Severity.NOTE if is_unused else Severity.WARNING
            message = f"{start} to {analysis.describe_block(block)} that was freed"
            ops = [("use", launch), ("free", Row(blocks.free[block]))]
            yield analysis.finding("use-after-free", severity, message, use_after_free.FIX, ops, block, count=count)


def _is_freed_start(analysis: Analysis, block: BlockId, note: int, launch: int) -> bool:
    blocks = analysis.blocks
    if block == NONE or blocks.is_live(block, launch) or blocks.address[block] != analysis.events.address[note]:
        return False
    return bool(blocks.freed_by_call[block] and not analysis.ownership.in_graph_pool[block])
