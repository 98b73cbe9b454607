"""Packs a trace whose metadata, texts and stacks are still growing, a batch at a time."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa

from allotrace.trace.arrow.assembly import Head, messages_in
from allotrace.trace.arrow.late_facts import LateFacts
from allotrace.trace.arrow.schema import META_KEY
from allotrace.trace.arrow.writer import Encoder, counted, outline_of, write_trace
from allotrace.trace.metadata import Meta
from allotrace.trace.outline.outliner import Outliner
from allotrace.trace.trace import Trace


class GrowingEncoder:
    """Each piece's tables must begin with those of the piece before."""

    def __init__(self, head: Trace) -> None:
        self._encoder, self._outliner, self._sink = Encoder(head), Outliner(), io.BytesIO()
        self.schema: pa.Schema = self._encoder.schema.remove_metadata()
        # A stream that is given only the growth of each dictionary. We keep its batches alone.
        self._stream = pa.ipc.new_stream(self._sink, self.schema, options=_options(emit_dictionary_deltas=True))
        self._latest: pa.RecordBatch = None

    def message(self, piece: Trace, event_count: int | None) -> bytes:
        """`event_count` is given with the last piece."""
        self._encoder.extend(piece)
        self._latest = self._encoder.batch(piece, event_count)
        self._sink.seek(0)
        self._sink.truncate()
        self._stream.write_batch(self._latest, outline_of(self._outliner, piece, event_count))
        return messages_in(self._sink.getvalue())[-1]

    def head(self, meta: Meta, late: LateFacts) -> bytes:
        """For `Head`, after the last piece."""
        metadata = {**self._encoder.schema.metadata, META_KEY: meta.to_json(), **late.to_metadata()}
        with pa.ipc.new_file(sink := io.BytesIO(), self.schema.with_metadata(metadata), options=_options()) as file:
            file.write_batch(self._latest.slice(0, 0))
        return sink.getvalue()


def _options(**more: bool) -> pa.ipc.IpcWriteOptions:
    return pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 3), use_threads=False, **more)


def write_growing(pieces: Iterable[Trace], ending: Callable[[], tuple[Trace, LateFacts]], path: Path) -> None:
    """`ending` is asked after the last piece, for the trace's head and its late facts."""
    encoder, sizes = None, []
    with tempfile.TemporaryFile(dir=path.parent) as batches:
        for piece, event_count in counted(pieces):
            encoder = encoder or GrowingEncoder(piece)
            sizes.append(batches.write(encoder.message(piece, event_count)))
        head, late = ending()
        if not encoder:
            write_trace(head, path)
            return
        batches.seek(0)
        with path.open("wb") as file:
            Head(encoder.head(head.meta, late)).copy(map(batches.read, sizes), file)
            file.flush()
            os.fsync(file.fileno())
