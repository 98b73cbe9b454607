"""Whether memory grows. Steps come and go, so growth shows in what stays between them."""

from collections import Counter
from itertools import pairwise
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allotrace.analysis.analysis import Analysis
from allotrace.arrays import append
from allotrace.trace.events import Rows
from allotrace.trace.ids import Row

LEAST_ALLOCATIONS: Final = 40


class Trend(NamedTuple):
    floors: list[int]  # the least that was live in each quarter of the allocations
    grown: list[tuple[str, int]]  # if those rose: call sites, and the bytes they gained from the second to the last


class Gain(NamedTuple):
    site: str
    bytes: int
    between: tuple[int, int]  # event numbers


class _Lows(NamedTuple):
    allocations: int  # so far
    parts: tuple[NDArray[np.int64], ...]  # three rows: which allocation, the bytes live before it, and its event


def gather_lows(analysis: Analysis) -> dict[int, _Lows]:
    """By device: the allocations before which least was live in some quarter, however long the run may yet be."""
    accounts, blocks, past = analysis.accounts, analysis.blocks, analysis.past
    lows = dict(past.before("lows", dict[int, _Lows]()))
    for device in [accounts.fullest] if past.is_whole else accounts.devices:
        rows = blocks.alloc[accounts.is_new & (accounts.place == device) & (blocks.alloc >= past.first_new)]
        count, parts = lows.get(device, (0, ()))
        table = _live_before(analysis, rows, device, count)
        count += len(rows)
        if not past.is_last and len(rows):
            # No quarter lies inside a stretch this short, so its least is a record low from one end of some stretch.
            stretches = np.array_split(table, -(-len(rows) // max(count // 4, 1)), axis=1)
            table = np.hstack([each[:, _is_record(each[1]) | _is_record(each[1, ::-1])[::-1]] for each in stretches])
        lows[device] = _Lows(count, (*parts, table))
    return past.leave("lows", lows)


def _live_before(analysis: Analysis, rows: Rows, device: int, first: int = 0) -> NDArray[np.int64]:
    """These allocations as one of `_Lows.parts`."""
    live = analysis.accounts.live(device).sample(rows - 1)
    return np.stack([first + np.arange(len(rows)), live, analysis.trace.numbers_of(rows)])


def _held_before(analysis: Analysis, row: Row, device: int) -> Counter[str]:
    """The live bytes of each call site."""
    accounts, held = analysis.accounts, Counter[str]()
    for group in accounts.by_site(accounts.live_at(Row(row - 1), device)):
        held[group.name] += group.bytes
    return held


def _is_record(values: NDArray[np.int64]) -> NDArray[np.bool_]:
    return append(True, values[1:] < np.minimum.accumulate(values)[:-1])


def find_trend(analysis: Analysis) -> Trend | None:
    """Of the fullest device. The first quarter is left to set-up."""
    device = analysis.accounts.fullest
    count, parts = gather_lows(analysis).get(device, (0, ()))
    if count < LEAST_ALLOCATIONS:
        return None
    lowest = _lowest_of_quarters(np.hstack(parts), count)
    floors, gains = [floor for _, floor, _ in lowest], Counter[str]()
    wanted = [(-1, lowest[1][2]), (1, lowest[3][2])]
    for window in analysis.windows() if floors[1] < floors[2] < floors[3] else ():
        while wanted and (row := window.trace.rows_from(np.array([wanted[0][1]]))[0]) < len(window.events):
            sign = wanted.pop(0)[0]
            for site, size in _held_before(window, row, device).items():
                gains[site] += sign * size
        if not wanted:
            break
    return Trend(floors, (+gains).most_common())


def still_growing(analysis: Analysis, row: Row, device: int, events: int) -> list[Gain]:
    """As `Trend.grown` for so many events before this row of a whole trace, but only sites that grew all the way to it.

    That leaves out set-up which has ended, such as an optimizer's state.
    """
    accounts, alloc, trace = analysis.accounts, analysis.blocks.alloc, analysis.trace
    rows = alloc[accounts.is_new & (accounts.place == device) & (alloc < row)]
    rows = rows[trace.numbers_of(rows) >= trace.number(row) - events]
    if len(rows) < LEAST_ALLOCATIONS:
        return []
    _, floors, lows = zip(*_lowest_of_quarters(_live_before(analysis, rows, device), len(rows))[1:], strict=True)
    if not floors[0] < floors[1] < floors[2]:
        return []
    held = [_held_before(analysis, each, device) for each in (*trace.rows_from(np.array(lows)), row)]
    gains = [Gain(site, size, (lows[0], lows[2])) for site, size in (held[2] - held[0]).most_common()]
    return [gain for gain in gains if all(old[gain.site] < new[gain.site] for old, new in pairwise(held))]


def _lowest_of_quarters(table: NDArray[np.int64], count: int) -> list[list[int]]:
    """Columns of a table like those of `_Lows.parts`."""
    ends = np.cumsum([count // 4 + (quarter < count % 4) for quarter in range(3)])
    return [part[:, part[1].argmin()].tolist() for part in np.split(table, np.searchsorted(table[0], ends), axis=1)]
