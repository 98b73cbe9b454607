"""Finds the smallest pool, or card, that holds a run."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Final

import numpy as np

from allotrace.analysis import Finding
from allotrace.multiprocess.threads import as_ready
from allotrace.replay.allocators import MAX_BYTES
from allotrace.replay.batch import Batch
from allotrace.replay.failure import end_of_replay
from allotrace.replay.models.backend import UNSET
from allotrace.replay.recommend import CANDIDATES as CANDIDATES
from allotrace.replay.recommend import Cost
from allotrace.replay.recording import Recording
from allotrace.replay.replayer import Replayer
from allotrace.replay.requests import Leeway, Outcome
from allotrace.replay.room import Room
from allotrace.replay.setup_code import adoption
from allotrace.replay.shared_check import can_share_check, promises_as_much, promises_least
from allotrace.replay.spec import Spec
from allotrace.trace.arrow.reader import Progress
from allotrace.units import MIB, TIB

_SWEEP_REQUESTS: Final = 2_000_000
"""How many requests the models may serve while sweeping sizes for one allocator."""
_SWEEP_SIZES: Final = (16, 512)
_FIRST_RISE: Final = 16
"""Most answers lie near the peak, so the search first goes up by about this part of it."""
_MARGIN: Final = 1.1
"""The sweep goes on this far above a size known to fit, in search of larger ones that do not."""
_MOST_HELPERS: Final = 3
"""So many threads find answers about as soon as one can check them, and more would only take memory."""


@dataclass
class Fit:
    mr: str  # with the size that was found
    ok: bool = False  # a size was found, and a full replay at that size succeeded
    error: str = ""
    backend: str = "model"  # of that replay
    pool_bytes: int | None = None  # None when the allocator has no size of its own to choose
    card_bytes: int | None = None  # with the memory that stays outside the allocator, and with `context_bytes`
    steady_bytes: int | None = None  # of the pool, or else the card: no size tried from here up failed
    step_bytes: int = MIB  # every multiple of this below the answer was tried
    is_estimate: bool = False
    findings: list[Finding] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # lines of Python
    context_bytes: int | None = None  # None when the trace does not show it
    cost: Cost = field(default_factory=Cost)
    fits_card: bool | None = None  # the one that was asked about, if any

    @property
    def needed_bytes(self) -> int | None:
        return self.card_bytes if self.ok and self.fits_card is not False else None

    def to_json(self) -> dict[str, Any]:
        sizes = {
            name: getattr(self, name)
            for name in ("pool_bytes", "card_bytes", "steady_bytes", "step_bytes", "context_bytes")
        }
        return {
            "mr": self.mr,
            "backend": self.backend,
            "ok": self.ok,
            "error": self.error or None,
            **sizes,
            "fits_device_memory": self.fits_card,
            "driver_calls": self.cost.driver_calls,
            "syncs": self.cost.syncs,
            "estimate": self.is_estimate,
            "python": "\n".join(self.setup),
            "findings": [finding.to_json() for finding in self.findings],
        }


@dataclass(frozen=True)
class Search:
    smallest: int
    steady: int
    step: int


def search(fits: Callable[[int], bool], low: int, ceiling: int, budget: int) -> Search | None:
    """The smallest size from `low` up that fits, in whole units. A size may fail although a smaller one fits.

    Bisection finds an edge. Then about `budget` sizes on both sides of it are tried, which is all of them if it can be.
    """
    tried = dict[int, bool]()
    fits = partial(_remembered, fits, tried)
    failing, high, rise = low - 1, low, 1 << (low // _FIRST_RISE).bit_length()
    while not fits(high):
        if high >= ceiling:
            return None
        failing, high, rise = high, min((high // rise + 1) * rise, ceiling), 2 * rise
    edge = _bisect(fits, failing, high)
    top = min(int(edge * _MARGIN) + 1, ceiling)
    step = 1 << ((top - low) // budget).bit_length()
    for size in range(-(-low // step) * step, top + 1, step):
        fits(size)
    first = min(size for size in tried if tried[size])
    smallest = _bisect(fits, max((size for size in tried if size < first), default=low - 1), first)
    steady = max((size + 1 for size in tried if not tried[size]), default=smallest)
    steady = min((size for size in tried if steady <= size <= top), default=min(steady + step - 1, ceiling))
    while not fits(steady) and steady < ceiling:
        steady += step
    return Search(smallest, steady, step)


def _remembered(fits: Callable[[int], bool], tried: dict[int, bool], size: int) -> bool:
    if size not in tried:
        tried[size] = fits(size)
    return tried[size]


def _bisect(fits: Callable[[int], bool], failing: int, fitting: int) -> int:
    """It tries the roundest size between the two, since the sweep will want that one as well."""
    while fitting - failing > 1:
        zeros = (failing ^ (fitting - 1)).bit_length() - 1
        middle = (fitting - 1) >> zeros << zeros
        failing, fitting = (failing, middle) if fits(middle) else (middle, fitting)
    return fitting


@dataclass(frozen=True)
class _Answer:
    """What a search found, before it is checked."""

    spec: Spec  # with its size
    found: Search
    has_knob: bool  # the size is that of a pool or arena, and not of the card
    card_bytes: int  # without the context


def fit(replayer: Replayer, spec: Spec) -> Fit:
    """Size the chain's pool or arena, if its size is left open; otherwise find the card."""
    return _Checks(replayer).of(_answer(replayer.recording, spec, threading.Event()))


