"""What a raw stream handle in someone else's file stands for."""

from typing import Final

from allotrace.trace.schema import Flag

PER_THREAD: Final = 2


def stream_flags(handle: int) -> Flag:
    """The flags of the STREAM_CREATE row that introduces the stream."""
    special = {0: Flag.LEGACY, 1: Flag.LEGACY, PER_THREAD: Flag.PER_THREAD}
    return Flag.IMPLICIT | special.get(handle, Flag.NON_BLOCKING)
