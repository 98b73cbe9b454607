"""`allotrace shrink`."""

import os
import time
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from allotrace.cli._options import JsonOption, TraceArgument
from allotrace.cli._output import ForceOption, say_set_aside, set_aside_unless, write_trace_to
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import JobsOption, open_run, summarize_run
from allotrace.errors import UserError
from allotrace.output import Output, Seal

if TYPE_CHECKING:
    from allotrace.analysis import Finding
    from allotrace.analysis.findings.suppressions import Policy
    from allotrace.replay.shrink.minimize import Setting
    from allotrace.trace.discovery import Process, Run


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
    force: ForceOption = False,
    json: JsonOption = False,
    jobs: JobsOption = None,
    events: EventsOption = None,
    time_range: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Cut a trace to the few events that show a finding, and write them as a Python program."""
    started = time.monotonic()
    from allotrace.analysis import Analysis
    from allotrace.analysis.findings.suppressions import load_policy
    from allotrace.cli._progress import progress_bar
    from allotrace.replay import parse_spec
    from allotrace.replay.room import parse_card_size
    from allotrace.replay.shrink import minimize
    from allotrace.replay.shrink.reproducer import write_reproducer
    from allotrace.report.text.findings import render_finding
    from allotrace.terminal import console, plural, print_json, printable
    from allotrace.trace.loading import load_trace

    if device_memory and not mr:
        raise UserError("--device-memory needs --mr.")
    setting = minimize.Setting(parse_spec(mr) if mr else None, parse_card_size(device_memory))
    policy, seal = load_policy(), Seal("shrink")
    run, inputs = open_run(path, (), part_of(events, time_range, mark))
    names = (Path("reproducer.py" if number == 1 else f"reproducer-{number}.py") for number in count(1))
    output = output or next(name for name in names if not os.path.lexists(name))
    program = Output(output, inputs, set_aside_unless(force), seal=seal)
    excerpt = save_trace and Output(save_trace, inputs, set_aside_unless(force), seal=Seal("shrink --save-trace"))

    is_run = len(run.processes) > 1
    process, chosen = _choose_in_run(run, setting, policy, finding, jobs) if is_run else (run.processes[0], None)

    def choose(findings: list["Finding"]) -> "Finding":
        return _same_as(chosen, findings) if chosen else _choose(policy.apply(findings)[0], finding, bool(mr))

    with progress_bar(f"Reading {process.path.name}") as progress:
        analysis = Analysis(load_trace(process.path, progress, run.part))
    with progress_bar("Shrinking") as progress:
        shrunk = minimize.shrink(analysis, setting, choose, progress, started)
        code = write_reproducer(shrunk, analysis)
    program.write((code if program.is_stream else f"{code}\n# {seal.blank}\n").encode())
    say_set_aside(program)
    if excerpt:
        write_trace_to(excerpt, shrunk.trace)
        say_set_aside(excerpt)
    if json:
        report = {"finding": shrunk.finding.to_json(), "events": shrunk.rows.tolist(), "minimal": shrunk.is_minimal}
        source = {"process": process.name, "trace": str(process.path)} if is_run else {}
        print_json({**report, "reproducer": str(output), **source})
        return
    whose = f" of {process.name}" if is_run else ""
    left = f"{len(shrunk.rows):,} of {plural(len(analysis.trace), 'event')}{whose} still show it"
    left += "" if shrunk.is_minimal else ", and time ran out before all cuts were tried"
    out = console(stderr=program.is_stdout or bool(excerpt and excerpt.is_stdout))
    out.print(render_finding(shrunk.finding), printable(f"{left}. Wrote {output}. {shrunk.caveat}".strip()), sep="\n\n")


def _choose_in_run(
    run: "Run", setting: "Setting", policy: "Policy", wanted: str, jobs: int | None
) -> "tuple[Process, Finding]":
    """The finding as `check` or `replay` numbers it for the whole run, and the process that they show it for."""
    from allotrace.cli._progress import progress_bar
    from allotrace.multiprocess.merge_findings import RunFinding, run_findings
    from allotrace.replay.multiprocess import RunReplayer
    from allotrace.replay.opening import Settings
    from allotrace.terminal import print_notice

    if setting.spec is None:
        whole = summarize_run(run, jobs, None, findings=True)
        findings, problems = policy.apply(run_findings(whole))[0], whole.problems
    else:
        with progress_bar("Replaying") as progress:
            settings = Settings("model", policy, setting.device_memory, oversubscribe=True)
            replayer = RunReplayer(run, settings, jobs, None, progress)
            findings, problems = replayer.replay([str(setting.spec)])[0].findings, replayer.problems
    for problem in problems:
        print_notice(f"left out: {problem}")
    chosen = _choose(findings, wanted, setting.spec is not None)
    assert isinstance(chosen, RunFinding)
    return next(process for process in run.processes if str(process.path) == chosen.trace), chosen


def _same_as(merged: "Finding", findings: list["Finding"]) -> "Finding":
    """One process's own form of a finding of the run, which may have been reworded and given fewer operations."""
    events = [op.event for op in merged.ops]
    for finding in findings:
        if finding.kind == merged.kind and [op.event for op in finding.ops][: len(events)] == events:
            return finding
    raise UserError("the trace changed while it was being read. Shrink it once its program has ended.")


def _choose(findings: list["Finding"], wanted: str, is_replay: bool) -> "Finding":
    from allotrace.analysis.findings.finding import choose_finding

    if not findings:
        hint = "" if is_replay else " For one that only a replay shows, give --mr."
        raise UserError(f"there is no finding to shrink.{hint}")
    return choose_finding(findings, wanted)
