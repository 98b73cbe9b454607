"""Other programs' files as traces: RMM's CSV logs and PyTorch's memory snapshots, gzipped or not."""

import shutil
import tempfile
from pathlib import Path
from typing import Final

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import MAGIC, Progress, read_trace
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.importers.rmm_log import import_rmm_log
from allotrace.trace.importers.torch_snapshot import MAGICS, import_torch_snapshot
from allotrace.trace.trace import Trace

_OTHER_FORMATS: Final = {
    b"PK\x03\x04": "a zip archive, such as a workbook or what torch.save writes. Save a log as CSV, and write a "
    "snapshot with torch.cuda.memory._dump_snapshot",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the log as CSV",
    b"\x1f\x8b": "gzipped twice. Unpack it once",
    b"BZh": "packed with bzip2. Unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
}


def import_foreign(path: Path, progress: Progress | None = None) -> Trace:
    """The format is told from the content, never from the name."""
    try:
        with InputStream.open(path, progress) as source:
            trace = _import(source)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError:
        raise TraceError(f"{path} does not fit in this machine's memory.") from None
    trace.path = path
    return trace


def _import(source: InputStream) -> Trace:
    if not source.head:
        raise TraceError(f"{source.path} {'is cut short' if source.is_cut else 'is empty'}.")
    for magic, what in _OTHER_FORMATS.items():
        if source.head.startswith(magic):
            raise TraceError(f"{source.path} is {what}.")
    if source.head.startswith(MAGIC):
        return _unpack_trace(source)
    return import_torch_snapshot(source) if source.head.startswith(MAGICS) else import_rmm_log(source)


def _unpack_trace(source: InputStream) -> Trace:
    # Arrow's index is at the end of the file, so it cannot be read as a stream.
    with tempfile.NamedTemporaryFile(suffix=".arrow") as unpacked:
        shutil.copyfileobj(source.stream, unpacked)
        unpacked.flush()
        try:
            return read_trace(Path(unpacked.name))
        except TraceError as error:
            raise TraceError(str(error).replace(unpacked.name, str(source.path))) from error
