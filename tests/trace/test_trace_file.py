"""Reading a file a batch at a time."""

import numpy as np
import pyarrow as pa
import pytest
from paths import TESTS

from allotrace.errors import TraceError
from allotrace.trace.arrow import writer
from allotrace.trace.arrow.reader import read_trace
from allotrace.trace.arrow.trace_file import open_trace_file
from allotrace.trace.events import COLUMNS
from allotrace.trace.side_tables import SIDE_TABLES, text_fields

DATA = TESTS / "data"
RECORDING = DATA / "recordings/default/roles_training-ok.arrow"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_ROWS", 1000)
    writer.write_trace(read_trace(RECORDING), tmp_path / "trace.arrow")
    return tmp_path / "trace.arrow"


def spelled(trace, name):
    table = trace.table(name)
    texts = text_fields(table.dtype)
    return [[trace.texts[each[key]] if key in texts else each[key] for key in table.dtype.names] for each in table]


@pytest.mark.parametrize(("start", "stop"), [(0, 1 << 40), (999, 2001), (1000, 2000), (5, 5)])
def test_any_stretch_is_that_of_the_whole_trace(path, start, stop):
    whole = read_trace(path)
    rows = np.arange(start, min(stop, len(whole)))
    with open_trace_file(path) as file:
        assert len(file) == len(whole) > 2001
        found, wanted = file.read(start, stop), whole.take(rows)
    assert found.numbers.tolist() == rows.tolist()
    assert all(np.array_equal(getattr(found.events, name), getattr(wanted.events, name)) for name in COLUMNS)
    assert all(spelled(found, name) == spelled(wanted, name) for name in ("pointers", "shape", *SIDE_TABLES))
    assert [found.stack(row) for row in range(len(rows))] == [wanted.stack(row) for row in range(len(rows))]


def resave(path, change):
    table = pa.ipc.open_file(path).read_all()
    with pa.ipc.new_file(
        path.with_name("other"), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as f:
        for batch in change(table.to_batches()):
            f.write_batch(batch)
    return path.with_name("other")


def test_a_file_that_lost_events_is_left_to_the_reader_that_says_so(path):
    with open_trace_file(resave(path, lambda batches: batches[:1] + batches[2:])) as file:
        assert file is None
    path.write_bytes(path.read_bytes()[:-500])
    with open_trace_file(path) as file:
        assert file is None


def test_batches_out_of_order_are_refused(path):
    with (
        open_trace_file(resave(path, lambda b: [b[1], b[0], *b[2:]])) as file,
        pytest.raises(TraceError, match="order"),
    ):
        list(file.pieces())


def test_a_released_trace_can_be_read_in_batches():
    with open_trace_file(DATA / "format-1.arrow") as file:
        assert sum(map(len, file.pieces())) == len(read_trace(DATA / "format-1.arrow"))
