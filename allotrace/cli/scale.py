"""`allotrace scale`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from allotrace.cli._options import JsonOption
from allotrace.cli._runs import open_run
from allotrace.errors import UserError

if TYPE_CHECKING:
    from allotrace.analysis import Analysis

_RUNS_HELP = "Runs of one program, each with its batch size: 8=a.arrow 16=b.arrow. A third shows quadratic growth."


def scale(
    runs: Annotated[list[str], typer.Argument(metavar="N=TRACE...", help=_RUNS_HELP)],
    mr: Annotated[
        str | None,
        typer.Option("--mr", metavar="SPEC", help="An allocator, as for `replay`. Default: the recorded one."),
    ] = None,
    device_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The card's size, such as 24GiB. Default: the room that the run had."),
    ] = None,
    at: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1 << 30, help="Also predict the peaks at this size.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Find the largest batch size that fits, from runs at small ones."""
    from allotrace.replay import parse_spec
    from allotrace.replay.room import parse_card_size
    from allotrace.replay.scale.growth import Growth
    from allotrace.replay.scale.prediction import Scaler
    from allotrace.replay.scale.report import render_prediction
    from allotrace.terminal import console, print_json

    spec, card = None if mr is None else parse_spec(mr), parse_card_size(device_memory)
    analyses = {size: _load(path) for size, path in _parse_runs(runs).items()}
    prediction = Scaler(Growth(analyses), spec, card).predict(at)
    prediction.notices += dict.fromkeys(loss for analysis in analyses.values() for loss in analysis.losses)
    if len(analyses) > 3:
        prediction.notices.append("Only the three largest runs were used.")
    if json:
        print_json(prediction.to_json())
    else:
        console().print(*render_prediction(prediction), sep="\n\n")
    raise typer.Exit(1 if prediction.is_bounded and not prediction.largest else 0)


def _parse_runs(texts: list[str]) -> dict[int, Path]:
    runs: dict[int, Path] = {}
    for text in texts:
        if not (parts := re.fullmatch(r"([0-9]{1,9})=(.+)", text, re.DOTALL)) or not int(parts[1]):
            raise UserError(f"{text!r} is not a size and a trace. Write each run as N=TRACE, such as 8=trace.arrow.")
        if int(parts[1]) in runs:
            raise UserError(f"two runs are given the size {int(parts[1])}. Each needs a size of its own.")
        runs[int(parts[1])] = Path(parts[2]).expanduser()
    if len(runs) < 2:
        raise UserError("one run does not show what grows. Give two at different sizes: 8=a.arrow 16=b.arrow.")
    return runs


def _load(path: Path) -> "Analysis":
    from allotrace.analysis import Analysis
    from allotrace.analysis.model.failed_allocations import FailureOutcome
    from allotrace.trace.loading import load_trace

    run, _ = open_run(path)
    if not run.is_single:
        raise UserError(f"{path} holds several processes. Name the trace of the one that needs most memory.")
    analysis = Analysis(load_trace(run.processes[0].path))
    failures = analysis.failures
    if failures.unrecovered and failures.outcome(failures.unrecovered[-1].row) == FailureOutcome.FATAL:
        raise UserError(f"{path} ran out of memory, so it does not show a whole step. Record a smaller size.")
    return analysis
