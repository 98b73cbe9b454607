"""`allotrace snapshot` takes a trace of a program that goes on."""

import signal

from buffers import BUFFERS
from journals import journal_in
from program import sizes

from allotrace.analysis import Analysis
from allotrace.recording import snapshot

CAP = {"ALLOTRACE_MAX_SIZE": "2MiB"}


def holders(trace):
    analysis = Analysis(trace)
    return {
        int(size): path for block, size in enumerate(analysis.blocks.size) if (path := analysis.holders.path[block])
    }


def server(obedient, **env):
    (process := obedient(**env)).do(f"exec({BUFFERS!r}); cache = {{'old': DeviceBuffer(111)}}; cu.steps(1, 10_000)")
    return process


def test_an_idle_server_gives_its_recent_past_with_holders_and_goes_on(program, obedient, allotrace):
    process = server(obedient, **CAP)
    done = allotrace("snapshot", "trace.arrow")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Wrote snapshot.arrow\n", "")
    trace = program.trace("snapshot.arrow")
    assert holders(trace) == {111: "cache['old']"} and 1 < sizes(trace)[1] < sizes(trace)[-1] == 9999
    assert trace.meta.is_cut and trace.meta.is_snapshot

    process.do("moved = cache.pop('old'); new = DeviceBuffer(222)")
    assert allotrace("snapshot", process.pid).returncode == 0
    assert holders(program.trace("snapshot.arrow")) == {111: "moved", 222: "new"}
    process.do("last = DeviceBuffer(333)")
    assert sizes(program.trace("."))[-1] == 333
    process.communicate()
    assert process.returncode == 0 and sizes(program.trace("."))[-1] == 333
    assert program.files() == ["snapshot.arrow", "snapshot.earlier-1.arrow", "trace.arrow"]


def test_a_busy_server_answers_from_its_own_thread(program, obedient, allotrace):
    process = server(obedient, **CAP)
    process.do("walk, walkers = tasks._walk, []")
    process.do("tasks._walk = lambda reason: (walkers.append(threading.get_native_id()), walk(reason))")
    print("while not walkers: pass", file=process.stdin, flush=True)
    assert allotrace("snapshot", ".", "-o", "now.arrow").stderr == ""
    process.stdout.readline()
    process.do("assert walkers == [os.getpid()], walkers")
    assert holders(program.trace("now.arrow")) == {111: "cache['old']"}


def test_without_holders_the_trace_is_still_written(program, obedient, allotrace):
    server(obedient)
    assert "only a Python program that runs under a size cap" in allotrace("snapshot", "trace.arrow").stderr
    assert allotrace("snapshot", "trace.arrow", "--no-holders").stderr.count("holders") == 0
    assert sizes(trace := program.trace("snapshot.arrow")) == [111, *range(1, 10_000)] and not holders(trace)


def test_a_server_that_cannot_answer_is_not_waited_for(program, obedient, monkeypatch):
    server(obedient, **CAP).send_signal(signal.SIGSTOP)
    monkeypatch.setattr(snapshot, "ANSWER_SECONDS", 0.5)
    assert snapshot.ask_for_holders(journal_in(program.folder)) == "the program did not answer"


def test_what_is_not_one_running_recording_gets_one_line(program, obedient, allotrace):
    def refusal(where):
        done = allotrace("snapshot", where)
        assert done.returncode == 2 and done.stderr.count("\n") == 1
        return done.stderr

    assert "no file or process" in refusal(2**31 - 1) and "no recording that is under way" in refusal("trace.arrow")
    first, second = obedient(), obedient(ALLOTRACE_OUT="other.arrow")
    assert "no recording that is under way" in refusal(first.pid)
    first.do("cu.malloc(1)"), second.do("cu.malloc(1)")
    assert f"Name one: {', '.join(map(str, sorted([first.pid, second.pid])))}." in refusal(".")
    first.kill(), first.wait()
    assert "no recording that is under way" in refusal("trace.arrow")
