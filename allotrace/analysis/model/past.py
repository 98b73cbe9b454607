"""What one window of a long trace knows of the windows before it, and what it leaves for the next.

A window is a trace of the earlier rows that still matter, followed by new events. A trace that is held whole is its own
first and last window, so each question has one implementation. docs/architecture.md explains the parts.
"""

from collections.abc import Callable, Hashable
from typing import Any, Final, NamedTuple, SupportsInt, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from allotrace.analysis.model.hindsight import Hindsight
from allotrace.arrays import append
from allotrace.trace.events import Mask, Rows
from allotrace.trace.schema import NONE
from allotrace.trace.trace import Trace

T = TypeVar("T")
Values = TypeVar("Values", bound=NDArray[Any])

NEVER: Final = 1 << 62
"""In place of an event number: later than any."""


class Kept(NamedTuple):
    """The rows and the blocks that go on to the next window. Both rise."""

    rows: NDArray[np.int32]
    blocks: NDArray[np.int32]

    def new_rows(self, rows: Rows) -> NDArray[np.int32]:
        """NONE for one that is dropped."""
        return places_in(self.rows, rows)

    def new_blocks(self, blocks: Rows) -> NDArray[np.int32]:
        return places_in(self.blocks, blocks)


def places_in(kept: Rows, indices: Rows) -> NDArray[np.int32]:
    place = np.searchsorted(kept, indices)
    return np.where(append(kept, NONE - 1)[place] == indices, place, NONE).astype(np.int32)


def last_of_each(rows: Rows, keys: NDArray[Any]) -> Rows:
    """Of rising rows with a key each, the last for each key."""
    return first_of_each(rows[::-1], keys[::-1])


def first_of_each(rows: Rows, keys: NDArray[Any]) -> Rows:
    # Hashing numbers the keys in order of appearance, and beats a sort.
    codes = pc.dictionary_encode(np.ascontiguousarray(keys), memory_pool=pa.system_memory_pool()).indices.to_numpy()
    return np.asarray(rows[np.diff(np.maximum.accumulate(codes), prepend=-1) > 0])


class Legacy(NamedTuple):
    """What a window leaves. Nothing in it is changed afterwards, but for the order pass's own state."""

    states: dict[str, Any]
    tallies: dict[Hashable, int]
    of_blocks: dict[str, NDArray[Any]]
    shown: dict[Hashable, set[int]]


class Past:
    def __init__(
        self,
        trace: Trace,
        first_new: int = 0,
        *,
        is_last: bool = True,
        legacy: Legacy | None = None,
        hindsight: Hindsight | None = None,
        event_count: int | None = None,
    ) -> None:
        self._trace, self._hindsight = trace, hindsight
        self.numbers = np.zeros(0, np.int64) if trace.numbers is None else trace.numbers
        """Empty if they are the rows."""
        self.first_new = first_new
        """The rows before this one were carried from earlier windows."""
        self.is_first, self.is_last = legacy is None, is_last
        self.is_whole = self.is_first and is_last
        self.event_count = len(trace) if event_count is None else event_count
        """Of the whole trace."""
        self._before, self._after = legacy or Legacy({}, {}, {}, {}), Legacy({}, {}, {}, {})
        self._row_facts: set[str] = set()
        self.kept_rows: list[Rows] = []
        self.kept_blocks: list[Rows] = []
        self.kept_pairs: list[tuple[int, int]] = []

    def keep(self, *rows: Rows | int | np.integer) -> None:
        """Carries these rows to the next window, with the blocks that they name. Ask again there, to keep them on."""
        if not self.is_last:
            self.kept_rows += map(np.atleast_1d, rows)

    def keep_blocks(self, *blocks: Rows | int | np.integer) -> None:
        if not self.is_last:
            self.kept_blocks += map(np.atleast_1d, blocks)

    def before(self, name: str, first: T) -> T:
        """What the last window left under this name; `first` in the first window."""
        return first if self.is_first else cast(T, self._before.states[name])

    def leave(self, name: str, state: T) -> T:
        if not self.is_last:
            self._after.states[name] = state
        return state

    def left(self, name: str) -> Any:
        """What the last window left under this name, or None."""
        return self._before.states.get(name)

    def merged(self, name: str, new: T, merge: Callable[[T, T], T]) -> T:
        """`new`, after merging it into what the windows before had. It is left for the next."""
        earlier = self.left(name)
        return self.leave(name, new if earlier is None else merge(earlier, new))

    def tally(self, key: Hashable, new: SupportsInt) -> int:
        """The sum of `new` over this window and those before it."""
        self._after.tallies[key] = total = self._before.tallies.get(key, 0) + int(new)
        return total

    def tallies(self) -> dict[Hashable, int]:
        return self._before.tallies | self._after.tallies

    def show(self, key: Hashable, *numbers: int) -> None:
        """These events are kept as suspects. Other carried rows may only look suspect, for the rows that they lack."""
        self._after.shown.setdefault(key, set()).update(numbers)

    def shown(self, key: Hashable) -> list[int]:
        return list(self._before.shown.get(key, ()))

    def highest(self, name: str, values: Values) -> Values:
        """Raises each block's value, in place, to the highest that it had in any window so far."""
        return self._merged(name, values, np.maximum)

    def earliest_row(self, name: str, rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """Likewise the lowest row, where the trace's length is never.
        A dropped row becomes the next that was kept, so only a new row is sure to compare rightly with it.
        """
        self._row_facts.add(name)
        return self._merged(name, rows, np.minimum)

    def highest_ever(self, name: str, values: Values, allocs: Rows) -> Values:
        """`highest`, and in a second pass that of later windows too. `allocs` are the blocks' rows."""
        if self._hindsight is None or self.is_whole:
            return self.highest(name, values)
        numbers = self._trace.numbers_of(allocs)
        self._hindsight.raise_to_known(name, numbers, self.highest(name, values))
        if not self.is_first:
            earlier = self._before.of_blocks[name]
            risen = np.flatnonzero(values[: len(earlier)] > earlier)
            self._hindsight.learn(name, numbers[risen], values[risen])
        return values

    def ever(self, name: str, keys: NDArray[Any], values: Mask) -> Mask:
        """Whether each key has a true value in any window: so far, and in a second pass later too."""
        return values if self._hindsight is None else self._hindsight.ever(name, keys, values)

    def is_ever(self, name: str, value: object) -> bool:
        return bool(self.ever(name, np.zeros(1, int), np.array([bool(value)]))[0])

    def legacy(self, kept: Kept) -> Legacy:
        of_blocks = {name: values[kept.blocks] for name, values in self._after.of_blocks.items()}
        for name in self._row_facts:
            rows = of_blocks[name]
            moved = np.where(rows == len(self._trace), np.iinfo(np.int32).max, np.searchsorted(kept.rows, rows))
            of_blocks[name] = np.where(rows == NONE, NONE, moved).astype(np.int32)
        return Legacy(self._after.states, self.tallies(), of_blocks, self._after.shown)

    def _merged(self, name: str, values: Values, merge: np.ufunc) -> Values:
        if not self.is_first:
            earlier = self._before.of_blocks[name]
            merge(values[: len(earlier)], earlier, out=values[: len(earlier)])
        if not self.is_last:
            self._after.of_blocks[name] = values
        return values
