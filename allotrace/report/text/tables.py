"""Headings, tables and paragraphs for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Final

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from allotrace.terminal import printable

# No cell is wrapped or cut to fit the terminal: a path or a spec must stay whole to be copied, and a pipe gets the
# same lines as a screen.
_UNLIMITED_WIDTH: Final = 1 << 30


def heading(text: str) -> Text:
    return Text(printable(text), "bold")


def table(rows: Sequence[Sequence[str]], alignments: str, indent: int = 2) -> list[Text]:
    """One line for each row. `alignments` has a `<` or a `>` for each column."""
    columns = (Column(justify="right" if side == ">" else "left", no_wrap=True) for side in alignments)
    grid = Table.grid(*columns, padding=(0, 2, 0, 0))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    lines = Console(width=_UNLIMITED_WIDTH, height=1).render_lines(grid, pad=False)
    return [Text((" " * indent + "".join(segment.text for segment in line)).rstrip()) for line in lines]


def paragraphs(sections: Iterable[Iterable[Text]]) -> Text:
    """The sections with a blank line between them. Empty ones are left out."""
    return Text("\n\n").join(Text("\n").join(lines) for lines in map(list, sections) if lines)
