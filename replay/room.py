"""The room that one device's allocators had in a recording, as a replay gives it to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from allotrace.analysis.memory.oom_diagnosis import OUTSIZED, OomDiagnosis
from allotrace.analysis.memory.room import LIMIT_FIELDS, CardRoom, slab_for
from allotrace.analysis.model.libraries import pool_name
from allotrace.arrays import append
from allotrace.errors import UserError
from allotrace.replay.layout import LIMITS, Changes, changes, joined
from allotrace.replay.models.backend import UNSET
from allotrace.replay.recorded_allocator import RecordedAllocator, RecordedAllocators
from allotrace.replay.recorded_spec import reach
from allotrace.replay.requests import ChangeKind
from allotrace.trace.schema import NONE, Op
from allotrace.trace.side_tables import NO_LIMIT
from allotrace.units import MIB, format_bytes, parse_bytes


def parse_card_size(text: str | None) -> int | None:
    if text is None:
        return None
    size = parse_bytes(text)
    if not 0 < size < 1 << 60:
        raise UserError("the device's memory must be above 0, and a size that a card could have.")
    if (number := text.strip())[-1].isdigit() and size < MIB:
        unit = "GiB" if size < 1024 else "MiB"
        raise UserError(f"a card of {number} would have that many bytes. Give a unit, as in {number}{unit}.")
    return size


@dataclass(frozen=True)
class Room:
    """The bytes that a replay's allocators could take, at the failure or else where that was least."""

    bytes: int | None = None  # None when nothing is known to bound them
    source: str = "nothing in the trace bounds it"
    is_estimate: bool = False
    is_limit: bool = False  # a pool's limit, which other memory does not count against

    def __str__(self) -> str:
        return "no limit" if self.bytes is None else ("~" if self.is_estimate else "") + format_bytes(self.bytes)

    @property
    def sentence(self) -> str:
        if self.bytes is None:
            return "The trace does not give the card's size, so it has no limit here."
        return f"The room of {self} is {self.source}."

    def to_json(self) -> dict[str, Any]:
        return {"bytes": self.bytes, "source": self.source, "estimate": self.is_estimate}


