"""Recording a real LocalCluster, on loopback, whose workers call the made-up CUDA."""

import json
import subprocess
import sys
import textwrap

import pytest
from paths import ROOT

from allotrace.analysis import Analysis
from allotrace.trace.discovery import find_run
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Op

pytest.importorskip("distributed")

EXAMPLE = ROOT / "docs/examples/dask_join.py"
JOB = """
import gc, time; gc.disable()
from distributed import Client, LocalCluster, wait
import allotrace.dask
gc.freeze(); gc.enable()  # or each process would spend a third of its time walking Dask's modules
cu.library()  # the made-up CUPTI learns the names of its callbacks here

def load(size):
    return cu.malloc(size)

def join(_, size):
    cu.malloc(size)
    (lambda: cu.malloc(9 << 30, result=2))()  # more than the card, so that timing does not decide the cause

if __name__ == "__main__":
    cluster = LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0, {options})
    with cluster, Client(cluster) as client:
{body}
"""


@pytest.fixture
def job(program, tmp_path_factory):
    def run(body, options="n_workers=2, threads_per_worker=1", mode="0"):
        source = JOB.format(options=options, body=textwrap.indent(textwrap.dedent(body), " " * 8))
        done = program.run(
            source,
            PWD=str(program.folder),
            ALLOTRACE=mode,
            TMPDIR=str(run.temporary),
            DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT="5s",
        )
        assert done.returncode == 0, done.stderr
        return done

    run.temporary = tmp_path_factory.mktemp("hosts")
    return run


def sizes_by_task(path):
    analysis = Analysis(load_trace(path))
    accounts = analysis.accounts
    return {group.name: group.bytes for group in accounts.by_mark(accounts.live_at(len(analysis.events) - 1))}


def traces(folder):
    return {process.name: process.path for process in find_run(folder).processes}


def test_one_report_names_the_task_and_the_line_and_late_joiners_are_in_it(job, allotrace, tmp_path):
    done = job("""
        client.submit(load, 1, workers=[0]).result()
        allotrace.dask.recording.CHUNK_BYTES = 1000
        with allotrace.dask.record(client, "traces"):
            cluster.scale(3)
            client.wait_for_workers(3)
            parts = [client.submit(load, 100 + i, workers=[i]) for i in range(3)]
            wait([client.submit(join, part, 2 << 30, workers=[i]) for i, part in enumerate(parts)])
        client.submit(load, 2, workers=[0]).result()
    """)
    assert "wrote 3 traces to traces" in done.stderr
    found = traces(tmp_path / "traces")
    assert {name: sizes_by_task(path) for name, path in found.items()} == {
        f"worker {i}": {"task load": 100 + i, "task join": 2 << 30} for i in range(3)
    }
    assert not list(job.temporary.glob("allotrace-*"))

    report = json.loads(allotrace("check", "traces", "--json").stdout)
    (finding,) = [finding for finding in report["findings"] if finding["kind"] == "out-of-memory"]
    assert (finding["count"], finding["processes"]) == (3, list(found))
    text = allotrace("check", "traces").stdout
    assert "during task join" in text and "in all 3 processes" in text
    ours = [(f["line"], f["function"]) for f in finding["ops"][0]["stack"] if f["file"] == str(tmp_path / "app.py")]
    assert ours == [(13, "join.<locals>.<lambda>" if sys.version_info >= (3, 11) else "<lambda>"), (13, "join")]


def test_the_exit_line_holds_after_a_change_of_folder(job, tmp_path):
    body = """
        with allotrace.dask.record(client, "traces"):
            client.submit(load, 1).result()
            os.chdir("traces")
    """
    assert (
        f"Next: allotrace check {tmp_path}/traces\n"
        in job(body, "n_workers=1, processes=False, protocol='tcp://'").stderr
    )


