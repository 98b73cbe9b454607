"""`replay` and `fit` for a whole run: each process under each allocator, and one verdict for each allocator."""

import fcntl
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Final, Generic, NamedTuple, TypeVar

import numpy as np

from allotrace.analysis import Analysis, Finding
from allotrace.errors import UserError
from allotrace.multiprocess.budget import Workload
from allotrace.multiprocess.executor import run_tasks
from allotrace.multiprocess.merge_findings import ProcessOccurrence, merge, who
from allotrace.multiprocess.process_summary import Occurrence, Steps, occurrences_of
from allotrace.multiprocess.tasks import Failed, Task
from allotrace.replay import Replayer, parse_spec
from allotrace.replay.fit import Fit, fit_each, resized
from allotrace.replay.gather import WINDOW_EVENTS
from allotrace.replay.opening import Settings, gather_for, jobs_for, memory_for, replayer_for
from allotrace.replay.replayer import LATER_NEEDS_UNKNOWN
from allotrace.replay.result import Result
from allotrace.trace.arrow.reader import Progress
from allotrace.trace.builder import TraceBuilder
from allotrace.trace.discovery import Process, Run, list_names
from allotrace.trace.metadata import Meta
from allotrace.trace.trace import Trace
from allotrace.units import MIB, format_bytes

T = TypeVar("T")

MAX_POOL_TRIALS: Final = 6
"""How many sizes are tried in search of one pool that holds every process."""


@dataclass
class RunResult(Result):
    """The failure is that of the first process to fail. The peaks are those of the fullest card."""

    processes: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"processes": self.processes}


class CardUsage(NamedTuple):
    """A process's live bytes over time on its fullest device."""

    card: str  # the UUID; empty when unknown
    total_bytes: int
    live: Steps | None  # None for a run's only process, which shares with no other


@dataclass
class ProcessAnswer(Generic[T]):
    """One process's answer under one allocator."""

    answer: T
    occurrences: list[Occurrence]
    card_usage: CardUsage | None  # None when it has no block that an allocator could serve
    notices: list[str] = field(default_factory=list)
    reserved: Steps | None = None  # in the replay


ProcessAnswers = list[tuple[Process, ProcessAnswer[T]]]


def fit_notices(replayer: Replayer) -> list[str]:
    rooms = [device.room for device in replayer.devices.values() if device.room.context is not None]
    notices = ["A card also holds CUDA's context and kernels, which this trace does not show. Leave room for them."]
    if room := max(rooms, key=lambda each: each.context or 0, default=None):
        guess = ": a guess, as other processes shared the recorded card" if room.readings.is_shared else ", as recorded"
        notices = [f"Each card includes {format_bytes(room.context or 0)} for CUDA's context and modules{guess}."]
    if any(device.starts_mid_run for device in replayer.devices.values()):
        notices.append("The trace begins mid-run. Other allocators pack its oldest blocks afresh, which flatters them.")
    if len(replayer.plan.retried):
        notices.append("These sizes also hold the requests that failed in the recording and that it never got over.")
    notices += replayer.analysis.losses
    return notices + [LATER_NEEDS_UNKNOWN] * bool(replayer.plan.ends_in_failure)


