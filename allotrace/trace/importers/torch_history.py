"""One device's history in a PyTorch snapshot, made whole.

A snapshot holds the final state and the latest entries, of which whole kinds may have been skipped. This works
backwards to the state they start from, and then tells a story in which every block begins and ends once.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

from allotrace.trace.importers.torch_records import Entry
from allotrace.trace.schema import NONE, Flag

_TAKES: Final = ("segment_alloc", "segment_map")
_RETURNS: Final = ("segment_free", "segment_unmap")
_RANGES: Final = ("segment_map", "segment_unmap")
_FREES: Final = ("free_requested", "free_completed", "free")


@dataclass
class History:
    """The story's actions are alloc, free, defer, reclaim, oom, and the four that take and return segments."""

    segments: list[Entry] = field(default_factory=list)
    blocks: list[Entry] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    has_gaps: bool = False

    def cut_ranges(self, spend: Callable[[int], None]) -> None:
        """Cut an expandable segment's ranges at each other's ends, so that each piece is unmapped whole."""
        ranges = [entry for entry in self.segments + self.entries if entry.action in _RANGES]
        cuts = sorted({end for entry in ranges for end in (entry.address, entry.address + entry.size)})

        def pieces(entry: Entry) -> list[Entry]:
            if entry.action not in _RANGES:
                return [entry]
            span = range(bisect_left(cuts, entry.address), bisect_left(cuts, entry.address + entry.size))
            spend(len(span))
            return [entry._replace(address=cuts[k], size=cuts[k + 1] - cuts[k]) for k in span]

        if ranges:
            self.segments = [piece for entry in self.segments for piece in pieces(entry)]
            self.entries = [piece for entry in self.entries for piece in pieces(entry)]

    def start(self) -> list[Entry]:
        """The segments and blocks that are older than the first entry."""
        segments = {segment.address: segment for segment in self.segments}
        blocks = {block.address: block for block in self.blocks}
        # With `free_requested` skipped, the completion is all that is seen of a free.
        actions = {entry.action for entry in self.entries}
        requests_skipped = "alloc" in actions and "free_requested" not in actions
        frees_name_allocations = self._frees_name_allocations()
        for entry in reversed(self.entries):
            if entry.action == "alloc":
                blocks.pop(entry.address, None)
            elif entry.action in _FREES:
                pending = entry.action == "free_completed" and not requests_skipped
                stack = entry.stack if frees_name_allocations else NONE
                blocks[entry.address] = entry._replace(action="pending" if pending else "alloc", stack=stack)
            elif entry.action in _TAKES:
                segments.pop(entry.address, None)
            elif entry.action in _RETURNS:
                segments[entry.address] = entry._replace(action=_TAKES[_RETURNS.index(entry.action)], stack=NONE)
        story = sorted(segments.values())
        # Blocks that were already given up come first, where they cannot add to the peak.
        for block in sorted(blocks.values(), key=lambda block: (block.action != "pending", block.address)):
            story += [block._replace(action=action) for action in ("alloc", "defer")[: 1 + (block.action == "pending")]]
        return [_implied(entry, 0) for entry in story]

    def _frees_name_allocations(self) -> bool:
        """Where stacks were taken only for allocations, a free repeats its block's."""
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

    def story(self, start: list[Entry]) -> Iterator[Entry]:
        """What follows `start`, up to the final state."""
        segments = {entry.address: entry for entry in start if entry.action in _TAKES}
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
            elif action in _TAKES:
                segments[address] = entry
                yield entry
            elif action == "oom" or (action in _RETURNS and segments.pop(address, None) is not None):
                yield entry
        if self.segments:
            yield from self._catch_up(segments, live)

    def _catch_up(self, segments: dict[int, Entry], live: dict[int, Entry]) -> Iterator[Entry]:
        """What happened unrecorded between the last entry and the dump."""
        time = self.entries[-1].time if self.entries else 0
        final = {block.address: block for block in self.blocks if block.action == "alloc"}
        missed = [_implied(block, time, "free") for address, block in live.items() if address not in final]
        missed += [_implied(segment, time) for segment in self.segments if segment.address not in segments]
        missed += [_implied(block, time) for address, block in final.items() if address not in live]
        self.has_gaps |= bool(missed)
        yield from missed


def _implied(entry: Entry, time: int, action: str = "") -> Entry:
    return entry._replace(action=action or entry.action, time=time, flags=entry.flags | Flag.IMPLICIT.value)