def test_folders_that_the_job_removes_are_made_again(job, tmp_path):
    body = """
        import shutil
        with allotrace.dask.record(client, "out/traces", worker_folder="out/workers"):
            client.submit(load, 100).result()
            shutil.rmtree("out")
    """
    job(body, "n_workers=1")
    (path,) = traces(tmp_path / "out/traces").values()
    assert sizes_by_task(path) == {"task load": 100}


def test_a_killed_workers_trace_is_gathered_though_the_block_raises(job, tmp_path):
    job("""
        try:
            with allotrace.dask.record(client, "traces"):
                wait([client.submit(load, 100 + i, workers=[i]) for i in range(2)])
                os.kill(client.submit(os.getpid, workers=[1]).result(), signal.SIGKILL)
                raise KeyError
        except KeyError:
            print("raised")
    """)
    found = traces(tmp_path / "traces")
    assert [load_trace(path).meta.complete for path in found.values()] == [True, False]
    assert sizes_by_task(found["worker 1"]) == {"task load": 101}


def test_tasks_that_run_at_once_are_each_charged_their_own(job, tmp_path):
    body = """
        both, running, go = threading.Barrier(2), threading.Event(), threading.Event()
        sys.shared = both, running, go
        def older():
            from distributed import get_worker
            sys.shared[1].set(), sys.shared[2].wait()
            return get_worker().get_current_task()
        def meet(size):
            sys.shared[0].wait(), cu.malloc(size), sys.shared[0].wait()
        early = client.submit(older, key="older")
        running.wait()
        with allotrace.dask.record(client, "traces"):
            go.set()
            assert early.result() == "older"
            client.gather([client.submit(meet, 10, key="left"), client.submit(meet, 20, key="right")])
    """
    job(body, "n_workers=2, threads_per_worker=2, processes=False, protocol='tcp://'")
    (path,) = traces(tmp_path / "traces").values()
    assert sizes_by_task(path) == {"task left": 10, "task right": 20}


def test_under_allotrace_workers_are_named_and_marked_with_or_without_the_plugin(job, tmp_path):
    body = """
        wait([client.submit(load, 100, workers=[i], pure=False) for i in range(2)])
        with allotrace.dask.record(client, "part"):
            wait([client.submit(load, 5, workers=[i], pure=False) for i in range(2)])
    """
    job(body, mode="1")
    for folder, size in ((tmp_path, 105), (tmp_path / "part", 5)):
        assert {name: sizes_by_task(path) for name, path in traces(folder).items()} == {
            "worker 0": {"task load": size},
            "worker 1": {"task load": size},
        }
    assert all(load_trace(path).meta.complete for path in traces(tmp_path).values())


def test_a_worker_that_cannot_record_is_named_and_goes_on_working(job, tmp_path):
    (tmp_path / "file").touch()
    body = """
        with allotrace.dask.record(client, "traces", worker_folder="file") as recording:
            print(client.submit(abs, -4).result())
        assert recording.traces == []
    """
    done = job(body, "n_workers=1")
    assert done.stdout == "4\n" and "worker 0 was not recorded" in done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "failing"), [([], range(16)), (["--skew"], [11])])
def test_the_example_on_a_gpu(allotrace, tmp_path, flags, failing):
    pytest.importorskip("cupy"), pytest.importorskip("rmm")
    subprocess.run([sys.executable, EXAMPLE, *flags], cwd=tmp_path, check=True)
    findings = json.loads(allotrace("check", "traces", "--json").stdout)["findings"]
    (finding,) = [finding for finding in findings if finding["severity"] != "note"]
    assert (finding["kind"], finding["cause"]) == ("out-of-memory", "capacity")
    assert finding["processes"] == [f"worker {number}" for number in failing]
    assert finding["ops"][0]["description"].endswith("during task join")
    line = next(frame["line"] for frame in finding["ops"][0]["stack"] if frame["file"] == str(EXAMPLE))
    assert "prices =" in EXAMPLE.read_text().splitlines()[line - 1]
    assert all(len(load_trace(path).events.where(Op.LAUNCH)) for path in traces(tmp_path / "traces").values())
