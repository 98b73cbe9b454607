"""Following a journal gives each event once, whatever its writer and its size cap do meanwhile."""

import numpy as np
import pytest
from journals import contents, journal_in, steps_in
from program import ops, sizes

from allotrace.errors import TraceError
from allotrace.trace.journal import follower as following
from allotrace.trace.journal.follower import Follower
from allotrace.trace.journal.recovery import read_journal
from allotrace.trace.schema import NONE, PENDING, Flag, Op
from allotrace.trace.trace import join


def news(follower):
    return join([follower.head, *follower.poll()])


@pytest.mark.parametrize("rows", [613, 1 << 17])
def test_the_pieces_add_up_to_the_trace(varied_journal, rows):
    follower, whole = Follower(varied_journal, rows), read_journal(varied_journal)
    pieces = list(follower.poll())
    assert follower.has_ended and not follower.drops and not list(follower.poll())
    assert [len(piece) for piece in pieces[:-1]] == [rows] * (len(whole) // rows)
    follower.late_facts.apply(joined := join(pieces))
    assert contents(joined) == contents(whole) and joined.meta == whole.meta
    assert bool(follower.late_facts.noisy_slots) == (rows < len(whole))


def test_each_poll_gives_what_is_new_with_the_same_ids(program, obedient):
    (process := obedient()).do("first = cu.malloc(1)")
    follower = Follower(journal_in(program.folder))
    assert sizes(earlier := news(follower)) == [1] and not len(news(follower))
    process.do("cu.malloc(2); cu.call('cuMemFree_v2', first); cu.steps(3, 5000)")
    later = news(follower)
    assert sizes(later) == list(range(2, 5000)) and later.events.block[:2].tolist() == [1, 0]
    assert later.events.name[0] == earlier.events.name[-1] and not follower.has_ended
    process.communicate()
    assert not len(news(follower)) and follower.has_ended and follower.head.meta.complete


def test_a_call_is_given_once_it_has_returned(program, obedient, monkeypatch):
    (process := obedient()).do("cu.malloc(1); wait = cu.during('cuCtxSynchronize'); wait.__enter__()")
    follower = Follower(journal_in(program.folder))
    monkeypatch.setattr(following, "OPEN_CALL_SECONDS", 0)
    assert ops(news(follower)) == ["alloc"] and not len(news(follower))
    process.do("wait.__exit__(None, None, None)")
    assert ops(piece := news(follower)) == ["device_sync"] and piece.events.result[0] == 0


def test_an_open_call_holds_other_threads_back_only_for_a_while(program, obedient, monkeypatch):
    (process := obedient()).do("wait = cu.during('cuCtxSynchronize'); wait.__enter__()")
    process.do("other = threading.Thread(target=cu.malloc, args=[7]); other.start(); other.join()")
    follower = Follower(journal_in(program.folder))
    monkeypatch.setattr(following, "OPEN_CALL_SECONDS", 1000)
    assert not ops(news(follower))
    monkeypatch.setattr(following, "OPEN_CALL_SECONDS", 0)
    assert ops(piece := news(follower)) == ["device_sync", "alloc"] and piece.events.result[0] == PENDING


def test_a_follower_of_a_busy_program_misses_nothing(program):
    process = program.start("\ncu.steps(1, 50_000)")
    follower, pieces = Follower(journal_in(program.folder)), []
    while not follower.has_ended:
        pieces += follower.poll()
    process.communicate()
    assert contents(join(pieces)) == contents(program.trace())


def test_the_size_cap_does_not_wait_and_the_follower_starts_afresh(program, obedient):
    (process := obedient(ALLOTRACE_MAX_SIZE="2MiB")).do("cu.malloc(12345); cu.steps(1, 100)")
    follower = Follower(journal := journal_in(program.folder))
    for first in range(100, 8100, 1000):
        news(follower), process.do(f"cu.steps({first}, {first + 1000})")
    assert steps_in(news(follower)) == (7100, 8099) and not follower.drops
    process.do("cu.malloc(54321); cu.steps(8100, 30_000)")
    assert journal.stat().st_blocks * 512 < 3 << 20
    piece = news(follower)
    assert follower.drops == 1 and sizes(piece)[:2] == [12345, 54321] and sizes(piece)[-1] == 29_999
    assert piece.events.has(Flag.IMPLICIT, piece.events.where(Op.ALLOC)[:2]).all()
    assert (piece.events.block[piece.events.where(Op.FREE)] != NONE).all()
    assert contents(piece) == contents(read_journal(journal))


def test_a_journal_that_is_put_back_is_followed_on(program, obedient):
    (program.folder / "out").mkdir()
    (process := obedient(ALLOTRACE_OUT="out/trace.arrow")).do("cu.malloc(1)")
    follower = Follower(journal := journal_in(program.folder / "out"))
    assert sizes(news(follower)) == [1]
    process.do("import shutil; os.rename('out', 'old'); os.mkdir('out'); shutil.rmtree('old'); cu.steps(2, 9000)")
    assert journal.exists() and sizes(news(follower)) == list(range(2, 9000)) and not follower.has_ended


def test_what_is_no_journal_is_refused(tmp_path):
    with pytest.raises(TraceError, match="No such file"):
        Follower(path := tmp_path / "trace.arrow.1-1.journal")
    for content in (b"", b"ARROW1" + bytes(1 << 20), np.random.default_rng(1).bytes(1000)):
        path.write_bytes(content)
        with pytest.raises(TraceError, match="corrupt journal"):
            Follower(path)
