"""Traces that another program saved again, and traces that were cut short."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from paths import TESTS

from allotrace.analysis import Analysis, Severity
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.errors import TraceError
from allotrace.trace.arrow import writer
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.events import COLUMNS
from allotrace.trace.loading import load_trace

CLEAN = TESTS / "data/recordings/default/cupy_freed_by_another_thread-ok.arrow"
RACY = TESTS / "data/recordings/default/cupy_missing_wait-bug.arrow"


def read(path):
    return pa.ipc.open_file(path).read_all()


@pytest.fixture
def save(tmp_path):
    def save(table, compression=None, new=pa.ipc.new_file):
        path = tmp_path / "saved.arrow"
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
            file.write_table(table)
        return path

    return save


@pytest.fixture
def rewrite(tmp_path, monkeypatch):
    """A recording as today's writer writes it, in small batches."""

    def rewrite(path):
        monkeypatch.setattr(writer, "BATCH_ROWS", 10)
        write_trace(load_trace(path), tmp_path / "today.arrow")
        return tmp_path / "today.arrow"

    return rewrite


@pytest.fixture(params=["released", "today's"])
def written(request, rewrite):
    return rewrite if request.param == "today's" else lambda path: path


def notices(trace):
    return " ".join(trace.meta.notices)


def alarms(trace):
    return [(f.kind, f.message) for f in Analysis(trace).findings if f.severity != Severity.NOTE]


def assert_same_events(trace, whole, rows=slice(None)):
    for name in COLUMNS.keys() - {"name", "label"}:
        np.testing.assert_array_equal(getattr(trace.events, name), getattr(whole.events, name)[rows], name)
    for row in range(len(trace)):
        assert (trace.name(row), trace.label(row)) == (whole.name(row), whole.label(row))
        assert trace.stack(row) == whole.stack(row)
        np.testing.assert_array_equal(trace.pointers_of(row), whole.pointers_of(row))


def has_op(table, *ops):
    return np.isin(table["op"].to_pylist(), ops)


KEPT = {
    "no waits": lambda table: ~has_op(table, "stream_wait"),
    "no frees": lambda table: ~has_op(table, "free"),
    "no allocations": lambda table: ~has_op(table, "alloc"),
    "launches": lambda table: has_op(table, "launch"),
    "the first half": lambda table: np.arange(len(table)) < len(table) // 2,
    "the second half": lambda table: np.arange(len(table)) >= len(table) // 2,
}


@pytest.mark.parametrize("name", KEPT)
def test_a_filtered_trace_opens_and_draws_no_finding(written, save, name):
    table, whole = read(written(CLEAN)), load_trace(CLEAN)
    rows = np.flatnonzero(KEPT[name](table))
    trace = load_trace(save(table.filter(KEPT[name](table))))
    assert 0 < len(trace) == len(rows) < len(whole)
    assert "filtered or sliced" in notices(trace) and trace.meta.is_altered and not trace.meta.complete
    assert Analysis(trace).findings == []
    for row, original in enumerate(rows):
        assert trace.name(row) == whole.name(original) and trace.stack(row) in (whole.stack(original), ())
    assert any(map(trace.stack, range(len(trace))))
    assert MemorySummary(Analysis(trace)).totals.events == len(trace)


def test_any_one_missing_event_is_noticed(rewrite, save):
    table = read(rewrite(CLEAN)).combine_chunks()
    for row in range(len(table)):
        assert load_trace(save(table.filter(np.arange(len(table)) != row), "zstd")).meta.is_altered, row
    assert f"it had {len(table)} events, and has {len(table) - 1}" in notices(load_trace(save(table[1:])))


def test_a_released_trace_shows_a_gap_however_it_is_packed(save):
    table = read(CLEAN)
    assert load_trace(save(table.filter(KEPT["no waits"](table)), "zstd")).meta.is_altered


def test_a_released_trace_that_may_be_shrunk_or_filtered_says_so(save):
    """The last event leaves no gap, and zstd is how allotrace itself packs."""
    table = read(RACY)
    assert table["name"].to_pylist().count(table["name"][-1].as_py()) == 1
    trace = load_trace(save(table[:-1], "zstd"))
    assert "`allotrace shrink` or was filtered" in notices(trace) and not trace.meta.is_altered


