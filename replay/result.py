"""What a replay found."""

from dataclasses import dataclass, field
from typing import Any

from allotrace.analysis import Finding, Operation
from allotrace.replay.recommend import Cost
from allotrace.replay.room import Room
from allotrace.replay.self_check import Agreement
from allotrace.trace.ids import Row
from allotrace.trace.trace import Trace


@dataclass
class Result:
    """Events and blocks named here are those of the recording, not of `trace`."""

    mr: str  # as it was asked for
    resolved_mr: str  # with every default spelled out
    backend: str  # gpu or model
    trace: Trace  # the replay, or the last window of a long one; its `origin` column names the recorded events
    findings: list[Finding] = field(default_factory=list)
    error: str = ""  # why it failed or was refused; empty when every request was served
    failure: Operation | None = None  # the first event that failed
    peak_reserved_bytes: int = 0  # the most that the allocator held, on the device where that is largest
    peak_live_bytes: int = 0  # the most that the program had from it there
    peak_other_bytes: int = 0  # the most device memory there that stayed as recorded
    is_estimate: bool = False
    is_refused: bool = False  # it was not run
    seconds: float | None = None
    allocator_seconds: float | None = None
    notices: list[str] = field(default_factory=list)
    confirmed: dict[int, bool] = field(default_factory=dict)  # by place in `findings`, for the races that were tried
    room: Room = field(default_factory=Room)
    agreement: Agreement | None = None  # with the recording, in a replay of its own allocators
    reached_bytes: int | None = None  # how much of its slabs the run touched, where the allocator has a size of its own
    cost: Cost = field(default_factory=Cost)
    setup: list[str] = field(default_factory=list)  # lines of Python that make the program use it
    is_quiet: bool = False  # the checker found nothing, and so nothing that was then suppressed

    @property
    def needed_bytes(self) -> int | None:
        return self.peak_reserved_bytes + self.peak_other_bytes if self.ok else None

    @property
    def ok(self) -> bool:
        """The run came to its end and every request was served. There may be findings all the same."""
        return not self.error

    @property
    def failed_event(self) -> Row | None:
        return self.failure.event if self.failure else None

    @property
    def fragmentation(self) -> float:
        """The share of the peak reserve that the program's own peak did not need. What it never reached is left out."""
        reserved = self.reached_bytes or self.peak_reserved_bytes
        return max(0.0, 1 - self.peak_live_bytes / reserved) if reserved else 0.0

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        for index, confirmed in self.confirmed.items():
            findings[index]["confirmed"] = confirmed
        return {
            "mr": self.mr,
            "resolved_mr": self.resolved_mr,
            "backend": self.backend,
            "ok": self.ok,
            "error": self.error or None,
            "failed_event": self.failed_event,
            "peak_reserved_bytes": self.peak_reserved_bytes,
            "peak_live_bytes": self.peak_live_bytes,
            "peak_other_bytes": self.peak_other_bytes,
            "fragmentation": round(self.fragmentation, 4),
            "estimate": self.is_estimate,
            "reached_bytes": self.reached_bytes,
            "driver_calls": self.cost.driver_calls,
            "syncs": self.cost.syncs,
            "room": self.room.to_json(),
            **({"recording": self.agreement.to_json()} if self.agreement else {}),
            "seconds": self.seconds,
            "allocator_seconds": self.allocator_seconds,
            "notices": self.notices,
            "findings": findings,
        }
