"""What to do with each window, so that the last one can give the whole trace's findings or summary."""

from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis, rules
from allotrace.analysis.memory.moments import keep_moment
from allotrace.analysis.memory.pile_history import work_rows
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.analysis.memory.transfers import Usage
from allotrace.analysis.model.captures import captures
from allotrace.analysis.model.frame_traits import workspaces
from allotrace.analysis.model.keys import pair_keys
from allotrace.analysis.model.past import last_of_each
from allotrace.analysis.windows.peaks import keep_failures, keep_peaks
from allotrace.arrays import append
from allotrace.trace.schema import CAPTURE_RESULTS, NONE, Memory, Op
from allotrace.units import MIB

CAPTURE_EVENTS: Final = 1 << 18
"""How many events of a capture that failed, or has not ended, are kept."""


def gather_memory(window: Analysis) -> None:
    if window.past.is_last:
        return
    keep_peaks(window)
    keep_failures(window)


def gather_summary(window: Analysis, chart_columns: tuple[int, ...] = ()) -> None:
    """For `MemorySummary`, which can then draw charts of these widths."""
    gather_memory(window)
    MemorySummary(window).gather(*chart_columns)
    _ = Usage(window).last_touch_number


def gather_findings(window: Analysis) -> None:
    """For `findings` and `limits`. Rules run here to count their suspects. The last window words the findings."""
    past = window.past
    gather_memory(window)
    _ = window.order, window.promised_order, window.ownership
    _ = window.accesses, window.first_writes, window.spans
    if past.is_last:
        return
    for rule in rules():
        for finding in () if getattr(rule, "AT_END", False) else rule.find(window):
            past.keep(*(op.event for op in finding.ops))
            past.keep_blocks(*finding.blocks)
    past.keep(window.first_fault)
    _keep_for_leaks(window)
    _keep_captures(window)
    _keep_waits(window)
    window.uploads.keep_tables()


def _keep_for_leaks(window: Analysis) -> None:
    accounts, blocks, trace = window.accounts, window.blocks, window.trace
    _ = Usage(window).last_touch_number
    keep_moment(window, *work_rows(window)[-1:])
    window.past.keep(trace.table("collected")["row"])
    if len(trace.table("holders")):
        window.past.keep_blocks(window.holders.in_cycles)
    libraries = trace.stacks.derived(workspaces).codes[blocks.stack]
    large = np.flatnonzero((libraries > 0) & accounts.is_new & (blocks.size >= MIB))
    kinds = libraries[large].astype(np.int64) << 16 | accounts.place[large] + 1
    keep_moment(window, *(accounts.curve_of(large[kinds == kind]).peak_row for kind in np.unique(kinds)))


def _keep_captures(window: Analysis) -> None:
    events, past, pointers = window.events, window.past, window.trace.pointers
    failed = np.flatnonzero(events.result > 0)
    past.keep(failed[np.isin(events.result[failed], CAPTURE_RESULTS)][:1])
    for begin, end in captures(events):
        if end == len(events) or events.result[end]:
            past.keep(
                np.arange(begin, min(end, begin + CAPTURE_EVENTS)), end, failed[(begin < failed) & (failed < end)][:64]
            )
        else:
            past.keep(begin, end)
    # A captured launch that has a host pointer is judged by its graph's fault.
    rows = pointers["row"][pointers["memory"] == Memory.PAGEABLE]
    past.keep(rows[window.order.capture[rows] != NONE])


def _keep_waits(window: Analysis) -> None:
    """Each stream's and thread's last wait for an event, and around every kept wait, that event's records."""
    events, past = window.events, window.past
    ended = events.stream[events.where(Op.STREAM_DESTROY)]
    waits, syncs, records = (events.where(op) for op in (Op.STREAM_WAIT, Op.EVENT_SYNC, Op.EVENT_RECORD))
    latest = last_of_each(waits, events.stream[waits])
    past.keep(latest[~np.isin(events.stream[latest], ended)], last_of_each(syncs, events.thread[syncs]))
    latest = last_of_each(records, events.cuda_event[records])
    past.keep(latest[~np.isin(events.cuda_event[latest], events.cuda_event[events.where(Op.EVENT_DESTROY)])])

    kept = np.concatenate([waits[:0], *past.kept_rows])
    kept = kept[(kept != NONE) & (kept < len(events))]
    kept = kept[np.isin(events.op[kept], (Op.STREAM_WAIT, Op.EVENT_SYNC))]
    records = records[np.isin(events.cuda_event[records], events.cuda_event[kept])]
    keys = np.sort(pair_keys(events.cuda_event[records], records))
    place = np.searchsorted(keys, pair_keys(events.cuda_event[kept], kept))
    past.keep(append(keys & 0xFFFF_FFFF, NONE)[np.concatenate([place - 1, place])])
