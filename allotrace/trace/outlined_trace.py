"""A trace that is too long to hold: its outline, and any part of it on request."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Final

import numpy as np

from allotrace.trace.arrow.reader import MAGIC, Progress
from allotrace.trace.arrow.trace_file import TraceFile, open_trace_file
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.outline.outline import Outline
from allotrace.trace.outline.outliner import Outliner
from allotrace.trace.outline.section import SECTION_KEY, Numbers, Section
from allotrace.trace.schema import Op
from allotrace.trace.spool import Spool
from allotrace.trace.trace import Trace, join

PUBLISHING_SECONDS: Final = 0.25


class OutlinedTrace:
    def __init__(self, file: TraceFile | Spool, outline: Outline) -> None:
        self.file, self.outline = file, outline
        """`complete_outline` replaces the outline as it goes, and may run on another thread."""
        self.is_growing = False
        self.is_outlined = self.outline.stop == len(file) and not self.outline.late_slabs
        """Until this is true, the outline stops short, or may count a pool's slab as a live block."""
        self._slabs = dict(self.outline.late_slabs)
        self._earlier: dict[int, Trace] = {}  # by batch: the rows that a part last needed from it

    def __len__(self) -> int:
        return len(self.file)

    def complete_outline(self, progress: Progress) -> None:
        while not self.is_outlined:
            sections, published = [], monotonic()
            for section in self._sections(progress):
                sections.append(section)
                if monotonic() - published >= PUBLISHING_SECONDS and section.stop > self.outline.stop:
                    self.outline, published = Outline(sections), monotonic()
            self.outline = outline = Outline(sections)
            self._slabs = self._slabs | outline.late_slabs
            self.is_outlined = not outline.late_slabs

    def _sections(self, progress: Progress) -> Iterator[Section]:
        outliner, done = Outliner(self._slabs), 0
        for piece in filter(len, self.file.pieces()):
            progress((done := done + len(piece)) / len(self))
            if section := outliner.add(piece, done == len(self)):
                yield section

    def part(self, start: int, stop: int, checkpoint: Callable[[], object] = lambda: None) -> Trace:
        """The whole sections that hold these events, after the earlier events that they rest on.

        The outline must reach them. `meta.first_event` is the row at which the sections begin.
        """
        outline, pieces = self.outline, []
        start, stop = outline.around(start, stop)
        earlier = self._before(*outline.open_at(start), checkpoint)
        for piece in self.file.pieces(start, stop):
            checkpoint()
            pieces.append(piece)
        part, meta = join([earlier, *pieces]), self.file.meta
        assert part.numbers is not None
        for number, pool in (self._slabs | outline.late_slabs).items():
            if (row := part.numbers.searchsorted(number)) < len(part) and part.numbers[row] == number:
                part.events.within[row] = pool
        ends_early = meta.ends_early or self.is_growing or stop < len(self)
        part.meta = replace(
            meta, from_start=meta.from_start and not start, first_event=len(earlier), ends_early=ends_early
        )
        return part

    def _before(self, state: Numbers, cited: Numbers, checkpoint: Callable[[], object]) -> Trace:
        numbers, starts = np.union1d(state, cited), self.file.starts
        pieces = [replace(self.file.head, numbers=numbers[:0])]
        for batch, wanted in enumerate(np.split(numbers, numbers.searchsorted(starts[1:-1]))):
            if len(wanted):
                checkpoint()
                held = self._earlier.get(batch)
                if held is None or held.numbers is None or not np.isin(wanted, held.numbers, assume_unique=True).all():
                    held = self.file.piece(batch)
                self._earlier[batch] = held = held.take(held.rows_from(wanted))
                pieces.append(held)
        trace = join(pieces)
        # A cited event must not act again. A stream's first use keeps its operation, which names the stream.
        events, is_cited = trace.events, ~np.isin(numbers, state, assume_unique=True)
        events.op[is_cited & ~np.isin(events.op, ops_with(Trait.WORK))] = Op.CALL
        for column in (events.result, events.address, events.source, events.size):
            column[is_cited] = 0
        trace.pointers = trace.pointers[:0]
        trace.shapes = trace.shapes[~is_cited[trace.shapes["row"]]]
        return trace


def open_outlined_trace(path: Path, more_than: int) -> OutlinedTrace | None:
    """None for any other file, and for one that cannot be read in batches. It stays open until it is collected."""
    with path.open("rb") as plain:
        if plain.read(len(MAGIC)) != MAGIC:
            return None
    with ExitStack() as stack:
        file = stack.enter_context(open_trace_file(path, more_than))
        if file is None:
            return None
        trace = OutlinedTrace(file, _stored_outline(file))
        weakref.finalize(trace, stack.pop_all().close)
    return trace


def _stored_outline(file: TraceFile) -> Outline:
    """The events are the truth, so an outline that does not fit them is passed over."""
    sections, start, time = [], 0, 0
    for stop, metadata in zip(file.starts[1:].tolist(), file.batch_metadata(), strict=True):
        if SECTION_KEY not in metadata:
            continue
        try:
            section = Section.from_json(metadata[SECTION_KEY])
        except ValueError:
            return Outline()
        are_known = all(0 <= number < start and 0 < pool < len(file.meta.pools) for number, pool in section.late_slabs)
        if (section.start, section.stop) != (start, stop) or section.times[0] < time or not are_known:
            return Outline()
        sections.append(section)
        start, time = stop, section.times[-1]
    return Outline(sections)
