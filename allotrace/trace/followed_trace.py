"""A running program's trace, outlined as it grows."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from time import monotonic

from allotrace.trace.arrow import writer
from allotrace.trace.journal.follower import Follower
from allotrace.trace.outline.outline import Outline
from allotrace.trace.outline.outliner import Outliner
from allotrace.trace.outline.section import Section
from allotrace.trace.outlined_trace import OutlinedTrace
from allotrace.trace.spool import Spool
from allotrace.trace.trace import join


class FollowedTrace(OutlinedTrace):
    file: Spool

    def __init__(self, journal: Path) -> None:
        self._follower = Follower(journal, writer.BATCH_ROWS)
        super().__init__(Spool.empty(replace(self._follower.head, path=journal)), Outline())
        self.is_growing, self.is_behind = True, False
        """Whether the last poll left events for the next."""
        self.has_gap = False
        """The size cap dropped events before they were read, so this can go no further."""
        self._drops: int | None = None
        self._outliner, self._closed = Outliner(), list[Section]()

    def poll(self, seconds: float) -> None:
        """Takes in new events for about this long at most. It may run on any one thread."""
        spool, follower, deadline, self.is_behind = self.file, self._follower, monotonic() + seconds, False
        for piece in follower.poll():
            if self._drops not in (None, follower.drops):
                self.has_gap = True
                break
            self._drops, spool = follower.drops, replace(spool, tail=join([spool.tail, piece]) if spool.tail else piece)
            if spool.tail and len(spool.tail) >= writer.BATCH_ROWS:
                self._closed += filter(None, [self._outliner.add(spool.tail, False)])
                spool = spool.with_tail_stored()
            if monotonic() > deadline:
                self.is_behind = True
                break
        is_new = len(spool) > len(self.file)
        # A reader takes the outline first, so the events must be there before it.
        self.file = replace(spool, head=replace(follower.head, path=spool.path), late=deepcopy(follower.late_facts))
        if is_new:
            self.outline = self._outline()
        self.is_growing = not follower.has_ended

    def _outline(self) -> Outline:
        while True:
            # The last section is made again at each poll, so that sections do not shrink to the size of a poll.
            outliner = deepcopy(self._outliner)
            last = outliner.add(self.file.tail, True) if self.file.tail else outliner.close()
            outline = Outline([*self._closed, *filter(None, [last])])
            if not outline.late_slabs:
                return outline
            self._slabs = self._slabs | outline.late_slabs
            self._outliner = Outliner(self._slabs)
            stored = map(self.file.piece, range(len(self.file.stored)))
            self._closed = [section for piece in stored if (section := self._outliner.add(piece, False))]
