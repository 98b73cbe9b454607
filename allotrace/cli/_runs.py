"""What the commands that read a whole run have in common."""

import os
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from allotrace.cli._output import check_stdout, inputs_of

if TYPE_CHECKING:
    from allotrace.analysis.analysis import Analysis
    from allotrace.analysis.model.part import Part
    from allotrace.analysis.windows.long_trace import Gather
    from allotrace.multiprocess.run_summary import RunSummary
    from allotrace.trace.discovery import Process, Run
    from allotrace.trace.trace import Trace

T = TypeVar("T")

JobsOption = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Processes to work with. Default: one a core, if they fit."),
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Do the work on the Dask cluster with this scheduler.")
]
FailOnOption = Annotated[
    str | None,
    typer.Option(
        metavar="SEVERITY",
        help="The mildest that fails: error, warning (the default), note or never.",
        autocompletion=lambda: ["error", "warning", "note", "never"],
    ),
]
SuppressionsOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A TOML file of findings to hide, as well as those in pyproject.toml."),
]
AllFramesOption = Annotated[bool, typer.Option("--all-frames", help="Show library frames too.")]


def open_run(
    path: Path, suppressions: Iterable[Path] | None = None, part: "Part | None" = None
) -> "tuple[Run, list[Path]]":
    """The run that TRACE names, and the files that the command reads, as `inputs_of` gives them."""
    from allotrace.trace.discovery import find_run

    inputs = inputs_of(run := find_run(path), suppressions)
    check_stdout(inputs)
    run.part = part and part.of_run(run)
    return run, inputs


def work_on(
    run: "Run",
    work: "Callable[[Trace], T] | Callable[[Analysis], T]",
    jobs: int | None = None,
    scheduler: str | None = None,
    gather: "Gather | None" = None,
) -> "tuple[list[tuple[Process, T]], list[str]]":
    """`map_run` with a progress bar. A single trace is worked on here, so that a bug keeps its traceback."""
    from allotrace.cli._progress import progress_bar
    from allotrace.multiprocess.executor import map_run
    from allotrace.multiprocess.tasks import Task

    if run.is_single and scheduler is None:
        (process,) = run.processes
        with progress_bar(f"Reading {process.path.name}") as progress:
            return [(process, Task(process.path, work, part=run.part, gather=gather).result(progress=progress))], []
    with progress_bar(f"Reading {len(run.processes):,} traces") as progress:
        return map_run(run, work, jobs, scheduler, progress, gather)


def summarize_run(
    run: "Run", jobs: int | None, scheduler: str | None, *, summary: bool = False, findings: bool = False
) -> "RunSummary":
    from dataclasses import replace
    from functools import partial

    from allotrace.multiprocess.process_summary import gather_process, summarize_trace
    from allotrace.multiprocess.run_summary import RunSummary

    work = partial(summarize_trace, summary=summary, findings=findings)
    if findings:
        from allotrace.replay.remedies import findings_with_remedies

        work = partial(work, find=findings_with_remedies)
    done, problems = work_on(run, work, jobs, scheduler, partial(gather_process, findings=findings))
    return RunSummary([replace(each, name=process.name) for process, each in done], problems)


def mention_others(path: Path, command: str) -> None:
    """On stderr, when `path` is one trace of a run that has more."""
    from allotrace.terminal import console, printable
    from allotrace.trace.discovery import list_names, processes_beside

    if not os.path.isdir(path) and len(processes := processes_beside(path)) > 1:
        own = next(process.name for process in processes if process.path == path)
        others = list_names(process.name for process in processes if process.path != path)
        hint = f"For all {len(processes):,}: allotrace {command} {shlex.quote(str(path.parent))}"
        console(stderr=True).print(printable(f"This is {own}. Its run also has {others}. {hint}"), style="dim")