class RecordedRoom:
    def __init__(self, recorded: RecordedAllocators) -> None:
        self._recorded, self._analysis = recorded, recorded.analysis
        self._estimated: set[int] = set()
        self._vague: set[int] = set()
        lasting = np.array([failure.row for failure in self._analysis.failures.unrecovered], np.int64)
        failed = np.flatnonzero(recorded.requests["may_fail"] & (recorded.requests["partner"] == NONE))
        self.failures = failed[np.isin(recorded.rows[failed], lasting)]
        """The window's requests that failed for good."""

    @cached_property
    def readings(self) -> CardRoom:
        found, device = self._recorded.survey.readings, self._analysis.trace.meta.device(self._recorded.device)
        return CardRoom(device.total_bytes, found.certain, found.doubtful)

    @cached_property
    def card(self) -> Changes:
        """Each reading holds since the one before, but for what the program is seen to have got in between."""
        readings, survey = self.readings, self._recorded.survey
        count = survey.count
        if not len(readings.room) or not count:
            return changes(ChangeKind.ROOM, size=readings.total) if readings.total > 0 else joined()
        at, is_refusal = np.minimum(survey.readings.request, count - 1), survey.readings.is_refusal
        # Of several readings in one request, the tightest refusal counts.
        order = np.lexsort((readings.room, ~is_refusal, at))
        order = order[np.unique(at[order], return_index=True)[1]]
        at, room, is_refusal = at[order], readings.room[order], is_refusal[order]
        starts = append(0, at + 1)
        starts = starts[starts < count]
        last, held, most_held = survey.stretches
        most_held = np.maximum.reduceat(most_held, np.searchsorted(last, starts))
        loose = np.maximum(append(room, room[-1])[: len(starts)], most_held)
        exact = np.maximum(room, held[np.searchsorted(last, at)])[is_refusal]
        starts[0] = NONE
        return joined(
            changes(ChangeKind.ROOM, starts, size=loose), changes(ChangeKind.ROOM, at[is_refusal], size=exact)
        )

    @cached_property
    def limits(self) -> Changes:
        """Those from the start are changes before request NONE."""
        parts = []
        for number, allocator in enumerate(self._recorded):
            recorded = self._recorded_limits(number, allocator)
            parts.append(self._estimated_limit(number, allocator) if recorded is None else recorded)
        return joined(*parts)

    def _recorded_limits(self, number: int, allocator: RecordedAllocator) -> Changes | None:
        table, rows = self._analysis.trace.table("pool_limits"), self._recorded.rows
        at = self._recorded.request_at(table["row"])
        is_own = (append(self._recorded.owners, NONE)[at] == number) & (append(rows, NONE)[at] == table["row"])
        if len(self._recorded) == len(self._recorded.plan.devices) == 1:
            is_own |= self._analysis.events.op[table["row"]] != Op.ALLOC  # before a part of a trace, rows are blank
        if not is_own.any():
            return None
        table, at, parts = table[is_own], self._recorded.survey.at(table["row"][is_own]), []
        for name, kind in zip(LIMIT_FIELDS, LIMITS, strict=True):
            sizes, places = table[name], append(NONE, at[1:])
            if kind == ChangeKind.UPSTREAM_LIMIT:
                # It is seen only by a request that reaches it.
                sizes, places = sizes[sizes > NO_LIMIT], places[sizes > NO_LIMIT]
                places[:1] = NONE
            sizes = np.maximum(sizes, NO_LIMIT)
            is_new = np.diff(sizes, prepend=NO_LIMIT) != 0
            parts.append(changes(kind, places[is_new], number, size=sizes[is_new].astype(np.uint64)))
        return joined(*parts)

    def _estimated_limit(self, number: int, allocator: RecordedAllocator) -> Changes:
        """Where a pool refused by itself, its limit lay between the most that it held and what it would have needed."""
        recorded, failures = self._recorded, self._analysis.failures.unrecovered
        own = self.failures[np.isin(self.failures, allocator.requests)]
        failure = next((each for each in reversed(failures) if len(own) and each.row == recorded.rows[own[-1]]), None)
        if not failure or allocator.spec.name in ("arena", "fixed"):
            return joined()
        diagnosis = OomDiagnosis(self._analysis, failure)
        if not diagnosis.limiting_pool and (diagnosis.free or diagnosis.total):
            return joined()
        reserved = self._analysis.accounts.reserved(recorded.device, allocator.pool)
        held = reserved.sample(recorded.rows[own])
        if not allocator.is_seen:
            held = np.maximum(held, min(reach(self._analysis, recorded.blocks_of(allocator)), reserved.peak))
        needs = [slab_for(self._analysis, allocator.pool, size) for size in recorded.requests["size"][own].tolist()]
        room = diagnosis.headroom if allocator.is_seen and allocator.spec.upstream else diagnosis.request // 2
        limit = max(
            min(int(held[-1]) + room, int((reserved.sample(recorded.rows[own]) + needs).min()) - 1), reserved.peak
        )
        if not diagnosis.limit:
            self._estimated.add(number)
        if not diagnosis.free and not diagnosis.total and diagnosis.request > OUTSIZED * reserved.peak:
            self._vague.add(number)
        has_max = any(link.allocator.has_max for link in allocator.spec)
        return changes(
            ChangeKind.MAX if has_max else ChangeKind.UPSTREAM_LIMIT, NONE, number, size=diagnosis.limit or limit
        )

    @cached_property
    def decisive_request(self) -> int:
        survey = self._recorded.survey
        return int(survey.placed(self.failures[-1:])[0]) if len(self.failures) else survey.count

    @cached_property
    def main(self) -> int:
        """The allocator that failed last, or else that served most."""
        return max(int(self._recorded.owners[self.failures[-1]]), 0) if len(self.failures) else 0

    @cached_property
    def main_limits(self) -> Changes:
        """An arena's size is its limit."""
        table, main = self.limits[self.limits["allocator"] == self.main], self._recorded[self.main : self.main + 1]
        sizes = [each.spec.limit for each in main if each.spec.name == "arena" and each.is_seen]
        return joined(*(changes(ChangeKind.MAX, NONE, self.main, size=size) for size in sizes if size), table)

    @property
    def is_vague(self) -> bool:
        """Whether all that is known is that a huge request failed, as in a log. That bounds no other allocator."""
        return bool(len(self.limits)) and self.main in self._vague

    @cached_property
    def _held_by_others(self) -> int:
        others = (each for number, each in enumerate(self._recorded) if number != self.main and len(each.requests))
        return sum(self._recorded.reserved(each).peak for each in others)

    @cached_property
    def shared_limits(self) -> Changes:
        """The main allocator's limits as those of one that serves all: it gets what the others held on top."""
        table = joined() if self.is_vague else self.main_limits.copy()
        table["size"][table["size"] != UNSET] += np.uint64(self._held_by_others)
        table["allocator"] = 0
        return table

    @cached_property
    def on_card(self) -> Room:
        table = self.card
        if not len(table):
            return Room()
        failed = table[table["request"] <= self.decisive_request][-1:] if len(self.failures) else table
        size, total = int(failed["size"].min()), self.readings.total
        if not len(self.readings.room):
            return Room(size, "the whole card, as the trace does not show what CUDA's context took", True)
        is_sampled = bool(len(self._analysis.trace.table("device_memory")))
        when = "what the run had of" if is_sampled else "worked out from what was free at the failure, on"
        return Room(size, f"{when} {f'a card of {format_bytes(total)}' if total else 'its card'}", not is_sampled)

    def under(self, limits: Changes, is_shared: bool = False) -> Room:
        """The tighter of the card and these limits, which are the main allocator's."""
        due = limits[limits["request"] <= self.decisive_request]
        limit = min(dict(due[["kind", "size"]].tolist()).values(), default=UNSET)
        if limit >= (self.on_card.bytes or UNSET):
            return self.on_card
        name = pool_name(self._analysis.trace.meta.pools[self._recorded[self.main].pool])
        more = (
            f", plus the {format_bytes(self._held_by_others)} of the other pools"
            if is_shared and self._held_by_others
            else ""
        )
        if self.main in self._estimated:
            return Room(
                limit, f"an estimate of the limit of {name}, from the request that it refused{more}", True, True
            )
        return Room(limit, f"the recorded limit of {name}{more}", False, True)

    def at_failure(self, request: int) -> Room:
        """What bounded this request of the window's. A later failure may be another allocator's."""
        until = RecordedRoom(self._recorded)
        until.failures, until.limits, until._estimated = np.array([request]), self.limits, self._estimated
        return until.under(until.main_limits)

    @property
    def context(self) -> int | None:
        """In whole MiB."""
        return self.readings.context and -(-self.readings.context // MIB) * MIB

    def of_size(self, card_bytes: int) -> Room:
        """On another card."""
        context, card = self.context, f"a card of {format_bytes(card_bytes)}"
        if context is None:
            return Room(card_bytes, f"all of {card}: the trace does not show CUDA's context, so leave room for it")
        source = f"{card}, less {format_bytes(context)} for CUDA's context and modules"
        if self.readings.is_shared:
            source += " (a guess, as other processes shared the recorded card)"
        return Room(max(card_bytes - context, 0), source, self.readings.is_shared)
