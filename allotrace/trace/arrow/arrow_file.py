"""The batches of an Arrow file, whether it is whole, cut short, or in the stream format that other programs write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NamedTuple

import pyarrow as pa

from allotrace.errors import TraceError
from allotrace.trace.arrow.conform import conform
from allotrace.trace.arrow.messages import Kind, Messages
from allotrace.trace.arrow.size_limit import SizeLimit
from allotrace.units import KIB

_THREADED_BYTES: Final = 256 * KIB
"""In a smaller file, handing each of a batch's many buffers to a thread costs more than unpacking it."""


class Batches(NamedTuple):
    """The part of pyarrow's file reader that we use. All batches share their dictionaries. Ask for them in order."""

    schema: pa.Schema
    num_record_batches: int
    get_batch: Callable[[int], pa.RecordBatch]


class ArrowFile:
    def __init__(self, path: Path, file: pa.NativeFile, messages: Messages) -> None:
        self._path, self._file, self._messages = path, file, messages
        self.batch_rows: list[int] = []
        """How many rows each batch has. `batches` finds out."""
        self.has_index = messages.has_index
        self.is_stream = messages.is_stream
        self.is_zstd = True
        """Whether every batch is packed as allotrace packs them. `batches` finds out."""
        # Arrow's own pool would keep some of the unpacked batches for each core.
        pool = pa.system_memory_pool()
        if self.has_index:
            options = pa.ipc.IpcReadOptions(use_threads=messages.file_bytes >= _THREADED_BYTES)
            self._reader = pa.ipc.open_file(file, options=options, memory_pool=pool)
        elif next(iter(messages), None):
            self._reader = pa.ipc.open_stream(
                file.get_stream(messages.start, messages.file_bytes - messages.start), memory_pool=pool
            )
        else:
            raise self._nothing_whole()
        self.schema: pa.Schema = self._reader.schema

    @property
    def is_cut(self) -> bool:
        """Whether batches may be missing from the end. `batches` finds out."""
        return not self._messages.has_end

    def batches(self, fields: list[pa.Field], convert: bool) -> Batches:
        """The whole batches, after a check of their size. `convert` gives them these fields' types."""
        limit, count, self.batch_rows = SizeLimit(self._path, self._messages.file_bytes), 0, []
        for message in self._messages:
            limit.charge_message(message)
            if message.kind == Kind.BATCH:
                count += 1
                self.batch_rows.append(message.rows)
                self.is_zstd &= message.is_zstd
            # In a stream, each batch may bring new dictionaries.
            convert |= message.kind == Kind.DICTIONARY and count > 0
        if self.is_cut and not count:
            raise self._nothing_whole()
        get_batch = self._reader.get_batch if self.has_index else lambda _: self._reader.read_next_batch()
        if not convert:
            return Batches(self.schema, count, get_batch)
        converted = conform(map(get_batch, range(count)), fields, limit)
        return Batches(self.schema, len(converted), converted.__getitem__)

    def columns(self, names: list[str]) -> Callable[[int], pa.RecordBatch]:
        """For a file with an index: gives any batch, with only these columns unpacked. Call `batches` first."""
        return self._reader_of(names).get_batch  # type: ignore[no-any-return]

    def batch_metadata(self) -> Iterator[dict[bytes, bytes]]:
        """Likewise: each batch's custom metadata. pyarrow gives that only with a column, so a narrow one is taken."""
        reader = self._reader_of(["source_memory"])
        for index in range(reader.num_record_batches):
            yield dict(reader.get_batch_with_custom_metadata(index).custom_metadata or {})

    def _reader_of(self, names: list[str]) -> pa.ipc.RecordBatchFileReader:
        fields = [self.schema.get_field_index(name) for name in names if name in self.schema.names]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return pa.ipc.open_file(self._file, options=options, memory_pool=pa.system_memory_pool())

    def _nothing_whole(self) -> TraceError:
        return TraceError(
            f"{self._path} is cut short after {self._messages.file_bytes:,} bytes, and no batch of events can be read "
            "from it. Copy it again."
        )


@contextmanager
def open_arrow(path: Path) -> Iterator[ArrowFile]:
    with pa.OSFile(bytes(path)) as file, path.open("rb") as headers:
        yield ArrowFile(path, file, Messages(headers))
