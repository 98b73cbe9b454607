"""`allotrace replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._runs import AllFramesOption, JobsOption, SchedulerOption, is_single, mention_others
from allotrace.errors import UserError

if TYPE_CHECKING:
    from allotrace.replay.multiprocess import Settings
    from allotrace.replay.result import Result
    from allotrace.trace.arrow.reader import Progress

_MR_HELP = (
    "An allocator, as NAME[,key=value...][:UPSTREAM]: managed, pool,max=8GiB or prefetch:managed. The names are cuda, "
    "managed, async, pool, arena, binning, fixed, prefetch, cupy and torch. Repeat it to compare. "
    "Default: the one that was recorded."
)


def replay(
    path: TraceArgument,
    mr: Annotated[list[str] | None, typer.Option("--mr", metavar="SPEC", help=_MR_HELP)] = None,
    backend: Annotated[
        str, typer.Option(metavar="auto|gpu|model", help="Real allocators on a GPU, or models of them.")
    ] = "auto",
    device_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Ask about a card of this size, such as 16GiB.")
    ] = None,
    oversubscribe: Annotated[
        bool, typer.Option("--oversubscribe", help="Allow more managed memory than the card has free.")
    ] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Make each predicted race happen on the GPU.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the replay as a trace. Several are numbered."),
    ] = None,
    json: JsonOption = False,
    all_frames: AllFramesOption = False,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Run a trace under other allocators: what breaks, and what it costs."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.cli._progress import progress_bar
    from allotrace.replay import parse_spec
    from allotrace.replay.multiprocess import RunReplayer, Settings, needs_run_replayer
    from allotrace.replay.report import render_results
    from allotrace.terminal import console, print_json
    from allotrace.trace.discovery import find_run
    from allotrace.units import parse_bytes

    for text in mr or []:
        parse_spec(text)
    size = None if device_memory is None else parse_bytes(device_memory)
    outputs = _numbered(output, len(mr or [None]), path)
    policy, run = load_policy(), find_run(path)
    if output and (not is_single(run) or scheduler is not None):
        raise UserError("-o saves the replay of one trace, made here. Name one trace, and leave out --scheduler.")
    settings = Settings(backend, policy, size, oversubscribe, confirm)
    with progress_bar("Replaying") as progress:
        sweep = RunReplayer(run, settings, jobs, scheduler, progress)
        if not output and needs_run_replayer(run, len(outputs), settings, jobs, scheduler):
            results = sweep.replay(mr or [])
        else:
            results = _replay_here(run.processes[0].path, mr, outputs, settings, progress)
    if json:
        print_json({"results": [result.to_json() for result in results]})
    else:
        console().print(*render_results(results, all_frames), sep="\n\n")
    mention_others(path, "replay")
    fails = any(not result.ok or any(map(policy.fails, result.findings)) for result in results)
    raise typer.Exit(1 if fails else 2 if sweep.problems else 0)


def _replay_here(
    path: Path, mrs: list[str] | None, outputs: list[Path | None], settings: "Settings", progress: "Progress"
) -> "list[Result]":
    from allotrace.replay.recorded_allocator import recorded_spec
    from allotrace.terminal import console, printable
    from allotrace.trace.arrow.writer import write_trace
    from allotrace.trace.loading import load_trace

    replayer = settings.replayer(load_trace(path))
    results: list[Result] = []
    for text, target in zip(mrs or [str(recorded_spec(replayer.analysis))], outputs, strict=True):
        result = replayer.run(
            text, confirm=settings.confirm, progress=lambda part: progress((len(results) + part) / len(outputs))
        )
        results.append(result)
        if target and len(result.trace):
            write_trace(result.trace, target)
            console(stderr=True).print(printable(f"allotrace: wrote the replay under {text} to {target}"))
        # Only one replay's events need be in memory at a time.
        result.trace = replayer.analysis.trace
    return results


def _numbered(output: Path | None, count: int, recording: Path) -> list[Path | None]:
    if output is None:
        return [None] * count
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"cannot write {output}: name a file in a folder that exists.")
    paths = [output] if count == 1 else [output.with_stem(f"{output.stem}-{n}") for n in range(1, count + 1)]
    if any(path.exists() and recording.exists() and path.samefile(recording) for path in paths):
        raise UserError(f"{recording} is the trace being replayed. Give -o another name.")
    return [*paths]
