"""`allotrace shrink`."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.errors import UserError

if TYPE_CHECKING:
    from allotrace.analysis import Finding


def shrink(
    path: TraceArgument,
    finding: Annotated[
        str, typer.Option(metavar="N|KIND", help="Which finding: its place in the report, from 1, or its kind.")
    ] = "1",
    mr: Annotated[
        str | None, typer.Option("--mr", metavar="SPEC", help="Shrink a finding of the replay under this allocator.")
    ] = None,
    device_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="With --mr: on a card of this size, such as 16GiB.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: reproducer.py, numbered if taken.")
    ] = None,
    save_trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Also save the events that are left.")] = None,
    json: JsonOption = False,
) -> None:
    """Cut a trace to the few events that show a finding, and write them as a Python program."""
    from allotrace.analysis import Analysis
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.replay import parse_spec
    from allotrace.replay.shrink import minimize as shrinking
    from allotrace.replay.shrink.reproducer import write_reproducer
    from allotrace.report.text.findings import render_finding
    from allotrace.terminal import console, plural, print_json, printable
    from allotrace.trace.arrow.writer import write_trace
    from allotrace.trace.loading import load_trace
    from allotrace.units import parse_bytes

    if device_memory and not mr:
        raise UserError("--device-memory needs --mr.")
    setting = shrinking.Setting(parse_spec(mr) if mr else None, parse_bytes(device_memory) if device_memory else None)
    policy, analysis = load_policy(), Analysis(load_trace(path))
    names = (Path("reproducer.py" if number == 1 else f"reproducer-{number}.py") for number in count(1))
    output = output or next(name for name in names if not name.exists())
    if any(target and target.exists() and target.samefile(path) for target in (output, save_trace)):
        raise UserError(f"{path} is the trace being shrunk. Write to another name.")

    shrunk = shrinking.shrink(analysis, setting, lambda findings: _choose(policy.apply(findings)[0], finding, bool(mr)))
    try:
        output.write_text(write_reproducer(shrunk, analysis))
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}") from error
    if save_trace:
        write_trace(shrunk.trace, save_trace)
    if json:
        report = {"finding": shrunk.finding.to_json(), "events": shrunk.rows.tolist(), "minimal": shrunk.is_minimal}
        print_json({**report, "reproducer": str(output)})
        return
    left = f"{len(shrunk.rows):,} of {plural(len(analysis.trace), 'event')} still show it"
    left += "" if shrunk.is_minimal else ", and time ran out before all cuts were tried"
    console().print(render_finding(shrunk.finding), printable(f"{left}. Wrote {output}."), sep="\n\n")


def _choose(findings: list["Finding"], wanted: str, is_replay: bool) -> "Finding":
    if not findings:
        hint = "" if is_replay else " For one that only a replay shows, give --mr."
        raise UserError(f"there is no finding to shrink.{hint}")
    for number, finding in enumerate(findings, 1):
        if wanted in (str(number), finding.kind):
            return finding
    known = ", ".join(f"{number} ({finding.kind})" for number, finding in enumerate(findings[:10], 1))
    raise UserError(f"there is no finding {wanted!r}. The findings are {known}.")
