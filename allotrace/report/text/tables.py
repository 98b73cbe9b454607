"""Plain columns of text."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from allotrace.terminal import printable


def heading(text: str) -> Text:
    return Text(printable(text), "bold")


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[Text]:
    """`alignments` has a `<` or a `>` for each column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [
        [f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)] for row in rows
    ]
    return [Text("  " + "  ".join(row).rstrip()) for row in cells]


def paragraphs(sections: Iterable[Iterable[Text]]) -> Text:
    """Sections with no line are left out."""
    return Text("\n\n").join(Text("\n").join(lines) for lines in map(list, sections) if lines)
