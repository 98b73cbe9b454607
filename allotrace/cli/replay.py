"""`allotrace replay`."""

from pathlib import Path
from typing import Annotated

import typer

from allotrace.cli.options import JsonOption, TraceArgument
from allotrace.errors import UserError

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
    all_frames: Annotated[bool, typer.Option("--all-frames", help="Show library frames too.")] = False,
) -> None:
    """Run a trace under other allocators: what breaks, and what it costs."""
    from allotrace.analysis.suppressions import load_policy
    from allotrace.replay import Replayer, parse_spec
    from allotrace.replay.recorded import recorded_spec
    from allotrace.replay.text import render_results
    from allotrace.report.terminal import console, print_json, printable
    from allotrace.trace.loading import load_trace
    from allotrace.trace.writer import write_trace
    from allotrace.units import parse_bytes

    for text in mr or []:
        parse_spec(text)
    size = None if device_memory is None else parse_bytes(device_memory)
    outputs = _numbered(output, len(mr or [None]), path)
    policy = load_policy()
    replayer = Replayer(load_trace(path), backend, device_memory=size, oversubscribe=oversubscribe, policy=policy)
    results = []
    for text, target in zip(mr or [str(recorded_spec(replayer.analysis))], outputs, strict=True):
        results.append(result := replayer.run(text, confirm=confirm))
        if target and len(result.trace):
            write_trace(result.trace, target)
            console(stderr=True).print(printable(f"allotrace: wrote the replay under {text} to {target}"))
        # Only one replay's events need be in memory at a time.
        result.trace = replayer.analysis.trace
    if json:
        print_json({"results": [result.to_json() for result in results]})
    else:
        console().print(*render_results(results, all_frames), sep="\n\n")
    raise typer.Exit(int(any(not result.ok or any(map(policy.fails, result.findings)) for result in results)))


def _numbered(output: Path | None, count: int, recording: Path) -> list[Path | None]:
    if output is None:
        return [None] * count
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"cannot write {output}: name a file in a folder that exists.")
    paths = [output] if count == 1 else [output.with_stem(f"{output.stem}-{n}") for n in range(1, count + 1)]
    if any(path.exists() and recording.exists() and path.samefile(recording) for path in paths):
        raise UserError(f"{recording} is the trace being replayed. Give -o another name.")
    return [*paths]
