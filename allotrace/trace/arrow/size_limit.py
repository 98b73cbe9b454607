"""The limit on how much memory an Arrow file may unpack to. pyarrow would unpack a bomb to find out."""

from pathlib import Path
from typing import Final

from allotrace.errors import TraceError
from allotrace.trace.arrow.messages import Message, Messages
from allotrace.units import MIB

MAX_EXPANSION: Final = 1000
"""Recordings pack 10 to 40 times, and the most regular imported logs some hundreds."""
FREE_EXPANSION: Final = 128 * MIB
BATCH_COST: Final = MIB
"""Even an empty batch takes as long to read as this many bytes."""
# What an event and an item of a list take once they are read, however few or narrow the file's columns are.
EVENT_COST: Final = 96
ITEM_COST: Final = 16


class SizeLimit:
    """Each method raises TraceError once the file has gone over the limit."""

    def __init__(self, path: Path, file_bytes: int) -> None:
        self._path = path
        self._left = FREE_EXPANSION + MAX_EXPANSION * file_bytes

    def charge(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise TraceError(
                f"{self._path} unpacks to over {MAX_EXPANSION:,} times its size, which no real trace does."
            )

    def charge_message(self, message: Message) -> None:
        items = max(message.lengths, default=0)
        self.charge(max(message.unpacked_bytes, EVENT_COST * message.rows, ITEM_COST * items, BATCH_COST))


def check_unpacked_size(path: Path) -> None:
    """Raises TraceError for a file that is too large to unpack, and ValueError for one whose index is corrupt."""
    with path.open("rb") as file:
        messages = Messages(file)
        limit = SizeLimit(path, messages.file_bytes)
        for message in messages:
            limit.charge_message(message)
