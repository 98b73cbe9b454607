"""About how large a trace is once loaded, without loading it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Final

import pyarrow as pa

from allotrace.errors import TraceError
from allotrace.trace.arrow import reader
from allotrace.trace.arrow.size_limit import check_unpacked_size

FILE_BYTES_PER_RECORD: Final = 24
"""For a journal, a log or a snapshot. It is about half a line of an RMM log, so the estimate errs on the high side."""
GZIP_RATIO: Final = 15
_GZIP_MAGIC: Final = b"\x1f\x8b"


def estimate_records(path: Path) -> int:
    """Events plus kernel-argument pointers, which cost about the same. 0 for a pipe or a file that cannot be read."""
    with suppress(OSError, ValueError, TraceError, pa.ArrowException):
        if os.path.isfile(path):
            with path.open("rb") as file:
                head = file.read(len(reader.MAGIC))
            if head == reader.MAGIC:
                return _arrow_records(path)
            return path.stat().st_size * (GZIP_RATIO if head.startswith(_GZIP_MAGIC) else 1) // FILE_BYTES_PER_RECORD
    return 0


def _arrow_records(path: Path) -> int:
    """A file's size says little, as traces pack 10 to 1,000 times. Its batches are alike, so a few stand for all."""
    check_unpacked_size(path)
    with pa.OSFile(bytes(path)) as file:
        column = pa.ipc.open_file(file).schema.get_field_index("pointers")
        options = pa.ipc.IpcReadOptions(included_fields=[max(column, 0)], use_threads=False)
        batches = pa.ipc.open_file(file, options=options)
        if not (count := batches.num_record_batches):
            return 0

        def records(index: int) -> int:
            values = batches.get_batch(index).column(0)
            return len(values) + (len(values.values) if isinstance(values, pa.ListArray) else 0)

        # The last is short, and the first holds the program's set-up.
        typical = max(map(records, {0, (count - 1) // 2})) if count > 1 else 0
        return typical * int(count - 1) + records(count - 1)
