"""Works out what a file has lost since allotrace wrote it, mends what refers to the lost parts, and says so.

A missing wait looks like a race and a missing free like a leak, so a trace with parts removed is marked as altered.
One that is only cut short is like that of a killed run, and can be checked.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.trace.arrow.arrow_file import ArrowFile
from allotrace.trace.arrow.schema import COUNT_COLUMN, FORMAT_1_COLUMNS
from allotrace.trace.block_ids import BlockNumbering
from allotrace.trace.metadata import CUDA, Pool
from allotrace.trace.schema import NONE, Op
from allotrace.trace.trace import Trace

_DERIVED_COLUMNS: Final = ("block", "origin")  # no finding rests on these


@dataclass
class Evidence:
    """What the reader saw besides the trace itself."""

    file: ArrowFile
    has_metadata: bool
    is_retyped: bool
    stack_rows: NDArray[Any]  # the rows that spell a stack out
    event_count: int | None  # the last value in the column of counts


def account_for_alterations(trace: Trace, evidence: Evidence) -> None:
    meta, file = trace.meta, evidence.file
    dropped = [name for name in FORMAT_1_COLUMNS if name not in (*file.schema.names, *_DERIVED_COLUMNS)]
    is_resaved = bool(dropped) or evidence.is_retyped or file.is_stream or not (file.is_zstd and evidence.has_metadata)
    is_cut = file.is_cut and evidence.event_count is None
    notices = []
    _put_empty_text_first(trace)
    if not evidence.has_metadata:
        _stand_in_for_metadata(trace)
        notices.append(
            "another program saved this trace and dropped its metadata, as Polars, pandas and DuckDB do. Its command, "
            "its devices, the kinds of its pools and whether the run ended are unknown. pyarrow keeps the metadata."
        )
    elif evidence.is_retyped:
        notices.append("another program saved this trace with other column types, which were converted back.")
    if dropped:
        notices.append(f"another program removed these columns, which take their defaults: {', '.join(dropped)}.")
    if is_cut:
        meta.complete = False
        notices.append(f"the file is cut short. Its first {len(trace):,} events are read, and any later ones are lost.")
    elif not file.has_index and not file.is_stream:
        notices.append("the file is cut short in the index at its end, which costs no event.")

    if missing := _missing_events(trace, evidence, is_resaved, is_cut):
        meta.complete = False
        notices.append(f"{missing}. Peaks and totals count only the events that it holds.")
    if missing or dropped:
        _mend_ids(trace, evidence.stack_rows)
    meta.is_altered |= bool(missing or dropped or not evidence.has_metadata)
    if evidence.event_count is None and not (is_cut or meta.is_altered):
        notices += _doubts(trace, is_resaved)
    meta.notices += notices


def _doubts(trace: Trace, is_resaved: bool) -> Iterator[str]:
    """For a trace with no count of its events, where nothing proves that any are missing."""
    if is_resaved:
        yield (
            "another program saved this trace, which does not record how many events it had. Nothing shows that any "
            "are missing; if it was filtered, its findings may be false."
        )
    elif trace.meta.from_start and _has_unused_names(trace):
        yield (
            "this trace names calls that none of its events make, so it came from `allotrace shrink` or was filtered. "
            "If it was filtered, its findings may be false."
        )


def _put_empty_text_first(trace: Trace) -> None:
    """Index 0 stands for no name, and a program that encodes a dictionary anew may put any text there."""
    for texts, column in ((trace.names, trace.events.name), (trace.labels, trace.events.label)):
        if texts[:1] != [""]:
            texts.insert(0, "")
            column += 1


def _stand_in_for_metadata(trace: Trace) -> None:
    meta, events = trace.meta, trace.events
    count = max(int(events.pool.max(initial=0)), int(events.within.max(initial=0)))
    meta.pools = [CUDA, *(Pool("unknown", f"pool {number}") for number in range(1, count + 1))]
    meta.complete = meta.from_start = False


def _missing_events(trace: Trace, evidence: Evidence, is_resaved: bool, is_cut: bool) -> str:
    """Says how the events differ from those that were written. Empty if nothing shows that they do."""
    count = evidence.event_count
    if count == len(trace):
        return ""
    if count is not None:
        change = "filtered or sliced" if len(trace) < count else "extended"
        return f"another program {change} this trace: it had {count:,} events, and has {len(trace):,}"
    # The count is on the last event. An empty trace has nowhere to keep it.
    if COUNT_COLUMN in evidence.file.schema.names and len(trace) and not is_cut:
        return "another program filtered or sliced this trace: its last event is missing, and others may be"
    # A trace that allotrace cut from a longer one keeps that one's names, so unused names count only in a copy.
    if _has_gaps_in_ids(trace, evidence) or (is_resaved and not is_cut and _has_unused_names(trace)):
        return "another program filtered or sliced this trace: it refers to blocks, stacks or calls that no event has"
    return ""


def _has_gaps_in_ids(trace: Trace, evidence: Evidence) -> bool:
    """The writer numbers blocks and stacks in order of first use, so a gap is an event that was removed."""
    events, columns = trace.events, evidence.file.schema.names

    def has_gaps(column: NDArray[np.int32], first_uses: NDArray[Any]) -> bool:
        return bool(column.max(initial=NONE) >= len(first_uses) or (first_uses != np.arange(len(first_uses))).any())

    blocks = events.block[events.where(Op.ALLOC)]
    has_stacks = "stack" in columns and "frames" in columns
    return has_gaps(events.block, blocks[blocks != NONE]) or (
        has_stacks and has_gaps(events.stack, events.stack[evidence.stack_rows])
    )


def _has_unused_names(trace: Trace) -> bool:
    """A recording lists only the calls, kernels and marks that its events name. Other sources may list more."""
    return trace.meta.source == "recording" and any(
        texts[unused]
        for texts, column in ((trace.names, trace.events.name), (trace.labels, trace.events.label))
        for unused in set(range(len(texts))) - set(pc.unique(column).to_pylist())
    )


def _mend_ids(trace: Trace, stack_rows: NDArray[Any]) -> None:
    """Numbers the blocks anew. A stack is lost with the event that spelled it out, and its other events get none."""
    events = trace.events
    BlockNumbering().fill(events)
    ids, positions = np.unique(events.stack[stack_rows], return_index=True)
    is_kept = np.isin(events.stack, ids) & (events.stack != NONE)
    events.stack[is_kept] = positions[np.searchsorted(ids, events.stack[is_kept])]
    events.stack[~is_kept] = NONE
