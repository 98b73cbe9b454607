"""Starting points for the search: the events that a finding may depend on, fewest first."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from allotrace.analysis import Analysis, Finding
from allotrace.replay.selection import of_blocks
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Op

FIRST_RADIUS: Final = 4
GROWTH: Final = 8

_ORDERING: Final = (
    Op.EVENT_RECORD,
    Op.EVENT_SYNC,
    Op.EVENT_QUERY,
    Op.STREAM_WAIT,
    Op.STREAM_SYNC,
    Op.STREAM_QUERY,
    Op.DEVICE_SYNC,
    Op.WRITE_VALUE,
    Op.WAIT_VALUE,
)


def candidate_slices(analysis: Analysis, finding: Finding) -> Iterator[Rows]:
    """The events that the finding names, and then ever more of their neighbours. The last is the whole trace.

    Three sets of neighbours are tried at each radius: the other uses of the same blocks; those and the waits, without
    which the uses would race; and all events.
    """
    events = analysis.events
    named = np.unique([op.event for op in finding.ops])
    yield named

    blocks = np.concatenate([finding.blocks, analysis.blocks.target[named], analysis.blocks.source[named]])
    blocks = blocks[blocks != NONE].astype(np.intp)
    anchors = np.union1d(named, analysis.blocks.alloc[blocks])
    related, ordering = _related_events(analysis, finding, blocks), events.where(*_ORDERING)
    everything, radius = np.arange(len(events)), FIRST_RADIUS
    while radius < len(events):
        uses = np.union1d(named, _nearest(related, anchors, radius))
        yield uses
        yield np.union1d(uses, _nearest(ordering, anchors, radius))
        yield np.union1d(uses, _nearest(everything, anchors, radius))
        radius *= GROWTH
    yield np.union1d(named, related)
    yield np.union1d(np.union1d(named, related), ordering)
    yield everything[: named[-1] + 1]
    yield everything


def _related_events(analysis: Analysis, finding: Finding, concerned: Rows) -> Rows:
    """The events that touch the concerned blocks, and the allocations that add up to a leak or a failure."""
    blocks, events, row = analysis.blocks, analysis.events, finding.ops[0].event
    is_concerned = np.zeros(len(blocks), bool)
    is_concerned[concerned] = True
    related = of_blocks(is_concerned, blocks.target) | of_blocks(is_concerned, blocks.source)
    related[analysis.trace.pointers["row"][of_blocks(is_concerned, blocks.pointee)]] = True
    if finding.kind == "leak":
        sites = analysis.sites.site
        related[blocks.alloc[sites[blocks.stack] == sites[events.stack[row]]]] = True
    elif finding.kind == "out-of-memory":
        related[blocks.alloc[(blocks.alloc < row) & ((blocks.reclaim == NONE) | (blocks.reclaim > row))]] = True
    return np.flatnonzero(related)


def _nearest(rows: Rows, anchors: Rows, radius: int) -> Rows:
    """The `radius` rows on either side of each anchor."""
    places = np.searchsorted(rows, anchors).tolist()
    return np.concatenate([rows[max(place - radius, 0) : place + radius + 1] for place in places])
