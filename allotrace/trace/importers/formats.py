"""The table of input formats. To add one, write a module with its reader and give it a line in `FORMATS`."""

from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple, NoReturn

from allotrace.errors import TraceError
from allotrace.trace.arrow.messages import MAGIC, STREAM_MAGIC
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.importers.arrow_copy import import_arrow
from allotrace.trace.importers.input_stream import GZIP_MAGIC, InputStream
from allotrace.trace.importers.rmm_log import import_rmm_log
from allotrace.trace.importers.torch_snapshot import PICKLE_MAGICS, import_torch_snapshot
from allotrace.trace.trace import Trace


class Format(NamedTuple):
    magic: bytes | tuple[bytes, ...]  # how the content starts, after any gzip is unpacked
    read: Callable[[InputStream], Trace]


def _refuse(what: str, advice: str) -> Callable[[InputStream], NoReturn]:
    """The reader for a format that is easily mistaken for one that we read."""

    def read(source: InputStream) -> NoReturn:
        raise TraceError(f"{source.path} is {what}. {advice}.")

    return read


_ZIP_ADVICE: Final = "Save a log as CSV, and write a snapshot with torch.cuda.memory._dump_snapshot"

FORMATS: Final = (
    Format((MAGIC, STREAM_MAGIC), import_arrow),
    Format(PICKLE_MAGICS, import_torch_snapshot),
    Format(b"PK\x03\x04", _refuse("a zip archive, such as a workbook or what torch.save writes", _ZIP_ADVICE)),
    Format(b"\xd0\xcf\x11\xe0", _refuse("an Excel workbook", "Save the log as CSV")),
    Format(b"PAR1", _refuse("a Parquet file", "Open the trace that it came from, or save it as an Arrow IPC file")),
    Format(GZIP_MAGIC, _refuse("gzipped twice", "Unpack it once")),
    Format(b"BZh", _refuse("packed with bzip2", "Unpack it, or use gzip")),
    Format(b"\xfd7zXZ", _refuse("packed with xz", "Unpack it, or use gzip")),
    Format(b"\x28\xb5\x2f\xfd", _refuse("packed with zstd", "Unpack it, or use gzip")),
    Format(b"version https://git-lfs", _refuse("a Git LFS pointer", "Run `git lfs pull` to get the file itself")),
    Format(b"", import_rmm_log),  # text has no magic, so this line comes last
)
"""The first format whose magic matches reads the file. Its name plays no part."""


def import_foreign(path: Path, progress: Progress | None = None) -> Trace:
    try:
        with path.open("rb") as file:
            source = InputStream(path, file, progress)
            if not source.head:
                raise TraceError(f"{path} {'is cut short' if source.is_cut else 'is empty'}.")
            trace = next(read for magic, read in FORMATS if source.head.startswith(magic))(source)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError:
        raise TraceError(f"{path} does not fit in this machine's memory.") from None
    trace.path = path
    return trace
