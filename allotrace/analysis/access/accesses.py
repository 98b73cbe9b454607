"""The uses of live blocks that are certain enough to prove a race with."""

from enum import IntEnum
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.copy_ranges import CopyRanges
from allotrace.analysis.access.first_writes import FirstWrites
from allotrace.analysis.access.indirect_pointers import IndirectPointers
from allotrace.analysis.access.kernel_arguments import Arguments
from allotrace.analysis.access.kernel_signatures import Direction, Trust
from allotrace.analysis.access.observed_writes import ObservedWrites
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.native.bridge import return_freed_memory
from allotrace.native.heap import untouched_zeros
from allotrace.native.layout import BLOCK_ID, INDEX, ROW, record
from allotrace.trace.chunks import pieces
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.schema import NONE, Flag, Memory, Op


class Reach(IntEnum):
    """What is known of the bytes that an access touches. native/engine/overlap.cpp says which pairs overlap."""

    RANGE = 0
    WHOLE_RANGE = 1  # a range that holds every byte of the block that anything is known to touch
    EXACT = 2  # by its framework's convention, the kernel touches the byte pointed at, or all of a whole tensor
    INDEXED = 3  # it touches some of the bytes from the pointer to the block's end, which its data choose
    COVERING = 4  # the launch has a thread and a count for every element of the block
    BASE = 5  # a pointer to the block's start, to which the kernel may add any offset
    SLICED_BASE = 6  # the same, where the program is seen to work on the block in parts
    INTERIOR = 7  # a pointer into the block
    UNKNOWN = 8  # it uses the block, at bytes that we do not know


class Basis(IntEnum):
    """How an access is known."""

    CALL = 0  # from the call's arguments
    REPLACED = 1  # likewise, of a captured kernel; but only for the launches of its graph that were not watched
    SEEN = 2  # a watched kernel touched all of these bytes. On a captured row, it did in the first watched launch
    SEEN_IN_PART = 3  # it touched some of them


ACCESS: Final = record(
    "Access",
    row=ROW,
    block=BLOCK_ID,
    start="u8",
    end="u8",
    stride=INDEX,  # of its STRIDES record; NONE for a flat range
    reach=Reach,
    writes="?",
    trust=Trust,
    basis=Basis,
)


TOUCHED_END, SLICED = REACH_FACTS = "touched ends", "sliced blocks"
"""What is known of a block from its whole life. It decides an access's reach, and so only data races rest on it."""


def find_accesses(
    events: Events,
    blocks: Blocks,
    is_opaque: Mask,
    ranges: CopyRanges,
    arguments: Arguments,
    uploads: IndirectPointers,
    first_writes: FirstWrites,
    elements: NDArray[np.int64],
) -> NDArray[np.void]:
    """An ACCESS table of the new rows, sorted by row. `elements` is by block, and NONE where it is not known."""
    is_seen, past = ~is_opaque, blocks.past
    eager = ranges.is_source & events.has(Flag.EAGER_SOURCE, ranges.row)
    sides = np.flatnonzero(ranges.is_access & ranges.is_live & is_seen[ranges.block] & ~eager)
    words = arguments.is_use & arguments.is_live & is_seen.take(arguments.block)
    reached = np.flatnonzero(uploads.is_live & ~uploads.may_be_repointed & is_seen[uploads.block])
    sides, reached = sides[ranges.row[sides] >= past.first_new], reached[uploads.row[reached] >= past.first_new]
    words[: np.searchsorted(arguments.row, np.int32(past.first_new))] = False

    touched_end = np.zeros(len(blocks), np.int64)
    np.maximum.at(touched_end, ranges.block[sides], ranges.end[sides])
    inner = np.flatnonzero(words & (arguments.offset > 0))
    np.maximum.at(touched_end, arguments.block[inner], arguments.offset[inner].astype(np.int64) + 1)
    touched_end = past.highest_ever(TOUCHED_END, touched_end, blocks.alloc)
    holds_all = (ranges.offset[sides] == 0) & (ranges.end[sides] >= touched_end[ranges.block[sides]])
    del touched_end
    is_sliced = np.zeros(len(blocks), bool)
    is_sliced[ranges.block[sides[ranges.offset[sides] > 0]]] = is_sliced[arguments.block[inner]] = True
    is_sliced = past.highest_ever(SLICED, is_sliced, blocks.alloc)

    at_sides, at_words, at_reached = _merged(ranges.row[sides], arguments.row[words], uploads.row[reached])
    if (count := len(at_sides) + len(at_words) + len(at_reached)) > 1 << 20:
        return_freed_memory()
    # A heap that is being reused seldom has a gap for so large a table, and would grow by one each time.
    table = untouched_zeros(count, ACCESS) if count > 1 << 20 else np.empty(count, ACCESS)

    def fill(at: NDArray[Any], block: NDArray[Any], offset: Any, end: Any, **columns: Any) -> None:
        base = blocks.address.take(block).view(np.int64)
        records = np.zeros(len(at), ACCESS)
        for name, values in ({"block": block, "start": base + offset, "end": base + end} | columns).items():
            records[name] = values
        table.put(at, records)

    block, offset, end, stride = (column[sides] for column in (ranges.block, ranges.offset, ranges.end, ranges.stride))
    is_whole = holds_all & ((stride == NONE) | ~is_sliced[block])
    reach = np.where(is_whole, Reach.WHOLE_RANGE, Reach.RANGE)
    row, writes = ranges.row[sides], ~ranges.is_source[sides]
    fill(at_sides, block, offset, end, row=row, stride=stride, reach=reach, writes=writes, trust=Trust.SURE)

    # The first thing to touch fresh device memory must write it.
    fresh_until = np.where(blocks.memory == Memory.DEVICE, first_writes.untouched_until, NONE)
    # In pieces, because the temporaries for all words at once are three times the size of the table.
    for part in pieces(len(words)):
        some = part if words[part].all() else np.flatnonzero(words[part]) + part.start
        row, block = arguments.row[some], arguments.block[some].astype(np.intp)  # the fastest indices
        at, at_words = at_words[: len(row)], at_words[len(row) :]
        offset, direction, trust = arguments.offset[some], arguments.direction[some], arguments.trust[some]
        is_first = fresh_until.take(block) >= row
        writes = (direction == np.uint8(Direction.WRITE)) | (direction == np.uint8(Direction.UNKNOWN)) & is_first
        reach = _reach_of_arguments(events, blocks, arguments, some, block, is_sliced.take(block))
        is_whole = arguments.is_dense[some] & (offset == 0)
        is_whole[is_whole] = events.value[row[is_whole]] == elements[block[is_whole]]
        end = np.where(is_whole | (reach == np.uint8(Reach.INDEXED)), blocks.size.take(block), offset + 1)
        fill(at, block, offset, end, row=row, stride=NONE, reach=reach, writes=writes, trust=trust)

    row, block = uploads.row[reached], uploads.block[reached]
    fill(at_reached, block, 0, 1, row=row, stride=NONE, reach=Reach.UNKNOWN, writes=False, trust=Trust.LIKELY)
    return table


