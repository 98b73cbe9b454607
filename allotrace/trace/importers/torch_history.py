"""One device's history in a PyTorch snapshot, with its gaps filled.

A snapshot holds the final state and the latest entries, of which whole kinds may have been skipped. This works
backwards to the state before the first entry, and then yields entries in which every block begins and ends once.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

from allotrace.trace.importers.torch_records import DEFAULT_POOL, Entry
from allotrace.trace.schema import NONE, Flag

_SEGMENT_ALLOCS: Final = ("segment_alloc", "segment_map")
_SEGMENT_FREES: Final = ("segment_free", "segment_unmap")
_MAPPINGS: Final = ("segment_map", "segment_unmap")
_FREES: Final = ("free_requested", "free_completed", "free")


@dataclass
class History:
    """Yields the actions alloc, free, defer, reclaim and oom, and the four that allocate and free segments."""

    segments: list[Entry] = field(default_factory=list)
    blocks: list[Entry] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    has_gaps: bool = False

    def split_mappings(self, charge: Callable[[int], None]) -> None:
        """Cut an expandable segment's ranges at each other's ends, so that each piece is unmapped whole."""
        ranges = [entry for entry in self.segments + self.entries if entry.action in _MAPPINGS]
        cuts = sorted({end for entry in ranges for end in (entry.address, entry.address + entry.size)})

        def pieces(entry: Entry) -> list[Entry]:
            if entry.action not in _MAPPINGS:
                return [entry]
            span = range(bisect_left(cuts, entry.address), bisect_left(cuts, entry.address + entry.size))
            charge(len(span))
            return [entry._replace(address=cuts[k], size=cuts[k + 1] - cuts[k]) for k in span]

        if ranges:
            self.segments = [piece for entry in self.segments for piece in pieces(entry)]
            self.entries = [piece for entry in self.entries for piece in pieces(entry)]

    def name_private_pools(self) -> None:
        """Older releases name a pool only on its final segments. What happened in one since it was made is its too."""
        private = [segment for segment in self.segments if segment.private_pool != DEFAULT_POOL]
        private.sort(key=lambda segment: segment.address)
        starts, unmade = [segment.address for segment in private], set()
        for index in reversed(range(len(self.entries) if private else 0)):
            entry = self.entries[index]
            segment = private[place := bisect_right(starts, entry.address) - 1]
            if place not in unmade and segment.address <= entry.address < segment.address + segment.size:
                self.entries[index] = entry._replace(private_pool=segment.private_pool)
                if entry.action in _SEGMENT_ALLOCS:
                    unmade.add(place)

    def initial_entries(self) -> list[Entry]:
        """The segments and blocks that are older than the first entry."""
        segments = {segment.address: segment for segment in self.segments}
        blocks = {block.address: block for block in self.blocks}
        # With `free_requested` skipped, the completion is all that is seen of a free.
        actions = {entry.action for entry in self.entries}
        requests_skipped = "alloc" in actions and "free_requested" not in actions
        frees_repeat_stacks = self._frees_repeat_stacks()
        for entry in reversed(self.entries):
            if entry.action == "alloc":
                blocks.pop(entry.address, None)
            elif entry.action in _FREES:
                pending = entry.action == "free_completed" and not requests_skipped
                stack = entry.stack if frees_repeat_stacks else NONE
                blocks[entry.address] = entry._replace(action="pending" if pending else "alloc", stack=stack)
            elif entry.action in _SEGMENT_ALLOCS:
                segments.pop(entry.address, None)
            elif entry.action in _SEGMENT_FREES:
                segments[entry.address] = entry._replace(
                    action=_SEGMENT_ALLOCS[_SEGMENT_FREES.index(entry.action)], stack=NONE
                )
        entries = sorted(segments.values(), key=lambda segment: (segment.action, segment.address))
        # Blocks that were already given up come first, where they cannot add to the peak.
        for block in sorted(blocks.values(), key=lambda block: (block.action != "pending", block.address)):
            entries.append(block._replace(action="alloc"))
            if block.action == "pending":
                entries.append(block._replace(action="defer"))
        return [_implied(entry, 0) for entry in entries]

    def _frees_repeat_stacks(self) -> bool:
        """Whether each free has its allocation's stack, as when PyTorch took stacks only for allocations."""
        allocated: dict[int, int] = {}
        pairs = 0
        for entry in self.entries:
            if entry.action == "alloc":
                allocated[entry.address] = entry.stack
            elif entry.action in _FREES and entry.address in allocated:
                if allocated.pop(entry.address) != entry.stack:
                    return False
                pairs += 1
        return pairs > 0

    def later_entries(self, start: list[Entry]) -> Iterator[Entry]:
        """The entries that lead from the initial ones, `start`, to the final state."""
        segments = {entry.address: entry for entry in start if entry.action in _SEGMENT_ALLOCS}
        pending = {entry.address: entry for entry in start if entry.action == "defer"}
        live = {entry.address: entry for entry in start if entry.action == "alloc" and entry.address not in pending}
        completes = any(entry.action == "free_completed" for entry in self.entries)
        for entry, following in zip(self.entries, [*self.entries[1:], None], strict=False):
            action, address = entry[:2]
            if action == "alloc":
                if unfreed := live.get(address):
                    self.has_gaps = True
                    yield _implied(unfreed, entry.time, "free")
                if unreclaimed := pending.pop(address, None):
                    yield _implied(unreclaimed, entry.time, "reclaim")
                live[address] = entry
                yield entry
            elif action in _FREES and (block := live.pop(address, None)):
                at_once = following is not None and following[:2] == ("free_completed", address)
                deferred = action == "free_requested" and completes and not at_once
                freed = entry._replace(action="defer" if deferred else "free", size=block.size, stream=block.stream)
                if deferred:
                    pending[address] = freed
                yield freed
            elif action == "free_completed":
                if block := pending.pop(address, None):
                    yield entry._replace(action="reclaim", size=block.size, stream=block.stream)
            elif action in _FREES:
                self.has_gaps = True
            elif action in _SEGMENT_ALLOCS:
                segments[address] = entry
                yield entry
            elif action == "oom" or (action in _SEGMENT_FREES and segments.pop(address, None) is not None):
                yield entry
        if self.segments:
            yield from self._unrecorded_entries(segments, live)

    def _unrecorded_entries(self, segments: dict[int, Entry], live: dict[int, Entry]) -> Iterator[Entry]:
        """Entries for the changes between the last recorded entry and the final state."""
        time = self.entries[-1].time if self.entries else 0
        final = {block.address: block for block in self.blocks if block.action == "alloc"}
        missed = [_implied(block, time, "free") for address, block in live.items() if address not in final]
        missed += [_implied(segment, time) for segment in self.segments if segment.address not in segments]
        missed += [_implied(block, time) for address, block in final.items() if address not in live]
        self.has_gaps |= bool(missed)
        yield from missed


def _implied(entry: Entry, time: int, action: str = "") -> Entry:
    return entry._replace(action=action or entry.action, time=time, flags=entry.flags | Flag.IMPLICIT.value)
