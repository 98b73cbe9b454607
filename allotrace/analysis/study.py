"""One trace and everything worked out from it. The commands, the Python API and the viewer all share this."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from allotrace.analysis.blocks import Blocks
from allotrace.analysis.findings import Finding, Operation
from allotrace.analysis.sites import Sites
from allotrace.analysis.streams import Streams
from allotrace.analysis.wording import describe_block, describe_event
from allotrace.trace.events import Rows
from allotrace.trace.model import Trace
from allotrace.trace.schema import NONE

if TYPE_CHECKING:
    from allotrace.analysis.accounts import Accounts


class Analysis:
    """Each part is computed when it is first asked for."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.events = trace.events

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.trace)

    @cached_property
    def streams(self) -> Streams:
        return Streams(self.trace)

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.trace.stacks)

    @cached_property
    def accounts(self) -> "Accounts":
        from allotrace.analysis.accounts import Accounts

        return Accounts(self)

    @cached_property
    def findings(self) -> list[Finding]:
        """Most severe first, with repeats folded."""
        from allotrace.analysis.rules import run_rules

        return run_rules(self)

    @cached_property
    def limits(self) -> list[str]:
        """What the checks could not see in this trace, a sentence each."""
        return list(self.trace.meta.notices)

    def operation(self, role: str, row: int | np.integer) -> Operation:
        row = int(row)
        stream = int(self.events.stream[row])
        text = describe_event(self.trace, row) + (f" on {self.streams.name(stream)}" if stream != NONE else "")
        return Operation(role, row, None if stream == NONE else stream, self.trace.stack(row), text)

    def describe_block(self, block: int | np.integer) -> str:
        return describe_block(self.trace, self.blocks, int(block))

    def repeats(self, *rows: Rows, by: tuple[Rows, ...] = ()) -> Iterator[tuple[int, int]]:
        """Group suspects whose `rows` have the same stacks and whose `by` columns agree: (first index, count) each.

        A rule words one finding for each group, however many million suspects there are.
        """
        if len(rows[0]):
            keys = np.column_stack([*(self.events.stack[some] for some in rows), *by]).astype(np.int64)
            _, first, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
            yield from sorted(zip(first.tolist(), counts.tolist(), strict=True))
