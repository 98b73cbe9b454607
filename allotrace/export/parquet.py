"""Parquet, for cuDF, pandas, Polars and DuckDB."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write_parquet(tables: Iterable[tuple[str, pa.Table]], file: BinaryIO) -> None:
    """Tables of one process after another, each with its process's name, which becomes the first column."""
    with ExitStack() as stack:
        writer = None
        for name, table in tables:
            process = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), pa.array([name], pa.string()))
            table = table.add_column(0, "process", process).replace_schema_metadata()
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema, compression="zstd"))
            writer.write_table(table)