def _merged(sides: Rows, words: Rows, reached: Rows) -> tuple[Rows, Rows, Rows]:
    """Where the entries of three rising lists of rows stand in one. Words are too many to search for."""
    at_sides = np.arange(len(sides)) + np.searchsorted(words, sides) + np.searchsorted(reached, sides)
    at_reached = np.arange(len(reached)) + np.searchsorted(sides, reached, "right")
    at_reached += np.searchsorted(words, reached, "right")
    is_word = np.ones(len(sides) + len(words) + len(reached), bool)
    is_word[at_sides] = is_word[at_reached] = False
    return at_sides, np.flatnonzero(is_word).astype(np.int32), at_reached


def with_observed(
    table: NDArray[np.void], events: Events, blocks: Blocks, is_opaque: Mask, seen: ObservedWrites
) -> NDArray[np.void]:
    """Adds what a deep recording saw: the host's own accesses, and the bytes that kernels changed."""
    host = events.where(Op.HOST_READ, Op.HOST_WRITE)
    host = host[blocks.target[host] != NONE]
    dense = events.size[seen.wrote] > 0
    notes = np.concatenate([host, seen.wrote[dense]])
    more = np.zeros(len(notes), ACCESS)
    more["row"] = np.concatenate([host, seen.writer[dense]])
    more["block"] = np.concatenate([blocks.target[host], seen.written_block[dense]])
    more["start"], more["end"] = events.address[notes], events.address[notes] + events.size[notes]
    more["stride"], more["trust"], more["writes"] = NONE, Trust.SURE, events.op[notes] != Op.HOST_READ
    more["reach"] = np.where(events.size[notes] == blocks.size[more["block"]] & ~3, Reach.WHOLE_RANGE, Reach.RANGE)
    more = more[blocks.is_live(more["block"], more["row"]) & ~is_opaque[more["block"]]]

    # A launch that changed only scattered words wrote through its pointer, if it has just one into that block.
    keys = pair_keys(table["row"], table["block"])
    changed = np.flatnonzero(np.isin(keys, pair_keys(seen.writer[~dense], seen.written_block[~dense])))
    _, first, counts = np.unique(keys[changed], return_index=True, return_counts=True)
    table["writes"][changed[first[counts == 1]]] = True
    table = np.concatenate([table, more])
    return table[np.argsort(table["row"], kind="stable")]


def _reach_of_arguments(
    events: Events, blocks: Blocks, arguments: Arguments, words: Rows | slice, block: Rows, is_sliced: Mask
) -> NDArray[np.uint8]:
    reach, row = np.where(is_sliced, np.uint8(Reach.SLICED_BASE), np.uint8(Reach.BASE)), arguments.row[words]
    size, count = blocks.size.take(block), events.value.take(row)
    # Eight bytes an element is left out: half a block of floats looks the same.
    fits = (size == count) | (size == 2 * count) | (size == 4 * count)
    covers = np.flatnonzero(fits & ~is_sliced & ~arguments.is_vendor_kernel[words])
    covers = covers[events.size[row[covers]] >= count[covers].astype(np.uint64)]
    reach[covers] = Reach.COVERING
    reach[arguments.offset[words] > 0] = Reach.INTERIOR
    reach[arguments.is_operand[words]] = Reach.INDEXED
    reach[arguments.is_exact[words]] = Reach.EXACT
    return reach
