"""Reading a trace from Python: `allotrace.open(path)`."""

import html
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.memory.groupings import check_grouping, group_blocks
from allotrace.analysis.memory.moments import find_moment
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.errors import UserError
from allotrace.export.tables import block_table
from allotrace.multiprocess.executor import map_run
from allotrace.multiprocess.merge_findings import run_findings
from allotrace.multiprocess.process_summary import summarize_process, summarize_trace
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.replay.remedies import findings_with_remedies
from allotrace.report.text.findings import render_report
from allotrace.report.text.run_summary import render_run
from allotrace.report.text.summary import render_summary
from allotrace.trace.arrow.writer import to_table
from allotrace.trace.discovery import Process, Run, find_run, list_names
from allotrace.trace.ids import Row
from allotrace.trace.loading import load_trace
from allotrace.trace.metadata import Meta
from allotrace.trace.stacks import Stack


class Report(dict[str, Any]):
    """A command's JSON. Printed, or shown in a notebook, it is the command's text."""

    def __init__(self, figures: dict[str, Any], text: str = "") -> None:
        super().__init__(figures)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return _as_html(self._text)


def _as_html(text: str) -> str:
    return f'<pre style="line-height: 1.2; white-space: pre; overflow-x: auto">{html.escape(text)}</pre>'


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
        if not self._has_several_processes:
            summary = summarize_process(self._analysis, findings=True)
            return RunSummary([replace(summary, name=self._run.processes[0].name)], self._run.problems)
        # In this process: a pool would run the caller's script again in each worker.
        done, problems = map_run(
            self._run, partial(summarize_trace, summary=True, findings=True, find=findings_with_remedies), jobs=1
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
        return block_table(self._analysis)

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

    @cached_property
    def _memory(self) -> MemorySummary:
        if self._has_several_processes:
            raise UserError(
                f"{self._path} has several processes. Ask one of `processes`: {list_names(self.processes)}."
            )
        return MemorySummary(self._analysis)

    def summary(self, at: str | int | None = None, by: str | Sequence[str] = ()) -> Report:
        """What `allotrace summary --json` prints, as a dict that shows itself as the text."""
        keys = [check_grouping(key) for key in ([by] if isinstance(by, str) else by)]
        if self._has_several_processes and at is None and not keys:
            return Report(self._run_summary.to_json(), render_run(self._run_summary).plain)
        moment = None if at is None else str(at)
        return Report(self._memory.to_json(moment, keys), render_summary(self._memory, at=moment, by=keys).plain)

    def peak(self, by: str = "role", at: str | int = "peak") -> pa.Table:
        """The blocks that were live at the peak, or `at` another moment, in groups: `name`, `bytes` and `blocks`."""
        moment = find_moment(self._memory.analysis, str(at))
        groups = group_blocks(moment.analysis, moment.blocks, by, moment.row)
        rows = [{"name": group.name, "bytes": group.bytes, "blocks": len(group.blocks)} for group in groups]
        return pa.Table.from_pylist(rows, pa.schema({"name": pa.string(), "bytes": pa.int64(), "blocks": pa.int64()}))

    def diff(self, after: "OpenTrace | str | os.PathLike[str]") -> Report:
        """What `allotrace diff --json` prints, with this trace as the earlier. No suppression is applied."""
        # Here, because they load msgspec, and a traced program may import this module.
        from allotrace.multiprocess.diff import difference
        from allotrace.report.text.diff import render_difference

        old, new = self._run_summary, (after if isinstance(after, OpenTrace) else OpenTrace(after))._run_summary
        found = difference(old, new, run_findings(old), run_findings(new))
        limits = [f"{when}: {limit}" for when, run in (("before", old), ("after", new)) for limit in run.limits]
        return Report(found.to_json() | {"limits": limits}, render_difference(found, limits, [], 8, False).plain)

    def fit(self, *allocators: str) -> Report:
        """What `allotrace fit --json` prints, for these specs or else for all the usual ones, on the models."""
        from allotrace.replay import Replayer, parse_spec
        from allotrace.replay import fit as fitting
        from allotrace.replay.multiprocess import fit_notices
        from allotrace.replay.recommend import recommend
        from allotrace.replay.report import render_fits

        specs = [parse_spec(text) for text in allocators or fitting.CANDIDATES]
        if not (replayer := Replayer(self._memory.analysis, "model")).plan.devices:
            raise UserError(f"{self._path} has no block that an allocator could serve, so there is nothing to fit.")
        fits, notices = [fitting.fit(replayer, spec) for spec in specs], fit_notices(replayer)
        if not allocators:
            fits.sort(key=lambda found: (not found.ok, found.card_bytes))
        console, best = Console(file=(text := io.StringIO()), width=120, color_system=None), recommend(fits)
        console.print(*render_fits(fits, notices), sep="\n\n")
        figures = {"fits": [found.to_json() for found in fits], "notices": notices}
        return Report(figures | {"recommendation": best and best.to_json()}, text.getvalue().rstrip())

    def _repr_html_(self) -> str:
        """A notebook shows the summary and the findings."""
        return _as_html(f"{self.summary()}\n\n{self.report()}")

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
