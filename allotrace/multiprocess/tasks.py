"""One piece of work on one trace, in a form that can be sent to another process or machine."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from allotrace.errors import UserError, exhausted_resource
from allotrace.multiprocess.budget import Workload
from allotrace.trace.loading import load_trace
from allotrace.trace.trace import TakePart, Trace

T = TypeVar("T")


@dataclass(frozen=True)
class Failed:
    """What a task returns in place of a result."""

    reason: str  # a sentence that names the file


@dataclass(frozen=True)
class Task(Generic[T]):
    path: Path
    work: Callable[[Trace], T]  # it and its result must be picklable
    workload: Workload = Workload.ANALYSIS
    part: TakePart | None = None

    def run(self, copy: Path | None = None) -> T | Failed:
        """`copy` is where the file is on this machine, if not at `path`."""
        try:
            trace = load_trace(copy or self.path, part=self.part)
            trace.path = self.path
            return self.work(trace)
        except Exception as error:
            return self.failure(error, copy)

    def failure(self, error: Exception, copy: Path | None = None) -> Failed:
        if exhausted := exhausted_resource(error):
            return Failed(f"ran out of {exhausted} while working on {self.path}.")
        if isinstance(error, UserError):
            return Failed(str(error).replace(str(copy or self.path), str(self.path)))
        return Failed(f"{self.path} could not be analysed: {error!r}. Name it alone to see the traceback.")
