"""Ties what a deep recording learned later to the launch or copy that it is about."""

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.access.kernel_arguments import Arguments
from allotrace.analysis.model.blocks import Blocks
from allotrace.analysis.model.keys import pair_keys
from allotrace.trace.events import Events, Mask, Rows
from allotrace.trace.schema import Op
from allotrace.trace.trace import Trace


def subjects_of(events: Events, op: Op, subject: Op) -> tuple[Rows, Rows]:
    """The rows of `op`, and for each the row of the `subject` that it is about. A recording's times are unique."""
    rows = events.where(op)
    times = events.source[rows].view(np.int64)
    subjects = np.minimum(np.searchsorted(events.time, times), len(events) - 1)
    found = (events.time[subjects] == times) & (events.op[subjects] == subject) & (events.result[subjects] <= 0)
    return rows[found], subjects[found]


class ObservedWrites:
    def __init__(self, trace: Trace, blocks: Blocks, arguments: Arguments) -> None:
        events = trace.events
        wrote, writer = subjects_of(events, Op.WROTE, Op.LAUNCH)
        # By the time that we hear of a write its block may have gone, so it is looked for among the launch's own.
        first, end = (np.searchsorted(arguments.row, writer, side) for side in ("left", "right"))
        counts = end - first
        note = np.repeat(np.arange(len(wrote)), counts)
        block = arguments.block[np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)]
        holds = events.address[wrote[note]] - blocks.address[block] < blocks.size[block].view(np.uint64)
        kept, chosen = np.unique(note[holds], return_index=True)

        self.wrote: Rows = wrote[kept]
        """The WROTE rows, each with the launch that was its `writer` and its `written_block`."""
        self.writer: Rows = writer[kept]
        self.written_block: NDArray[np.int32] = block[holds][chosen]
        keys = pair_keys(self.writer, self.written_block)
        self._byte_masks = dict(zip(keys.tolist(), events.value[self.wrote].tolist(), strict=True))

    def wrote_other_bytes(self, first: Rows, second: Rows, blocks: Rows) -> Mask:
        """Whether two launches changed different bytes of the same words, as with the channels of an image."""
        one, other = (
            np.array([self._byte_masks.get(key, -1) for key in pair_keys(rows, blocks).tolist()], np.int64)
            for rows in (first, second)
        )
        return np.asarray(one & other == 0)
