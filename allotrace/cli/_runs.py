"""What the commands that read a whole run have in common."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from allotrace.errors import TraceError

if TYPE_CHECKING:
    from allotrace.multiprocess.run_summary import RunSummary
    from allotrace.trace.discovery import Process, Run
    from allotrace.trace.trace import Trace

T = TypeVar("T")

JobsOption = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Processes to work with. Default: one for each core."),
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


def is_single(run: "Run") -> bool:
    return len(run.processes) == 1 and not run.problems


def work_on(
    run: "Run", work: "Callable[[Trace], T]", jobs: int | None = None, scheduler: str | None = None
) -> "tuple[list[tuple[Process, T]], list[str]]":
    """Each process that could be read, with its result; and why the others could not. Raises if none could."""
    from allotrace.cli._progress import progress_bar
    from allotrace.multiprocess.executor import Failed, Task, run_tasks
    from allotrace.trace.loading import load_trace

    if is_single(run) and scheduler is None:
        (process,) = run.processes
        with progress_bar(f"Reading {process.path.name}") as progress:
            return [(process, work(load_trace(process.path, progress)))], []
    with progress_bar(f"Reading {len(run.processes):,} traces") as progress:
        results = run_tasks([Task(process.path, work) for process in run.processes], jobs, scheduler, progress)
    reasons = [result.reason for result in results if isinstance(result, Failed)]
    if len(reasons) == len(results):
        raise TraceError(reasons[0])
    done = [(p, result) for p, result in zip(run.processes, results, strict=True) if not isinstance(result, Failed)]
    return done, run.problems + reasons


def summarize_run(
    run: "Run", jobs: int | None, scheduler: str | None, *, summary: bool = False, findings: bool = False
) -> "RunSummary":
    from dataclasses import replace
    from functools import partial

    from allotrace.multiprocess.process_summary import summarize_trace
    from allotrace.multiprocess.run_summary import RunSummary

    done, problems = work_on(run, partial(summarize_trace, summary=summary, findings=findings), jobs, scheduler)
    return RunSummary([replace(digest, name=process.name) for process, digest in done], problems)


def mention_others(path: Path, command: str) -> None:
    """On stderr, when `path` is one trace of a run that has more."""
    from allotrace.terminal import console, printable
    from allotrace.trace.discovery import list_names, processes_beside

    if not path.is_dir() and len(processes := processes_beside(path)) > 1:
        own = next(process.name for process in processes if process.path == path)
        others = list_names(process.name for process in processes if process.path != path)
        hint = f"For all {len(processes):,}: allotrace {command} {shlex.quote(str(path.parent))}"
        console(stderr=True).print(printable(f"This is {own}. Its run also has {others}. {hint}"), style="dim")
