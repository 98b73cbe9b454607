"""`allotrace export`."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO, cast

import typer

from allotrace.cli._options import TraceArgument
from allotrace.cli._output import ForceOption, refuse_unless, say_written
from allotrace.cli._part import EventsOption, MarkOption, TimeOption, part_of
from allotrace.cli._runs import open_run
from allotrace.compat import StrEnum
from allotrace.errors import TraceError, UserError, exhausted_resource
from allotrace.output import Output

if TYPE_CHECKING:
    from allotrace.analysis import Analysis
    from allotrace.analysis.windows.long_trace import Gather
    from allotrace.trace.discovery import Process, Run

Writer = Callable[[BinaryIO], None]


class Format(StrEnum):
    PERFETTO = "perfetto"
    PARQUET = "parquet"
    RMM_CSV = "rmm-csv"
    SNAPSHOT = "torch-snapshot"


class Table(StrEnum):
    EVENTS = "events"
    BLOCKS = "blocks"


_SUFFIXES = {
    Format.PERFETTO: (".json", ".json.gz"),
    Format.PARQUET: (".parquet", ".pq"),
    Format.RMM_CSV: (".csv",),
    Format.SNAPSHOT: (".pickle", ".pkl"),
}


def export(
    path: TraceArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Its ending gives the format: .json[.gz], .parquet, .csv or .pickle."
        ),
    ] = None,
    format: Annotated[Format | None, typer.Option(help="The format, whatever the ending.")] = None,
    table: Annotated[Table | None, typer.Option(help="For Parquet: a row for each event (default) or block.")] = None,
    force: ForceOption = False,
    events: EventsOption = None,
    time: TimeOption = None,
    mark: MarkOption = None,
) -> None:
    """Write a trace for Perfetto, as Parquet, as RMM's CSV log, or as a PyTorch snapshot for memory_viz."""
    from allotrace.analysis.windows.gather import gather_memory
    from allotrace.cli._progress import progress_bar
    from allotrace.terminal import print_notice

    ending = (kind for kind, suffixes in _SUFFIXES.items() if output and output.name.lower().endswith(suffixes))
    if not (format := format or next(ending, None)):
        raise UserError("say what to write: -o with a .json, .json.gz, .parquet, .csv or .pickle file, or --format.")
    if table and format != Format.PARQUET:
        raise UserError("--table is for Parquet alone.")
    output = output or Path(f"{path.resolve().stem or 'trace'}{_SUFFIXES[format][0]}")
    run, inputs = open_run(path, part=part_of(events, time, mark))
    output_at = partial(Output, inputs=inputs, if_exists=refuse_unless(force))
    target = output_at(output)
    with progress_bar(f"Writing {output.name}"):
        written = [target]
        if format == Format.PERFETTO:
            _write_perfetto(run, target)
        elif format == Format.PARQUET:
            _write_parquet(run, target, table)
        elif format == Format.RMM_CSV:
            written = _write_files(run, output, output_at, _logs, gather_memory)
        else:
            written = _write_files(run, output, output_at, _snapshots, None)
    for problem in run.problems:
        print_notice(f"left out: {problem}")
    for file in written:
        say_written(file)
    raise typer.Exit(2 if run.problems else 0)


def _analyse_each(run: "Run", gather: "Gather | None") -> Iterator[tuple["Process", "Analysis"]]:
    """One process at a time, held whole if there is no `gather`. Any that cannot be read join the run's problems."""
    from allotrace.analysis import Analysis
    from allotrace.analysis.windows.opening import open_analysis
    from allotrace.trace.loading import load_trace

    failures = []
    for process in run.processes:
        with ExitStack() as stack:
            try:
                if gather:
                    analysis = stack.enter_context(open_analysis(process.path, gather, part=run.part))
                else:
                    analysis = Analysis(load_trace(process.path, part=run.part))
            except TraceError as error:
                if exhausted_resource(error):
                    raise
                failures.append(str(error))
                continue
            yield process, analysis
            del analysis
    if len(failures) == len(run.processes):
        raise TraceError(failures[0])
    run.problems += failures


def _write_perfetto(run: "Run", output: Output) -> None:
    import gzip

    from allotrace.analysis.windows.gather import gather_findings
    from allotrace.export.perfetto import write_perfetto
    from allotrace.export.prepare import timelines_of

    first = min((process.started for process in run.processes if process.started), default=0)
    timelines = (
        timeline
        for process, analysis in _analyse_each(run, gather_findings)
        for timeline in timelines_of(analysis, process.name, max(process.started - first, 0))
    )
    with output.open() as raw:
        packed = gzip.GzipFile("", "wb", 3, raw) if output.path.suffix.lower() == ".gz" else nullcontext(raw)
        with packed as file:
            write_perfetto(timelines, cast(BinaryIO, file))


def _write_parquet(run: "Run", output: Output, table: Table | None) -> None:
    from allotrace.export.parquet import write_parquet
    from allotrace.export.tables import block_tables, event_tables

    tabulate, analyses = block_tables if table == Table.BLOCKS else event_tables, _analyse_each(run, lambda _: None)
    with output.open() as file:
        write_parquet(((process.name, each) for process, analysis in analyses for each in tabulate(analysis)), file)


def _logs(analysis: "Analysis") -> Iterator[tuple[list[str], Writer]]:
    """One for each device, named as RMM names them: `log.dev1.csv`."""
    from allotrace.export.prepare import write_device_log

    devices = analysis.accounts.devices or [0]
    for device in devices:
        yield [f"dev{device}"] if len(devices) > 1 else [], partial(write_device_log, analysis, device)


def _snapshots(analysis: "Analysis") -> Iterator[tuple[list[str], Writer]]:
    from allotrace.export.torch_snapshot import write_snapshot

    yield [], partial(write_snapshot, analysis)


def _write_files(
    run: "Run",
    base: Path,
    output_at: Callable[[Path], Output],
    files_of: Callable[["Analysis"], Iterator[tuple[list[str], Writer]]],
    gather: "Gather | None",
) -> list[Output]:
    """For a format that holds one process. `files_of` gives the tags for each file's name. All appear, or none."""
    outputs: dict[Path, Output] = {}
    with ExitStack() as pending:
        for process, analysis in _analyse_each(run, gather):
            whose = [re.sub(r"[^\w.]+", "-", process.name).strip("-")] if len(run.processes) > 1 else []
            for own_tags, write in files_of(analysis):
                tags = whose + own_tags
                # Two processes' names may differ only in what a file name leaves out.
                while (path := base.with_stem(".".join([base.stem, *tags]))) in outputs:
                    tags.append(str(len(outputs)))
                outputs[path] = output_at(path)
                with pending.enter_context(outputs[path].open()) as file:
                    write(file)
    return list(outputs.values())