def fit_each(
    replayer: Replayer, specs: Sequence[Spec], threads: int = 1, progress: Progress | None = None
) -> list[Fit]:
    """Searches need little memory, and share the threads. This one checks their answers, one replay at a time."""
    stop, fits = threading.Event(), dict[int, Fit]()
    _ = replayer.recording.batches  # before any other thread asks
    may_share = len(specs) > 1 and any(map(promises_least, specs)) and can_share_check(replayer.plan)
    checks, order = _Checks(replayer, may_share), sorted(range(len(specs)), key=lambda number: _turn(specs[number]))

    def prepare(spec: Spec) -> tuple[_Answer | Fit, Cost | None]:
        answer = _answer(replayer.recording, spec, stop)
        return answer, checks.cost_of(answer)

    searches = [partial(prepare, specs[number]) for number in order]
    with closing(as_ready(searches, min(threads - 1, _MOST_HELPERS), stop)) as answers:
        for place, (answer, cost) in answers:
            fits[order[place]] = checks.of(answer, cost)
            if progress:
                progress(len(fits) / len(specs))
    return [fits[number] for number in range(len(specs))]


def _turn(spec: Spec) -> tuple[bool, ...]:
    """First the check that may hold for others. Then the slowest work, so that the threads end together."""
    return not promises_least(spec), promises_as_much(spec), not _has_knob(spec), spec.upstream is None


