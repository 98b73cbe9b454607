"""A watched kernel leaves the blocks that it was given, or follows a pointer to a block that has gone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.findings.finding import Finding, Severity
from allotrace.analysis.rules import use_after_free
from allotrace.analysis.rules._witness import kernel_of, launch_ops, with_kernel_lines, witness
from allotrace.trace.events import Rows
from allotrace.trace.ids import BlockId
from allotrace.trace.schema import NONE, Flag, Footprint, Memory, Watch
from allotrace.trace.trace import span_of
from allotrace.units import format_bytes

AT_END = True  # only a trace that is held whole has footprints
KIND: Final = "out-of-bounds"
FIX: Final = "mask the access or bound its index; check the grid's size, and any offset that is worked out in 32 bits"
ALIGNMENT: Final = 256  # no allocator puts a block in another's last 256 bytes
PADDING: Final = 512  # PyTorch and CuPy round sizes up to this
MAPPING: Final = 2 << 20  # cudaMalloc maps at least this much


def find(analysis: Analysis) -> Iterator[Finding]:
    if not analysis.has_footprints:
        return
    seen = analysis.footprints
    # A kernel that is not the program's own is not asked for its pointers, so a live block is its to use.
    is_led = seen.has(Footprint.POINTED_AT) | seen.watch_has(Watch.READ_FOREIGN)
    is_led |= np.isin(seen.block, analysis.uploads.carried_block)
    is_use = (seen.block != NONE) & (is_led | ~seen.watch_has(Watch.OWN) & ~seen.has(Footprint.WRITE))
    strays = np.flatnonzero(seen.has(Footprint.STRAY) & ~is_use)
    table, block = seen.table[strays], seen.block[strays]
    reach = np.log2(table["end"] - table["start"]).astype(int)
    by = analysis.events.label[seen.kernel_row[strays]], table["pc"], table["flags"], reach, block == NONE
    found: dict[tuple[int, int, str], Finding] = {}
    for index, count in analysis.repeats(seen.kernel_row[strays], by=(*by, seen.offset[strays] < PADDING)):
        stray = _Stray(analysis, int(strays[index]), bool(is_led[strays[index]]), count)
        if finding := stray.in_a_gap() if block[index] == NONE else stray.in_a_block():
            # One overrun shows once for each instruction and place. The gravest, and then one with a victim, tells it.
            key = stray.row, stray.kernel_row, finding.kind
            found[key] = max(found.get(key, finding), finding, key=_gravity)
    yield from found.values()
    yield from _overruns_into_arguments(analysis)


def _gravity(finding: Finding) -> tuple[int, bool, int]:
    return -list(Severity).index(finding.severity), finding.ops[0].role == "write", len(finding.blocks)


class _Stray:
    def __init__(self, analysis: Analysis, index: int, is_led: bool, count: int) -> None:
        """`is_led`: the kernel had, or may have had, a pointer to that place."""
        self.analysis, self.index, self.is_led, self.count = analysis, index, is_led, count
        self.blocks, self.seen = analysis.blocks, analysis.footprints
        record = self.seen.table[index]
        self.start, self.end = int(record["start"]), int(record["end"])
        self.row, self.kernel_row = int(self.seen.row[index]), int(self.seen.kernel_row[index])
        self.writes, self.is_vendor = bool(record["flags"] & Footprint.WRITE), bool(self.seen.is_vendor[index])
        self.is_own, self.is_unfinished = (bool(self.seen.watch_has(f)[index]) for f in (Watch.OWN, Watch.UNFINISHED))

    def _bounds(self, block: int) -> tuple[int, int]:
        start = int(self.blocks.address[block])
        return start, start + int(self.blocks.size[block])

    def _distance(self, block: int) -> int:
        start, end = self._bounds(block)
        return max(self.start - end, start - self.end)

    @cached_property
    def _ranges(self) -> Rows:
        """The launch's accesses to the blocks that it had a pointer to."""
        seen, some = self.seen, self.seen.of_launch(self.index)
        flags = seen.table["flags"][some]
        is_wild = self.is_own & (flags & np.uint16(Footprint.STRAY | Footprint.POINTED_AT) == Footprint.STRAY)
        return np.asarray(some[seen.is_range[some] & ~is_wild & (seen.block[some] != seen.block[self.index])])

    @cached_property
    def _same_code(self) -> Rows:
        """Those of them that the same instruction or line made."""
        own, others = self.seen.table[self.index], self.seen.table[self._ranges]
        return np.asarray(
            self._ranges[(others["pc"] == own["pc"]) | (others["line"] == own["line"]) & (own["line"] > 0)]
        )

    @cached_property
    def _home(self) -> BlockId:
        """The block that was meant: one that the access borders on, or that the same code used, or the nearest."""
        seen, trace, ranges = self.seen, self.analysis.trace, self._ranges
        given = self.blocks.pointee[span_of(trace.pointers, self.kernel_row, self.kernel_row + 1)]
        given = given[given != NONE]
        given = given[self.blocks.is_live(given, self.kernel_row) & ~self.blocks.is_slab[given]]
        same_way = ranges[(seen.table["flags"][ranges] & np.uint16(Footprint.WRITE) != 0) == self.writes]
        choices = np.intersect1d(self._same_code, same_way), same_way
        everything = [block for block in (*seen.block[ranges], *given) if block != seen.block[self.index]]
        near = [block for block in everything if self._distance(block) < PADDING]
        in_padding = [block for block in near if self._is_in_padding(block)]
        likely = [[block for block in seen.block[some] if block in near] for some in choices]
        for candidates in (in_padding, *likely, *(list(seen.block[some]) for some in choices), everything):
            if candidates:
                return BlockId(min(candidates, key=self._distance))
        return BlockId(NONE)

    def _is_in_padding(self, block: int) -> bool:
        end = self._bounds(block)[1]
        return end <= self.start < end + -end % ALIGNMENT

    @cached_property
    def _runs_on(self) -> bool:
        """Whether it goes on from where the kernel's accesses reached an end of their block."""
        if (home := self._home) == NONE or self._distance(home) >= PADDING:
            return False
        own = self._ranges[self.seen.block[self._ranges] == home]
        is_past = self.start >= self._bounds(home)[1]
        short = self.blocks.size[home] - self.seen.end[own] if is_past else self.seen.offset[own]
        return bool((short < PADDING).any())

    @property
    def _continues(self) -> bool:
        """Whether it runs on, and by the same code."""
        return self._runs_on and self._home in self.seen.block[self._same_code]

    def _is_a_piece(self, block: int) -> bool:
        """Neighbouring mappings and registrations make one range."""
        is_mapping = self.analysis.events.has(Flag.VIRTUAL | Flag.EXTERNAL, self.blocks.alloc[block])
        return bool(is_mapping or self.blocks.memory[block] == Memory.REGISTERED)

    def in_a_block(self) -> Finding | None:
        victim = BlockId(self.seen.block[self.index])
        if self._home == NONE or self._is_a_piece(victim) or self.analysis.ownership.is_opaque[victim]:
            return None
        if self._was_given_the_end_of(victim):
            return None
        if self.is_own:
            return self._overrun(Severity.ERROR if self.writes or self._runs_on else Severity.WARNING, victim)
        is_partly_written = self.end - self.start < self.blocks.size[victim]
        return self._overrun(Severity.WARNING, victim) if self._continues and is_partly_written else None

    def _was_given_the_end_of(self, block: BlockId) -> bool:
        """That is the start of the next block too, so it takes a pointer that the kernel did not use for the next."""
        end, pointers = self._bounds(block)[1], self.analysis.trace.pointers
        count = np.count_nonzero(pointers["address"][span_of(pointers, self.kernel_row, self.kernel_row + 1)] == end)
        return bool(count > (self.blocks.address[self.seen.block[self._ranges]] == end).any())

    def in_a_gap(self) -> Finding | None:
        analysis, blocks, home = self.analysis, self.blocks, self._home
        # The pointer that leads there may only be the end of a range.
        if (self.is_own and self._continues) or (home != NONE and self._is_in_padding(home)):
            return self._overrun(self._severity())
        offsets = np.uint64(self.start) - blocks.address
        holders = np.flatnonzero((offsets < blocks.size.view(np.uint64)) & (blocks.alloc < self.row))
        is_live = blocks.is_live(holders, self.row)
        if (is_live & ~blocks.is_slab[holders]).any():
            return None  # another thread's call came between ours and the launch
        last = holders[~is_live & ~blocks.is_slab[holders]][-1:]
        if len(last) and (self.is_led or not (self.is_own or self._runs_on)):
            return self._use_after_free(BlockId(last[0]))
        if self.is_unfinished and not is_live.any():
            has_faulted = analysis.first_fault < len(analysis.events)
            return (
                self._overrun(Severity.ERROR, detail="No memory is there, so the access faults.")
                if has_faulted
                else None
            )
        # What a pointer leads to may be older than the recording, or the host's own.
        if home == NONE or self.is_led or not (self.is_own or analysis.trace.meta.from_start):
            return None
        if self._runs_on or is_live.any():
            return self._overrun(self._severity(), detail="Those bytes are free in the pool." * bool(is_live.any()))
        return self._overrun(Severity.WARNING) if self.is_own and self._distance(home) < MAPPING else None

    def _severity(self) -> Severity:
        """Libraries read past the end on purpose, where they know that an allocator pads."""
        if self.is_own:
            return Severity.ERROR
        is_far = not self.is_vendor and self.end > self._bounds(self._home)[1] + PADDING
        return Severity.WARNING if self.writes or is_far else Severity.NOTE

    def _use_after_free(self, block: BlockId) -> Finding | None:
        analysis = self.analysis
        is_captured = analysis.order.capture[self.blocks.alloc[block]] != NONE
        if is_captured or not use_after_free.is_checked(analysis, np.array([block]))[0]:
            return None
        severity = Severity.NOTE if self.is_vendor and not self.writes else Severity.WARNING
        if self.seen.table["flags"][self.index] & Footprint.POINTED_AT and not self.is_vendor:
            severity = Severity.ERROR
        message = f"kernel {self._does()} {analysis.describe_block(block)} after it was freed"
        ops = [*launch_ops(analysis, self.index, "use"), ("free", self.blocks.free[block])]
        details = (witness(analysis, self.index, block),)
        finding = analysis.finding(
            use_after_free.KIND, severity, message, use_after_free.FIX, ops, block, count=self.count, details=details
        )
        return with_kernel_lines(analysis, finding, self.index)

    def _does(self) -> str:
        return f"{kernel_of(self.analysis, self.index)} {self.seen.verb(self.index)}"

    def _overrun(self, severity: Severity, victim: int = NONE, detail: str = "") -> Finding | None:
        if self._home != NONE and self._is_a_piece(self._home) and not self.is_unfinished:
            return None
        return _finding(self.analysis, self.index, severity, self._home, victim, detail, self.count)


