"""One piece of work on one trace, in a form that can be sent to another process or machine."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.windows.long_trace import Gather
from allotrace.analysis.windows.opening import open_analysis
from allotrace.errors import UserError, exhausted_resource
from allotrace.multiprocess.budget import Workload
from allotrace.trace.arrow.reader import Progress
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
    work: Callable[[Trace], T] | Callable[[Analysis], T]  # it and its result must be picklable
    workload: Workload = Workload.ANALYSIS
    part: TakePart | None = None
    gather: Gather | None = None  # with this, `work` is given an analysis, and a long trace is not held whole
    window_events: int | None = None

    def run(self, copy: Path | None = None) -> T | Failed:
        """`copy` is where the file is on this machine, if not at `path`."""
        try:
            return self.result(copy)
        except Exception as error:
            return self.failure(error, copy)

    def result(self, copy: Path | None = None, progress: Progress | None = None) -> T:
        """The same, but it raises."""
        work: Callable[[Any], T] = self.work
        if self.gather is None:
            trace = load_trace(copy or self.path, progress, self.part)
            trace.path = self.path if copy else trace.path
            return work(trace)
        with open_analysis(copy or self.path, self.gather, progress, self.part, self.window_events) as analysis:
            analysis.trace.path = self.path if copy else analysis.trace.path
            return work(analysis)

    def failure(self, error: Exception, copy: Path | None = None) -> Failed:
        if exhausted := exhausted_resource(error):
            return Failed(f"ran out of {exhausted} while working on {self.path}.")
        if isinstance(error, UserError):
            return Failed(str(error).replace(str(copy or self.path), str(self.path)))
        return Failed(f"{self.path} could not be analysed: {error!r}. Name it alone to see the traceback.")
