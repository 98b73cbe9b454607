"""The default number of jobs fits the memory and the cores that we may use."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from programs import RMM_LOG, pipeline

from allotrace.analysis.model.part import Part
from allotrace.analysis.windows.gather import gather_findings
from allotrace.multiprocess import budget, executor, machine
from allotrace.multiprocess.budget import Workload, default_jobs
from allotrace.multiprocess.tasks import Task
from allotrace.trace.arrow import writer
from allotrace.trace.loading import load_trace
from allotrace.trace.record_count import estimate_records
from allotrace.units import GIB, MIB

MILLION_EVENTS = 1_763_637  # the records of `benchmarks/synthetic.py --events 1000000`
MEASURED_PEAK = {Workload.ANALYSIS: 327 * MIB, Workload.REPLAY: 574 * MIB}
PEAK_OF_ALLOCATIONS = {Workload.ANALYSIS: 219 * MIB, Workload.REPLAY: 383 * MIB}  # 500,000 allocations and frees


@pytest.fixture
def host(tmp_path, monkeypatch):
    """64 cores and 23 GiB free. Call it with the process's cgroups and their files."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=23 * GIB))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64))
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)

    def describe(own, files):
        for name, content in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return describe


def jobs_for(monkeypatch, records, workload):
    monkeypatch.setattr(budget, "estimate_records", lambda path: records[int(path.name)])
    return default_jobs([(Path(str(number)), workload) for number in range(len(records))])


@pytest.mark.parametrize("workload", Workload)
def test_the_jobs_fit_in_memory_and_use_much_of_it(host, monkeypatch, workload):
    jobs = jobs_for(monkeypatch, [MILLION_EVENTS] * 200, workload)
    assert 10 * GIB < jobs * MEASURED_PEAK[workload] < 23 * GIB


@pytest.mark.parametrize("workload", Workload)
def test_the_jobs_fit_in_memory_for_the_costliest_kind_of_trace(host, monkeypatch, workload):
    monkeypatch.setattr(budget, "usable_cores", lambda: 1000)
    assert 16 * GIB < jobs_for(monkeypatch, [500_000] * 200, workload) * PEAK_OF_ALLOCATIONS[workload] < 23 * GIB


@pytest.mark.parametrize(
    ("records", "jobs"), [([1000] * 100, 1), ([10**9] * 4, 1), ([50_000] * 100, 64), ([30_000_000] + [1000] * 9, 10)]
)
def test_small_huge_many_and_uneven_traces(host, monkeypatch, records, jobs):
    assert jobs_for(monkeypatch, records, Workload.REPLAY) == jobs


@pytest.mark.parametrize(
    ("kind", "options", "jobs"),
    [
        ("plain", {"gather": gather_findings}, 11),
        ("plain", {}, 1),
        ("plain", {"gather": gather_findings, "part": Part()}, 1),
        ("deep", {"gather": gather_findings}, 1),
        ("cut", {"gather": gather_findings}, 1),
    ],
)
def test_long_traces_share_the_machine_unless_they_are_held_whole(host, tmp_path, monkeypatch, kind, options, jobs):
    trace, path = pipeline().trace(), tmp_path / "trace.arrow"
    trace.meta.deep = kind == "deep"
    writer.write_trace(trace, path)
    if kind == "cut":
        os.truncate(path, 20)
    monkeypatch.setenv("ALLOTRACE_WHOLE_EVENTS", "10")
    monkeypatch.setattr(budget, "estimate_records", lambda _: 10**8)
    started = []

    def run_in_pool(tasks, jobs):
        started.append(jobs)
        yield from dict.fromkeys(tasks).items()

    monkeypatch.setattr(executor, "_run_in_pool", run_in_pool)
    monkeypatch.setattr(Task, "run", lambda _: started.append(1))
    executor.run_tasks([Task(path, len, **options)] * 16)
    assert set(started) == {jobs}


V2 = {
    "job/memory.max": 4 * GIB,
    "job/memory.current": 2 * GIB,
    "job/memory.stat": f"anon 5\ninactive_file {GIB}",
    "job/cpu.max": "250000 100000",
    "job/step/memory.max": "max",
    "job/step/memory.current": GIB,
    "job/step/cpu.max": "max 100000",
}
V1_IN_A_CONTAINER = {
    "memory/memory.limit_in_bytes": 4 * GIB,
    "memory/memory.usage_in_bytes": 2 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    "cpu,cpuacct/cpu.cfs_quota_us": 300000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("own", "files", "memory", "cores"),
    [
        ("0::/job/step", V2, 3 * GIB, 3),
        ("4:memory:/docker/1\n3:cpu,cpuacct:/docker/1", V1_IN_A_CONTAINER, 3 * GIB, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 23 * GIB, 64),
    ],
)
def test_cgroup_limits(host, own, files, memory, cores):
    host(own, files)
    assert (machine.available_memory(), machine.usable_cores()) == (memory, cores)


@pytest.mark.parametrize("batch_rows", [50, 1 << 17])
def test_records_are_counted_however_well_the_file_packs(tmp_path, monkeypatch, batch_rows):
    monkeypatch.setattr(writer, "BATCH_ROWS", batch_rows)
    writer.write_trace(trace := pipeline().trace(), tmp_path / "trace.arrow")
    assert estimate_records(tmp_path / "trace.arrow") == pytest.approx(len(trace) + len(trace.pointers), rel=0.2)


def test_other_files_are_estimated_and_a_pipe_is_not_opened(tmp_path):
    assert 1 < estimate_records(RMM_LOG) / len(load_trace(RMM_LOG)) < 5
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "cut.arrow").write_text("ARROW1")
    assert [estimate_records(tmp_path / name) for name in ("pipe", "cut.arrow", "absent")] == [0, 0, 0]