@contextmanager
def _gpu_lock(settings: Settings) -> Iterator[None]:
    """Replays on one host run one at a time, because each sizes itself by the card's free memory."""
    if not settings.may_use_gpu:
        yield
        return
    path = os.path.join(tempfile.gettempdir(), f"allotrace-{os.getuid()}-gpu.lock")
    with open(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _process_answer(answer: T, findings: list[Finding], replayer: Replayer, is_alone: bool) -> ProcessAnswer[T]:
    analysis, card_usage = replayer.analysis, None
    if replayer.plan.devices:
        device = analysis.trace.meta.device(analysis.accounts.fullest)
        live = None if is_alone else Steps.of(analysis.trace, analysis.accounts.live())
        card_usage = CardUsage(device.uuid, device.total_bytes, live)
    return ProcessAnswer(answer, [] if is_alone else occurrences_of(analysis, findings), card_usage)


def _replay(
    subject: Trace | Analysis, mrs: Sequence[str | None], settings: Settings, is_alone: bool
) -> list[ProcessAnswer[Result]]:
    replayer, answers = replayer_for(subject, settings), []
    for mr in mrs:
        with _gpu_lock(settings):
            result = replayer.run(mr, confirm=settings.confirm)
        answers.append(answer := _process_answer(result, result.findings, replayer, is_alone))
        if not is_alone:
            answer.reserved = Steps.of(result.trace, Analysis(result.trace).accounts.reserved())
        result.trace = TraceBuilder(Meta()).build()  # too large to send back
    return answers


def _fit(subject: Trace | Analysis, mrs: Sequence[str], settings: Settings, is_alone: bool) -> list[ProcessAnswer[Fit]]:
    replayer = settings.replayer(subject)
    if not replayer.plan.devices:
        return [ProcessAnswer(Fit(mr), [], None) for mr in mrs]
    with _gpu_lock(settings):
        fits = fit_each(replayer, [parse_spec(mr) for mr in mrs])
    notices = fit_notices(replayer)
    return [replace(_process_answer(each, each.findings, replayer, is_alone), notices=notices) for each in fits]


def _in_own_process(work: Callable[..., T], subject: Trace | Analysis, **options: Any) -> T:
    """Not for a cluster's workers, whose memory settings are their owner's."""
    with memory_for(subject):
        return work(subject, **options)


def needs_run_replayer(run: Run, allocators: int, settings: Settings, jobs: int | None, scheduler: str | None) -> bool:
    """Whether to split the work into tasks. Otherwise one process reads the trace once for all the allocators."""
    if not run.is_single or scheduler is not None:
        return True
    if allocators == 1 or settings.may_use_gpu:
        return False
    return (jobs or jobs_for(run, allocators, settings)) > 1


class RunReplayer:
    """Runs tasks for each process, and merges the processes' answers."""

    def __init__(
        self, run: Run, settings: Settings, jobs: int | None, scheduler: str | None, progress: Progress | None = None
    ) -> None:
        self._run, self._settings = run, settings
        self._jobs = 1 if settings.may_use_gpu else jobs
        self._scheduler, self._progress = scheduler, progress
        self.problems = list(run.problems)

    def _run_each(
        self, work: Callable[..., list[ProcessAnswer[T]]], mrs: Sequence[str | None]
    ) -> list[ProcessAnswers[T]]:
        """For each allocator, the processes that could be replayed."""
        run, processes, count = self._run, self._run.processes, len(mrs)
        jobs, gather = self._jobs, None
        if self._scheduler is None:
            jobs, gather = jobs or jobs_for(run, count, self._settings), gather_for(run, count, self._settings)
            # The allocators of one task share its reading and planning.
            count = min(-(-jobs // len(processes)), count)
            work = partial(_in_own_process, work)
        groups = [mrs[len(mrs) * index // count : len(mrs) * (index + 1) // count] for index in range(count)]
        works = [partial(work, mrs=group, settings=self._settings, is_alone=run.is_single) for group in groups]
        tasks = [
            Task(process.path, each, Workload.REPLAY, run.part, gather, WINDOW_EVENTS)
            for each in works
            for process in processes
        ]
        results, found = iter(run_tasks(tasks, jobs, self._scheduler, self._progress)), list[ProcessAnswers[T]]()
        for group in groups:
            pairs = [(process, next(results)) for process in processes]
            reasons = [answer.reason for _, answer in pairs if isinstance(answer, Failed)]
            if len(reasons) == len(pairs):
                raise UserError(reasons[0])
            self.problems = list(dict.fromkeys(self.problems + reasons))
            done = [(process, parts) for process, parts in pairs if not isinstance(parts, Failed)]
            found += [[(process, parts[index]) for process, parts in done] for index in range(len(group))]
        return found

    def _problem_notices(self) -> list[str]:
        return [f"Left out: {problem}" for problem in self.problems]

    def replay(self, mrs: Sequence[str]) -> list[Result]:
        """With no allocator named, each process keeps the one that it was recorded with."""
        each = self._run_each(_replay, list(mrs) or [None])
        return [parts[0][1].answer if self._run.is_single else self._merge_results(parts) for parts in each]

    def _merge_results(self, parts: ProcessAnswers[Result]) -> RunResult:
        parts = [pair for pair in parts if pair[1].card_usage] or parts
        everyone, results = [process.name for process, _ in parts], [part.answer for _, part in parts]
        failing = [(process, part) for process, part in parts if not part.answer.ok]
        process, worst = failing[0] if failing else max(parts, key=lambda pair: pair[1].answer.peak_reserved_bytes)
        merged = RunResult(**vars(worst.answer))
        merged.findings, merged.confirmed = _merged_findings(parts)
        merged.notices = [
            *dict.fromkeys(notice for result in results for notice in result.notices),
            *self._problem_notices(),
        ]
        costs = [result.cost for result in results]
        merged.cost = replace(
            merged.cost,
            allocations=sum(cost.allocations for cost in costs),
            driver_calls=sum(cost.driver_calls for cost in costs),
            syncs=sum(cost.syncs for cost in costs),
        )
        for each, part in parts:
            if (agreement := part.answer.agreement) and agreement.parting:
                merged.agreement = replace(agreement, parting=f"{agreement.parting[:-1]} ({each.name}).")
        if len({result.mr for result in results}) > 1:
            merged.notices.append(f"Each process kept its own allocator. {merged.mr} is that of {process.name}.")
        if failing:
            where = who([each.name for each, _ in failing], everyone)
            merged.error += f" ({where}{f'; shown for {process.name}' if len(failing) > 1 else ''})"
        merged.peak_reserved_bytes, sharers = _peak_on_fullest_card(parts, lambda result: result.peak_reserved_bytes)
        merged.peak_live_bytes = _peak_on_fullest_card(sharers, lambda result: result.peak_live_bytes)[0]
        if len(sharers) > 1:
            self._check_shared_card(merged, sharers)
        keys = ("mr", "ok", "error", "failed_event", "peak_reserved_bytes", "peak_live_bytes")
        for each, part in parts:
            figures = part.answer.to_json()
            merged.processes.append({"name": each.name, "trace": str(each.path)} | {key: figures[key] for key in keys})
        return merged

    def _check_shared_card(self, merged: RunResult, sharers: ProcessAnswers[Result]) -> None:
        """Each process was replayed alone. The run fails if what they hold at one time exceeds the card."""
        card_usages = [part.card_usage for _, part in sharers if part.card_usage]
        names, room = list_names(p.name for p, _ in sharers), self._settings.device_memory or card_usages[0].total_bytes
        merged.notices.append(f"One card serves {names}, so their peaks are added up.")
        if not room or merged.resolved_mr.endswith("managed") or not merged.ok or merged.agreement:
            return
        if (live := Steps.sum([each.live for each in card_usages if each.live]).peak) > room:
            merged.error = f"{names} have {format_bytes(live)} live at once on one card of {format_bytes(room)}"
        elif (reserved := Steps.sum([part.reserved for _, part in sharers if part.reserved]).peak) > room:
            together = f"{format_bytes(reserved)} of one card of {format_bytes(room)}"
            merged.error = f"{names} would together reserve {together}. Cap each one's pool."

    def fit(self, mrs: Sequence[str]) -> tuple[list[Fit], list[str]]:
        """For each allocator, one setting that holds every process; and the notices."""
        each = [[pair for pair in parts if pair[1].card_usage] for parts in self._run_each(_fit, mrs)]
        if not all(each):
            raise UserError("there is no block that an allocator could serve, so there is nothing to fit.")
        notices = list(dict.fromkeys(notice for parts in each for _, part in parts for notice in part.notices))
        if self._run.is_single:
            return [parts[0][1].answer for parts in each], notices
        fits = [self._merge_fits(mr, parts) for mr, parts in zip(mrs, each, strict=True)]
        largest = max(each[0], key=lambda pair: pair[1].answer.card_bytes or 0)[0]
        notices.append(f"Each setting holds all {len(each[0]):,} processes. The one that needs most is {largest.name}.")
        if len(sharers := _peak_on_fullest_card(each[0], lambda found: found.card_bytes or 0)[1]) > 1:
            notices.append(f"One card serves {list_names(p.name for p, _ in sharers)}. Its size is for them all.")
        return fits, notices + self._problem_notices()

    def _merge_fits(self, mr: str, parts: ProcessAnswers[Fit]) -> Fit:
        """A pool can fail at a size larger than one that fits, so the largest answer is tried on every process."""
        alone = [part.answer for _, part in parts]
        size = max(found.pool_bytes or 0 for found in alone)
        steady = max(found.steady_bytes or 0 for found in alone)
        if all(found.ok for found in alone) and any((found.pool_bytes or 0) < size for found in alone):
            for attempt in range(MAX_POOL_TRIALS):
                size = size if attempt == 0 else max(steady, (size * 17 // 16 // MIB + 1) * MIB)
                parts = [
                    pair for pair in self._run_each(_fit, [str(resized(parse_spec(mr), size))])[0] if pair[1].card_usage
                ]
                if all(part.answer.ok for _, part in parts):
                    break
        if failing := [(process, part) for process, part in parts if not part.answer.ok]:
            where = who([process.name for process, _ in failing], [process.name for process, _ in parts])
            return replace(failing[0][1].answer, error=f"{failing[0][1].answer.error} ({where})")
        card = _peak_on_fullest_card(parts, lambda found: found.card_bytes or 0)[0]
        return replace(
            max((part.answer for _, part in parts), key=lambda found: found.card_bytes or 0),
            pool_bytes=size or None,
            card_bytes=card,
            steady_bytes=max(steady, size or card),
            cost=max((part.answer.cost for _, part in parts), key=lambda cost: cost.syncs),
            step_bytes=max(found.step_bytes for found in alone),
            findings=_merged_findings(parts)[0],
        )


def _merged_findings(parts: ProcessAnswers[Any]) -> tuple[list[Finding], dict[int, bool]]:
    """The merged findings and, by index into them, whether a GPU confirmed the race in any process."""
    seen = [
        ProcessOccurrence(process.name, str(process.path), each) for process, part in parts for each in part.occurrences
    ]
    findings = merge(seen, [process.name for process, _ in parts])
    verdicts: defaultdict[object, bool] = defaultdict(bool)
    for _, part in parts:
        for index, confirmed in getattr(part.answer, "confirmed", {}).items():
            verdicts[part.occurrences[index].identity] |= confirmed
    identities = {
        (each.occurrence.finding.kind, each.occurrence.finding.ops): each.occurrence.identity for each in seen
    }
    keys = [identities[finding.kind, finding.ops] for finding in findings]
    return findings, {index: verdicts[key] for index, key in enumerate(keys) if key in verdicts}


def _peak_on_fullest_card(parts: ProcessAnswers[T], size_of: Callable[[T], int]) -> tuple[int, ProcessAnswers[T]]:
    """The largest sum of sizes on one card at one time, and the processes in that sum.

    A process counts with its whole size from its first allocation until it ends.
    """
    cards: defaultdict[object, list[tuple[Steps, tuple[Process, ProcessAnswer[T]]]]] = defaultdict(list)
    for process, part in parts:
        if part.card_usage and part.card_usage.live:
            span = Steps(part.card_usage.live.times[[0, -1]], np.array([size_of(part.answer), 0], np.int64))
            cards[part.card_usage.card or process.path].append((span, (process, part)))
    most: tuple[int, ProcessAnswers[T]] = 0, []
    for spans in cards.values():
        if (total := Steps.sum([span for span, _ in spans])).peak > most[0]:
            when = int(total.times[total.bytes.argmax()])
            most = total.peak, [pair for span, pair in spans if span.at(when)]
    return most
