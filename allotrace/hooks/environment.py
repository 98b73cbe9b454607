"""A run: the processes that one command starts. They learn of it from the environment.

The ranks of a job under mpirun, srun or torchrun may have no parent of ours in common. Each of them works out the same
id from its launcher's variables, and names its run `<job>-<launch>`, where the second part is its own.
"""

import os

from allotrace.hooks.native import cupti_paths, python
from allotrace.native import library_path

MODES = ("1", "deep", "kernels", "pools")
INJECTION = "CUDA_INJECTION64_PATH"
SMALLEST_CAP = 2 << 20
NO_LEADER = 2**31 - 1
"""A pid that no process has. It is the leader of a job with several ranks, so that none of them writes the target."""

# For each launcher: the variable that counts its ranks, and those that tell one of its jobs from another.
_LAUNCHERS = (
    ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    ("OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ("PMI_SIZE", "PMI_JOBID", "PALS_APID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"),
)


class Run:
    """`leader` is the pid whose trace is `target`; or, negated, that of the `allotrace record` that is its parent."""

    def __init__(self, name: str, leader: int, target: str) -> None:
        self.name, self.leader, self.target = name, leader, target
        self._starter = leader

    @classmethod
    def new(cls, leader: int, target: str) -> "Run":
        return cls(os.urandom(8).hex(), leader, os.path.abspath(target))._joining(_job_id())

    @classmethod
    def inherited(cls) -> "Run | None":
        """The run that this process belongs to. A process that was given another ALLOTRACE_OUT starts its own."""
        try:
            name, leader, target = os.environ["ALLOTRACE_RUN"].split(":", 2)
            run = cls(name, int(leader), target)
        except (KeyError, ValueError):
            return None
        if os.environ.get("ALLOTRACE_OUT") != target:
            return None
        # Each host's torchrun has started a run of its own. Only its workers are told of the job.
        on_several_hosts = os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE"))
        return run._joining(_job_id()) if on_several_hosts and "-" not in name else run

    def _joining(self, job: str) -> "Run":
        if job:
            self.name, self.leader = f"{job}-{self.name}", -NO_LEADER if self.has_launcher else NO_LEADER
        return self

    @property
    def has_launcher(self) -> bool:
        return self.leader < 0

    def is_main_process(self) -> bool:
        return self.leader in (os.getpid(), -os.getppid())

    def started_here(self) -> bool:
        """Whether this process is the one to finish the run's traces, and to say where they are."""
        return self._starter == os.getpid()

    def environment(self, mode: str) -> dict[str, str]:
        kernels = {}
        if mode == "kernels" and not other_injected_tool():
            from allotrace.hooks.sanitizer import settings

            kernels = settings()
        return {
            **kernels,
            "ALLOTRACE": mode,
            "ALLOTRACE_OUT": self.target,
            "ALLOTRACE_RUN": f"{self.name}:{self.leader}:{self.target}",
            "ALLOTRACE_CUPTI": cupti_paths(),
            "ALLOTRACE_PYTHON": python(),
            "NVTX_INJECTION64_PATH": os.environ.get("NVTX_INJECTION64_PATH") or library_path("recorder"),
            "ALLOTRACE_MAX_BYTES": _size_cap(),
            INJECTION: other_injected_tool() or library_path("recorder"),
        }


def _size_cap() -> str:
    """In bytes, which is all that the native recorder reads."""
    if not (text := os.environ.get("ALLOTRACE_MAX_SIZE")):
        return "0"
    from allotrace.errors import UserError
    from allotrace.units import parse_bytes

    try:
        size = parse_bytes(text)
    except UserError as error:
        raise UserError(f"the size cap {error}") from error
    if 0 < size < SMALLEST_CAP:
        raise UserError(f"the size cap must be 2MiB or more, and is {text}")
    return str(min(size, 1 << 62))


def _job_id() -> str:
    """The same in every rank of a job; empty when this process is not one of several."""
    facts = [os.environ.get("ALLOTRACE_JOB", "")]
    for size, *others in _LAUNCHERS:
        if not facts[0] and os.environ.get(size, "1") not in ("", "0", "1"):
            facts = [os.environ.get(name, "") for name in (size, *others)]
    if not facts[0]:
        return ""
    from hashlib import blake2b

    return blake2b(os.fsencode("\0".join(facts)), digest_size=8).hexdigest()


def other_injected_tool() -> str:
    """The library of a profiler or sanitizer that the driver will load in our place, if there is one."""
    path = os.environ.get(INJECTION, "")
    return "" if os.path.basename(path).startswith("liballotrace_") else path
