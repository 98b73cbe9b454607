"""A kernel is given host memory that the device cannot reach."""

from collections.abc import Iterator

import numpy as np

from allotrace.analysis.access.kernel_signatures import Trust, knows_torch_layouts, slot_of
from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE, Flag, Memory, Op, PointerFlag, Result

AT_END = True
FIX = "copy the data to the device first, or allocate it as managed or pinned memory"


def find(analysis: Analysis) -> Iterator[Finding]:
    trace, events = analysis.trace, analysis.events
    pointers = trace.pointers.compress(trace.pointers["memory"] == Memory.PAGEABLE)
    pointers = pointers[pointers["flags"] & np.uint8(PointerFlag.NOISY_SLOT) == 0]
    rows = pointers["row"]
    reaches_host = [device.index for device in trace.meta.devices if device.pageable_memory_access]
    is_suspect = (
        (events.op[rows] == Op.LAUNCH) & (events.result[rows] <= 0) & ~np.isin(events.device[rows], reaches_host)
    )
    # A kernel that finished never followed the pointer, and a captured one is judged by its graph's fault.
    is_suspect &= (analysis.order.done[rows] == NONE) & (rows < analysis.first_fault)
    pointers, rows = pointers[is_suspect], rows[is_suspect]
    has_faulted = analysis.first_fault < len(events) and events.result[analysis.first_fault] == Result.ILLEGAL_ADDRESS

    for index, count in analysis.repeats(rows, by=(events.label[rows], pointers["parameter"], pointers["offset"])):
        row, (parameter, offset, size) = (
            Row(rows[index]),
            pointers[["parameter", "offset", "parameter_size"]][index].tolist(),
        )
        trust = slot_of(trace.label(row), parameter, offset, size, knows_torch_layouts(trace.meta.versions)).trust
        # NVIDIA's libraries pass their host scalars' addresses along with the values.
        if (
            trust == Trust.DOUBTFUL
            or events.has(Flag.VENDOR, row)
            or (size > 8 and trace.label(row).startswith("void at::"))
        ):
            continue
        # With no fault to go by, a small number is more likely a count than an address in a low heap.
        is_plain = trust == Trust.SURE and pointers["address"][index] >> 32 > 0 and analysis.order.capture[row] == NONE
        if not (has_faulted or is_plain):
            continue
        severity = Severity.ERROR if has_faulted and trust == Trust.SURE else Severity.WARNING
        place = f"argument {parameter + 1}" if size == 8 else f"byte {offset} of argument {parameter + 1}"
        message = f"{place} of kernel {kernel_name(trace.label(row))} is host memory that the device cannot reach"
        ops = [("launch", row), ("fault", analysis.first_fault if has_faulted else NONE)]
        yield analysis.finding("host-pointer", severity, message, FIX, ops, count=count)
