"""How far each pointer among a launch's arguments can be trusted, and whether the kernel writes through it."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.analysis.access.kernel_signatures import (
    SMALL_STRUCT,
    Direction,
    Entry,
    Slot,
    Trust,
    knows_torch_layouts,
    parameter_types,
    passes_real_operands,
    slot_of,
    writes_last_array,
)
from allotrace.analysis.model.blocks import Blocks
from allotrace.trace.chunks import pieces
from allotrace.trace.events import Mask
from allotrace.trace.schema import LIST_SHIFT, NONE, Flag, Op, PointerFlag
from allotrace.trace.trace import Trace

LARGEST_ELEMENT = 64
_FARTHEST_END = 3  # how many pointers may lie from a range's beginning to its end
_ENTRY_FLAGS = np.uint8(0x100 - PointerFlag.LISTED)  # that flag, and the bits above it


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
        is_launch = (events.op == Op.LAUNCH) & (events.result <= 0)
        self._is_kept = is_launch.take(pointers["row"]) & (blocks.pointee != NONE)
        pointers = pointers if self._is_kept.all() else pointers.compress(self._is_kept)
        self.row: NDArray[np.int32] = pointers["row"].copy()
        self.block: NDArray[np.int32] = blocks.pointee[self._is_kept]
        self.offset: NDArray[np.signedinteger[Any]] = np.empty(len(self), np.int64)
        self.is_live: Mask = np.empty(len(self), bool)
        self.is_vendor_kernel: Mask = np.empty(len(self), bool)
        is_plain, is_padding, keys = np.empty(len(self), bool), np.empty(len(self), bool), np.empty(len(self), np.int64)
        for part in pieces(len(self)):
            some, row, block = pointers[part], self.row[part].astype(np.intp), self.block[part].astype(np.intp)
            self.offset[part] = (some["address"] - blocks.address.take(block)).view(np.int64)
            self.is_live[part] = blocks.is_live(block, row)
            flags = events.flags.take(row) & np.uint32(Flag.VENDOR | Flag.TRUNCATED)
            self.is_vendor_kernel[part], is_plain[part] = flags & np.uint32(Flag.VENDOR) != 0, flags == 0
            is_padding[part] = self.offset[part] >= blocks.size.take(block)
            place = (events.label.take(row).astype(np.int64) << 16 | some["parameter"]) << 16 | some["offset"]
            keys[part] = place << 8 | some["flags"] & _ENTRY_FLAGS  # an entry in use is not the slot of a stale one
        slot, examples = factorize(keys)
        keys = keys[examples]
        if self.offset.view(np.uint64).max(initial=0) < 1 << 30:
            self.offset = self.offset.astype(np.int32)

        labels = [trace.labels[index] for index in events.label[self.row[examples]].tolist()]
        places = pointers[["parameter", "offset", "parameter_size", "flags"]][examples].tolist()
        known = knows_torch_layouts(trace.meta.versions)
        slots = [
            slot_of(name, parameter, offset, size, known, _entry(flags))
            for name, (parameter, offset, size, flags) in zip(labels, places, strict=True)
        ]
        columns = np.array(slots, np.uint8).reshape(-1, len(Slot._fields)).T
        trust, direction, is_exact, needs_start, is_indexed, is_dense, is_table = columns
        # In a large struct or a library's kernel, a slot that ever pointed at freed memory is more likely unused.
        may_be_unused = (trust == Trust.LIKELY) & (pointers["parameter_size"][examples] > SMALL_STRUCT)
        may_be_unused |= self.is_vendor_kernel[examples]
        is_solver = self.is_vendor_kernel[examples] & ~np.array([passes_real_operands(name) for name in labels], bool)
        was_stale = np.bincount(slot[~self.is_live], minlength=len(examples)) > 0
        is_unused = blocks.past.ever("unused slots", keys, may_be_unused & was_stale)
        trust = np.where(is_unused | is_solver, np.uint8(Trust.DOUBTFUL), trust)
        self.trust: NDArray[np.uint8] = trust.take(slot)
        self.direction: NDArray[np.uint8] = direction.take(slot)
        self.is_exact: Mask = is_exact.astype(bool).take(slot)
        self.is_operand: Mask = (is_exact | is_indexed).astype(bool).take(slot)
        """A known layout has an operand here, which holds elements and no pointers. If not exact, it is indexed."""
        self.is_dense: Mask = is_dense.astype(bool).take(slot)

        doubtful = (pointers["flags"] & np.uint8(PointerFlag.NOISY_SLOT) != 0) & ~self.is_operand
        doubtful |= (needs_start.astype(bool).take(slot) | self.is_vendor_kernel) & (self.offset != 0)
        doubtful |= is_padding
        self.trust[self.is_vendor_kernel] = np.minimum(self.trust[self.is_vendor_kernel], Trust.LIKELY)
        self.trust[doubtful] = Trust.DOUBTFUL
        self.trust[self._may_be_ends(trace, blocks, pointers, slot, keys)] = Trust.DOUBTFUL
        is_plain &= ~is_table.astype(bool).take(slot)
        self._find_writes(np.array([writes_last_array(name) for name in labels], bool), slot, is_plain)

    @property
    def index(self) -> NDArray[np.intp]:
        """Each one's place in the trace's pointers."""
        return np.flatnonzero(self._is_kept)

    @property
    def is_use(self) -> Mask:
        """Whether the launch uses the block. The other words may be stale, padding, or the end of another range."""
        return np.asarray(self.trust != np.uint8(Trust.DOUBTFUL))

    @cached_property
    def pointer_is_use(self) -> Mask:
        """`is_use` for each of the trace's pointers."""
        is_use = np.zeros(len(self._is_kept), bool)
        is_use[self._is_kept] = self.is_use
        return is_use

    def __len__(self) -> int:
        return len(self.row)

    def _may_be_ends(
        self, trace: Trace, blocks: Blocks, pointers: NDArray[Any], slot: NDArray[Any], keys: NDArray[Any]
    ) -> NDArray[Any]:
        """Pointers that may be the end of a range that an earlier argument begins.

        Pools pack blocks tightly, so the end of one is the start of the next. A launch that also has a length needs
        no end; nor is a slot an end if, in some other launch, it could not have been one.
        """
        events = trace.events
        is_candidate = self.is_use & ~self.is_operand
        is_candidate &= pointers["flags"] & np.uint8(PointerFlag.NOT_AN_END) == 0
        could_be = np.zeros(len(self), bool)
        for part in pieces(len(self), overlap=_FARTHEST_END):
            address, row = pointers["address"][part].copy(), self.row[part]
            room = blocks.size.take(self.block[part]) - self.offset[part]
            for gap in range(1, _FARTHEST_END + 1):
                spans = (address[gap:] - address[:-gap]).view(np.int64)
                rises = is_candidate[part][gap:] & (row[gap:] == row[:-gap]) & (address[gap:] > address[:-gap])
                begins = np.flatnonzero(rises & (spans <= room[:-gap]))
                ends, span = begins + gap + part.start, spans[begins]
                length = events.value[self.row[ends]]
                has_length = (length > 1) & (length <= span) & (span // LARGEST_ELEMENT <= length)
                could_be[ends[~has_length | self.is_vendor_kernel[ends]]] = True
        was_no_end = (
            np.bincount(slot[~could_be], minlength=len(keys)) > 0 if could_be.any() else np.ones(len(keys), bool)
        )
        always_could_be = ~blocks.past.ever("slots that are no ends", keys, was_no_end)
        if not could_be.any():
            return np.zeros(0, np.intp)
        ends = np.flatnonzero(could_be)
        ends = ends[always_could_be[slot[ends]] | self.is_vendor_kernel[ends] | ~self.is_live[ends]]
        # The two ends of a range have one type.
        _, examples, group = np.unique(slot[ends], return_index=True, return_inverse=True)
        alike = []
        for end in ends[examples].tolist():
            types, parameter = parameter_types(trace.label(self.row[end])), int(pointers["parameter"][end])
            whole = pointers["parameter_size"][end] == 8 and parameter < len(types) and not self.is_vendor_kernel[end]
            alike.append(not whole or types[parameter] in types[:parameter])
        return np.asarray(ends[np.array(alike, bool)[group]])

    def _find_writes(self, last_is_output: Mask, slot: NDArray[np.int32], is_plain: Mask) -> None:
        """`last_is_output` is by slot."""
        if last_is_output.any():
            is_last = self.is_exact.copy()
            is_last[self.is_exact] = _changes(self.row[self.is_exact])[1:]
            is_array = last_is_output.take(slot) & self.is_exact
            self.direction[is_array] = Direction.READ
            self.direction[is_array & is_last] = Direction.WRITE

        # A kernel that could write nothing else must write this.
        is_sole = self.direction != np.uint8(Direction.READ)
        changes = _changes(self.row[is_sole])
        is_sole[is_sole] = changes[:-1] & changes[1:]
        self.direction[is_sole & is_plain & (self.trust == np.uint8(Trust.SURE))] = Direction.WRITE


def _entry(flags: int) -> Entry | None:
    return Entry(flags >> LIST_SHIFT, bool(flags & PointerFlag.RESUMED)) if flags & PointerFlag.LISTED else None


def _changes(rows: NDArray[np.int32]) -> Mask:
    """For each gap between neighbours, and for both ends, whether a launch begins or ends there."""
    changes = np.ones(len(rows) + 1, bool)
    np.not_equal(rows[1:], rows[:-1], out=changes[1:-1])
    return changes
