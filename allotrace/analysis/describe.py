"""Puts events, blocks and CUDA's results into words."""

import re
from typing import Final

from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.kernel_names import kernel_name as kernel_name
from allotrace.analysis.model.libraries import CUDA, library_of_pool
from allotrace.trace.ids import BlockId, Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import PENDING, Memory, Op
from allotrace.trace.trace import Trace
from allotrace.units import format_bytes

_RESULTS: Final = {
    1: "invalid value",
    2: "out of memory",
    3: "not initialized",
    4: "CUDA is shutting down",
    9: "invalid launch configuration",
    12: "invalid pitch",
    13: "invalid symbol",
    21: "invalid copy direction",
    98: "invalid device function",
    100: "no device",
    101: "invalid device",
    201: "invalid context",
    209: "no kernel image for this device",
    214: "uncorrectable ECC error",
    217: "peer access unsupported",
    226: "contained error",
    400: "invalid handle",
    401: "illegal state",
    500: "symbol not found",
    600: "not ready",
    700: "illegal address",
    701: "too many resources requested for the launch",
    702: "launch timed out",
    704: "peer access already enabled",
    709: "context destroyed",
    710: "device-side assert",
    712: "host memory already registered",
    713: "host memory not registered",
    714: "hardware stack error",
    715: "illegal instruction",
    716: "misaligned address",
    717: "invalid address space",
    718: "invalid program counter",
    719: "launch failure",
    720: "cooperative launch too large",
    800: "not permitted",
    801: "not supported",
    900: "not allowed during stream capture",
    901: "stream capture invalidated",
    902: "it would merge two captures",
    903: "the capture began on another stream",
    904: "a captured stream was not joined",
    905: "it would make the capture depend on work outside it",
    906: "would make the default stream depend on a capture",
    907: "event was captured",
    908: "the capture began on another thread",
    999: "unknown error",
}

_SIDES: Final = {Memory.REGISTERED: "registered", Memory.PAGEABLE: "host", Memory.UNMAPPED: "unmapped"}
_SIZED: Final = ops_with(Trait.SIZED)


def result_name(result: int) -> str:
    return f"{_RESULTS[result]} ({result})" if result in _RESULTS else f"CUDA error {result}"


def memory_name(memory: int) -> str:
    return _SIDES.get(Memory(memory), Memory(memory).name.lower())


def call_name(trace: Trace, row: Row) -> str:
    return trace.name(row) or Op(int(trace.events.op[row])).name.lower().replace("_", " ")


def describe_event(trace: Trace, row: Row) -> str:
    """`cudaMemcpyAsync of 256 KiB, device to pinned`, or `kernel fill`."""
    events = trace.events
    op, size, result = int(events.op[row]), int(events.size[row]), int(events.result[row])
    text = call_name(trace, row)
    if op == Op.LAUNCH:
        text = f"kernel {kernel_name(trace.label(row))}" if trace.label(row) else text
    elif op in (Op.MARK_BEGIN, Op.MARK_END):
        text = f"{'start' if op == Op.MARK_BEGIN else 'end'} of {trace.label(row)}"
    elif op in (Op.HOST_READ, Op.HOST_WRITE):
        text = f"a {'read' if op == Op.HOST_READ else 'write'} by the host"
    elif op == Op.PAGE_FAULT:
        text = f"page faults on the {'host' if events.device[row] < 0 else 'device'}: {events.value[row]:,}"
    elif op == Op.MIGRATION:
        text = f"migration of {format_bytes(size)} to the {'host' if events.value[row] < 0 else 'device'}"
    elif op in _SIZED and (size or op != Op.FREE):
        text += f" of {format_bytes(size)}"
    if op == Op.COPY and events.memory[row] and events.source_memory[row]:
        text += f", {memory_name(int(events.source_memory[row]))} to {memory_name(int(events.memory[row]))}"
    if result == PENDING:
        return f"{text} (never returned)"
    return f"{text} (failed: {result_name(result)})" if result else text


def describe_block(trace: Trace, blocks: Blocks, block: BlockId) -> str:
    """`a 256 KiB block of the rmm pool`, or `a 4 KiB pinned block`."""
    size, pool = format_bytes(int(blocks.size[block])), trace.meta.pools[int(blocks.pool[block])]
    article = "an" if re.match(r"8|1[18](?!\d)", size) else "a"
    if library_of_pool(pool) is CUDA:
        memory = int(blocks.memory[block])
        return f"{article} {size} {memory_name(memory) + ' ' if memory else ''}block"
    library, pinned = library_of_pool(pool), "" if blocks.on_device[block] else "pinned "
    owner = f"{library.title}'s {library.pool_noun or f'{pool.kind} resource'}" if library.title else pool
    return f"{article} {size} {pinned}block from {owner}"
