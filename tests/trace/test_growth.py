"""The format grows by columns, fields and side tables, and what earlier releases wrote still opens."""

import gzip
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.feather as feather
import pytest
from paths import ROOT, TESTS
from program import sizes
from story import Story

import allotrace
from allotrace.analysis import Analysis
from allotrace.errors import TraceError
from allotrace.native.layout import INDEX
from allotrace.replay import replay
from allotrace.trace import side_tables
from allotrace.trace.arrow import writer
from allotrace.trace.arrow.writer import write_trace
from allotrace.trace.events import COLUMNS
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import NONE, Memory, Op
from allotrace.trace.side_tables import TEXT, side_table

RELEASED = TESTS / "data/format-1.arrow"
RACE = TESTS / "data/recordings/default/torch_missing_record_stream-bug.arrow"


@pytest.fixture
def declare():
    before = dict(side_tables.SIDE_TABLES)
    yield side_table
    side_tables.SIDE_TABLES.clear()
    side_tables.SIDE_TABLES.update(before)


def records(trace, table):
    texts = side_tables.text_fields(trace.table(table).dtype)
    return [
        tuple(trace.texts[record[name]] if name in texts else record[name].item() for name in record.dtype.names)
        for record in trace.table(table)
    ]


def test_a_release_with_one_more_column_and_one_more_field_opens_format_1(tmp_path):
    """The later release is a copy of this one with the two lines added that a developer would add."""
    package = tmp_path / "allotrace"
    shutil.copytree(ROOT / "allotrace/trace", package / "trace")
    for file, line, added in (
        ("events.py", "    origin: ", '    colour: NDArray[np.int16] = _column("i2", 7)\n'),
        ("schema.py", "    memory=Memory,\n", '    width="u2",\n'),
    ):
        text = (package / "trace" / file).read_text()
        assert text.count(line) == 1
        (package / "trace" / file).write_text(text.replace(line, added + line))
    source = f"""if True:
        import importlib.util, sys, allotrace
        spec = importlib.util.spec_from_file_location("allotrace.trace", {str(package / "trace/__init__.py")!r})
        sys.modules["allotrace.trace"] = importlib.util.module_from_spec(spec)
        for name in ("schema", "events"):
            spec = importlib.util.spec_from_file_location(f"allotrace.trace.{{name}}", f"{package}/trace/{{name}}.py")
            spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
        from allotrace.trace.loading import load_trace
        for path in sys.argv[1:]:
            trace = load_trace(path)
            print(len(trace), set(trace.events.colour.tolist()), len(trace.pointers), trace.pointers["width"].sum())
    """
    done = subprocess.run([sys.executable, "-I", "-c", source, RELEASED, RACE], capture_output=True, text=True)
    race = load_trace(RACE)
    assert done.stdout.splitlines() == ["74 {7} 0 0", f"{len(race)} {{7}} {len(race.pointers)} 0"], done.stderr


def rewritten(tmp_path, change):
    feather.write_feather(change(feather.read_table(RACE)), tmp_path / "t.arrow")
    return load_trace(tmp_path / "t.arrow")


def test_absent_columns_take_their_defaults(tmp_path):
    whole = load_trace(RACE)
    trace = rewritten(tmp_path, lambda table: table.drop_columns(["origin", "block"]))
    assert all(np.array_equal(getattr(trace.events, name), getattr(whole.events, name)) for name in COLUMNS)
    assert [f.message for f in Analysis(trace).findings] == [f.message for f in Analysis(whole).findings]
    trace = rewritten(tmp_path, lambda table: table.drop_columns(["shape", "graph"]))
    assert (set(trace.events.graph.tolist()), len(trace.shapes)) == ({NONE}, 0)


def test_a_file_with_no_operations_is_no_trace(tmp_path):
    with pytest.raises(TraceError, match="'op'"):
        rewritten(tmp_path, lambda table: table.drop_columns(["op"]))


def test_a_side_table_is_written_read_cut_and_replayed(declare, tmp_path, monkeypatch):
    declare("test_names", name=TEXT, memory=Memory, count="i8", is_named="?")
    story = Story()
    for number in range(3):
        story.malloc(256)
        row = len(story.builder) - 1
        story.builder.add_record(
            "test_names", row, name=f"block {number}", memory=Memory.PINNED, count=number, is_named=1
        )
    wanted = [(row - 2 + number, f"block {number}", Memory.PINNED, number, True) for number in range(3)]
    monkeypatch.setattr(writer, "BATCH_ROWS", 2)
    write_trace(story.builder.build(), tmp_path / "t.arrow")

    trace = load_trace(tmp_path / "t.arrow")
    assert records(trace, "test_names") == wanted
    assert allotrace.open(tmp_path / "t.arrow").events["test_names"][row].as_py() == [
        {"name": "block 2", "memory": "pinned", "count": 2, "is_named": True}
    ]
    assert records(trace.take(np.array([0, row])), "test_names") == [(1, *wanted[2][1:])]
    replayed = replay(trace, "pool,initial=1MiB", backend="model").trace
    found = [(replayed.events.origin[at], *rest) for at, *rest in records(replayed, "test_names")]
    assert found == wanted

    declare("test_names", name=TEXT, owner=TEXT, count="i8", other=INDEX)
    assert records(load_trace(tmp_path / "t.arrow"), "test_names")[2] == (row, "block 2", "", 2, NONE)
    assert records(load_trace(RELEASED), "test_names") == []


def test_a_table_that_the_recorder_could_not_write_is_refused(declare):
    with pytest.raises(TypeError, match="texts first"):
        declare("test_names", count="i8", name=TEXT)
    with pytest.raises(TypeError, match="80 bytes"):
        declare("test_names", **{f"field{number}": "i8" for number in range(10)})


def test_the_recorder_writes_side_records(program, declare):
    declare("test_names", name=TEXT, count="i8", later=INDEX)
    program.run("""
    from allotrace.hooks import native
    native.add_record("test_names", ["before all"], (1).to_bytes(8, "little"))
    cu.malloc(100), cu.malloc(200)
    native.add_record("test_names", ["second"], (2).to_bytes(8, "little"))
    native.add_record("of_a_later_release", ["passed over"])
    cu.malloc(300)
    os.kill(os.getpid(), signal.SIGKILL)""")
    trace = program.trace()
    second = trace.events.where(Op.ALLOC)[1]
    assert records(trace, "test_names") == [(0, "before all", 1, NONE), (second, "second", 2, NONE)]


@pytest.mark.parametrize("name", ["killed", "capped"])
def test_a_journal_of_format_1_opens_for_ever(name, tmp_path):
    """Each is beside the trace that its own release made of it. Neither is ever written again."""
    (packed,) = (TESTS / "data/journals").glob(f"{name}.*.journal.gz")
    (tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    trace, released = load_trace(tmp_path / f"{name}.arrow"), load_trace(packed.with_name(f"{name}.arrow"))
    assert len(sizes(trace)) > 2 and (trace.meta.is_cut, trace.meta.complete) == (name == "capped", False)
    for column in COLUMNS.keys() - {"stack"}:
        assert np.array_equal(getattr(trace.events, column), getattr(released.events, column)), column
    assert (trace.names, trace.labels, trace.meta.notices) == (released.names, released.labels, released.meta.notices)
    assert np.array_equal(trace.pointers, released.pointers) and np.array_equal(trace.shapes, released.shapes)
    for row in (*range(20), len(trace) - 1):
        assert [f for f in trace.stack(row) if not f.module] == [f for f in released.stack(row) if not f.module]
