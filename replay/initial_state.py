"""What a recorded allocator held when a trace began mid-run, and what the run left to chance after that."""

from typing import Final

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis import Analysis
from allotrace.arrays import append
from allotrace.replay.device_requests import DeviceRequests
from allotrace.replay.layout import Changes, changes, joined
from allotrace.replay.recorded_allocator import RecordedAllocator, RecordedAllocators
from allotrace.replay.requests import ChangeKind
from allotrace.replay.streams import looked_up
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.units import MIB

_SHIFT: Final = 1 << 48
"""Keeps recorded addresses apart from those that the models make up."""
_SMALL_REQUEST, _SMALL_SEGMENT = MIB, 2 * MIB


def _moved(addresses: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return addresses & np.uint64(_SHIFT - 1) | np.uint64(_SHIFT)


def first_seen_row(analysis: Analysis) -> int:
    """Blocks and slabs before this row are only the state that the trace began with."""
    events = analysis.events
    is_seen = ((events.op == Op.ALLOC) | (events.op == Op.FREE)) & ~events.has(Flag.IMPLICIT)
    return int(is_seen.argmax()) if is_seen.any() else len(events)


def old_slabs(recorded: RecordedAllocators, allocator: RecordedAllocator, start: int) -> Rows:
    """By address. Empty for an allocator whose model cannot take them over."""
    blocks, slabs = recorded.analysis.blocks, allocator.slabs
    links = [link for link in allocator.spec if link.upstream and link.name != "prefetch"]
    slabs = slabs[(blocks.alloc[slabs] < start) & blocks.is_live(slabs, start)]
    return slabs[np.argsort(blocks.address[slabs])] if len(links) == 1 and links[0].allocator.has_max else slabs[:0]


def seeds(recorded: RecordedAllocators, number: int, slabs: Rows, start: int) -> Changes:
    """The changes that give an allocator these slabs, with each old block in its place."""
    allocator, blocks = recorded[number], recorded.analysis.blocks
    placed = allocator.requests[
        (recorded.rows[allocator.requests] < start) & (recorded.blocks[allocator.requests] != NONE)
    ]
    placed = placed[np.isin(blocks.parent[recorded.blocks[placed]], slabs)]
    made = recorded.blocks[placed]
    stream, handle, is_small = _shelves(recorded, allocator, slabs)
    fields = {"address": _moved(blocks.address[slabs]), "size": blocks.size[slabs], "is_small": is_small}
    adopted = changes(ChangeKind.SLAB, np.zeros(len(slabs)), number, stream=stream, handle=handle, **fields)
    if not allocator.spec.options.get("expandable"):
        is_idle = ~np.isin(slabs, blocks.parent[made])
        adopted["kind"][is_idle], adopted["request"][is_idle] = ChangeKind.IDLE_SLAB, recorded.survey.at(start)
    extents = _extents(recorded, allocator, made)
    return joined(
        adopted,
        changes(
            ChangeKind.PLACE, recorded.survey.placed(placed), number, address=_moved(blocks.address[made]), size=extents
        ),
    )


def _shelves(recorded: RecordedAllocators, allocator: RecordedAllocator, slabs: Rows) -> tuple[Rows, Rows, Mask]:
    """For each slab: the stream and handle that it serves, and whether it is for small requests."""
    analysis, blocks = recorded.analysis, recorded.analysis.blocks
    stream = np.full(len(slabs), recorded.plan.default_streams[recorded.device], np.int32)
    is_small = blocks.size[slabs] == _SMALL_SEGMENT
    facts = analysis.trace.table("segments")
    facts = facts[np.isin(facts["row"], blocks.alloc[slabs])]
    known = looked_up(dict(zip(blocks.alloc[slabs].tolist(), range(len(slabs)), strict=True)), facts["row"], NONE)
    ids = {max(each.handle, 1): each.id for each in analysis.streams.values() if each.device == recorded.device}
    unseen = max(recorded.plan.streams.last_id, 0) + 1 + len(recorded.plan.default_streams)
    stream[known] = [ids.setdefault(max(each, 1), unseen + len(ids)) for each in facts["stream_handle"].tolist()]
    is_small[known] = facts["is_small"]
    handle = stream.copy()

    # Any block that it ever held says the same, and a trace that is cut has no other word on it.
    asked = allocator.requests[recorded.blocks[allocator.requests] != NONE]
    parents, first = np.unique(blocks.parent[recorded.blocks[asked]], return_index=True)
    tenant = looked_up(dict(zip(parents.tolist(), asked[first].tolist(), strict=True)), slabs, NONE)
    if allocator.spec.options.get("expandable"):
        # A page that lies inside one long block goes with the page before it.
        touches = append(False, blocks.address[slabs[1:]] == (blocks.address + blocks.size.view("u8"))[slabs[:-1]])
        tenant = tenant[np.maximum.accumulate(np.where((tenant == NONE) & touches, 0, np.arange(len(slabs))))]
    requests = recorded.requests[tenant[tenant != NONE]]
    stream[tenant != NONE], handle[tenant != NONE] = requests["stream"], requests["handle"]
    is_small[tenant != NONE] = requests["size"] <= _SMALL_REQUEST
    return stream, handle, is_small


def _extents(recorded: RecordedAllocators, allocator: RecordedAllocator, made: Rows) -> NDArray[np.int64]:
    """The bytes that each old block takes. PyTorch leaves it the rest of its range, unless that is worth reusing."""
    blocks, spec = recorded.analysis.blocks, allocator.spec
    order = np.argsort(blocks.address[made])
    made, alignment = made[order], spec.library.alignment
    sizes = -(-blocks.size[made] // alignment) * alignment
    if spec.name == "torch" and not spec.options.get("expandable"):
        starts, parents = blocks.address[made].view("i8"), blocks.parent[made]
        ends = np.minimum(blocks.address[parents].view("i8") + blocks.size[parents], append(starts[1:], 1 << 62))
        is_unsplit = (ends - starts - sizes <= _SMALL_REQUEST) | (sizes >= spec.options.get("max_split", 1 << 62))
        sizes = np.where((sizes > _SMALL_REQUEST) & is_unsplit, np.maximum(ends - starts, sizes), sizes)
    return sizes[np.argsort(order)]


def address_hints(
    recorded: RecordedAllocators, own: DeviceRequests, owners: Rows
) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """For each request, where its slab and its block lay. Pools choose among equal gaps by address."""
    blocks, asked = own.analysis.blocks, own.allocations.requests
    has_slabs = np.array([bool(each.spec.upstream) and each.is_seen for each in recorded], bool)
    asked = asked[has_slabs[owners[asked]] & (own.blocks[asked] != NONE)]
    asked = asked[blocks.parent[own.blocks[asked]] != NONE]
    made, slabs, places = own.blocks[asked], np.zeros(len(own.table) + 1, np.uint64), np.zeros(0, np.uint64)
    slabs[asked] = _moved(blocks.address[blocks.parent[made]])
    if any(link.name == "cupy" for each in recorded for link in each.spec):  # no other model looks
        places = np.zeros(len(own.table), np.uint64)
        places[asked] = _moved(blocks.address[made])
    return slabs, places


def first_slab_address(recorded: RecordedAllocators, allocator: RecordedAllocator) -> int:
    return int(_moved(recorded.analysis.blocks.address[allocator.slabs[:1]]).sum())
