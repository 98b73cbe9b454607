"""The compactor's work on a journal, step by step, with small batches."""

import errno
import os
import random

import numpy as np
import pyarrow as pa
import pytest
from journals import contents, copy_sparse

from allotrace.errors import TraceError
from allotrace.trace.arrow import assembly
from allotrace.trace.arrow.reader import read_meta, read_trace
from allotrace.trace.arrow.trace_file import open_trace_file
from allotrace.trace.journal import compacted, stored
from allotrace.trace.journal.compactor import Compactor
from allotrace.trace.journal.follower import Follower
from allotrace.trace.journal.open_journal import OpenJournal
from allotrace.trace.journal.recovery import read_journal
from allotrace.trace.loading import load_trace
from allotrace.trace.outline.section import SECTION_KEY
from allotrace.trace.trace import join

ROWS = 5000


@pytest.fixture(scope="module")
def expected(varied_journal):
    return read_journal(varied_journal)


@pytest.fixture
def journal(varied_journal, tmp_path):
    """As if the recorder had settled all of it."""
    path = copy_sparse(varied_journal, tmp_path / varied_journal.name)
    writable(path).write_header("settled", path.stat().st_size)
    return path


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setattr(compacted, "COPIED_BYTES", 0)


def writable(path):
    return OpenJournal(path, os.open(path, os.O_RDWR))


def compact(path):
    compactor = Compactor(writable(path), ROWS)
    while compactor.step():
        pass
    compactor.finish()


def assert_recovers(folder, expected):
    trace = load_trace(folder / "trace.arrow")
    assert contents(trace) == contents(expected) and trace.meta == expected.meta
    assert os.listdir(folder) == ["trace.arrow"]


def assert_ordinary(path, expected):
    # Here, since the thread sanitizer and a plain installation collect this file too.
    import duckdb
    import polars

    events = pa.ipc.open_file(path).read_all()
    labels = [expected.labels[label] for label in expected.events.label]
    assert events["label"].to_pylist() == polars.read_ipc(path)["label"].to_list() == labels
    assert duckdb.sql("select count(*) from events where label = 'kernel_0'").fetchall() == [
        (labels.count("kernel_0"),)
    ]
    assert read_meta(path) == expected.meta
    file = pa.ipc.open_file(path)
    assert SECTION_KEY in file.get_batch_with_custom_metadata(file.num_record_batches - 1).custom_metadata
    with open_trace_file(path) as file:
        assert np.diff(file.starts).tolist()[:-1] == [ROWS] * (len(expected) // ROWS)
        pieces = [file.piece(index) for index in reversed(range(file.batch_count))]
        assert contents(join(pieces[::-1])) == contents(expected)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_the_trace_is_the_one_that_conversion_at_exit_gives(journal, expected, request, is_in_place):
    if is_in_place:
        request.getfixturevalue("in_place")
    disk, inode = journal.stat().st_blocks, journal.stat().st_ino
    compact(journal)
    assert journal.stat().st_blocks < disk * 0.6
    assert_recovers(journal.parent, expected)
    assert_ordinary(path := journal.with_name("trace.arrow"), expected)
    assert (path.stat().st_ino == inode) == is_in_place
    os.truncate(path, path.stat().st_size - 100_000)
    assert len(read_trace(path)) in range(ROWS, len(expected), ROWS)


def test_dictionaries_that_outgrow_their_room_go_to_the_end(journal, expected, in_place, monkeypatch):
    compact(journal)
    initialize = assembly.Head.__init__

    def with_long_dictionary(head, file):
        initialize(head, file)
        head._dictionaries[0] = assembly.padded(head._dictionaries[0], bytes(stored.START))

    monkeypatch.setattr(assembly.Head, "__init__", with_long_dictionary)
    assert_recovers(journal.parent, expected)
    assert_ordinary(journal.with_name("trace.arrow"), expected)


def test_a_kill_at_each_change_to_the_file_loses_nothing(journal, expected, in_place, tmp_path_factory, monkeypatch):
    """A kill leaves the file as it is at that moment, so a copy stands for it. A long write may stop at any page."""
    chance, folders = random.Random(18), []

    def killed():
        if journal.exists():
            folders.append(tmp_path_factory.mktemp("killed"))
            copy_sparse(journal, folders[-1] / journal.name)

    def watched(function):
        def call(*arguments):
            if function.__name__ == "pwrite" and len(data := arguments[1]) > 8192:
                function(arguments[0], data[: chance.randrange(4096, len(data))], arguments[2])
            killed()
            return function(*arguments)

        return call

    with monkeypatch.context() as patches:
        for name in ("pwrite", "ftruncate", "link"):
            patches.setattr(os, name, watched(getattr(os, name)))
        compact(journal)
        assert_recovers(journal.parent, expected)
    assert len(folders) > 2 * len(expected) // ROWS + 5
    for folder in folders:
        assert_recovers(folder, expected)


def test_a_full_disk_ends_compaction_and_loses_nothing(journal, expected, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    compactor = Compactor(writable(journal), ROWS)
    assert compactor.step()
    with monkeypatch.context() as patches, pytest.raises(OSError, match="No space"):
        patches.setattr(os, "pwrite", full)
        compactor.step()
    monkeypatch.setattr(compacted, "PATIENCE_SECONDS", 0)  # it still holds its lock, as a stopped one does
    assert_recovers(journal.parent, expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_follower_that_the_compactor_overtakes_misses_nothing(journal, expected, in_place, seed):
    chance, compactor, follower = random.Random(seed), Compactor(writable(journal), ROWS), Follower(journal, 1700)
    pieces = []
    while True:
        pieces += (piece for _, piece in zip(range(chance.randrange(6)), follower.poll(), strict=False))
        if not compactor.step():
            break
    compactor.finish()
    load_trace(journal.with_name("trace.arrow"))
    joined = join([*pieces, *follower.poll()])
    follower.late_facts.apply(joined)
    assert contents(joined) == contents(expected) and follower.has_ended


@pytest.mark.parametrize("is_finished", [False, True])
def test_damage_to_the_batches_gets_one_line(journal, is_finished):
    compact(journal) if is_finished else Compactor(writable(journal), ROWS).step()
    chance, refusals, file = random.Random(5), 0, writable(journal)
    length = int(file.header()["compacted"])
    for _ in range(12):
        at = chance.choice([stored.START, length - 64, chance.randrange(stored.START, length)])
        before = file.read(at, at + 64)
        os.pwrite(file.file, chance.randbytes(64), at)
        try:
            read_journal(journal)
        except TraceError as error:
            refusals += 1
            assert "\n" not in str(error)
        os.pwrite(file.file, before, at)
    assert refusals
