"""No command loses a file, whatever it is told to write."""

import fcntl
import gzip
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from paths import TESTS
from programs import early_async_free
from workers import at, save, worker

from allotrace.errors import UserError
from allotrace.output import IfExists, Output
from allotrace.trace.arrow.writer import write_trace

REPLAY = ["replay", "--backend", "model", "--mr", "pool"]
# The command, whose last option takes the output; and how that output begins.
WRITERS = {
    "convert": (["convert", "-o"], b"ARROW1"),
    "perfetto": (["export", "--format", "perfetto", "-o"], b"{"),
    "parquet": (["export", "--format", "parquet", "-o"], b"PAR1"),
    "rmm-csv": (["export", "--format", "rmm-csv", "-o"], b"Thread,"),
    "report": (["report", "-o"], b"<!doctype"),
    "replay": ([*REPLAY, "-o"], b"ARROW1"),
    "shrink": (["shrink", "-o"], b'"""A reproducer'),
    "save-trace": (["shrink", "--save-trace"], b"ARROW1"),
    "screenshot": (["view", "--screenshot"], b"\x89PNG"),
}
SETTING_ASIDE = ["replay", "shrink", "save-trace", "screenshot"]


@pytest.fixture(autouse=True)
def trace(tmp_path):
    write_trace(early_async_free().trace(), tmp_path / "trace.arrow")
    return tmp_path / "trace.arrow"


@pytest.fixture
def write(allotrace, request):
    def run(writer, output, *more, source="trace.arrow"):
        if writer == "screenshot":
            request.getfixturevalue("qapp")  # skips without Qt
        return allotrace(*WRITERS[writer][0], output, source, *more)

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_refused(done, words):
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert words in done.stderr


@pytest.mark.parametrize("writer", WRITERS)
def test_a_link_to_a_trace_of_the_folder_is_refused_even_with_force(write, trace, tmp_path, writer):
    os.link(trace, tmp_path / "hard.link")
    (tmp_path / "out.png").symlink_to("hard.link")
    before = contents(tmp_path)
    assert_refused(write(writer, "out.png", "--force", source="."), "is the input trace.arrow")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("writer", ["replay", "save-trace"])
def test_the_folders_own_trace_is_refused(write, tmp_path, writer):
    before = contents(tmp_path)
    assert_refused(write(writer, "trace.arrow", source="."), "trace.arrow is the input")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["trace.101.arrow", "trace.5.arrow", "z-copy.arrow"])
def test_every_file_of_a_run_is_an_input(write, tmp_path, name):
    run = save(tmp_path / "run", worker(0), worker(1))
    (run / "trace.5.arrow").write_text("ARROW1, and damaged")
    shutil.copy(run / "trace.100.arrow", run / "z-copy.arrow")
    assert_refused(write("report", run / name, "--force", source="run"), "is the input")


@pytest.mark.parametrize(
    ("writer", "name", "more"),
    [("report", "known.toml", ["--suppressions", "known.toml"]), ("shrink", "pyproject.toml", [])],
)
def test_suppressions_are_inputs(write, tmp_path, writer, name, more):
    (tmp_path / name).write_text("# none yet")
    assert_refused(write(writer, name, "--force", *more), "is the input")


