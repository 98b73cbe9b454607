"""Reading a trace from Python: `allotrace.open(path)`."""

import os
from functools import cached_property

import numpy as np
import pyarrow as pa

from allotrace.analysis import Analysis, Finding
from allotrace.report.text.findings import render_report
from allotrace.trace.arrow.schema import WORDS
from allotrace.trace.arrow.writer import to_table
from allotrace.trace.loading import load_trace
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Stack


class OpenTrace:
    """A trace's tables and findings. Each is worked out when it is first asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._analysis = Analysis(load_trace(path))

    def __repr__(self) -> str:
        return f"<trace {self._analysis.trace.path}: {len(self._analysis.trace):,} events>"

    @property
    def meta(self) -> Meta:
        return self._analysis.trace.meta

    @cached_property
    def events(self) -> pa.Table:
        """One row for each event, with the columns of the trace file."""
        return to_table(self._analysis.trace)

    @cached_property
    def blocks(self) -> pa.Table:
        """One row for each block. `allocated` and `freed` are rows of `events`; `freed` is null while it lives."""
        analysis = self._analysis
        blocks, frames = analysis.blocks, analysis.trace.stacks.frames
        site = analysis.sites.site[analysis.events.stack[blocks.alloc]]

        def optional(values: np.ndarray) -> pa.Array:
            return pa.array(values, mask=values == NONE)

        return pa.table(
            {
                "block": np.arange(len(blocks), dtype=np.int32),
                "address": blocks.address,
                "size": blocks.size,
                "device": blocks.device,
                "memory": pa.array(WORDS["memory"]).take(blocks.memory),
                "pool": pa.array([str(pool) for pool in self.meta.pools]).take(blocks.pool),
                "is_slab": blocks.is_slab,
                "slab": optional(blocks.parent),
                "stream": optional(blocks.stream),
                "allocated": blocks.alloc,
                "freed": optional(blocks.free),
                "file": pa.array([frame.file for frame in frames], pa.string()).take(optional(site)),
                "line": pa.array([frame.line for frame in frames], pa.int32()).take(optional(site)),
            }
        )

    @property
    def findings(self) -> list[Finding]:
        """Most severe first, with repeats folded. No suppression is applied."""
        return list(self._analysis.findings)

    def stack(self, event: int) -> Stack:
        """The call stack of a row of `events`, innermost frame first."""
        return self._analysis.trace.stack(event)

    def report(self) -> str:
        """The findings, as `allotrace check` prints them."""
        return render_report(self.findings, self._analysis.limits).plain
