"""`allotrace fit`."""

from typing import Annotated

import typer

from allotrace.cli.options import JsonOption, TraceArgument
from allotrace.errors import UserError

_MR_HELP = "An allocator, as for `replay`; repeat it for several. Default: all that can serve any program."


def fit(
    path: TraceArgument,
    mr: Annotated[list[str] | None, typer.Option("--mr", metavar="SPEC", help=_MR_HELP)] = None,
    backend: Annotated[
        str, typer.Option(metavar="auto|gpu|model", help="Where the answer is checked. The search uses the models.")
    ] = "model",
    json: JsonOption = False,
) -> None:
    """Find the smallest pool or card that holds a run, under each allocator."""
    from allotrace.analysis.suppressions import load_policy
    from allotrace.replay import Replayer, parse_spec
    from allotrace.replay import fit as fitting
    from allotrace.replay.run import UNKNOWN_SEQUEL
    from allotrace.replay.text import render_fits
    from allotrace.report.terminal import console, print_json
    from allotrace.trace.loading import load_trace

    specs = [parse_spec(text) for text in mr or fitting.CANDIDATES]
    replayer = Replayer(load_trace(path), backend, policy=load_policy())
    if not replayer.plan.devices:
        raise UserError(f"{path} has no block that an allocator could serve, so there is nothing to fit.")
    fits = [fitting.fit(replayer, spec) for spec in specs]
    if not mr:
        fits.sort(key=lambda found: (not found.ok, found.card_bytes))
    notices = ["A card also holds CUDA's context and kernels, which a trace does not show. Leave room for them."]
    if replayer.plan.requests["may_fail"].any():
        notices.append("These sizes also hold the requests that failed in the recording and that it never got over.")
    if replayer.plan.ends_in_failure:
        notices.append(UNKNOWN_SEQUEL)
    if json:
        print_json({"fits": [found.to_json() for found in fits], "notices": notices})
    else:
        console().print(*render_fits(fits), "\n".join(notices), sep="\n\n")
    raise typer.Exit(int(not any(found.ok for found in fits)))