def test_the_journal_of_a_running_program_is_an_input(write, tmp_path):
    packed = next((TESTS / "data" / "journals").glob("killed.*.gz"))
    (tmp_path / "run").mkdir()
    (journal := tmp_path / "run" / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    with journal.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # as the recorder does
        assert_refused(write("replay", journal, "--force", source="run"), "is the input")


def test_stdout_may_not_be_appended_to_an_input(python, trace, tmp_path):
    other, before = shutil.copy(trace, tmp_path / "other.arrow"), trace.read_bytes()
    with trace.open("ab") as file:
        done = python("import allotrace.__main__", "diff", other, trace, stdout=file)
    assert (done.returncode, trace.read_bytes()) == (2, before)


@pytest.mark.parametrize("writer", SETTING_ASIDE)
def test_the_users_file_is_set_aside_and_our_own_is_replaced(write, tmp_path, writer):
    (output := tmp_path / "out.png").write_text("mine")
    assert "the earlier out.png is now out.earlier-1.png" in write(writer, "out.png").stderr
    assert output.read_bytes().startswith(WRITERS[writer][1])
    assert "earlier" not in write(writer, "out.png").stderr
    assert [path.read_text() for path in tmp_path.glob("out.earlier*")] == ["mine"]


@pytest.mark.parametrize("writer", ["replay", "shrink"])
def test_force_replaces(write, tmp_path, writer):
    (output := tmp_path / "out").write_text("mine")
    output.chmod(0o600)
    write(writer, "out", "--force")
    assert output.read_bytes().startswith(WRITERS[writer][1]) and not list(tmp_path.glob("out.*"))
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


def edit_text(path):
    path.write_text(path.read_text().replace("\n", "\n\n", 1))


def edit_table(path):
    table = pa.ipc.open_file(path.read_bytes()).read_all().slice(1)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def edit_picture(path):
    from PySide6.QtGui import QImage

    image = QImage(str(path))
    image.setPixel(5, 5, 0xFF123456)
    assert image.save(str(path))


@pytest.mark.parametrize(
    ("writer", "edit"),
    [("shrink", edit_text), ("report", edit_text), ("replay", edit_table), ("screenshot", edit_picture)],
)
def test_an_edited_output_is_the_users_work(write, tmp_path, writer, edit):
    write(writer, "out.png")
    edit(tmp_path / "out.png")
    edited = (tmp_path / "out.png").read_bytes()
    assert write(writer, "out.png").returncode in (0, 1)
    assert (tmp_path / "out.earlier-1.png").read_bytes() == edited


def test_another_commands_output_is_not_our_own(write):
    write("save-trace", "out.arrow")
    assert "earlier-1" in write("replay", "out.arrow").stderr


@pytest.mark.parametrize("writer", WRITERS)
def test_a_fifo_is_written_as_it_is(write, tmp_path, writer):
    os.mkfifo(fifo := tmp_path / "out.png")
    with ThreadPoolExecutor() as thread:
        received = thread.submit(fifo.read_bytes)
        with fifo.open("wb"):  # so that the reader ends even if the command never opens it
            done = write(writer, "out.png")
    assert done.returncode < 2, done.stderr
    assert fifo.is_fifo() and received.result().startswith(WRITERS[writer][1])


def test_stdout_as_the_output_holds_nothing_else(write):
    done = write("shrink", "/dev/stdout")
    compile(done.stdout, "reproducer", "exec")
    assert "still show it" in done.stderr


def test_a_packed_export_is_whole(allotrace, tmp_path):
    allotrace("export", "trace.arrow", "-o", "out.json.gz")
    assert gzip.decompress((tmp_path / "out.json.gz").read_bytes()).rstrip().endswith(b"}")


def test_an_export_of_many_files_writes_all_or_none(allotrace, tmp_path):
    stories = [worker(0), worker(1)]
    for story in stories:
        story.malloc(**at(3))
    save(tmp_path / "run", *stories)
    (tmp_path / "log.worker-1.csv").write_text("mine")
    before = contents(tmp_path)
    assert_refused(allotrace("export", "run", "-o", "log.csv"), "log.worker-1.csv exists")
    assert contents(tmp_path) == before


def test_a_saved_excerpt_does_not_stand_for_the_run(allotrace, write):
    before = allotrace("summary", ".", "--json").stdout
    assert [write("save-trace", "small.arrow", source=".").returncode for _ in range(2)] == [0, 0]
    assert allotrace("summary", ".", "--json").stdout == before


def test_the_demo_says_where_an_earlier_trace_went(trace, tmp_path, capsys):
    from allotrace.demo.walkthrough import _unpack_recording

    before = trace.read_bytes()
    _unpack_recording(tmp_path)
    assert "trace.earlier-1.arrow" in capsys.readouterr().err
    assert (tmp_path / "trace.earlier-1.arrow").read_bytes() == before


def test_pytest_keeps_the_trace_of_an_earlier_failure(program):
    program.write('\ndef test_overrun(): cu.call("cuMemsetD8_v2", cu.malloc(64), 0, 128)')
    program.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-p", "allotrace.pytest_plugin", "app.py"]
    reports = [program.execute(*command, "--allotrace", "--allotrace-dir", "kept").stdout for _ in range(2)]
    assert ["earlier failure" in report for report in reports] == [False, True]
    assert len(list((program.folder / "kept").iterdir())) == 2


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    output = Output(tmp_path / "out")
    (tmp_path / "out").write_text("mine")
    with pytest.raises(UserError, match="exists"):
        output.write(b"ours")
    assert contents(tmp_path).keys() == {"out", "trace.arrow"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "real.txt").write_text("mine")
    (tmp_path / "link").symlink_to("real.txt")
    Output(tmp_path / "link", if_exists=IfExists.SET_ASIDE).write(b"ours")
    assert [(tmp_path / name).read_text() for name in ("real.txt", "real.earlier-1.txt")] == ["ours", "mine"]


STOPPED_WHILE_WRITING = """
import os, sys
import allotrace.export.perfetto
from allotrace.cli import main

def write_and_stop(timelines, file):
    file.write(b"half")
    os.kill(os.getpid(), {})
allotrace.export.perfetto.write_perfetto = write_and_stop
main()
"""


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGHUP, -signal.SIGHUP), (signal.SIGINT, 130)]
)
def test_a_signal_leaves_no_partial_file(tmp_path, number, status):
    (tmp_path / "out.json").write_text("mine")
    before = contents(tmp_path)
    command = [sys.executable, "-c", STOPPED_WHILE_WRITING.format(number), "export", "trace.arrow", "-fo", "out.json"]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    assert (done.returncode, done.stderr, contents(tmp_path)) == (status, b"", before)
