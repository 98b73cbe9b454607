"""One device's requests in a plan, and who was asked for each in the recording."""

from functools import cached_property
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.arrays import append
from allotrace.replay.plan import Plan
from allotrace.replay.requests import Kind, peak_demand
from allotrace.trace.events import Rows
from allotrace.trace.ids import PoolId
from allotrace.trace.schema import NONE, Flag, Memory

_DIRECT_KINDS: Final = 3


def pool_of(key: int) -> PoolId:
    return PoolId(key // _DIRECT_KINDS)


def keys_of(pools: Rows) -> Rows:
    return _DIRECT_KINDS * pools.astype(np.int32)


class Allocations(NamedTuple):
    requests: Rows
    keys: Rows  # a pool, or one kind of direct call: plain, managed or stream-ordered
    deciding_rows: Rows  # of the requests from which others take their keys


class DeviceRequests:
    def __init__(self, plan: Plan, device: int) -> None:
        self.plan, self.device, self.analysis = plan, device, plan.analysis
        self.chosen, self.table = plan.on(device)
        self.rows: Rows = plan.trace.events.origin[self.table["row"]]
        """For each request, its row in the recording."""
        self.start = int(np.searchsorted(self.rows, np.int32(self.analysis.past.first_new)))
        """The requests before this one are those of carried rows, which an earlier window has made."""

    @cached_property
    def kinds(self) -> NDArray[np.uint8]:
        """The table's, which are quicker to go through when they lie together."""
        return np.ascontiguousarray(self.table["kind"])

    @cached_property
    def peak_demand(self) -> int:
        return peak_demand(self.table, Kind.ALLOCATE)

    @cached_property
    def blocks(self) -> Rows:
        """For each request, the recorded block that it makes or ends, or NONE."""
        made = np.full(len(self.plan.requests) + 1, NONE, np.int32)
        made[self.plan.request_of[:-1]] = np.arange(len(self.plan.request_of) - 1)
        made[-1] = NONE
        return np.asarray(np.maximum(made[:-1], made.take(self.plan.requests["partner"])).take(self.chosen))

    @cached_property
    def numbers(self) -> NDArray[np.int64]:
        """For each request, the number of its event."""
        return self.analysis.trace.numbers_of(self.rows)

    @cached_property
    def allocations(self) -> Allocations:
        events, pools = self.analysis.events, self.analysis.trace.meta.pools
        asked = np.flatnonzero(self.kinds == Kind.ALLOCATE)
        rows, made = self.rows[asked], self.blocks[asked]
        pool = append(self.analysis.accounts.pool, np.int16(0))[made]
        pool[made == NONE] = events.pool[rows[made == NONE]]
        # A limiting adaptor's refusal belongs to the resource under it, which served the latest request of RMM's.
        is_limiter, deciding = np.array([each.kind == "limiting" for each in pools])[pool], asked[:0]
        if any(each.kind == "limiting" for each in pools):
            of_rmm = np.flatnonzero(np.array([each.library == "rmm" for each in pools])[pool] & ~is_limiter)
            if len(of_rmm):
                deciding = of_rmm[np.maximum(np.searchsorted(of_rmm, np.flatnonzero(is_limiter)) - 1, 0)]
                pool[is_limiter] = pool[deciding]
        keys, direct = keys_of(pool), rows[pool == 0]
        keys[pool == 0] = np.where(events.has(Flag.ASYNC, direct), 2, events.memory[direct] == Memory.MANAGED)
        return Allocations(asked, keys, rows[deciding])
