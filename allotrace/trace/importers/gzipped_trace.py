"""A trace that was gzipped."""

import shutil
import tempfile
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import read_trace
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.trace import Trace


def import_gzipped_trace(source: InputStream) -> Trace:
    # Arrow's index is at the end of the file, so the reader needs a file that it can seek in.
    with tempfile.NamedTemporaryFile(suffix=".arrow") as unpacked:
        shutil.copyfileobj(source.stream, unpacked)
        unpacked.flush()
        try:
            return read_trace(Path(unpacked.name))
        except TraceError as error:
            raise TraceError(str(error).replace(unpacked.name, str(source.path))) from error
