"""What to do with each window of a long trace, so that the last one can stand for it in a replay."""

from typing import Final

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.access.kernel_arguments import factorize
from allotrace.analysis.memory.room import LIMIT_FIELDS
from allotrace.analysis.model.libraries import library_of_pool
from allotrace.analysis.model.past import first_of_each, last_of_each
from allotrace.analysis.windows.gather import gather_findings, gather_memory
from allotrace.arrays import append
from allotrace.replay.device_requests import DeviceRequests
from allotrace.replay.initial_state import first_seen_row
from allotrace.replay.plan import Plan
from allotrace.replay.shared_check import can_share_check
from allotrace.replay.survey import DeviceSurvey
from allotrace.trace.schema import NONE, Flag, Op

WINDOW_EVENTS: Final = 1 << 17
"""Fewer than `check` takes, since a window is held with its plan, its replay and an analysis of that."""


def gather_replay(window: Analysis) -> None:
    gather_memory(window)
    _gather_plan(window)


def gather_part(window: Analysis) -> None:
    """A part is replayed whole, unless it turns out to be all of the trace. Its findings are judged by the whole's."""
    gather_findings(window)
    _gather_plan(window)


def _gather_plan(window: Analysis) -> None:
    plan, past = Plan(window), window.past
    # The last window's are asked for too, since they may show that an earlier one was wrong.
    _ = window.arguments, window.ownership, window.spans
    if past.is_last:
        return
    _ = plan.streams.untimely_ends, plan.last_cuda_event, plan.taken_regions, can_share_check(plan)
    seen = set(np.flatnonzero(np.bincount(np.maximum(window.events.device, 0))).tolist())
    for device in past.merged("devices", seen | set(plan.all_devices), set.union):
        survey = DeviceSurvey(plan, device)
        survey.gather()
        _keep_requests(survey.own)
    _keep_blocks(plan)
    _keep_limits(window)
    prefetches = window.events.where(Op.PREFETCH)
    past.keep(
        first_of_each(prefetches, window.events.within[prefetches]), window.trace.table("device_memory")["row"][:1]
    )


def _keep_requests(own: DeviceRequests) -> None:
    """The first of all, the first from a second thread, and those on which a limiting adaptor's refusals depend."""
    threads = own.analysis.events.thread[own.rows]
    own.analysis.past.keep(own.rows[:1], own.rows[threads != threads[:1]][:1], own.allocations.deciding_rows)


def _keep_blocks(plan: Plan) -> None:
    """The pools' slabs, what the trace began with, and of each kind of block the first, the last and the largest."""
    window, selection = plan.analysis, plan.selection
    blocks, events, past = window.blocks, window.events, window.past
    subdivides = np.array([library_of_pool(pool).subdivides(pool) for pool in window.trace.meta.pools])
    # The last window must show what became of one that a request was still waiting for at the end of its own.
    was_empty = past.highest("slabs that began empty", ~blocks.table["has_children"] & (blocks.reclaim == NONE))
    past.keep_blocks(np.flatnonzero(selection.old_slabs & (subdivides[selection.owner] | was_empty)))
    past.keep(start := first_seen_row(window))
    past.keep_blocks(np.flatnonzero(blocks.alloc < start))

    flags = events.flags[blocks.alloc]
    kinds = window.accounts.place.astype(np.int64)
    for column in (blocks.pool, window.accounts.pool, selection.owner):
        kinds = kinds * len(subdivides) + column
    kinds = kinds << 4 | blocks.memory
    traits = (flags & np.uint32(flag) != 0 for flag in (Flag.ASYNC, Flag.VIRTUAL, Flag.EXTERNAL))
    for trait in (*traits, blocks.is_slab, blocks.parent == NONE, blocks.size > 0, selection.moves, selection.held):
        kinds = kinds << 1 | trait
    codes, examples = factorize(kinds)
    for code in range(len(examples)):
        some = np.flatnonzero(codes == code)
        past.keep_blocks(some[0], some[-1], some[blocks.size[some].argmax()])


def _keep_limits(window: Analysis) -> None:
    """Each record that differs from its device's last, and the latest."""
    events, table = window.events, window.trace.table("pool_limits")
    table = table[np.argsort(events.device[table["row"]], kind="stable")]
    rows = table["row"]
    columns = np.stack([*(table[name] for name in LIMIT_FIELDS), events.pool[rows], events.device[rows]])
    differs = append(True, np.diff(columns).any(axis=0))[: len(rows)]
    window.past.keep(rows[differs | (events.op[rows] != Op.ALLOC)], last_of_each(rows, events.device[rows]))
