"""How far a replay got, and what stopped it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Final

from allotrace.analysis import Finding
from allotrace.analysis.model.failed_allocations import FailureOutcome
from allotrace.replay.batch import Batch
from allotrace.replay.plan import Plan
from allotrace.replay.requests import Outcome, Reason
from allotrace.trace.ids import Row
from allotrace.trace.schema import NONE
from allotrace.units import format_bytes

_REASONS: Final = {
    Reason.UNKNOWN: "the allocator refused it",
    Reason.CARD_FULL: "the card has no room for it",
    Reason.POOL_LIMIT: "the allocator would pass its max",
    Reason.TOO_LARGE: "it is larger than the allocator's fixed block size",
    Reason.ARENA_FULL: "the arena has no gap that large",
}
_FIXES: Final = {Reason.POOL_LIMIT: "Raise the pool's max. ", Reason.ARENA_FULL: "Make the arena larger. "}


@dataclass(frozen=True)
class ReplayEnd:
    """Rows are the plan's. A replay goes on past a failure only if the recorded program did."""

    last_row: Row | None = None  # None if it goes on
    failed_row: Row = NONE
    error: str = ""
    reason: Reason = Reason.UNKNOWN
    is_at_start: bool = False  # the allocator could not even be built

    def explain(self, finding: Finding) -> Finding:
        """The checker's out-of-memory finding, with what only the replay knows: the allocator's settings."""
        if self.is_at_start or self.reason == Reason.TOO_LARGE:
            fix = (
                "Start it smaller."
                if self.is_at_start
                else "Raise its size, or use binning, which passes large requests on."
            )
            return replace(finding, message=self.error[:-1], fix=fix, cause="capacity", ops=finding.ops[:1], details=())
        # The checker sees a pool's own limit only when it knows the size of the card.
        return (
            finding
            if finding.fix.startswith("Raise")
            else replace(finding, fix=_FIXES.get(self.reason, "") + finding.fix)
        )


def end_of_replay(whole: Plan, outcomes: Iterable[tuple[Batch, Outcome]]) -> ReplayEnd:
    """In one window, from each device's batch."""
    endings = [ending for batch, outcome in outcomes for ending in _failures(whole, batch, outcome)]
    last_row = min((ending.last_row for ending in endings if ending.last_row is not None), default=None)
    return replace(min(endings, key=lambda ending: ending.failed_row, default=ReplayEnd()), last_row=last_row)


def first_lasting_failure(plan: Plan, beside_requests: bool = False) -> Row:
    """The first recorded row that ran out of memory and was not got over, or NONE.

    `beside_requests` asks only for those that no replay repeats, such as a launch.
    """
    retried = plan.requests["row"][plan.retried if beside_requests else slice(0)]
    asked = set(plan.trace.events.origin[retried].tolist() if len(retried) else ())
    failures = plan.analysis.failures
    rows = (each.row for each in failures.unrecovered if each.row not in asked)
    return next((row for row in rows if failures.outcome(row) != FailureOutcome.RECOVERED), NONE)


def _failures(whole: Plan, batch: Batch, outcome: Outcome) -> Iterator[ReplayEnd]:
    has_failed = False
    for index, reason, _ in outcome.failures.tolist():
        request = batch.requests[batch.opener if index == NONE else index]
        row, goes_on = Row(request["row"]), index != NONE and request["may_fail"]
        if goes_on and (has_failed or whole.was_overcome(batch.retried[index])):
            continue
        has_failed = True
        what = "the allocator's first slab" if index == NONE else f"a request for {format_bytes(int(request['size']))}"
        error = f"{what} failed: {_REASONS[Reason(reason)]}."
        yield ReplayEnd(None if goes_on else row, row, error, Reason(reason), index == NONE)
    if outcome.crash:
        yield ReplayEnd(outcome.crash_row, outcome.crash_row, outcome.crash)
