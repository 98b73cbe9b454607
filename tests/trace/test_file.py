import json

import numpy as np
import pyarrow as pa
import pytest
from paths import TESTS
from story import HOST, Story

from allotrace.errors import TraceError, UserError
from allotrace.trace.arrow import writer
from allotrace.trace.arrow.writer import to_table, write_trace
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.events import COLUMNS
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import NONE, Op
from allotrace.trace.stacks import Frame


@pytest.fixture
def trace():
    story = Story(command=["app.py", "größe"])
    stream, slab = story.stream(), story.pool()
    for _ in range(3):
        block = story.take(slab, stream=stream, frames=[Frame("pool.cpp", 7, "grow", "libpool.so")])
        story.launch(stream, block, block + 8, kernel="fill(float*)")
        story.copy(HOST, block, stream, size=64, shape=(16, 4, 1, 16, 0, 256, 0))
        story.free(block)
    story.add(Op.DEVICE_SYNC, stack=NONE)
    return story.trace()


@pytest.fixture
def path(trace, tmp_path):
    write_trace(trace, tmp_path / "trace.arrow")
    return tmp_path / "trace.arrow"


@pytest.mark.parametrize("batch_rows", [3, 1000])
def test_a_trace_comes_back_whole(trace, tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(writer, "BATCH_ROWS", batch_rows)
    write_trace(trace, tmp_path / "t.arrow")
    loaded = load_trace(tmp_path / "t.arrow")
    assert loaded.meta == trace.meta
    for name in COLUMNS.keys() - {"stack"}:
        assert np.array_equal(getattr(loaded.events, name), getattr(trace.events, name)), name
    assert np.array_equal(loaded.pointers, trace.pointers)
    assert np.array_equal(loaded.shapes, trace.shapes)
    for row in range(len(trace)):
        assert (loaded.name(row), loaded.label(row)) == (trace.name(row), trace.label(row))
        assert loaded.stack(row) == trace.stack(row)


def test_a_recording_of_format_1_opens_for_ever():
    """The file is never written again, whatever becomes of the format."""
    trace = load_trace(TESTS / "data/format-1.arrow")
    assert (len(trace), len(trace.pointers), len(trace.stacks)) == (74, 0, 13)
    assert trace.events.size[trace.events.where(Op.ALLOC)].tolist() == [8 << 20] * 2 + [1 << 20] * 16


def test_a_trace_with_no_events(tmp_path):
    write_trace(TraceBuilder().build(), tmp_path / "t.arrow")
    assert len(load_trace(tmp_path / "t.arrow")) == 0


def test_block_ids_survive_the_reuse_of_an_address(trace):
    events = trace.events
    assert events.block[events.where(Op.ALLOC)].tolist() == [0, 1, 2, 3]
    assert events.block[events.where(Op.FREE)].tolist() == [1, 2, 3]


def test_taking_rows_keeps_their_pointers_and_shapes(trace):
    rows = trace.events.where(Op.LAUNCH, Op.COPY)[2:4]
    part = trace.take(rows)
    assert part.pointers["row"].tolist() == [0, 0]
    assert (part.shape_of(0), part.shape_of(1)["source_pitch"]) == (None, 256)


def test_polars_opens_it(path):
    polars = pytest.importorskip("polars")
    assert polars.read_ipc(path).filter(polars.col("op") == "launch")["label"].to_list() == ["fill(float*)"] * 3


def test_duckdb_queries_it(path):
    duckdb = pytest.importorskip("duckdb")
    events = duckdb.from_arrow(pa.ipc.open_file(path).read_all())
    assert events.filter("op = 'copy'").aggregate("sum(size)").fetchall() == [(192,)]


def rewrite(table, path):
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)
    return path


def with_metadata(table, key, value):
    return table.replace_schema_metadata({**table.schema.metadata, key: value})


def test_a_newer_format_says_to_upgrade(trace, tmp_path):
    path = rewrite(with_metadata(to_table(trace), b"allotrace.format", b"99"), tmp_path / "t.arrow")
    with pytest.raises(TraceError, match=r"is format 99; this allotrace reads up to 1\. Upgrade"):
        load_trace(path)


def test_columns_and_metadata_of_later_releases_are_ignored(trace, tmp_path):
    meta = json.dumps({**json.loads(trace.meta.to_json()), "weather": "fine"})
    table = with_metadata(to_table(trace), b"allotrace.meta", meta).append_column("new", pa.array(range(len(trace))))
    assert load_trace(rewrite(table, tmp_path / "t.arrow")).meta == trace.meta


@pytest.mark.parametrize("column", ["pool", "within", "stack", "device"])
def test_an_index_out_of_range_is_refused(trace, tmp_path, column):
    table = to_table(trace)
    wild = pa.array([30000] * len(table), table.schema.field(column).type)
    table = table.set_column(table.schema.get_field_index(column), column, wild)
    with pytest.raises(TraceError, match=f"{column}.*out of range"):
        load_trace(rewrite(table, tmp_path / "t.arrow"))


@pytest.mark.parametrize("meta", ["[]", '{"pools": 3}', '{"pools": []}', '{"pools": [{}]}', '{"pid": "x"}', "{"])
def test_bad_metadata_is_refused(trace, tmp_path, meta):
    with pytest.raises(TraceError, match="corrupt"):
        load_trace(rewrite(with_metadata(to_table(trace), b"allotrace.meta", meta), tmp_path / "t.arrow"))


def test_foreign_cut_empty_and_missing_files_name_the_cause(path, tmp_path):
    (tmp_path / "cut").write_bytes(path.read_bytes()[:4000])
    (tmp_path / "empty").touch()
    rewrite(pa.table({"a": [1]}), tmp_path / "foreign")
    causes = {"cut": "cut short", "empty": "is empty", "foreign": "did not write it", "missing": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(TraceError, match=cause):
            load_trace(tmp_path / name)


def test_a_failed_write_names_the_cause(trace, tmp_path):
    with pytest.raises(UserError, match=r"cannot write .*No such file"):
        write_trace(trace, tmp_path / "missing" / "t.arrow")