def test_no_released_recording_is_taken_for_altered():
    for path in sorted((TESTS / "data").glob("recordings/*/*.arrow")):
        assert "filtered" not in notices(load_trace(path)), path


def test_a_trace_filtered_to_nothing(written, save):
    assert len(load_trace(save(read(written(CLEAN))[:0]))) == 0


def test_check_says_that_a_filtered_trace_was_not_checked(allotrace, save):
    table = read(CLEAN)
    save(table.filter(KEPT["no waits"](table)))
    assert allotrace("convert", "saved.arrow", "-o", "converted.arrow").returncode == 0
    for name in ("saved.arrow", "converted.arrow"):
        done = allotrace("check", name)
        assert (done.returncode, done.stdout.count("filtered or sliced")) == (2, 1)
        assert "Nothing was checked" in done.stdout


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_whole_copy_keeps_its_findings(written, save, new):
    table = read(written(RACY))
    trace = load_trace(save(table, "lz4", new))
    assert alarms(trace) == alarms(load_trace(RACY)) != [] and trace.meta.complete
    assert ("does not record how many" in notices(trace)) == ("event_count" not in table.column_names)


@pytest.mark.parametrize("column", ["stream", "flags", "pointers", "frames", "stack", "name", "pool"])
def test_a_dropped_column_is_named(written, save, column):
    trace = load_trace(save(read(written(CLEAN)).drop_columns([column])))
    assert f"defaults: {column}." in notices(trace) and Analysis(trace).findings == []
    assert len(trace) == len(load_trace(CLEAN))


def retyped(kind, text):
    if pa.types.is_dictionary(kind):
        return text
    if pa.types.is_list(kind):
        return pa.large_list(retyped(kind.value_type, text))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, retyped(field.type, text)) for field in reversed(list(kind))])
    return pa.int64()


@pytest.mark.parametrize(
    "text", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int16(), pa.string())], ids=str
)
def test_other_column_types_give_the_same_trace(written, save, text):
    table = read(written(RACY))
    schema = pa.schema([(field.name, retyped(field.type, text)) for field in table.schema], table.schema.metadata)
    trace = load_trace(save(pa.Table.from_pylist(table.to_pylist(), schema)))
    assert_same_events(trace, load_trace(RACY))
    assert "other column types" in notices(trace) and alarms(trace) == alarms(load_trace(RACY))


@pytest.mark.parametrize("rows", [7, 1000])
def test_dictionaries_that_were_encoded_anew_for_each_batch(save, rows):
    table = read(RACY)
    batches = [pa.RecordBatch.from_pylist(part.to_pylist(), table.schema) for part in table.to_batches(rows)]
    trace = load_trace(save(pa.Table.from_batches(batches), new=pa.ipc.new_stream))
    assert_same_events(trace, load_trace(RACY))
    assert alarms(trace) == alarms(load_trace(RACY)) and trace.names[0] == trace.labels[0] == ""


def by_polars(source, target):
    pytest.importorskip("polars").read_ipc(source).write_ipc(target)


def by_polars_as_a_stream(source, target):
    pytest.importorskip("polars").read_ipc(source).write_ipc_stream(target, compression="zstd")


def by_pandas(source, target):
    pytest.importorskip("pandas").read_feather(source).to_feather(target)


def by_duckdb(source, target):
    table = pa.table(pytest.importorskip("duckdb").from_arrow(read(source)))
    with pa.ipc.new_file(target, table.schema) as file:
        file.write_table(table)


@pytest.mark.parametrize("resave", [by_polars, by_polars_as_a_stream, by_pandas, by_duckdb])
def test_a_copy_with_no_metadata_says_so_and_has_every_event(written, tmp_path, resave):
    resave(written(CLEAN), tmp_path / "copy.arrow")
    trace, whole = load_trace(tmp_path / "copy.arrow"), load_trace(CLEAN)
    assert_same_events(trace, whole)
    assert "dropped its metadata" in notices(trace) and "filtered or sliced" not in notices(trace)
    assert Analysis(trace).findings == []
    peaks = [MemorySummary(Analysis(each)).totals.peak_live_bytes for each in (trace, whole)]
    assert peaks[0] == peaks[1] > 0


