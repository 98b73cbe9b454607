"""What a rule reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Final

from allotrace.compat import StrEnum
from allotrace.errors import UserError
from allotrace.trace.ids import BlockId, Row, StreamId
from allotrace.trace.stacks import Stack

KINDS: Final = (
    "use-after-free",
    "free-race",
    "alloc-race",
    "data-race",
    "out-of-bounds",
    "uninitialized-read",
    "invalid-free",
    "invalid-prefetch",
    "invalid-handle",
    "invalid-capture",
    "host-pointer",
    "ignored-error",
    "device-fault",
    "leak",
    "out-of-memory",
)


class Severity(StrEnum):
    ERROR = "error"  # proved by the trace
    WARNING = "warning"  # very likely
    NOTE = "note"  # worth knowing

    def is_at_least(self, other: "Severity") -> bool:
        order = list(Severity)
        return order.index(self) <= order.index(other)


@dataclass(frozen=True)
class Operation:
    """One event's part in a finding."""

    role: str
    event: Row
    stream: StreamId | None
    stack: Stack
    description: str
    source: tuple[str, ...] = field(default=(), compare=False)  # for each frame, its line where that is known

    def to_json(self) -> dict[str, Any]:
        stack = [{"file": frame.file, "line": frame.line, "function": frame.function} for frame in self.stack]
        return {
            "role": self.role,
            "event": self.event,
            "stream": self.stream,
            "description": self.description,
            "stack": stack,
        }


@dataclass(frozen=True)
class Remedy:
    """A change that was replayed, up to the request that failed."""

    change: str
    fits: bool
    headroom_bytes: int | None = None  # how much smaller the room could be
    shortfall_bytes: int | None = None  # how much larger it would have to be
    is_estimate: bool = False

    def to_json(self) -> dict[str, Any]:
        sizes = {"headroom_bytes": self.headroom_bytes, "shortfall_bytes": self.shortfall_bytes}
        return {"change": self.change, "fits": self.fits, **sizes, "estimate": self.is_estimate}


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    fix: str
    ops: tuple[Operation, ...]
    count: int = 1
    cause: str | None = None
    details: tuple[str, ...] = ()  # further lines of evidence
    blocks: tuple[BlockId, ...] = ()  # the blocks concerned, the main one first
    missing_wait: tuple[Row, Row] | None = None  # rows: the second should have waited for the first
    remedies: tuple[Remedy, ...] = field(default=(), kw_only=True)  # those that fit come first

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "severity": self.severity.value,
            "message": self.message,
            "fix": self.fix,
            "count": self.count,
            **({"cause": self.cause} if self.cause else {}),
            **({"details": list(self.details)} if self.details else {}),
            **({"remedies": [remedy.to_json() for remedy in self.remedies]} if self.remedies else {}),
            "ops": [op.to_json() for op in self.ops],
        }


def fold_repeats(findings: Iterable[Finding], identity: Callable[[Finding], object]) -> list[Finding]:
    """One finding for each identity, with the count of them all. The most severe come first."""
    folded: dict[object, Finding] = {}
    for finding in findings:
        if earlier := folded.get(key := identity(finding)):
            worse = earlier if earlier.severity.is_at_least(finding.severity) else finding
            finding = replace(worse, count=earlier.count + finding.count)
        folded[key] = finding
    return sorted(folded.values(), key=lambda f: (list(Severity).index(f.severity), [op.event for op in f.ops]))


def choose_finding(findings: list[Finding], wanted: str) -> Finding:
    """`wanted` is a place in the report, from 1, or a kind."""
    for number, finding in enumerate(findings, 1):
        if wanted in (str(number), finding.kind):
            return finding
    known = ", ".join(f"{number} ({finding.kind})" for number, finding in enumerate(findings[:10], 1))
    there = f"The findings are {known}." if known else "The trace has none."
    raise UserError(f"there is no finding {wanted!r}. {there}")
