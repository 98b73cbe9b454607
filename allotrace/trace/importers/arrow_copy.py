"""A trace that was gzipped, or saved in Arrow's stream format."""

import shutil
import tempfile
from pathlib import Path

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import read_trace
from allotrace.trace.importers.input_stream import InputStream
from allotrace.trace.trace import Trace


def import_arrow(source: InputStream) -> Trace:
    # The reader checks the size of every batch before it reads any, so it needs a file that it can seek in.
    with tempfile.NamedTemporaryFile(suffix=".arrow") as unpacked:
        shutil.copyfileobj(source.stream, unpacked)
        unpacked.flush()
        try:
            return read_trace(Path(unpacked.name))
        except TraceError as error:
            raise TraceError(str(error).replace(unpacked.name, str(source.path))) from error
