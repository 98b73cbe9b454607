"""Long columns are worked on a piece at a time, so that temporaries are small and stay in the processor's cache."""

from collections.abc import Iterator
from typing import Final

PIECE: Final = 1 << 15


def pieces(count: int, overlap: int = 0) -> Iterator[slice]:
    """The last one may reach past the end."""
    return (slice(start, start + PIECE + overlap) for start in range(0, count, PIECE))
