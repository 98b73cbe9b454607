"""A run: the processes that one command starts. They learn of it from the environment."""

import os

from allotrace.native import library_path
from allotrace.record.native import cupti_paths

MODES = ("1", "pools")
INJECTION = "CUDA_INJECTION64_PATH"


class Run:
    """`leader` is the process that writes `target` itself; or, negated, the `allotrace record` that started it."""

    def __init__(self, name: str, leader: int, target: str) -> None:
        self.name, self.leader, self.target = name, leader, target

    @classmethod
    def new(cls, leader: int, target: str) -> "Run":
        return cls(os.urandom(8).hex(), leader, os.path.abspath(target))

    @classmethod
    def inherited(cls) -> "Run | None":
        """The run that this process belongs to. A process that was given another ALLOTRACE_OUT starts its own."""
        try:
            name, leader, target = os.environ["ALLOTRACE_RUN"].split(":", 2)
            return cls(name, int(leader), target) if os.environ.get("ALLOTRACE_OUT") == target else None
        except (KeyError, ValueError):
            return None

    @property
    def has_launcher(self) -> bool:
        return self.leader < 0

    def is_main_process(self) -> bool:
        return self.leader in (os.getpid(), -os.getppid())

    def environment(self, mode: str) -> dict[str, str]:
        return {
            "ALLOTRACE": mode,
            "ALLOTRACE_OUT": self.target,
            "ALLOTRACE_RUN": f"{self.name}:{self.leader}:{self.target}",
            "ALLOTRACE_CUPTI": cupti_paths(),
            INJECTION: other_injected_tool() or library_path("recorder"),
        }


def other_injected_tool() -> str:
    """The library of a profiler or sanitizer that the driver will load in our place, if there is one."""
    path = os.environ.get(INJECTION, "")
    return "" if os.path.basename(path).startswith("liballotrace_") else path
