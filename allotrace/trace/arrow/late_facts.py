"""What was learned about events after their batch had been written. It is JSON in the file's metadata.

A long run's batches are compressed while it goes on, and are never written again. Events are named by their times.
"""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np

from allotrace.compat import Self
from allotrace.trace.events import COLUMNS, DEFAULTS
from allotrace.trace.schema import PENDING, Flag, Op, PointerFlag
from allotrace.trace.trace import Trace

LATE_KEY: Final = b"allotrace.late"

_KEPT_IN_BLANKS: Final = ("time", "thread", "stack", "device")


class Amendment(NamedTuple):
    """How a call ended. An erased one was written again as it returned, and leaves a blank row where it began."""

    time: int
    duration: int
    result: int
    cleared_flags: int
    is_erased: bool


class NoisySlot(NamedTuple):
    label: str
    parameter: int
    offset: int
    until: int  # later launches have the flag already


@dataclass
class LateFacts:
    calls: list[Amendment] = field(default_factory=list)  # by time
    noisy_slots: list[NoisySlot] = field(default_factory=list)

    @classmethod
    def of(cls, metadata: Mapping[bytes, bytes] | None) -> Self:
        """From a schema's metadata. Raises ValueError if that is not valid."""
        if not metadata or LATE_KEY not in metadata:
            return cls()
        import msgspec  # here, because a traced program imports this module

        try:
            return msgspec.json.decode(metadata[LATE_KEY], type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"its late facts are not valid: {error}") from None

    def to_metadata(self) -> dict[bytes, bytes]:
        has_any = self.calls or self.noisy_slots
        return {LATE_KEY: json.dumps(vars(self), separators=(",", ":")).encode()} if has_any else {}

    def apply(self, trace: Trace) -> None:
        """To a whole trace, or to any piece of it. Check its ranges afterwards."""
        if not len(trace):
            return
        first, stop = (bisect_left(self.calls, (int(time),)) for time in trace.events.time[[0, -1]] + [0, 1])
        amend(trace, self.calls[first:stop])
        if slots := [slot for slot in self.noisy_slots if slot.until >= int(trace.events.time[0])]:
            labels = {label: index for index, label in enumerate(trace.labels)}
            flag_noisy(trace, [slot_key(labels[label], *place) for label, *place, _ in slots if label in labels])


def amend(trace: Trace, calls: Sequence[Amendment]) -> list[Amendment]:
    """Returns those that are about one of the trace's events."""
    events, applied, erased = trace.events, list[Amendment](), []
    first, last = (int(events.time[0]), int(events.time[-1])) if len(events) else (0, -1)
    for call in (call for call in calls if first <= call.time <= last):
        row = min(int(np.searchsorted(events.time, call.time)), len(events) - 1)
        is_open = events.result[row] == PENDING or int(events.flags[row]) & call.cleared_flags
        if events.time[row] != call.time or not is_open:
            continue
        if not applied:
            for name in COLUMNS:  # they may be views of a file's batch
                setattr(events, name, np.require(getattr(events, name), requirements="W"))
        applied.append(call)
        events.duration[row], events.result[row] = call.duration, call.result
        events.flags[row] = int(events.flags[row]) & ~call.cleared_flags
        if call.is_erased:
            erased.append(row)
    if erased:
        for name in COLUMNS.keys() - _KEPT_IN_BLANKS:
            getattr(events, name)[erased] = {"op": Op.CALL, "flags": Flag.IMPLICIT}.get(name, DEFAULTS[name])
        trace.pointers = trace.pointers[~np.isin(trace.pointers["row"], erased)]
        trace.shapes = trace.shapes[~np.isin(trace.shapes["row"], erased)]
    return applied


def slot_key(label: Any, parameter: Any, offset: Any) -> Any:
    """One number for a place among a kernel's arguments. It takes numbers, or arrays of int64."""
    return label << 32 | (parameter & 0xFFFF) << 16 | offset & 0xFFFF


def flag_noisy(trace: Trace, keys: list[int]) -> None:
    if keys and len(pointers := trace.pointers):
        columns = trace.events.label[pointers["row"]], pointers["parameter"], pointers["offset"]
        is_noisy = np.isin(slot_key(*(column.astype(np.int64) for column in columns)), keys)
        pointers["flags"][is_noisy] |= np.uint8(PointerFlag.NOISY_SLOT)
