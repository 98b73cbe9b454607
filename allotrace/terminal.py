"""Printing. Text from a trace is untrusted: it is never read as markup and cannot send terminal escapes."""

import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def console(stderr: bool = False) -> "Console":
    """Lines are left unbroken, so that paths stay clickable and logs greppable."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_notice(text: str) -> None:
    """One line on stderr."""
    console(stderr=True).print(printable(f"allotrace: {text}"))


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, indent=1))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
