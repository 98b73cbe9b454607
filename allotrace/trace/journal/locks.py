"""The locks by which the processes that share a journal know of each other."""

import fcntl
import struct

from allotrace.trace.journal.records import LockByte

_FLOCK = struct.Struct("hhqqi4x")


def byte_lock(kind: int, byte: LockByte) -> bytes:
    return _FLOCK.pack(kind, 0, byte, 1, 0)


def is_locked(file: int, byte: LockByte) -> bool:
    """Whether another holds it for writing. Raises OSError on a file system with no locks."""
    answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, byte_lock(fcntl.F_RDLCK, byte))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
