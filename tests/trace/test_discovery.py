"""Which traces make up a run, and what its processes are called."""

import shutil
import subprocess
import sys

import pytest
from paths import TESTS
from workers import EPOCH, save, worker

from allotrace.errors import TraceError
from allotrace.trace.arrow.reader import read_meta
from allotrace.trace.discovery import find_run, list_names, processes_beside

ALLOCATE = "\ncu.malloc(4096)"
SECOND = 10**9


def names(folder):
    return [process.name for process in find_run(folder).processes]


def test_processes_have_names_of_their_own_in_natural_order(tmp_path):
    ranks = [worker(n, worker="", settings={"RANK": str(rank)}) for n, rank in ((20, 3), (21, 3), (22, 12))]
    save(tmp_path, worker(10), worker(2), worker(30, worker=""), worker(0, run="older", started=5), *ranks)
    shutil.copy(tmp_path / "trace.102.arrow", tmp_path / "copy.arrow")
    assert names(tmp_path) == ["pid 130", "rank 3 (pid 120)", "rank 3 (pid 121)", "rank 12", "worker 2", "worker 10"]
    assert [process.name for process in processes_beside(tmp_path / "trace.100.arrow")] == ["worker 0"]


def test_names_are_listed_in_spans():
    assert list_names([f"rank {n}" for n in (0, 1, 2, 5, 7, 8)] + ["pid 4"]) == "ranks 0-2, 5, 7-8, pid 4"
    assert list_names([f"worker {n}" for n in range(0, 40, 2)], most=2) == "workers 0, 2 and 18 more"


def test_a_job_started_again_under_the_same_id_is_another_run_even_if_a_rank_left_no_trace(tmp_path):
    def rank(number, pid, second):
        return worker(pid, worker="", launch=f"l{pid}", settings={"RANK": str(number)}, started=EPOCH + second * SECOND)

    save(tmp_path, rank(0, 1, 0), rank(1, 2, 1), rank(2, 3, 2), rank(0, 4, 60), rank(1, 5, 63))
    assert [process.path.name for process in find_run(tmp_path).processes] == ["trace.104.arrow", "trace.105.arrow"]
    assert [process.name for process in processes_beside(tmp_path / "trace.101.arrow")] == [
        "rank 0",
        "rank 1",
        "rank 2",
    ]


def test_a_broken_file_is_reported_if_it_is_named_like_the_runs(tmp_path):
    save(tmp_path, worker(0))
    for name in ("trace.7.arrow", "dataset.arrow", "trace.earlier-1.arrow"):
        (tmp_path / name).write_bytes(b"ARROW1")
    (problem,) = find_run(tmp_path).problems
    assert "trace.7.arrow is cut short" in problem
    (tmp_path / "trace.100.arrow").unlink()
    with pytest.raises(TraceError, match="holds no trace"):
        find_run(tmp_path)


def test_a_folder_of_rmm_logs_is_a_run(tmp_path):
    for name in ("rmm_log_10.dev0.txt", "rmm_log_2.dev0.txt"):
        shutil.copy(TESTS / "data/rmm_training.dev0.csv", tmp_path / name)
    (tmp_path / "notes.txt").write_text("hello")
    assert names(tmp_path) == ["rmm_log_2.dev0.txt", "rmm_log_10.dev0.txt"]


def test_a_process_that_still_runs_is_part_of_its_run(program):
    process = program.start(ALLOCATE + "\nprint(flush=True); signal.pause()")
    try:
        process.stdout.readline()
        assert [each.path.suffix for each in find_run(program.folder).processes] == [".journal"]
    finally:
        process.kill(), process.communicate()


@pytest.mark.parametrize(
    ("rank", "job"),
    [
        ("SLURM_PROCID", {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0"}),
        ("OMPI_COMM_WORLD_RANK", {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "prterun-1"}),
        ("RANK", {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}),
        ("RANK", {"ALLOTRACE_JOB": "nightly"}),
    ],
)
def test_ranks_with_no_parent_in_common_share_a_run_and_leave_the_target_alone(program, rank, job):
    said = [program.run(ALLOCATE, **job, **{rank: str(number)}).stderr for number in range(2)]
    assert names(program.folder) == ["rank 0", "rank 1"]
    assert len({read_meta(program.folder / name).run for name in program.files()}) == 1
    assert "trace.arrow" not in program.files()
    assert all("part of a job. Next: allotrace check ." in line for line in said)


def test_a_batch_script_is_not_one_rank_of_many(program):
    program.run(ALLOCATE, SLURM_JOB_ID="5", SLURM_NTASKS="16", SLURM_PROCID="0", WORLD_SIZE="1")
    assert program.files() == ["trace.arrow"]


@pytest.mark.parametrize("prefix", [[], [sys.executable, "-m", "allotrace", "record", "--"]])
def test_the_workers_of_a_torchrun_on_each_host_share_a_run(program, prefix):
    agent = program.write("""
        import subprocess
        if len(sys.argv) > 1:
            job = dict(RANK=sys.argv[1], WORLD_SIZE="2", LOCAL_WORLD_SIZE="1", MASTER_ADDR="node0")
            subprocess.run([sys.executable, "app.py"], env={**os.environ, **job})
        else:
            cu.malloc(4096)
    """)
    for host in "01":
        env = program.env | {"ALLOTRACE": "0" if prefix else "1"}
        done = subprocess.run([*prefix, *agent, host], cwd=program.folder, env=env, capture_output=True, text=True)
        assert "part of a job" in done.stderr
    assert names(program.folder) == ["rank 0", "rank 1"]
    assert "trace.arrow" not in program.files()


@pytest.mark.parametrize("launcher", ["mpirun.openmpi", "mpirun.mpich"])
def test_a_real_mpirun_twice_in_one_folder(program, launcher):
    if not shutil.which(launcher):
        pytest.skip(f"needs {launcher}")
    env = program.env | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    where = ["--host", "localhost:2"] if "openmpi" in launcher else ["-hosts", "127.0.0.1"]
    for _ in range(2):
        before = set(program.files())
        command = [launcher, *where, "-n", "2", *program.write(ALLOCATE)]
        subprocess.run(command, cwd=program.folder, env=env, check=True, stdin=subprocess.DEVNULL, timeout=120)
        assert names(program.folder) == ["rank 0", "rank 1"]
        assert {process.path.name for process in find_run(program.folder).processes} == set(program.files()) - before


def test_two_hosts_with_the_same_pid_keep_both_traces(program):
    source = ALLOCATE + "\nfrom allotrace.hooks import native\nnative.note('host', os.environ['NODE'])\nos._exit(0)"
    for node in ("node-a", "node-b"):
        program.run(source, NODE=node, ALLOTRACE_JOB="shared")
    for journal in list(program.folder.glob("*.journal")):
        journal.rename(journal.with_name(f"trace.arrow.child-77-{journal.name.rpartition('-')[2]}"))
    assert sorted(name.partition(" on ")[2] for name in names(program.folder)) == ["node-a", "node-b"]
    assert program.files() == ["trace.77.arrow", "trace.77.node-b.arrow"]
