"""The options with which a command takes a part of a trace."""

import re
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Final

import typer

from allotrace.errors import UserError

if TYPE_CHECKING:
    from allotrace.analysis.model.part import Bounds, Part

_PANEL: Final = "A part of the trace"
_NANOSECONDS: Final = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
_LARGEST: Final = 1 << 62

EventsOption = Annotated[
    str | None,
    typer.Option(
        "--events", metavar="A:B", help="Only events A up to B, as in a Python slice.", rich_help_panel=_PANEL
    ),
]
TimeOption = Annotated[
    str | None,
    typer.Option("--time", metavar="A:B", help="Only this stretch, such as 2:3.5 or 10min:.", rich_help_panel=_PANEL),
]
MarkOption = Annotated[
    str | None,
    typer.Option("--mark", metavar="NAME[:N]", help="Only this marked range, or its Nth.", rich_help_panel=_PANEL),
]


def part_of(events: str | None, time: str | None, mark: str | None) -> "Part | None":
    """What the three options ask for; None for the whole trace."""
    if not (given := sum(option is not None for option in (events, time, mark))):
        return None
    if given > 1:
        raise UserError("give only one of --events, --time and --mark.")
    from allotrace.analysis.model.part import Part

    return Part(
        _bounds("--events", events, _event, "1000:2000, 1000: or -500:"),
        _bounds("--time", time, _time, f"2:3.5 or 10min:, in seconds or with a unit ({', '.join(_NANOSECONDS)})"),
        mark,
    )


def _bounds(option: str, text: str | None, parse: Callable[[str], int], examples: str) -> "Bounds | None":
    if text is None:
        return None
    try:
        start, stop = (parse(side) if side else None for side in map(str.strip, text.split(":")))
    except ValueError:
        raise UserError(f"{option} is {text!r}, and must be a range such as {examples}.") from None
    if start is not None and stop is not None and (start < 0) == (stop < 0) and start >= stop:
        raise UserError(f"{option} is {text!r}, and must end after it starts.")
    return start, stop


def _event(text: str) -> int:
    """Reports print 12,345, so that may be pasted."""
    return int(re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", text))


def _time(text: str) -> int:
    if not (match := re.fullmatch(rf"(-?[0-9.]{{1,30}})\s*({'|'.join(_NANOSECONDS)})?", text)):
        raise ValueError(text)
    return max(min(int(Fraction(match[1]) * _NANOSECONDS[match[2] or "s"]), _LARGEST), -_LARGEST)
