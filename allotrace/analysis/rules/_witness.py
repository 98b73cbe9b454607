"""Words for the one access that a footprint remembers."""

from dataclasses import replace

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.describe import kernel_name
from allotrace.analysis.findings.finding import Finding
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Frame


def kernel_of(analysis: Analysis, index: int) -> str:
    return kernel_name(analysis.trace.label(analysis.footprints.kernel_row[index]))


def launch_ops(analysis: Analysis, index: int, role: str) -> list[tuple[str, int | np.integer]]:
    """The kernel's launch and, for a captured kernel, its graph's."""
    return [(role, analysis.footprints.kernel_row[index]), ("graph launch", analysis.footprints.row[index])]


def witness(analysis: Analysis, index: int, block: int = NONE) -> str:
    """A sentence. Its offset is from the start of `block`."""
    record = analysis.footprints.table[index]
    thread, cta = (", ".join(str(record[f"{name}_{axis}"]) for axis in "xyz") for name in ("thread", "cta"))
    address = int(record["address"])
    place = f"address {address:#x}" if block == NONE else f"offset {address - int(analysis.blocks.address[block]):,}"
    size = f"{record['size']} byte{'s' * int(record['size'] != 1)}" + " or more" * int(record["size"] == 255)
    who = f"Thread ({thread}) of thread block ({cta}) of {kernel_of(analysis, index)}"
    return f"{who} {analysis.footprints.verb(index)} {size} at {place}."


def with_kernel_lines(analysis: Analysis, finding: Finding, *indices: int) -> Finding:
    """Puts the kernel's own line, where its code has lines, at the top of its launch's stack."""
    ops, seen = list(finding.ops), analysis.footprints
    for index in indices:
        record = seen.table[index]
        for place, op in enumerate(ops):
            if op.event == seen.kernel_row[index] and record["line"] > 0:
                frame = Frame(analysis.trace.texts[record["file"]], int(record["line"]), kernel_of(analysis, index))
                ops[place] = replace(op, stack=(frame, *op.stack), source=(analysis.sources.line(frame), *op.source))
                break
    return replace(finding, ops=tuple(ops))


def with_witness(analysis: Analysis, finding: Finding, access: int) -> Finding:
    """Adds the thread and the line behind one of the analysis's `accesses`, if a watched kernel made it."""
    if (index := int(analysis.access_footprints[access])) == NONE:
        return finding
    details = *finding.details, witness(analysis, index, int(analysis.footprints.block[index]))
    return with_kernel_lines(analysis, replace(finding, details=details), index)