def with_column(table, name, values):
    return table.set_column(table.schema.get_field_index(name), name, values)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda table: table.sort_by("size"), "not in the order of time"),
        (lambda table: table.drop_columns(["op"]), "column 'op' is missing"),
        (lambda table: with_column(table, "size", pc.cast(table["size"], pa.string())), "'size' has the wrong type"),
        (lambda table: with_column(table, "size", pa.array([0.5] * len(table))), "'size' has the wrong type"),
        (lambda table: with_column(table, "device", pa.array([1 << 20] * len(table))), "'device' has the wrong type"),
    ],
    ids=range(5),
)
def test_a_change_that_cannot_be_undone_is_named(save, change, cause):
    with pytest.raises(TraceError, match=cause) as raised:
        load_trace(save(change(read(CLEAN))))
    assert "cut short" not in str(raised.value)


def test_a_file_cut_anywhere_gives_its_whole_batches_or_one_line(rewrite, tmp_path):
    data, whole, path, lengths = rewrite(CLEAN).read_bytes(), load_trace(CLEAN), tmp_path / "cut.arrow", []
    for size in [*range(6, len(data), len(data) // 60), len(data) - 1]:
        path.write_bytes(data[:size])
        try:
            trace = load_trace(path)
        except TraceError as error:
            assert f"is cut short after {size:,} bytes" in str(error) and not lengths
            continue
        lengths.append(len(trace))
        assert_same_events(trace, whole, slice(len(trace)))
        assert "cut short" in notices(trace) and not trace.meta.is_altered and alarms(trace) == []
        assert trace.meta.complete == (len(trace) == len(whole))
    assert sorted(set(lengths)) == [*range(10, len(whole), 10), len(whole)]


def test_a_cut_trace_is_still_checked(allotrace, tmp_path):
    (tmp_path / "cut.arrow").write_bytes(RACY.read_bytes()[:-200])
    assert alarms(load_trace(tmp_path / "cut.arrow")) == alarms(load_trace(RACY))
    assert allotrace("check", "cut.arrow").returncode == 1


def test_a_gzipped_trace_that_is_cut(allotrace, rewrite, tmp_path):
    packed = gzip.compress(rewrite(CLEAN).read_bytes())
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) * 3 // 4])
    report = json.loads(allotrace("summary", "--json", "cut.gz").stdout)
    assert 0 < report["events"] < len(load_trace(CLEAN)) and not report["complete"]


def padded():
    return read(CLEAN)[:1].append_column("padding", pa.array([bytes(200 << 20)]))


def narrow():
    """Two bytes for each event, which takes a hundred once it is read."""
    zeros = np.zeros(5_000_000, np.int8)
    return pa.table({"time": zeros, "op": pa.DictionaryArray.from_arrays(zeros, ["alloc"])})


def shared_text():
    """Each row is a view of the same megabyte."""
    one = pa.array(["x" * (1 << 20)], pa.string_view())
    views = pa.py_buffer(one.buffers()[1].to_pybytes()[:16] * 10_000)
    names = pa.Array.from_buffers(pa.string_view(), 10_000, [None, views, one.buffers()[2]])
    return narrow()[:10_000].append_column("name", names)


@pytest.mark.parametrize("bomb", [padded, narrow, shared_text])
def test_a_bomb_is_refused_on_every_path(save, bomb):
    table = bomb()
    for new, cut in ((pa.ipc.new_file, 0), (pa.ipc.new_file, 20), (pa.ipc.new_stream, 0)):
        path = save(table, "zstd", new)
        path.write_bytes(path.read_bytes()[: -cut or None])
        with pytest.raises(TraceError, match="unpacks to over 1,000 times its size"):
            load_trace(path)


def test_a_filtered_copy_does_not_stand_for_the_original_beside_it(save, tmp_path):
    table = read(RACY)
    save(table.filter(KEPT["no waits"](table)).slice(0, len(table) - 5))
    (tmp_path / "trace.arrow").write_bytes(RACY.read_bytes())
    assert load_trace(tmp_path).path == tmp_path / "trace.arrow"
