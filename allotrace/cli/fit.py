"""`allotrace fit`."""

from typing import Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import JobsOption, SchedulerOption, mention_others, open_run
from allotrace.errors import UserError

_MR_HELP = "An allocator, as for `replay`; repeat it for several. Default: all that can serve any program."


def fit(
    path: TraceArgument,
    mr: Annotated[list[str] | None, typer.Option("--mr", metavar="SPEC", help=_MR_HELP)] = None,
    backend: Annotated[
        str, typer.Option(metavar="auto|gpu|model", help="Where the answer is checked. The search uses the models.")
    ] = "model",
    device_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Recommend only what fits a card of this size, such as 24GiB.")
    ] = None,
    json: JsonOption = False,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Find the smallest pool or card that holds a run, under each allocator."""
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.cli._progress import progress_bar
    from allotrace.multiprocess.machine import usable_cores
    from allotrace.replay import fit as fitting
    from allotrace.replay import parse_spec
    from allotrace.replay.multiprocess import RunReplayer, fit_notices, needs_run_replayer
    from allotrace.replay.opening import Settings, open_trace
    from allotrace.replay.recommend import recommend
    from allotrace.replay.report import render_fits
    from allotrace.replay.room import parse_card_size
    from allotrace.terminal import console, print_json

    specs = [parse_spec(text) for text in mr or fitting.CANDIDATES]
    settings, card = Settings(backend, load_policy()), parse_card_size(device_memory)
    run, _ = open_run(path, (), part_of(events, time, mark))
    with progress_bar("Fitting") as progress:
        sweep = RunReplayer(run, settings, jobs, scheduler, progress)
        # One trace is shared among threads, unless more processes are asked for: each of those would hold it again.
        if needs_run_replayer(run, len(specs), settings, jobs or 1, scheduler):
            fits, notices = sweep.fit([str(spec) for spec in specs])
        else:
            with open_trace(run, len(specs), settings) as trace:
                replayer = settings.replayer(trace)
                if not replayer.plan.devices:
                    raise UserError(f"{path} has no block that an allocator could serve, so there is nothing to fit.")
                notices = fit_notices(replayer)
                fits = fitting.fit_each(replayer, specs, jobs or usable_cores(), progress)
    if not mr:
        fits.sort(key=lambda found: (not found.ok, found.card_bytes))
    for found in fits if card else ():
        found.fits_card = found.ok and (found.card_bytes or 0) <= (card or 0)
    if json:
        best = recommend(fits)
        print_json(
            {"fits": [found.to_json() for found in fits], "notices": notices, "recommendation": best and best.to_json()}
        )
    else:
        console().print(*render_fits(fits, notices), sep="\n\n")
    mention_others(path, "fit")
    raise typer.Exit(1 if all(found.needed_bytes is None for found in fits) else 2 if sweep.problems else 0)
