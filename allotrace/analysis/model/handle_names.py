"""Names streams and CUDA events by NVTX's name, or by the line that made them."""

from collections import Counter, defaultdict
from itertools import compress
from pathlib import PurePosixPath
from typing import Final

import numpy as np

from allotrace.analysis.model.call_sites import own_frames, posix
from allotrace.trace.ids import Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag, Op
from allotrace.trace.stacks import Frame, Stack
from allotrace.trace.trace import Trace

POOLED: Final = 32
"""A library makes this many streams at one call, and hands them out later, so their making says nothing of them."""


def making_frame(stack: Stack, noun: str) -> Frame | None:
    """The user's innermost line, or its caller if that is in a helper such as `new_stream`."""
    frames = own_frames(stack)
    return next((frame for frame in frames if noun not in frame.function.lower()), frames[0] if frames else None)


def place(frame: Frame) -> str:
    return f"{PurePosixPath(posix(frame.file)).name}:{frame.line}"


def _ordinal(number: int) -> str:
    return f"{number}{'th' if 10 < number % 100 < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def handle_names(trace: Trace, *, of_events: bool, uncounted: frozenset[int] = frozenset()) -> dict[int, str]:
    """By id. Default streams, and those of which nothing is known, are left out.

    The stacks in `uncounted` made more than a window has kept, so theirs get no ordinal.
    """
    events, noun = trace.events, "event" if of_events else "stream"
    ids = events.cuda_event if of_events else events.stream
    rows = events.where(Op.EVENT_CREATE if of_events else Op.STREAM_CREATE)
    rows = rows[(events.result[rows] == 0) & ~events.has(Flag.LEGACY | Flag.PER_THREAD, rows)]
    stacks, which, counts = np.unique(events.stack[rows], return_inverse=True, return_counts=True)
    frames = [making_frame(trace.stacks[stack], noun) for stack in stacks.tolist()]
    is_uncounted = np.isin(stacks, list(uncounted))
    is_told = ~events.has(Flag.IMPLICIT, rows) & (of_events | (counts < POOLED)[which] | is_uncounted[which])
    wordings = [f"made at {place(frame)}" if frame else "" for frame in frames]
    found = dict(zip(ids[rows[is_told]].tolist(), map(wordings.__getitem__, which[is_told].tolist()), strict=True))
    if not of_events and not is_told.all():
        work = events.where(*ops_with(Trait.WORK))
        work = work[np.isin(ids[work], ids[rows[~is_told]])]
        for row in np.sort(work[np.unique(ids[work], return_index=True)[1]]).tolist():
            if own := own_frames(trace.stack(Row(row))):
                found[int(ids[row])] = f"first used at {place(own[0])}"

    # The last name counts. A handle is given out again, so a name is for the latest that had it.
    table = trace.table("handle_names")
    if len(table := table[table["is_event"] == of_events]):
        makings = defaultdict(list)
        for row, handle in zip(rows.tolist(), events.address[rows].tolist(), strict=True):
            makings[handle].append(row)
        for row, name, handle, _ in table.tolist():
            if earlier := makings[handle][: np.searchsorted(makings[handle], row, "right")] or makings[handle][:1]:
                found[int(ids[earlier[-1]])] = f'"{trace.texts[name][:60]}"'

    totals, seen, names = Counter(found.values()), Counter[str](), {}
    vague = set(compress(wordings, is_uncounted))
    for number, wording in found.items():
        seen[wording] += 1
        if wording and wording in vague:
            names[number] = f"one of the {noun}s {wording}"
        elif wording and number != NONE:
            names[number] = f"the {_ordinal(seen[wording]) + ' ' if totals[wording] > 1 else ''}{noun} {wording}"
    return names
