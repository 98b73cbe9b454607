"""Chooses among the allocators that were replayed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol

from allotrace.analysis import Finding, Severity
from allotrace.terminal import plural
from allotrace.units import format_bytes

CANDIDATES: Final = ("cuda", "async", "pool", "arena", "binning:pool", "cupy", "torch", "torch,expandable=true")
"""Those that can serve any program."""

_FEW_SYNCS: Final = 10
_SYNC_SHARE: Final = 50
"""More syncs than these few, and than one for this many allocations, slow a program down."""
_WORTH_A_CHANGE: Final = 1.03


@dataclass
class Cost:
    """What an allocator asks of the driver, and what taking it up asks of the user."""

    allocations: int = 0  # the program's
    driver_calls: int = 0  # to take or give back memory
    syncs: int = 0  # the times that it made the host wait for the device, which each cudaFree does
    can_adopt: bool = True  # the program's libraries can use it
    is_native: bool = False  # with no library that the program lacks
    is_current: bool = False  # it is what the program has

    @property
    def is_slow(self) -> bool:
        return self.syncs > max(_FEW_SYNCS, self.allocations // _SYNC_SHARE)


class Candidate(Protocol):
    """A replay's `Result`, or a `Fit`."""

    mr: str
    findings: list[Finding]
    setup: list[str]
    cost: Cost
    is_estimate: bool

    @property
    def needed_bytes(self) -> int | None:
        """None if it does not fit."""


@dataclass(frozen=True)
class Recommendation:
    mr: str
    reason: str
    python: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"mr": self.mr, "reason": self.reason, "python": "\n".join(self.python)}


def recommend(tried: Sequence[Candidate]) -> Recommendation | None:
    """The one that needs least memory, of those that fit, uncover no more bugs than any other, and seldom sync."""
    fitting = [
        each for each in tried if each.needed_bytes is not None and each.cost.can_adopt and each.cost.allocations
    ]
    if not fitting:
        return None
    fewest = min(map(_bugs, fitting))
    safe = [each for each in fitting if _bugs(each) == fewest]
    quick = [each for each in safe if not each.cost.is_slow] or safe
    least = min(map(_needed, quick))
    close = [each for each in quick if _needed(each) <= least * _WORTH_A_CHANGE]
    best = min(
        close, key=lambda each: (not each.cost.is_current, not each.cost.is_native, each.is_estimate, _needed(each))
    )

    cost, size = best.cost, ("about " if best.is_estimate else "") + format_bytes(_needed(best))
    calls = f"{plural(cost.driver_calls, 'driver call')} and {plural(cost.syncs, 'sync')}"
    reason = f"It needs {size}, with {calls} for {plural(cost.allocations, 'allocation')}."
    smallest = min(fitting, key=_needed)
    if _needed(smallest) * _WORTH_A_CHANGE < _needed(best):
        why = (
            "uncovers bugs in the program"
            if _bugs(smallest) > fewest
            else f"waits for the device {smallest.cost.syncs:,} times"
        )
        reason += f" {smallest.mr} needs only {format_bytes(_needed(smallest))}, but {why}."
    elif cost.is_slow:
        reason += " So many syncs will slow the program, but no quicker allocator that was tried will do."
    if fewest:
        reason += " The program has bugs under every allocator that fits."
    return Recommendation(best.mr, reason, [] if cost.is_current else best.setup)


def _needed(candidate: Candidate) -> int:
    return candidate.needed_bytes or 0


def _bugs(candidate: Candidate) -> int:
    return sum(finding.severity != Severity.NOTE for finding in candidate.findings)
