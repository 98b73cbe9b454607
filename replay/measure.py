"""The figures of a replay."""

import numpy as np

from allotrace.analysis import Analysis
from allotrace.analysis.model.step_curve import Curve
from allotrace.replay.requests import Outcome
from allotrace.trace.schema import NONE, Flag, Op


def count_calls(outcome: Outcome) -> tuple[int, int]:
    """The allocators' calls that take or give back memory, and those that wait for the device."""
    calls = outcome.calls
    ops, is_plain = calls["op"], calls["flags"] & np.uint32(Flag.ASYNC | Flag.VIRTUAL) == 0
    waits = ((ops == Op.FREE) & is_plain) | (
        np.isin(ops, (Op.STREAM_SYNC, Op.DEVICE_SYNC)) & (calls["request"] != NONE)
    )
    return int(np.isin(ops, (Op.ALLOC, Op.FREE)).sum()), int(waits.sum())


def reached_bytes(replayed: Analysis, device: int, first_pool: int) -> int:
    """The peak of the new allocators' slabs, each counted up to the end of the furthest block that it ever held."""
    blocks, accounts = replayed.blocks, replayed.accounts
    inside = np.flatnonzero((blocks.parent != NONE) & (blocks.pool >= first_pool) & (accounts.place == device))
    slabs, which = np.unique(blocks.parent[inside], return_inverse=True)
    reach = np.zeros(len(slabs), np.int64)
    np.maximum.at(
        reach, which, (blocks.address[inside] - blocks.address[slabs][which]).view(np.int64) + blocks.size[inside]
    )
    return Curve.of(blocks.alloc[slabs], blocks.reclaim[slabs], reach).peak
