"""One trace and everything worked out from it. The commands, the Python API and the viewer all share this."""

import pkgutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.accesses import ACCESS, find_accesses, with_observed
from allotrace.analysis.access.copy_ranges import STRIDES, CopyRanges
from allotrace.analysis.access.coverage import Coverage
from allotrace.analysis.access.first_writes import FirstWrites
from allotrace.analysis.access.footprints import Footprints
from allotrace.analysis.access.happens_before import Order, Standing
from allotrace.analysis.access.indirect_pointers import IndirectPointers
from allotrace.analysis.access.kernel_arguments import Arguments, factorize
from allotrace.analysis.access.observed_writes import ObservedWrites
from allotrace.analysis.access.spills import Spills, find_spills
from allotrace.analysis.access.watched_accesses import with_footprints
from allotrace.analysis.describe import describe_block, describe_event
from allotrace.analysis.findings.finding import Finding, Operation, Severity, fold_repeats
from allotrace.analysis.findings.part_findings import confirmed, in_part, unconfirmed
from allotrace.analysis.model.accounting import Accounts
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.call_sites import Sites, is_own
from allotrace.analysis.model.failed_allocations import Failures
from allotrace.analysis.model.holders import Holders
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.libraries import CUDA, library_named
from allotrace.analysis.model.opaque_blocks import OpaqueBlocks, unchecked_pools
from allotrace.analysis.model.past import Past
from allotrace.analysis.model.roles import Roles
from allotrace.analysis.model.sources import Sources
from allotrace.analysis.model.steps import Spans, Steps, find_spans
from allotrace.analysis.model.streams import Streams
from allotrace.analysis.model.tensors import Tensors
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId, Row, StackId, StreamId
from allotrace.trace.schema import NONE, STICKY_RESULTS
from allotrace.trace.trace import Trace

NOT_CHECKED = "Nothing was checked, as what is missing could pass for a bug. Check the original trace."


class History(Protocol):
    """The events from `first_event` on, for the questions that take another pass."""

    first_event: int

    def windows(self) -> Iterator["Analysis"]: ...


class Source(History, Protocol):
    """All of a long trace. windows/long_trace.py has it."""

    def look_again(self, keep: Callable[["Analysis"], None]) -> "Analysis": ...

    def part(self, start: int, stop: int) -> Trace: ...

    def pieces(self) -> Iterator[Trace]: ...


