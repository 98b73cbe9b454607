"""Work on many traces gives the same results here, in processes and on a cluster, and outlives what goes wrong."""

import os
import signal
import socket
from unittest.mock import patch

import pytest
from workers import at, count_or_die, save, worker

from allotrace.multiprocess.executor import run_tasks
from allotrace.multiprocess.tasks import Failed, Task


@pytest.fixture
def run(tmp_path):
    stories = [worker(number) for number in range(4)]
    for number, story in enumerate(stories):
        block = story.malloc(1000 << number, **at(3))
        story.free(block, **at(4)), story.free(block, result=1, **at(5))
    return save(tmp_path / "run", *stories)


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    import dask

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0, "threads_per_worker": 1}
    settings = {
        "distributed.scheduler.allowed-failures": 0,
        "distributed.worker.multiprocessing-method": "forkserver",  # a killed worker's successor starts quickly
    }
    # With each worker, Dask sets PYTHONHASHSEED and more in our environment, which rules the warm interpreter out.
    with dask.config.set(settings), patch.dict(os.environ):
        with patch.dict(os.environ):
            cluster = distributed.LocalCluster(n_workers=2, **options)
        with cluster:
            yield cluster


def test_a_death_or_a_bug_in_one_task_loses_no_other(run):
    results = run_tasks([Task(path, count_or_die) for path in [*sorted(run.iterdir()), run / "absent"]], jobs=2)
    assert [results[0], results[3]] == [4, 4]
    for result, words in zip(
        [results[1], results[2], results[4]], ["killed", "ZeroDivision", "cannot read"], strict=True
    ):
        assert isinstance(result, Failed) and words in result.reason


@pytest.mark.parametrize("command", [["check"], ["summary"], ["replay", "--mr", "pool", "--backend", "model"]])
def test_the_same_report_however_the_work_is_spread(allotrace, run, cluster, command):
    ways = [["-j", "1"], ["-j", "2"], ["--scheduler", cluster.scheduler_address]]
    first, *others = (allotrace(*command, "run", "--json", *flags) for flags in ways)
    assert "worker 3" in first.stdout
    assert all(
        (other.stdout, other.stderr, other.returncode) == (first.stdout, "", first.returncode) for other in others
    )


def test_a_file_that_the_workers_cannot_see_is_sent_to_them(run, cluster, monkeypatch):
    def where(trace):
        return trace.path, len(trace), os.getpid()

    # To a worker, this is its own folder, which has no such file.
    monkeypatch.chdir(run)
    path = type(run)("/proc/self/cwd/trace.100.arrow")
    ((found, events, pid),) = run_tasks([Task(path, where)], scheduler=cluster.scheduler_address)
    assert (found, events, pid != os.getpid()) == (path, 4, True)


def test_a_lost_worker_loses_no_other_trace(run, cluster):
    def die_on_one(trace):
        return os.kill(os.getpid(), signal.SIGKILL) if trace.meta.worker == "1" else trace.meta.worker

    results = run_tasks([Task(path, die_on_one) for path in sorted(run.iterdir())], scheduler=cluster.scheduler_address)
    assert [results[0], *results[2:]] == ["0", "2", "3"] and "each worker that took it died" in results[1].reason


def test_a_cluster_with_no_worker_leaves_the_work_to_us(run, monkeypatch, capsys):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("allotrace.multiprocess.dask_executor.NO_WORKER_SECONDS", 0.2)
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty:
        assert run_tasks([Task(run / "trace.100.arrow", len)], scheduler=empty.scheduler_address) == [4]
    assert "no worker left" in capsys.readouterr().err


def test_a_scheduler_that_is_not_there(run, monkeypatch):
    pytest.importorskip("distributed")
    from allotrace.errors import UserError

    monkeypatch.setattr("allotrace.multiprocess.dask_executor.CONNECT_SECONDS", 0.3)
    with socket.socket() as ours, pytest.raises(UserError, match="cannot reach a Dask scheduler"):
        ours.bind(("127.0.0.1", 0))
        run_tasks([Task(run / "trace.100.arrow", len)], scheduler=f"tcp://127.0.0.1:{ours.getsockname()[1]}")
