"""Reading a trace from Python: `allotrace.open(path)`."""

import os
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from allotrace.analysis import Analysis, Finding
from allotrace.errors import UserError
from allotrace.multiprocess.executor import map_run
from allotrace.multiprocess.merge_findings import run_findings
from allotrace.multiprocess.process_summary import summarize_trace
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.replay.remedies import findings_with_remedies
from allotrace.report.text.findings import render_report
from allotrace.trace.arrow.schema import WORDS
from allotrace.trace.arrow.writer import to_table
from allotrace.trace.discovery import Process, Run, find_run, list_names
from allotrace.trace.ids import Row
from allotrace.trace.loading import load_trace
from allotrace.trace.metadata import Meta
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Stack


class OpenTrace:
    """The tables and findings of a trace, or of a run's folder. Each is worked out when it is first asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path, self._run = Path(path), find_run(Path(path))
        if not self._has_several_processes:
            self._analysis = Analysis(load_trace(self._run.processes[0].path))  # a bad file is refused at once

    @classmethod
    def _unread(cls, process: Process) -> "OpenTrace":
        opened = cls.__new__(cls)
        opened._path, opened._run = process.path, Run([process])
        return opened

    @classmethod
    def of_analysis(cls, analysis: Analysis) -> "OpenTrace":
        """For a trace that is already in memory."""
        path = analysis.trace.path or Path()
        opened = cls._unread(Process(path, path.name))
        opened._analysis = analysis
        return opened

    def __repr__(self) -> str:
        if self._has_several_processes:
            return f"<run {self._path}: {len(self._run.processes):,} processes>"
        return f"<trace {self._analysis.trace.path}: {len(self._analysis.trace):,} events>"

    @property
    def _has_several_processes(self) -> bool:
        return len(self._run.processes) > 1

    @cached_property
    def _analysis(self) -> Analysis:
        return Analysis(load_trace(self._path))

    @cached_property
    def _run_summary(self) -> RunSummary:
        # In this process: a pool would run the caller's script again in each worker.
        done, problems = map_run(
            self._run, partial(summarize_trace, findings=True, find=findings_with_remedies), jobs=1
        )
        return RunSummary([replace(summary, name=process.name) for process, summary in done], problems)

    @cached_property
    def processes(self) -> dict[str, "OpenTrace"]:
        """Each process's own trace, by the name that findings give it. It is read when it is first used."""
        if not self._has_several_processes:
            return {self._run.processes[0].name: self}
        return {process.name: self._unread(process) for process in self._run.processes}

    @property
    def meta(self) -> Meta:
        """For a run, that of the first of `processes`."""
        return next(iter(self.processes.values()))._analysis.trace.meta

    @cached_property
    def events(self) -> pa.Table:
        """One row for each event, with the columns of the trace file.

        For a run, the processes follow each other, and `process` and `event`, the row within it, come first.
        """
        if self._has_several_processes:
            return _concatenate({name: _numbered(each.events) for name, each in self.processes.items()})
        return to_table(self._analysis.trace)

    @cached_property
    def blocks(self) -> pa.Table:
        """One row for each block. `allocated` and `freed` are rows of `events`; `freed` is null while it lives.

        For a run, `process` comes first, and block numbers and rows count within each process.
        """
        if self._has_several_processes:
            return _concatenate({name: each.blocks for name, each in self.processes.items()})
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

    @cached_property
    def _own_findings(self) -> list[Finding]:
        return findings_with_remedies(self._analysis)

    @property
    def findings(self) -> list[Finding]:
        """Most severe first, with repeats folded. No suppression is applied.

        For a run, a finding appears once. It also has `processes`, and `trace`, the file that its events belong to.
        """
        return run_findings(self._run_summary) if self._has_several_processes else list(self._own_findings)

    @property
    def limits(self) -> list[str]:
        """What the checks could not see, and the run's traces that could not be read, a sentence each."""
        if self._has_several_processes:
            return list(self._run_summary.limits)
        return [*self._analysis.limits, *RunSummary([], self._run.problems).limits]

    def stack(self, event: Row, process: str | None = None) -> Stack:
        """The call stack of an event, innermost frame first. For a run, name the process too."""
        if process is None and not self._has_several_processes:
            return self._analysis.trace.stack(event)
        if process is None or process not in self.processes:
            raise UserError(f"say which process of {self._path} has event {event}: {list_names(self.processes)}.")
        return self.processes[process].stack(event)

    def report(self) -> str:
        """The findings, as `allotrace check` prints them."""
        return render_report(self.findings, self.limits).plain


def _numbered(events: pa.Table) -> pa.Table:
    return events.add_column(0, "event", pa.array(np.arange(len(events), dtype=np.int32)))


def _concatenate(tables: dict[str, pa.Table]) -> pa.Table:
    names = pa.array(list(tables), pa.string())
    parts = []
    for number, table in enumerate(tables.values()):
        process = pa.DictionaryArray.from_arrays(np.full(len(table), number, np.int32), names)
        parts.append(table.add_column(0, "process", process).replace_schema_metadata())
    return pa.concat_tables(parts)
