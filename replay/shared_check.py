"""When a replay under `async` that draws no finding is a check of other allocators too.

CUDA's stream-ordered pool promises least. It never waits, and a block is good only from its allocation to its free,
each in the order of its stream. An allocator that promises as much, and at most adds waits, uncovers nothing more.
"""

from typing import Final

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.replay.packing import column_of
from allotrace.replay.plan import Plan
from allotrace.replay.spec import Spec
from allotrace.trace.events import Rows
from allotrace.trace.schema import NONE, Flag, Op

_DIFFERS: Final = "allocators may differ"


def promises_least(spec: Spec) -> bool:
    return spec.name == "async"


def promises_as_much(spec: Spec) -> bool:
    """One pool over another may not: it can lend a slab to a second stream before the slab's last tenant is done."""
    return spec.name != "prefetch" and (spec.upstream or spec).name == "cuda"


def can_share_check(plan: Plan) -> bool:
    """Whether the program relies on nothing else in which allocators differ. A window answers for those so far."""
    if plan.analysis.past.left(_DIFFERS):
        return not plan.analysis.past.leave(_DIFFERS, True)
    ops, streams = (column_of(plan.trace.events, name) for name in ("op", "stream"))
    differences = (
        plan.names_freed_block,  # whether another block has taken its place is the allocator's choice
        plan.analysis.ownership.has_graphs,  # likewise for what a graph captured
        _frees_on_other_streams(plan),
        _asks_after_a_stream_ends(plan, ops, streams),
        _uses_blocking_streams(plan, ops, streams),
    )
    return not plan.analysis.past.leave(_DIFFERS, any(differences))


def _frees_on_other_streams(plan: Plan) -> bool:
    """A cache gives a block back to the stream that allocated it all the same."""
    streams, frees = plan.requests["stream"], np.flatnonzero(plan.is_release)
    return bool((streams[frees] != streams[plan.requests["partner"][frees]]).any())


def _asks_after_a_stream_ends(plan: Plan, ops: NDArray[np.uint8], streams: Rows) -> bool:
    """One that the allocator has served. It may then wait for that stream, or take a new one with its handle for it."""
    past, ends = plan.analysis.past, np.flatnonzero(ops[plan.first_new :] == Op.STREAM_DESTROY) + plan.first_new
    served = past.merged("served streams", _distinct(plan.requests["stream"]), set.union)
    ends = ends[np.isin(streams[ends], list(served))]
    since = plan.first_new if past.left("a served stream ended") else ends.min(initial=len(ops))
    past.merged("a served stream ended", bool(len(ends)), max)
    return bool((plan.requests["row"][-1:] >= since).any())


def _uses_blocking_streams(plan: Plan, ops: NDArray[np.uint8], streams: Rows) -> bool:
    """Each call on the default stream orders those, so async's own calls could hide a race."""
    used = _distinct(streams[(ops != Op.STREAM_CREATE) & (ops != Op.STREAM_DESTROY)])
    used -= {NONE, *plan.default_streams.values()}
    return any(Flag.NON_BLOCKING not in plan.analysis.streams[stream].flags for stream in used)


def _distinct(streams: Rows) -> set[int]:
    return set(pc.unique(streams).to_pylist())
