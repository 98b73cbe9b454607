"""The page's tables. A cell that is a figure carries its exact value, by which page.js sorts."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from allotrace.analysis.memory.bands import GROUPINGS
from allotrace.analysis.model.accounting import NO_MARK
from allotrace.multiprocess.process_summary import ProcessSummary
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.run_overview import ProcessRow
from allotrace.report.text.run_summary import PROCESS_COLUMNS, process_row
from allotrace.units import format_bytes

_NOUNS: Final = {**GROUPINGS, "mark": "marked range"}


class Cell(NamedTuple):
    text: str
    value: int | None = None
    style: str = ""  # its CSS class


class Table(NamedTuple):
    header: list[Cell]
    rows: list[list[Cell]]
    rest: str = ""  # what the rows leave out


def _number(text: str, value: int = 0) -> Cell:
    return Cell(text, value, "number")


def process_table(rows: Sequence[ProcessRow]) -> Table:
    def cells(place: int, row: ProcessRow) -> list[Cell]:
        process, totals = row.process, row.process.totals
        values = {
            "peak live": totals.peak_live_bytes,
            "peak reserved": process.peak_reserved,
            "live at the end": totals.live_at_exit_bytes,
            "allocations": totals.allocations,
            "failed": totals.failed_allocations,
        }
        name, *texts = process_row(process)
        figures = [_number(text, values[title]) for title, text in zip(PROCESS_COLUMNS, texts, strict=True)]
        verdict, curve = Cell(row.verdict, -place, f"name {row.standing}"), Cell("", totals.peak_live_bytes, "curve")
        return [Cell(name[:100], None, "name"), verdict, curve, *figures, Cell(row.remark)]

    header = [Cell("process"), Cell("findings"), Cell("live bytes"), *map(_number, PROCESS_COLUMNS), Cell("stands out")]
    return Table(header, [cells(place, row) for place, row in enumerate(rows)])


def peak_tables(run: RunSummary, process: ProcessSummary, most: int) -> Iterator[tuple[str, Table]]:
    several, peak = len(run.summaries) > 1, process.totals.peak_live_bytes
    for key, noun in _NOUNS.items():
        if not peak or {holder.name for holder in process.holders.get(key, [])} <= {NO_MARK}:
            continue
        rows = [
            [
                _number(format_bytes(holder.bytes), holder.bytes),
                _number(format_bytes(median), median)
                if several
                else _number(f"{holder.bytes / peak:.0%}", holder.bytes),
                _number(f"{holder.blocks:,}", holder.blocks),
                Cell(holder.name[:200]),
                Cell(holder.source[:120], None, "source"),
            ]
            for holder, median in run.compared(process, key, most)
        ]
        rest = process.holders[key][most:]
        left_out = f"{len(rest):,} more hold {format_bytes(sum(holder.bytes for holder in rest))}." if rest else ""
        header = [*map(_number, ("bytes", "others' median" if several else "share", "blocks")), Cell(noun), Cell("")]
        yield noun, Table(header, rows, left_out)