def _finding(
    analysis: Analysis, index: int, severity: Severity, home: BlockId, victim: int, detail: str, count: int
) -> Finding:
    blocks, record = analysis.blocks, analysis.footprints.table[index]
    message, details = (
        f"kernel {kernel_of(analysis, index)} {analysis.footprints.verb(index)} ",
        [witness(analysis, index, home)],
    )
    if home == NONE:
        message += "outside every block"
    else:
        size, start, end = (
            int(blocks.size[home]),
            *(int(record[n]) - int(blocks.address[home]) for n in ("start", "end")),
        )
        where = (
            f"{format_bytes(end - size)} past the end" if start >= size else f"{format_bytes(-start)} before the start"
        )
        message += f"up to {where} of {analysis.describe_block(home)}"
        details.append(f"Such accesses lie between offsets {start:,} and {end:,} of a block of {size:,} bytes.")
    ops = launch_ops(analysis, index, "write" if record["flags"] & Footprint.WRITE else "read")
    if victim != NONE:
        message += f", inside {analysis.describe_block(BlockId(victim))} that is in use"
        ops += [("allocation", blocks.alloc[home]), ("victim", blocks.alloc[victim])]
    finding = analysis.finding(
        KIND, severity, message, FIX, ops, home, count=count, details=(*details, *filter(None, [detail]))
    )
    involved = tuple(BlockId(block) for block in (home, victim) if block != NONE)
    return replace(with_kernel_lines(analysis, finding, index), blocks=involved)


def _overruns_into_arguments(analysis: Analysis) -> Iterator[Finding]:
    seen, (homes, strays) = analysis.footprints, analysis.spills
    by = analysis.events.label[seen.kernel_row[strays]], seen.table["pc"][strays]
    detail = "The kernel is given that block too, but this instruction does most of its work in the first."
    for place, count in analysis.repeats(seen.kernel_row[strays], by=by):
        index, home = int(strays[place]), BlockId(seen.block[homes[place]])
        yield _finding(analysis, index, Severity.WARNING, home, int(seen.block[index]), detail, count)
