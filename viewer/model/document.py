"""What is known of a trace so far, and the steps that work it out. There is no Qt here."""

import ctypes
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.memory.bands import groupings_of
from allotrace.analysis.memory.summary import MemorySummary, Totals
from allotrace.analysis.model.accounting import Accounts
from allotrace.replay.remedies import findings_with_remedies
from allotrace.trace.ids import BlockId
from allotrace.trace.stacks import Frame
from allotrace.viewer.model.axis import Axis, has_times, is_mostly_idle
from allotrace.viewer.model.event_waits import Waits
from allotrace.viewer.model.lanes import Lanes
from allotrace.viewer.model.scope import Scope, ScopeMemory, scopes_of


def _return_freed_memory() -> None:
    """Allocators keep what the earlier steps freed, each thread's apart. The checks need that room."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@dataclass(eq=False)
class Parts:
    """Each part is None until its step has ended. A step returns the parts it made, and may run on any thread."""

    analysis: Analysis
    path: Path | None = None
    is_head: bool = False  # only the start of a large file, shown while the rest loads
    axis: Axis = field(init=False)
    lanes: Lanes | None = None
    totals: Totals | None = None
    waits: Waits | None = None
    accounts: Accounts | None = None
    scopes: dict[Scope, str] | None = None
    holdings: ScopeMemory | None = None
    findings: list[Finding] | None = None
    limits: list[str] | None = None
    stopped: str = ""  # why the missing parts will not come

    def __post_init__(self) -> None:
        events, first_row = self.analysis.events, self.analysis.trace.meta.first_event
        self.axis = Axis(events, has_times(events) and not is_mostly_idle(events), first_row)

    def site_of(self, block: BlockId) -> Frame | None:
        """The call site that the block is charged to."""
        return self.analysis.accounts.frame_of(block)

    def take(self, made: dict[str, object]) -> None:
        vars(self).update(made)

    def sort(self) -> dict[str, object]:
        return {"lanes": Lanes(self.analysis), "waits": Waits(self.analysis.events)}

    def account(self, grouping: str = "") -> dict[str, object]:
        accounts = self.analysis.accounts
        # These are worked out here, and not at the first paint or click.
        len(accounts.marks), len(self.analysis.arguments.pointer_is_use), len(self.analysis.uploads.row)
        holdings = ScopeMemory(
            self.analysis, accounts, Scope(accounts.fullest), grouping or groupings_of(self.analysis)[0]
        )
        scopes, totals = scopes_of(self.analysis, accounts), MemorySummary(self.analysis).totals
        return {"accounts": accounts, "scopes": scopes, "totals": totals, "holdings": holdings}

    def check(self) -> dict[str, object]:
        _return_freed_memory()
        return {"findings": findings_with_remedies(self.analysis), "limits": self.analysis.limits}