class Analysis:
    """Each part is computed when it is first asked for."""

    def __init__(self, trace: Trace, past: Past | None = None) -> None:
        """With a `past`, the trace is a window of a long one."""
        self.trace = trace
        self.events = trace.events
        self.past = past or Past(trace)
        self.source: Source | None = None
        """For the last window of a long trace."""
        self.recent: History | None = None
        """For the latest window of a trace that still grows."""

    @classmethod
    def of(cls, subject: "Trace | Analysis") -> "Analysis":
        return subject if isinstance(subject, Analysis) else cls(subject)

    def numbered(self, finding: Finding) -> Finding:
        """With event numbers for its rows, and the whole trace's block ids. Reports take findings in this form."""
        if self.trace.numbers is None:
            return finding
        ops = tuple(replace(op, event=Row(self.trace.number(op.event))) for op in finding.ops)
        wait = [Row(self.trace.number(row)) for row in finding.missing_wait or ()]
        blocks = tuple(BlockId(self.events.block[self.blocks.alloc[block]]) for block in finding.blocks)
        return replace(finding, ops=ops, blocks=blocks, missing_wait=(wait[0], wait[1]) if wait else None)

    def windows(self) -> Iterator["Analysis"]:
        """All of the trace, for a question that the last window cannot answer. A long one is read again."""
        return history.windows() if (history := self.source or self.recent) else iter([self])

    @property
    def has_order(self) -> bool:
        """Whether `order` has been worked out. In a long trace that is so in every window, or in none."""
        return "order" in vars(self)

    @cached_property
    def whole_findings(self) -> list[tuple[object, Finding]] | None:
        """For a part: its whole trace's findings in the part's rows, each with its identity."""
        if (whole := self.whole) is None:
            return None
        return [(whole.identity(each), in_part(self.trace, whole.trace, whole.blocks, each)) for each in whole.findings]

    @cached_property
    def whole(self) -> "Analysis | None":
        """That of the trace that this one is a part of."""
        return None if self.trace.whole is None else Analysis(self.trace.whole)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.trace, self.past)

    @cached_property
    def streams(self) -> Streams:
        return Streams(self.trace, self.past)

    @cached_property
    def sites(self) -> Sites:
        return self.trace.stacks.derived(Sites)

    @cached_property
    def ownership(self) -> OpaqueBlocks:
        return OpaqueBlocks(self.trace, self.blocks, self.sites)

    @cached_property
    def ranges(self) -> CopyRanges:
        return CopyRanges(self.trace, self.blocks)

    @cached_property
    def arguments(self) -> Arguments:
        return Arguments(self.trace, self.blocks)

    @cached_property
    def uploads(self) -> IndirectPointers:
        return IndirectPointers(self.trace, self.blocks, self.ranges, self.arguments, self.ownership.is_opaque)

    @cached_property
    def observations(self) -> ObservedWrites:
        return ObservedWrites(self.trace, self.blocks, self.arguments)

    @cached_property
    def first_writes(self) -> FirstWrites:
        return FirstWrites(self.trace, self.blocks, self.ranges, self.arguments, self.uploads)

    @cached_property
    def footprints(self) -> Footprints:
        return Footprints(self.trace, self.blocks)

    @cached_property
    def spills(self) -> Spills:
        return find_spills(self.footprints, self.blocks)

    @cached_property
    def hidden_writes(self) -> FirstWrites:
        """The first writes that no footprint shows."""
        return FirstWrites(self.trace, self.blocks, self.ranges, self.arguments, self.uploads, self.footprints)

    @cached_property
    def coverage(self) -> Coverage | None:
        """Of a recording in kernels mode."""
        return Coverage.of(self.trace, self.footprints, self.order.capture) if self.has_footprints else None

    @property
    def has_footprints(self) -> bool:
        return self.trace.meta.kernels and self.past.is_whole

    @property
    def touches(self) -> FirstWrites:
        """The released name of `first_writes`."""
        return self.first_writes

    @cached_property
    def accesses(self) -> NDArray[np.void]:
        """Empty when the trace cannot prove order, so that no race is ever claimed from it."""
        return self._watched_accesses[0] if self.has_footprints else self.accesses_from_calls()

    @property
    def access_footprints(self) -> Rows:
        """For each of the `accesses`, its footprint or NONE."""
        return self._watched_accesses[1] if self.has_footprints else np.broadcast_to(NONE, len(self.accesses))

    @cached_property
    def _watched_accesses(self) -> tuple[NDArray[np.void], Rows]:
        known = self.blocks, self.ownership.is_opaque, self.footprints
        return with_footprints(self.accesses_from_calls(), *known, len(self.ranges.strides))

    def accesses_from_calls(self) -> NDArray[np.void]:
        """What the `accesses` would be if no kernel had been watched."""
        if not self.trace.meta.ordered:
            return np.zeros(0, ACCESS)
        known = self.events, self.blocks, self.ownership.is_opaque
        elements = self.tensors.element_counts()
        accesses = find_accesses(*known, self.ranges, self.arguments, self.uploads, self.first_writes, elements)
        if len(carried := self.past.before("accesses", accesses[:0])):
            accesses["stride"][accesses["stride"] != NONE] += len(self.strides) - len(self.ranges.strides)
            accesses = np.concatenate([carried.view(np.uint8), accesses.view(np.uint8)]).view(ACCESS)
        return with_observed(accesses, *known, self.observations) if self.trace.meta.deep else accesses

    @cached_property
    def strides(self) -> NDArray[np.void]:
        """Those of the `accesses`."""
        watched = [self.footprints.strides] if self.has_footprints else []
        return np.concatenate([self.past.before("strides", np.zeros(0, STRIDES)), self.ranges.strides, *watched])

    @cached_property
    def order(self) -> Order:
        return Order(self.events, self.blocks, self.accesses, self.strides, False, self.past.before("order", None))

    @cached_property
    def promised_order(self) -> Order | None:
        """Without the waits that CUDA makes in practice and does not promise; None if nothing rests on those."""
        carried = self.past.before("promised order", None)
        if not self.past.is_ever("weak waits", self.order.has_weak_waits) or not (carried or self.past.is_first):
            return None
        return Order(self.events, self.blocks, self.accesses, self.strides, True, carried)

    @cached_property
    def first_fault(self) -> Row:
        """The row that first reported an error that kills the context, or the trace's length. Later calls all fail."""
        failed = np.flatnonzero(self.events.result > 0)
        return Row(min(failed[np.isin(self.events.result[failed], STICKY_RESULTS)], default=len(self.events)))

    @cached_property
    def accounts(self) -> Accounts:
        return Accounts(self.trace, self.blocks, self.sites)

    @property
    def tensors(self) -> Tensors:
        return self.accounts.tensors

    @cached_property
    def spans(self) -> Spans:
        return find_spans(self.trace, self.tensors, self.past)

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.trace, self.tensors, self.spans)

    @cached_property
    def roles(self) -> Roles:
        if self.whole is not None:  # a role may show only in what happens to the block outside the part
            return self.whole.roles.of_blocks(np.searchsorted(self.whole.blocks.alloc, self.blocks.alloc))
        return Roles(self.trace, self.blocks, self.sites, self.steps)

    @cached_property
    def holders(self) -> Holders:
        return Holders(self.trace, self.blocks)

    @cached_property
    def sources(self) -> Sources:
        return Sources(self.trace)

    @cached_property
    def failures(self) -> Failures:
        return Failures(self.trace, self.sites, self.accounts)

    @cached_property
    def findings(self) -> list[Finding]:
        """Most severe first, with repeats folded."""
        meta = self.trace.meta
        modules = () if meta.is_altered else rules()
        found = fold_repeats((finding for rule in modules for finding in rule.find(self)), self.identity)
        if (whole := self.whole_findings) is not None:
            own = {self.identity(finding): finding for finding in found}
            return fold_repeats(confirmed(self.trace, own, whole), self.identity)
        return fold_repeats(unconfirmed(meta, found), self.identity) if meta.first_event or meta.ends_early else found

    def identity(self, finding: Finding) -> object:
        """Equal for repeats of one bug. That is its first two operations; later ones are context, which differs."""
        sites = tuple(self.sites.key(StackId(self.events.stack[op.event])) for op in finding.ops[:2])
        return finding.kind, finding.cause, sites

    @cached_property
    def losses(self) -> list[str]:
        """What of the run is missing from this trace, a sentence each."""
        losses = [notice[:1].upper() + notice[1:] for notice in self.trace.meta.notices]
        if not self.trace.meta.complete:
            losses.append("The trace is incomplete: its process was killed, is still running, or lost events.")
        return losses

    @cached_property
    def limits(self) -> list[str]:
        """What the checks could not see in this trace, a sentence each."""
        meta, limits = self.trace.meta, list(self.losses)
        if meta.is_altered:
            return [*limits, NOT_CHECKED]
        if not meta.ordered:
            limits.append("The trace holds blocks alone, with no copies, launches or waits, so races were not checked.")
        elif not meta.from_start and not meta.is_cut:
            limits.append("The recording began while the program ran. Blocks older than it were not checked.")
        return [*self.unchecked_pools, *limits, *(self.coverage.sentences() if self.coverage else ())]

    @cached_property
    def unchecked_pools(self) -> list[str]:
        """A sentence for each library whose blocks the trace does not show. These come first in `limits`."""
        return unchecked_pools(self.trace.meta, self.ownership.unseen_pools)

    def library_of(self, block: BlockId | np.integer) -> str:
        """In whose terms to give a fix: torch, cupy, rmm or cuda."""
        library = self.trace.meta.pools[int(self.blocks.pool[block])].library
        caller = self.sites.library(StackId(self.events.stack[self.blocks.alloc[block]]))
        # With its async backend, PyTorch has no pool of its own, and still follows the streams that it is told of.
        return caller if library_named(library) is CUDA and library_named(caller).follows_other_streams else library

    def finding(
        self,
        kind: str,
        severity: Severity,
        message: str,
        fix: str,
        ops: Iterable[tuple[str, int | np.integer]],
        block: BlockId | np.integer = NONE,
        **more: Any,
    ) -> Finding:
        """`ops` are roles and rows. A row that is NONE is left out, and the block's allocation is added."""
        roles: dict[Row, str] = {}
        for role, row in (*ops, ("allocation", NONE if block == NONE else self.blocks.alloc[block])):
            roles.setdefault(Row(row), role)
        operations = tuple(self.operation(role, row) for row, role in roles.items() if row != NONE)
        return Finding(
            kind, severity, message, fix, operations, blocks=() if block == NONE else (BlockId(block),), **more
        )

    def operation(self, role: str, row: Row | np.integer) -> Operation:
        row = Row(row)
        stream = StreamId(self.events.stream[row])
        text, event = describe_event(self.trace, row), self.events.cuda_event[row]
        text += f" of {self.streams.event_name(event)}" if event != NONE else ""
        text += f" on {self.streams.name(stream)}" if stream != NONE else ""
        stack = self.trace.stack(row)
        if not any(map(is_own, stack)) and (forward := self.tensors.forward_row(row)) != NONE:
            stack += tuple(frame for frame in self.trace.stack(forward) if not frame.module)
            text += ", in backward of this line"
        source = tuple(self.sources.line(frame) if is_own(frame) else "" for frame in stack)
        return Operation(role, row, None if stream == NONE else stream, stack, text, source)

    def describe_block(self, block: BlockId | np.integer) -> str:
        return describe_block(self.trace, self.blocks, BlockId(block))

    def repeats(
        self,
        *rows: Rows,
        by: tuple[NDArray[Any], ...] = (),
        key: Hashable = None,
        pairs: NDArray[np.void] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """Group suspects whose `rows` have the same stacks and whose `by` columns agree: (first index, count) each.

        A rule words one finding for each group, however many million suspects there are. With a `key`, which no other
        call may share, groups go on from window to window: the count is the whole trace's, and the first suspect is
        kept. A suspect is counted in the window where the first of its `rows` is new, or where its pair is due.
        """
        if not len(rows[0]):
            return
        columns = [*(self.events.stack[some] for some in rows), *by]
        groups = np.zeros(len(rows[0]), np.int32)
        for column in columns:
            groups = factorize(pair_keys(groups, factorize(column.astype(np.int64))[0]))[0]
        past, is_ready, is_due = self.past, np.ones(len(groups), bool), np.ones(len(groups), bool)
        if pairs is not None:
            is_ready, is_due = pairs["standing"] != Standing.OPEN, pairs["standing"] == Standing.DUE
        elif key is not None:
            is_ready = is_due = rows[0] >= past.first_new
            is_ready = is_ready | np.isin(self.trace.numbers_of(rows[0]), past.shown(key))
        counts = np.bincount(groups, is_due).astype(np.int64)
        first = np.full(len(counts), len(groups))
        np.minimum.at(first, groups[is_ready], np.flatnonzero(is_ready))
        for index, count in sorted(zip(first.tolist(), counts.tolist(), strict=True)):
            if index == len(groups):
                break
            if key is not None and not (count := past.tally((key, *(int(each[index]) for each in columns)), count)):
                continue
            past.keep(*(some[index] for some in rows))
            if pairs is not None:
                past.kept_pairs.append((int(pairs["first_row"][index]), int(pairs["second_row"][index])))
            elif key is not None:
                past.show(key, self.trace.number(rows[0][index]))
            yield index, count


@cache
def rules() -> tuple[ModuleType, ...]:
    """Each has a function `find`. One that sets AT_END is asked only in the last window of a long trace."""
    package = import_module(f"{__package__}.rules")
    names = {module.name for module in pkgutil.iter_modules(package.__path__) if not module.name.startswith("_")}
    # These two need much memory for a moment, and no order, so they run before the tables of accesses are made.
    ordered = sorted(names, key=lambda name: (name not in ("invalid_free", "leak"), name))
    return tuple(import_module(f"{package.__name__}.{name}") for name in ordered)
