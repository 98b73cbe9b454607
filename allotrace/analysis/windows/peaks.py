"""Keeps the moments at which memory peaked or ran out.

A window's curve is never above the whole trace's, and equals it at a moment whose blocks were all kept. So the last
window has the whole trace's peaks, and everything that was live at them.
"""

from typing import Final

import numpy as np

from allotrace.analysis.analysis import Analysis
from allotrace.analysis.memory.moments import keep_moment
from allotrace.analysis.memory.private_pools import pool_parts
from allotrace.analysis.model.accounting import HOST
from allotrace.analysis.model.past import first_of_each, last_of_each
from allotrace.analysis.rules.out_of_memory import failure_groups
from allotrace.arrays import append
from allotrace.trace.ids import PoolId, Row
from allotrace.trace.ops import Trait, ops_with
from allotrace.trace.schema import NONE, Flag

ASYNC_FREES: Final = 1 << 14
"""How many of the latest stream-ordered frees that the host has not waited for are kept."""


def keep_peaks(window: Analysis) -> None:
    accounts, blocks, rows = window.accounts, window.blocks, list[Row]()
    for device in [*accounts.devices, HOST]:
        for pool in (None, *accounts.pools(device)):
            rows += accounts.live(device, pool).peak_row, accounts.reserved(device, pool).peak_row
            for part in pool_parts(window, device, pool) if pool else ():
                rows += part.live.peak_row, part.reserved.peak_row
    keep_moment(window, *rows)
    kinds = (accounts.place.astype(np.int64) << 16 | accounts.pool) << 1 | blocks.is_slab
    window.past.keep_blocks(first_of_each(np.arange(len(blocks)), kinds))


def keep_failures(window: Analysis) -> None:
    """Each request that failed, with what shows its outcome. Those that may be explained keep their moment too."""
    accounts, blocks, events, failures = window.accounts, window.blocks, window.events, window.failures
    is_async = (blocks.pool == 0) & blocks.has(Flag.ASYNC)
    stream_ordered = {
        device: accounts.curve_of(np.flatnonzero(is_async & (accounts.place == device)))
        for device in np.unique(accounts.place[is_async]).tolist()
    }
    keep_moment(window, *(curve.peak_row for curve in stream_ordered.values()))
    _keep_unsynced_frees(window, len(events))

    window.past.keep(*failures.evidence())
    # One near the window's end may yet turn out to have been retried.
    settled = [each for each in failures.unrecovered if failures.is_settled(each.row)]
    explained = [group[-1] for group in failure_groups(window, settled)]
    unsettled = [each for each in failures.unrecovered if not failures.is_settled(each.row)]
    for row in (each.row for each in (*explained, *unsettled)):
        device = int(failures.device_of(np.array([row]))[0])
        live = accounts.live(device, PoolId(events.pool[row] or events.within[row]))
        earlier = np.searchsorted(live.rows, row)
        keep_moment(window, row, live.rows[live.bytes[:earlier].argmax()] if earlier else NONE)
        _keep_unsynced_frees(window, row)


def _keep_unsynced_frees(window: Analysis, row: int) -> None:
    """The stream-ordered frees before this row that the host had not waited for, and the waits that show it."""
    events, blocks = window.events, window.blocks
    frees = blocks.free[(blocks.pool == 0) & (blocks.free != NONE) & (blocks.free < row)]
    if not len(frees := np.sort(frees[events.has(Flag.ASYNC, frees)])):
        return
    syncs = events[:row].where(*ops_with(Trait.HOST_WAIT))
    syncs = syncs[(events.result[syncs] == 0) & np.isin(events.stream[syncs], append(events.stream[frees], NONE))]
    latest = last_of_each(syncs, events.stream[syncs])
    by_stream = dict(zip(events.stream[latest].tolist(), latest.tolist(), strict=True))
    frees = frees[frees > by_stream.get(NONE, NONE)][-ASYNC_FREES:]
    synced = np.array([by_stream.get(stream, NONE) for stream in events.stream[frees].tolist()], np.int64)
    window.past.keep(latest, frees[frees > synced])
