"""What is known of a trace so far, and the steps that work it out. There is no Qt here."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from allotrace.analysis import Analysis, Finding
from allotrace.analysis.findings.finding import Operation
from allotrace.analysis.memory.bands import groupings_of
from allotrace.analysis.memory.summary import MemorySummary, Totals
from allotrace.analysis.model.accounting import Accounts
from allotrace.analysis.model.call_sites import Sites
from allotrace.arrays import append
from allotrace.multiprocess.merge_findings import findings_and_limits
from allotrace.native import bridge
from allotrace.replay.remedies import findings_with_remedies
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row, StackId
from allotrace.trace.schema import NONE
from allotrace.trace.stacks import Frame, Stack, Stacks
from allotrace.viewer.model.axis import Axis
from allotrace.viewer.model.event_waits import Waits
from allotrace.viewer.model.lanes import Lanes
from allotrace.viewer.model.scope import Scope, ScopeMemory, scopes_of


def return_freed_memory() -> None:
    """Allocators keep what the earlier steps freed, each thread's apart. The checks need that room."""
    pa.default_memory_pool().release_unused()
    bridge.return_freed_memory()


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
        self.axis = Axis(self.analysis.trace)

    def set_by_time(self, by_time: bool) -> None:
        self.axis = self.axis.switched(by_time)

    def row_of(self, number: int) -> Row:
        """The row of the event with this number; NONE if it is not loaded."""
        trace = self.analysis.trace
        row = Row(trace.rows_from(np.array(number)))
        return row if 0 <= row < len(trace) and trace.number(row) == number else NONE

    def blocks_with_ids(self, ids: NDArray[np.int64]) -> Rows:
        """Those that are loaded, of the blocks that have these ids in the whole trace."""
        if self.analysis.trace.numbers is None:
            return ids
        own = self.analysis.events.block[self.analysis.blocks.alloc]
        blocks = own.searchsorted(ids)
        return np.asarray(blocks[append(own, NONE)[blocks] == ids])

    def site_of(self, block: BlockId) -> Frame | None:
        """The call site that the block is charged to."""
        return self.analysis.accounts.frame_of(block)

    def step_text(self, row: Row) -> str:
        """Where in a training run the event lies, such as `in backward of step 3`."""
        return self.analysis.steps.describe(row) if row != NONE else ""

    def stack_at(self, row: Row) -> tuple[Stack, Frame | None]:
        """An event's stack and call site."""
        return self.analysis.trace.stack(row), self.analysis.sites.frame(StackId(self.analysis.events.stack[row]))

    def stack_of(self, op: Operation) -> tuple[Stack, Frame | None]:
        """Likewise for a finding's operation, whose event may not be loaded, or may lack the kernel's own line."""
        if (row := self.row_of(op.event)) != NONE and len(self.analysis.trace.stack(row)) >= len(op.stack):
            return self.stack_at(row)
        return op.stack, Sites(Stacks.of([op.stack])).frame(StackId(0))

    def take(self, made: dict[str, object]) -> None:
        vars(self).update(made)

    def sort(self) -> dict[str, object]:
        return {"lanes": Lanes(self.analysis), "waits": Waits(self.analysis.events)}

    def prepare_accounts(self) -> Accounts:
        accounts = self.analysis.accounts
        # These are worked out here, and not at the first paint or click.
        len(accounts.marks), len(self.analysis.arguments.pointer_is_use), len(self.analysis.uploads.row)
        return accounts

    def account(self, grouping: str = "") -> dict[str, object]:
        accounts = self.prepare_accounts()
        holdings = ScopeMemory(
            self.analysis, accounts, Scope(accounts.fullest), grouping or groupings_of(self.analysis)[0]
        )
        scopes, totals = scopes_of(self.analysis, accounts), MemorySummary(self.analysis).totals
        return {"accounts": accounts, "scopes": scopes, "totals": totals, "holdings": holdings}

    def check(self) -> dict[str, object]:
        return_freed_memory()
        findings, limits = findings_and_limits(self.analysis, findings_with_remedies)
        return {"findings": findings, "limits": limits}
