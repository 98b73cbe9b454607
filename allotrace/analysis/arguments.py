"""How far each pointer among a launch's arguments can be trusted, and whether the kernel writes through it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.analysis.blocks import Blocks
from allotrace.analysis.conventions import (
    SMALL_STRUCT,
    Direction,
    Trust,
    parameter_types,
    passes_real_operands,
    slot_of,
    writes_last_array,
)
from allotrace.trace.events import Mask
from allotrace.trace.model import Trace
from allotrace.trace.schema import NONE, Flag, Op, PointerFlag

LARGEST_ELEMENT = 64


def factorize(keys: NDArray[np.int64]) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """A code for each key, and the index of one example of each code. Hashing beats np.unique's sort many times."""
    codes = pc.dictionary_encode(keys, memory_pool=pa.system_memory_pool()).indices.to_numpy()
    examples = np.zeros(codes.max(initial=-1) + 1, np.intp)
    examples[codes] = np.arange(len(codes), dtype=np.int32)
    return codes, examples


class Arguments:
    """Columns with an entry for each pointer that a launch was given and that points into a known block."""

    def __init__(self, trace: Trace, blocks: Blocks) -> None:
        events, pointers = trace.events, trace.pointers
        self._is_kept = ((events.op == Op.LAUNCH) & (events.result <= 0))[pointers["row"]] & (blocks.pointee != NONE)
        pointers = pointers if self._is_kept.all() else pointers.compress(self._is_kept)
        self.row: NDArray[np.int32] = pointers["row"].copy()
        self.block: NDArray[np.int32] = blocks.pointee[self._is_kept]
        self.offset: NDArray[np.signedinteger[Any]] = (pointers["address"] - blocks.address[self.block]).view(np.int64)
        if self.offset.view(np.uint64).max(initial=0) < 1 << 30:
            self.offset = self.offset.astype(np.int32)
        self.is_live: Mask = blocks.is_live(self.block, self.row)
        self.is_vendors: Mask = events.has(Flag.VENDOR, self.row)

        label = events.label[self.row]
        keys = label.astype(np.int64)
        for part in ("parameter", "offset"):
            keys <<= 16
            keys |= pointers[part]
        slot, examples = factorize(keys)
        del keys
        labels = [trace.labels[index] for index in label[examples].tolist()]
        places = pointers[["parameter", "offset", "parameter_size"]][examples].tolist()
        slots = np.array([slot_of(name, *place) for name, place in zip(labels, places, strict=True)], np.uint8)
        trust, direction, is_exact, needs_start = slots.reshape(-1, 4).T
        # In a large struct or a library's kernel, a slot that ever pointed at freed memory is more likely unused.
        is_loose = (trust == Trust.LIKELY) & (pointers["parameter_size"][examples] > SMALL_STRUCT)
        is_loose |= self.is_vendors[examples]
        is_solvers = self.is_vendors[examples] & ~np.array([passes_real_operands(name) for name in labels], bool)
        was_stale = np.bincount(slot[~self.is_live], minlength=len(examples)) > 0
        self.trust: NDArray[np.uint8] = np.where(is_loose & was_stale | is_solvers, np.uint8(Trust.DOUBTFUL), trust)[
            slot
        ]
        self.direction: NDArray[np.uint8] = direction[slot]
        self.is_exact: Mask = is_exact.astype(bool)[slot]

        doubtful = (pointers["flags"] & np.uint8(PointerFlag.NOISY_SLOT) != 0) & ~self.is_exact
        doubtful |= (needs_start.astype(bool)[slot] | self.is_vendors) & (self.offset != 0)
        doubtful |= self.offset >= blocks.size[self.block]  # in the pool's padding
        self.trust[self.is_vendors] = np.minimum(self.trust[self.is_vendors], Trust.LIKELY)
        self.trust[doubtful] = Trust.DOUBTFUL
        self.trust[self._may_be_ends(trace, blocks, pointers, slot)] = Trust.DOUBTFUL
        self._find_writes(np.array([writes_last_array(name) for name in labels], bool)[slot], events.flags[self.row])

    @property
    def index(self) -> NDArray[np.intp]:
        """Each one's place in the trace's pointers."""
        return np.flatnonzero(self._is_kept)

    def __len__(self) -> int:
        return len(self.row)

    def _may_be_ends(self, trace: Trace, blocks: Blocks, pointers: NDArray[Any], slot: NDArray[Any]) -> NDArray[Any]:
        """Pointers that may be the end of a range that an earlier argument begins.

        Pools pack blocks tightly, so the end of one is the start of the next. A launch that also has a length needs
        no end; nor is a slot an end if, in some other launch, it could not have been one.
        """
        address, events = pointers["address"], trace.events
        is_open = (self.trust != Trust.DOUBTFUL) & ~self.is_exact
        is_open &= pointers["flags"] & np.uint8(PointerFlag.NOT_AN_END) == 0
        could_be = np.zeros(len(self), bool)
        for gap in (1, 2, 3):
            rises = is_open[gap:] & (self.row[gap:] == self.row[:-gap]) & (address[gap:] > address[:-gap])
            ends = np.flatnonzero(rises) + gap
            begins = ends - gap
            span = (address[ends] - address[begins]).view(np.int64)
            within = span <= blocks.size[self.block[begins]] - self.offset[begins]
            ends, begins, span = ends[within], begins[within], span[within]
            length = events.value[self.row[ends]]
            has_length = (length > 0) & (length <= span) & (span // LARGEST_ELEMENT <= length) & (length > 1)
            could_be[ends[~has_length | self.is_vendors[ends]]] = True
        count = int(slot.max(initial=-1)) + 1
        is_never_otherwise = np.bincount(slot[~could_be], minlength=count) == 0
        ends = np.flatnonzero(could_be)
        ends = ends[is_never_otherwise[slot[ends]] | self.is_vendors[ends] | ~self.is_live[ends]]
        # The two ends of a range have one type.
        _, examples, group = np.unique(slot[ends], return_index=True, return_inverse=True)
        alike = []
        for end in ends[examples].tolist():
            types, parameter = parameter_types(trace.label(self.row[end])), int(pointers["parameter"][end])
            whole = pointers["parameter_size"][end] == 8 and parameter < len(types) and not self.is_vendors[end]
            alike.append(not whole or types[parameter] in types[:parameter])
        return np.asarray(ends[np.array(alike, bool)[group]])

    def _find_writes(self, last_is_output: Mask, flags: NDArray[np.uint32]) -> None:
        if not len(self):
            return
        starts = np.flatnonzero(np.diff(self.row, prepend=-1))
        counts = np.diff(starts, append=len(self))
        position = np.where(self.is_exact, np.arange(len(self), dtype=np.int32), -1)
        is_last = np.repeat(np.maximum.reduceat(position, starts), counts) == position
        self.direction[last_is_output & self.is_exact] = Direction.READ
        self.direction[last_is_output & self.is_exact & is_last] = Direction.WRITE

        # A kernel that could write nothing else must write this.
        writable = self.direction != Direction.READ
        is_sole = np.repeat(np.add.reduceat(writable, starts, dtype=np.int32), counts) == 1
        is_plain = flags & np.uint32(Flag.VENDOR | Flag.TRUNCATED) == 0
        self.direction[writable & is_sole & is_plain & (self.trust == Trust.SURE)] = Direction.WRITE
