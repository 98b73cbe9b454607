"""Byte counts, as people write and read them."""

import re
from fractions import Fraction

from allotrace.errors import UserError

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """Read `4096`, `256MiB` or `1.5GB`. MB is decimal; MiB and a bare M are binary."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise UserError(f"{text!r} is not a size. Write a byte count, or a number and a unit such as 256MiB or 8GiB.")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(Fraction(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))


def format_bytes(count: int) -> str:
    """Up to four significant digits in the largest binary unit that fits: `4.125 GiB`."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(count) >= unit:
            return f"{count / unit:.4g} {name}"
    return f"{count} B"
