"""`allotrace replay`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._output import ForceOption, say_set_aside, set_aside_unless, write_trace_to
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import AllFramesOption, JobsOption, SchedulerOption, mention_others, open_run
from allotrace.errors import UserError
from allotrace.output import Output, Seal

if TYPE_CHECKING:
    from allotrace.replay.replayer import Replayer
    from allotrace.replay.result import Result
    from allotrace.trace.arrow.reader import Progress

_MR_HELP = (
    "An allocator, as NAME[,key=value...][:UPSTREAM]: managed, pool,max=8GiB or prefetch:managed. The names are cuda, "
    "managed, async, pool, arena, binning, fixed, prefetch, cupy and torch. Repeat it to compare. "
    "Default: those that were recorded."
)


def replay(
    path: TraceArgument,
    mr: Annotated[list[str] | None, typer.Option("--mr", metavar="SPEC", help=_MR_HELP)] = None,
    backend: Annotated[
        str, typer.Option(metavar="auto|gpu|model", help="Real allocators on a GPU, or models of them.")
    ] = "auto",
    device_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Ask about a card of this size, such as 16GiB, and not the run's own room."),
    ] = None,
    oversubscribe: Annotated[
        bool, typer.Option("--oversubscribe", help="Allow more managed memory than the card has free.")
    ] = False,
    confirm: Annotated[bool, typer.Option("--confirm", help="Make each predicted race happen on the GPU.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the replay as a trace. Several are numbered."),
    ] = None,
    force: ForceOption = False,
    json: JsonOption = False,
    all_frames: AllFramesOption = False,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Run a trace under other allocators: what breaks, and what it costs."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.cli._progress import progress_bar
    from allotrace.replay import parse_spec
    from allotrace.replay.multiprocess import RunReplayer, needs_run_replayer
    from allotrace.replay.opening import Settings, open_trace, replayer_for
    from allotrace.replay.recommend import recommend
    from allotrace.replay.report import render_results
    from allotrace.replay.room import parse_card_size
    from allotrace.terminal import console, print_json

    for text in mr or []:
        parse_spec(text)
    size = parse_card_size(device_memory)
    policy = load_policy()
    run, inputs = open_run(path, (), part_of(events, time, mark))
    outputs = _outputs(output, len(mr or [None]), inputs, force)
    if output and (not run.is_single or scheduler is not None):
        raise UserError("-o saves the replay of one trace, made here. Name one trace, and leave out --scheduler.")
    settings = Settings(backend, policy, size, oversubscribe, confirm)
    with progress_bar("Replaying") as progress:
        sweep = RunReplayer(run, settings, jobs, scheduler, progress)
        if not output and needs_run_replayer(run, len(outputs), settings, jobs, scheduler):
            results = sweep.replay(mr or [])
        else:
            with open_trace(run, len(outputs), settings, is_wanted_whole=bool(output)) as trace:
                results = _replay_here(replayer_for(trace, settings), mr, outputs, confirm, progress)
    if json:
        best = recommend(results)
        print_json({"results": [result.to_json() for result in results], "recommendation": best and best.to_json()})
    else:
        is_stdout_taken = any(file and file.is_stdout for file in outputs)
        console(stderr=is_stdout_taken).print(*render_results(results, all_frames), sep="\n\n")
    mention_others(path, "replay")
    fails = any(not result.ok or any(map(policy.fails, result.findings)) for result in results)
    raise typer.Exit(1 if fails else 2 if sweep.problems else 0)


def _replay_here(
    replayer: "Replayer", mrs: list[str] | None, outputs: list[Output | None], confirm: bool, progress: "Progress"
) -> "list[Result]":
    from allotrace.terminal import print_notice

    results: list[Result] = []
    texts: list[str | None] = [*mrs] if mrs else [None]
    for text, target in zip(texts, outputs, strict=True):
        result = replayer.run(
            text, confirm=confirm, progress=lambda part: progress((len(results) + part) / len(outputs))
        )
        results.append(result)
        if target and len(result.trace):
            write_trace_to(target, result.trace)
            say_set_aside(target)
            print_notice(f"wrote the replay under {result.mr} to {target.path}")
        # Only one replay's events need be in memory at a time.
        result.trace = replayer.analysis.trace
    return results


def _outputs(path: Path | None, count: int, inputs: list[Path], force: bool) -> list[Output | None]:
    """Where each of `count` replays is saved."""
    if path is None:
        return [None] * count
    is_numbered = count > 1 and not os.path.isdir(path)
    paths = [path.with_stem(f"{path.stem}-{n}") for n in range(1, count + 1)] if is_numbered else [path]
    return [Output(each, inputs, set_aside_unless(force), seal=Seal("replay")) for each in paths]