def _answer(recording: Recording, spec: Spec, stop: threading.Event) -> _Answer | Fit:
    """A `Fit` says why there is none."""
    has_knob = _has_knob(spec)
    surveys = {index: device.allocators.survey for index, device in recording.devices.items()}
    peak = max((surveys[device].least_demand for device in recording.plan.devices), default=0)
    attempts: list[_Attempt] = []

    def attempt(mib: int) -> _Attempt:
        room = Room(None if has_knob else mib * MIB)
        sized = resized(spec, mib * MIB).sized(room.bytes, peak)
        for earlier in attempts:
            if mib * MIB in earlier.alike and (has_knob or earlier.spec == sized):
                return replace(earlier, spec=sized, size=mib * MIB, is_inferred=earlier.size != mib * MIB)
        attempts.append(_try(recording, spec, sized, room, mib * MIB, stop))
        return attempts[-1]

    budget = int(np.clip(_SWEEP_REQUESTS // max(sum(each.count for each in surveys.values()), 1), *_SWEEP_SIZES))
    if spec.upstream is None and spec.name != "async":
        budget = 1  # it keeps nothing in reserve, so more room never hurts
    ceiling = (TIB if any(link.name == "arena" for link in spec) else MAX_BYTES) // MIB
    low = min(max(-(-peak // MIB), 1), ceiling)
    found = search(lambda mib: not attempt(mib).error, low, ceiling, budget)
    if not found:
        return Fit(str(spec), error=attempt(ceiling).error)

    best = attempt(found.smallest)
    if best.is_inferred and has_knob:  # a larger arena takes more of the card
        best = _try(recording, spec, best.spec, Room(), best.size, stop)
    card = max(-(-best.card_bytes // MIB), 0 if has_knob else found.smallest, 1) * MIB
    return _Answer(best.spec, found, has_knob, card)


class _Checks:
    """Replays each answer at its size, and checks that replay unless an earlier one's check holds for it."""

    def __init__(self, replayer: Replayer, may_share: bool = False) -> None:
        self._replayer, self._may_share = replayer, may_share
        self._shared: Cost | None = None  # of the replay whose check may hold for others

    def cost_of(self, answer: _Answer | Fit) -> Cost | None:
        """None unless another's check may yet hold for this answer. It takes little memory, on any thread."""
        if not self._may_share or isinstance(answer, Fit) or not promises_as_much(answer.spec):
            return None
        return self._replayer.on_card(self._unchecked(answer).card_bytes).cost_of(answer.spec)

    def of(self, answer: _Answer | Fit, cost: Cost | None = None) -> Fit:
        if isinstance(answer, Fit):
            return answer
        fit = self._unchecked(answer)
        if cost and self._shared:
            return replace(fit, ok=True, cost=replace(cost, allocations=self._shared.allocations))
        run = self._replayer.on_card(fit.card_bytes).run(answer.spec, timed=False)
        if promises_least(answer.spec) and not self._shared:
            self._shared = run.cost if run.ok and run.is_quiet else None
            self._may_share &= self._shared is not None
        return replace(fit, ok=run.ok, error=run.error, backend=run.backend, findings=run.findings, cost=run.cost)

    def _unchecked(self, answer: _Answer) -> Fit:
        sized, found, has_knob = answer.spec, answer.found, answer.has_knob
        contexts = [device.room.context for device in self._replayer.devices.values()]
        context = max((size for size in contexts if size is not None), default=None)
        card = answer.card_bytes + (context or 0)
        return Fit(
            str(sized),
            pool_bytes=found.smallest * MIB if has_knob else None,
            card_bytes=card,
            steady_bytes=found.steady * MIB if has_knob else max(found.steady * MIB + (context or 0), card),
            step_bytes=found.step * MIB,
            is_estimate=sized.base == "async",
            setup=adoption(sized, self._replayer.libraries),
            context_bytes=context,
        )


@dataclass(frozen=True)
class _Attempt:
    spec: Spec
    size: int  # of the pool, or else the room
    error: str
    card_bytes: int  # the most that any device's was used
    alike: range  # the sizes at which every request would have gone the same way
    is_inferred: bool = False  # from an attempt at another size


def _try(recording: Recording, spec: Spec, sized: Spec, room: Room, size: int, stop: threading.Event) -> _Attempt:
    """Serves the requests up to the first that fails for good."""
    outcomes, error = list[tuple[Batch, Outcome]](), ""
    for outcomes in recording.serve_batches(lambda device, batch: device.under(sized, room, batch=batch)[0]):
        if stop.is_set():
            raise CancelledError
        if error := end_of_replay(recording.plan, outcomes).error:
            break
    # Managed memory takes no room that it must have, but the card should hold it to avoid paging.
    paged = spec.base == "managed"
    card = max((each.peak_card_bytes + paged * each.peak_reserved_bytes for _, each in outcomes), default=0)
    alike = _sizes_alike(spec, [each.leeway for _, each in outcomes if each.leeway])
    return _Attempt(sized, size, error, card, alike if size in alike else range(size, size + 1))


def _sizes_alike(spec: Spec, leeways: list[Leeway]) -> range:
    links = [link for link, sized in zip(spec, resized(spec, MIB), strict=True) if link.options != sized.options]
    if not leeways:
        return range(0)
    if not links:
        return range(max(each.least_room for each in leeways), min(each.most_room for each in leeways) + 1)
    # A pool's best fit looks at its last gap all along, and an upstream pool may refuse a larger arena.
    is_arena_over_cuda = [link.name for link in links[0]] == ["arena", "cuda"]
    return range(max(each.least_arena for each in leeways), UNSET) if is_arena_over_cuda else range(0)


def _has_knob(spec: Spec) -> bool:
    return resized(spec, MIB) != spec


def resized(spec: Spec, size: int) -> Spec:
    """The chain with `size` given to its innermost pool or arena that has none."""
    upstream = spec.upstream and resized(spec.upstream, size)
    if upstream != spec.upstream:
        return replace(spec, upstream=upstream)
    exactly = spec.allocator.exactly
    return spec.having(**exactly(size)) if exactly and not spec.options else spec
