"""The table of input formats. To add one, write a module with its reader and give it a line in `FORMATS`."""

import re
from collections.abc import Callable
from importlib import import_module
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

Magic = bytes | tuple[bytes, ...] | Callable[[InputStream], object]


class Format(NamedTuple):
    magic: Magic  # how the content starts, after any gzip is unpacked
    read: Callable[[InputStream], Trace]

    def matches(self, source: InputStream) -> bool:
        return bool(self.magic(source) if callable(self.magic) else source.head.startswith(self.magic))


def _binary(pattern: bytes) -> Magic:
    return lambda source: re.match(pattern, source.head, re.DOTALL)


def _text(pattern: str) -> Magic:
    return lambda source: re.match(pattern, source.text_head.lstrip(), re.DOTALL | re.IGNORECASE)


def _json(name: str) -> Callable[[InputStream], Trace]:
    """The decoder is imported late, since a traced program imports this module."""
    return lambda source: getattr(import_module(f"{__package__}.json_file"), name)(source)


def _refuse(what: str, advice: str) -> Callable[[InputStream], NoReturn]:
    """The reader for a format that is easily mistaken for one that we read."""

    def read(source: InputStream) -> NoReturn:
        raise TraceError(f"{source.path} is {what}. {advice}.")

    return read


_ZIP_ADVICE: Final = "Save a log as CSV, and write a snapshot with torch.cuda.memory._dump_snapshot"
_RECORD: Final = "Record the program with `allotrace record -- COMMAND` instead"
_LOG_ADVICE: Final = "Give the CSV log of rmm.reinitialize(logging=True), or record with `ALLOTRACE=1 python app.py`"
_SNAPSHOT_ADVICE: Final = "Write a snapshot with torch.cuda.memory._dump_snapshot instead"
# Protocol buffers have no magic. A pprof profile starts with a sample type or a period type, perhaps after its time.
_PPROF: Final = rb"(?:\x48[\x80-\xff]{0,9}[\x00-\x7f])?[\x0a\x5a]\x04\x08.\x10."
_XPLANE: Final = rb"\x0a.{1,20}?\x12./(?:host|device):"

FORMATS: Final = (
    Format((MAGIC, STREAM_MAGIC), import_arrow),
    Format(PICKLE_MAGICS, import_torch_snapshot),
    Format(b"PK\x03\x04", _refuse("a zip archive, such as a workbook or what torch.save writes", _ZIP_ADVICE)),
    Format(b"\xd0\xcf\x11\xe0", _refuse("an Excel workbook", "Save the log as CSV")),
    Format(b"PAR1", _refuse("a Parquet file", "Open the trace that it came from, or save it as an Arrow IPC file")),
    Format(b"NVIDIA Tegra Profiler Report", _refuse("an Nsight Systems report", _RECORD)),
    Format(b"NVR\0", _refuse("an Nsight Compute report", _RECORD)),
    Format(b"SQLite format 3\0", _refuse("an SQLite database, such as Nsight Systems and nvprof export", _RECORD)),
    Format(_binary(rb"(?:\x04\x22\x4d\x18.{1,40}?)?memray"), _refuse("a memray capture, of host memory", _RECORD)),
    Format(_binary(_PPROF), _refuse("a pprof profile, such as JAX writes, with totals and no events", _RECORD)),
    Format(_binary(_XPLANE), _refuse("an XPlane profile of JAX or TensorFlow", _RECORD)),
    Format(GZIP_MAGIC, _refuse("gzipped twice", "Unpack it once")),
    Format(b"BZh", _refuse("packed with bzip2", "Unpack it, or use gzip")),
    Format(b"\xfd7zXZ", _refuse("packed with xz", "Unpack it, or use gzip")),
    Format(b"\x28\xb5\x2f\xfd", _refuse("packed with zstd", "Unpack it, or use gzip")),
    Format(b"\x04\x22\x4d\x18", _refuse("packed with LZ4", "Unpack it, or use gzip")),
    Format(b"version https://git-lfs", _refuse("a Git LFS pointer", "Run `git lfs pull` to get the file itself")),
    # A log may have any text above its header.
    Format(_text(r".*\baction\W{1,9}pointer\W{1,9}size\b"), import_rmm_log),
    Format(_text(r"""\{\s*["}]|\[\s*[\[{\]]"""), _json("import_json")),
    Format(_text(r"<(?:!doctype html|html|!--|head|script)"), _json("import_page")),
    Format(_text(r".*RMM LOG BEGIN"), _refuse("RMM's debug log, which has messages and no allocations", _LOG_ADVICE)),
    Format(_text(r".*PyTorch CUDA memory summary"), _refuse("the table of memory_summary()", _SNAPSHOT_ADVICE)),
    Format(_text(r".*(?:NVIDIA-SMI |memory\.used \[MiB\])"), _refuse("the output of nvidia-smi", _RECORD)),
    Format(_text(r".*========= COMPUTE-SANITIZER"), _refuse("a log of Compute Sanitizer", _RECORD)),
    Format(b"", import_rmm_log),  # text has no magic, so this line comes last
)
"""The first format whose magic matches reads the file. Its name plays no part."""


def import_foreign(path: Path, progress: Progress | None = None) -> Trace:
    try:
        with path.open("rb") as file:
            source = InputStream(path, file, progress)
            if not source.head:
                raise TraceError(f"{path} {'is cut short' if source.is_cut else 'is empty'}.")
            trace = next(each for each in FORMATS if each.matches(source)).read(source)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError:
        raise TraceError(f"{path} does not fit in this machine's memory.") from None
    trace.path = path
    return trace
